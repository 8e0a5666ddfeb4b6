"""New images from two. The float model labels them, so they need not look real: only excite it as real ones do."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from qcompiler.ir.model import Array
from qcompiler.training.augmentation import channels_first

_CHANCES = {"zoom": 0.5, "patch": 0.5, "blend": 0.25, "light": 0.8}
_LEAST_SIDE = 0.6  # of the part that is enlarged
_CONTRAST, _BRIGHTNESS, _TINT = 0.4, 0.5, 0.15  # at most: as a logarithm, and in deviations of the pixels


class Collage:
    def __init__(self, examples: Tensor) -> None:
        """No pixel leaves the range of the `examples`, which the input's quantizer was fitted to."""
        self._order = (0, 1, 2) if channels_first(examples.shape) else (2, 0, 1)
        pixels = torch.stack([each.permute(self._order) for each in examples], 1).flatten(1).float()
        self._low, self._high, self._size = (f(1).view(-1, 1, 1) for f in (pixels.amin, pixels.amax, pixels.std))

    def __call__(self, images: Tensor, others: Tensor, draws: Array) -> Tensor:
        """`draws` has one uniform number for each image."""
        made = images.clone()
        for image, other, draw in zip(made, others, draws, strict=True):
            random, view = np.random.default_rng(int(draw * 2**53)), image.permute(self._order)
            view.copy_(self._made(view.float(), other.permute(self._order).float(), random))
        return made

    def _made(self, image: Tensor, other: Tensor, random: np.random.Generator) -> Tensor:
        does = {kind: random.random() < chance for kind, chance in _CHANCES.items()}
        if does["zoom"]:
            part = image[_box(image, random.uniform(_LEAST_SIDE, 1), random)]
            image = functional.interpolate(part[None], image.shape[1:], mode="bilinear")[0]
        if does["patch"]:  # CutMix (Yun et al., 2019)
            side = math.sqrt(random.uniform(0.1, 0.6))
            image[_box(image, side, random)] = other[_box(other, side, random)]
        if does["blend"]:  # mixup (Zhang et al., 2018)
            image = image.lerp(other, random.uniform(0, 0.5))
        if not does["light"]:
            return image
        mean, gain = image.mean((1, 2), keepdim=True), math.exp(random.uniform(-_CONTRAST, _CONTRAST))
        shift = random.uniform(-_BRIGHTNESS, _BRIGHTNESS) + random.uniform(-_TINT, _TINT, mean.shape)
        lit = (image - mean) * gain + mean + self._size * torch.from_numpy(shift).to(image)
        return lit.clamp_(self._low, self._high)


def _box(image: Tensor, share: float, random: np.random.Generator) -> tuple[slice, ...]:
    sides = [max(1, round(share * side)) for side in image.shape[1:]]
    starts = (int(random.integers(whole - side + 1)) for whole, side in zip(image.shape[1:], sides, strict=True))
    return slice(None), *(slice(start, start + side) for start, side in zip(starts, sides, strict=True))

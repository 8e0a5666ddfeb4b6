"""Mirroring and shifting images at random, which keeps a short run on a small data set from learning it by heart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from qcompiler.ir.model import Array

KINDS = ("flip", "shift")
_SHIFT = 1 / 12  # of a side, at most
_LEAST_SIDE = 8


@dataclass(frozen=True)
class Augmentation:
    kinds: tuple[str, ...] = ()

    def __call__(self, feeds: Mapping[str, Tensor], draws: Array) -> dict[str, Tensor]:
        """`draws` has a row of uniform numbers for each sample. Edges are filled with their mirror image."""
        if not self.kinds:
            return dict(feeds)
        ((name, images),) = feeds.items()
        first = channels_first(images.shape)
        pixels = images.permute(0, 2, 3, 1) if first else images
        count, height, width, channels = pixels.shape
        rows, columns = (self._places(size, draws[:, axis]) for axis, size in enumerate((height, width)))
        if "flip" in self.kinds:
            columns = np.where(draws[:, 2:3] < 0.5, columns[:, ::-1], columns)
        index = (np.arange(count)[:, None, None] * height + rows[:, :, None]) * width + columns[:, None, :]
        moved = pixels.reshape(-1, channels).index_select(0, torch.from_numpy(index.ravel()).to(images.device))
        return {name: moved.view(pixels.shape).permute(0, 3, 1, 2) if first else moved.view(pixels.shape)}

    def _places(self, size: int, draws: Array) -> Array:
        reach = round(size * _SHIFT) if "shift" in self.kinds else 0
        places = np.abs(np.arange(size) + (draws[:, None] * (2 * reach + 1)).astype(np.int64) - reach)
        return np.asarray(np.minimum(places, 2 * (size - 1) - places))


def are_images(feeds: Mapping[str, Array | Tensor]) -> bool:
    """Whether the feeds are one batch of images, with its channels first or last."""
    shapes = [array.shape for array in feeds.values()]
    if len(shapes) != 1 or len(shape := shapes[0]) != 4:
        return False
    channels, *sides = shape[1:] if channels_first(shape) else shape[:0:-1]
    return bool(channels <= 4 and min(sides) >= _LEAST_SIDE)


def channels_first(shape: tuple[int, ...]) -> bool:
    return shape[1] <= shape[3]

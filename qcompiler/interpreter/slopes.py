"""The outputs' slopes along whole weights. They show what a diagonal cannot: errors that add up over positions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qcompiler.interpreter.hessian import Hessians
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array


@dataclass(frozen=True)
class Projection:
    """The gradient of one batch's outputs along a random direction."""

    batch: int
    weights: dict[str, Array]  # by the weight's name
    offsets: dict[str, Array]  # by the layer's name, for a constant that is added to each output channel


class Slopes(Hessians):
    def projections(self, layers: Sequence[Layer], count: int, rank: int = 0, ranks: int = 1) -> Iterator[Projection]:
        """`count` for every `ranks`-th batch, and none where no gradient arrives.

        Take the product of a change with each. The squares add up to the noise that it makes, over the outputs' signal.
        """
        ends, scale = self._tail.ends, 1 / math.sqrt(count * len(self.data))
        gains = self._gains(ends)
        with torch.inference_mode(False):
            weights = {each.weight.name: self._module.constant(each.weight.name).requires_grad_() for each in layers}
            offsets = {each.name: torch.zeros(each.channels, device=self._device).requires_grad_() for each in layers}
        for layer in layers:
            shift = partial(_shifted, offset=offsets[layer.name], axis=layer.axis)
            self._module.attach(layer.node.outputs[0].name, shift)
        batches = enumerate(self.data.batches(self.batch_size) if layers else ())
        for index, batch in itertools.islice(batches, rank, None, ranks):
            with torch.inference_mode(False), torch.enable_grad():
                signals = [y.flatten() * gain for y, gain in zip(self._signals(batch, ends), gains, strict=True)]
                signal = torch.cat([torch.zeros(0, device=self._device), *signals])
            random = np.random.default_rng([self.seed, index])
            for _ in range(count if signal.requires_grad else 0):
                direction = torch.from_numpy(random.standard_normal(len(signal), np.float32) * scale).to(signal)
                with torch.inference_mode(False):
                    found = torch.autograd.grad(
                        signal,
                        [*weights.values(), *offsets.values()],
                        direction,
                        retain_graph=True,
                        materialize_grads=True,
                    )
                arrays = (gradient.cpu().numpy() for gradient in found)
                yield Projection(
                    index, {name: next(arrays) for name in weights}, dict(zip(offsets, arrays, strict=True))
                )


def _shifted(y: Tensor, offset: Tensor, axis: int) -> Tensor:
    return y + offset.view(-1, *[1] * (-axis - 1))

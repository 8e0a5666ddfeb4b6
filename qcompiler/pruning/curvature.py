"""The Hessian along given changes of the weights. It sees what a diagonal cannot: errors that add up over positions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from qcompiler.interpreter.hessian import Hessians
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array


@dataclass(frozen=True)
class Changes:
    """What each of several trials does to one layer."""

    layer: Layer
    trials: Array  # their numbers
    weights: Array  # (trials, elements of the weight)
    offsets: Array  # (trials, output channels)


class Curvature(Hessians):
    def along(self, changes: Sequence[Changes], trials: int, projections: int, advance: Callable[[], None]) -> Array:
        """For each trial, the mean squared change of the outputs over their signal, to first order."""
        ends, layers = self._tail.ends, {each.layer.name: each.layer for each in changes}
        gains, totals = self._gains(ends), np.zeros(trials)
        with torch.inference_mode(False), torch.enable_grad():
            weights = [self._module.constant(layer.weight.name).requires_grad_() for layer in layers.values()]
            offsets = [torch.zeros(layer.channels, requires_grad=True) for layer in layers.values()]
            for layer, offset in zip(layers.values(), offsets, strict=True):
                self._module.attach(layer.node.outputs[0].name, partial(_shifted, offset=offset, axis=layer.axis))
            for index, batch in enumerate(self.data.batches(1)):
                signals = [y.flatten() * gain for y, gain in zip(self._signals(batch, ends), gains, strict=True)]
                signal, random = torch.cat([torch.zeros(0), *signals]), np.random.default_rng([self.seed, index])
                for _ in range(projections if signal.requires_grad and changes else 0):
                    direction = torch.from_numpy(random.standard_normal(len(signal), np.float32))
                    found = torch.autograd.grad(
                        signal, [*weights, *offsets], direction, retain_graph=True, materialize_grads=True
                    )
                    flat = [gradient.reshape(-1).numpy() for gradient in found]
                    by_layer = dict(zip(layers, zip(flat, flat[len(layers) :], strict=False), strict=True))
                    slopes = np.zeros(trials)
                    for each in changes:
                        of_weights, of_offsets = by_layer[each.layer.name]
                        slopes[each.trials] += each.weights @ of_weights + each.offsets @ of_offsets
                    totals += np.square(np.nan_to_num(slopes, posinf=0, neginf=0))
                advance()
        return totals / (projections * len(self.data))


def _shifted(y: Tensor, offset: Tensor, axis: int) -> Tensor:
    return y + offset.view(-1, *[1] * (-axis - 1))

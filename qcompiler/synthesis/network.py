"""A model as synthesis sees it: samples go in, and the moments at each BatchNormalization and the outputs come out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcompiler.interpreter.ends import tail_of
from qcompiler.interpreter.interpreter import Input, Interpreter
from qcompiler.ir import serialize
from qcompiler.ir.layers import LINEAR, Layer, layers
from qcompiler.ir.program import Node, Program, kind, value
from qcompiler.synthesis.inputs import Form

_TINY = 1e-6
_TYPICAL_STD = 0.5  # of a trained first layer's outputs
_LAYERS_TO_A_NORM = 4  # with more, most of the model is not held by any statistics


@dataclass(frozen=True, eq=False)
class Norm:
    """What a tensor's channels held in training."""

    tensor: str
    axis: int
    mean: Tensor
    std: Tensor
    floor: Tensor  # on the scale of a deviation; a dead channel's statistics are rounding errors
    depth: int  # the most weighted layers between an input and it
    sources: frozenset[str]  # the inputs that it depends on

    def standardized(self, mean: Tensor, variance: Tensor) -> Tensor:
        """Two rows, which are 0 and 1 at a perfect match. They average over batches: the first and second moments."""
        scale = self.std.square() + self.floor.square()
        first = (mean - self.mean) * scale.rsqrt()
        return torch.stack([first, (variance + self.floor.square()) / scale + first.square()])


def errors(moments: Tensor) -> tuple[Tensor, Tensor]:
    """From standardized moments: each channel's offset in deviations, and the logarithm of its deviation's ratio."""
    return moments[0], (moments[1] - moments[0].square()).clamp(min=_TINY).log() / 2


class Network:
    def __init__(self, program: Program, forms: Sequence[Form], device: torch.device) -> None:
        self.forms, self.device, self.ends = forms, device, tail_of(program).ends
        self._module = Interpreter(serialize.write(program).to_proto()).requires_grad_(False).to(device)
        self._moments: dict[Norm, Tensor] = {}
        self._watched: Sequence[Norm] = ()
        self.norms: list[Norm] = []
        self.first_layers: list[Norm] = []  # as if a BatchNormalization had been folded into each
        reach = {form.name: (0, frozenset([form.name])) for form in forms}
        for node in program.graph.nodes:
            if not (known := [reach[tensor.name] for tensor in node.inputs if tensor.name in reach]):
                continue
            depth = max(depth for depth, _ in known) + (kind(node) in LINEAR)
            sources = frozenset[str]().union(*(sources for _, sources in known))
            reach.update({tensor.name: (depth, sources) for tensor in node.outputs if tensor.name})
            if kind(node) == "BatchNormalization" and (stored := _stored(node)):
                self.norms.append(norm := self._norm(node.outputs[0].name, 1, *stored, depth, sources))
                self._module.attach(Input(node.outputs[0].name, 0), partial(self._tap, norm))
        self.has_statistics = _LAYERS_TO_A_NORM * len(self.norms) >= max(len(list(program.nodes(*LINEAR))), 1)
        for layer in layers(program):
            if (found := reach.get(layer.output.name)) and found[0] == 1 and layer.node.owner is program.graph:
                self.first_layers.append(norm := self._typical(layer, *found))
                self._module.attach(layer.output.name, partial(self._tap, norm))

    def _typical(self, layer: Layer, depth: int, sources: frozenset[str]) -> Norm:
        zeros = np.zeros(layer.channels, np.float32)
        return self._norm(layer.output.name, layer.axis, zeros, zeros + _TYPICAL_STD**2, depth, sources)

    def _norm(self, name: str, axis: int, mean: Any, variance: Any, depth: int, sources: frozenset[str]) -> Norm:
        mean, variance = (torch.tensor(np.asarray(each, np.float32), device=self.device) for each in (mean, variance))
        std = variance.clamp(min=0).sqrt()
        floor = (0.03 * variance.mean().sqrt().minimum(std[std > 0].median() * 3)).clamp(min=_TINY)
        return Norm(name, axis, mean, std, floor, depth, sources)

    def run(self, samples: Sequence[Tensor], norms: Sequence[Norm], whole: bool) -> tuple[list[Tensor], list[Tensor]]:
        """The standardized moments at `norms`; and with `whole`, the outputs in front of any final Softmax."""
        feeds = {form.name: to_model(form, x) for form, x in zip(self.forms, samples, strict=True)}
        ends, self._watched = self.ends if whole else (), norms
        values = self._module.run(feeds, [*(end.tensor for end in ends), *(norm.tensor for norm in norms)])
        return [self._moments.pop(norm) for norm in norms], [end.signal(values[end.tensor]) for end in ends]

    def _tap(self, norm: Norm, x: Tensor) -> Tensor:
        if norm not in self._watched:
            return x
        passed, mean, variance = _Moments.apply(x.movedim(norm.axis, 1))  # type: ignore[no-untyped-call]
        self._moments[norm] = norm.standardized(mean, variance)
        result: Tensor = passed.movedim(1, norm.axis)
        return result


def to_model(form: Form, samples: Tensor) -> Tensor:
    """In the input's own type and layout. Images lie in memory with their channels last, where kernels are fastest."""
    if samples.ndim == 4:
        samples = samples.contiguous(memory_format=torch.channels_last)
    moved = samples.movedim(1, form.channel_axis) if form.channel_axis else samples[:, 0]
    return moved.to(getattr(torch, form.dtype.name))


def _stored(node: Node) -> tuple[Any, Any] | None:
    """None where the layer was never trained, or stands for a plain affine map."""
    mean, variance = value(node, 3), value(node, 4)
    if mean is None or variance is None or not (np.isfinite(mean).all() and np.isfinite(variance).all()):
        return None
    is_blank = not np.any(mean) and np.ptp(variance) == 0
    return None if is_blank or not np.any(variance > 0) else (mean, variance)


class _Moments(torch.autograd.Function):
    """Passes a tensor on with its channels' means and variances. Its gradient needs only two sweeps over it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        mean, variance = torch.batch_norm_update_stats(x.float(), None, None, 0.0)
        ctx.save_for_backward(x, mean)
        return x.view_as(x), mean, variance

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (x, mean), (passed, of_mean, of_variance) = ctx.saved_tensors, gradients
        count, shape = x.numel() // x.shape[1], (-1, *[1] * (x.ndim - 2))
        slope = 2 * of_variance / count
        return torch.addcmul(passed, x, slope.view(shape)).add_((of_mean / count - slope * mean).view(shape))

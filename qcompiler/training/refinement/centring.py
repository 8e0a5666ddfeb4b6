"""Letting a bias make up at once for what a change of weights or scales does to the mean of a layer's output.

Inputs behind a Relu are all positive, so their mean is by far the steepest direction of the loss. Left to the
gradient, it drowns every other, and any move of an integer looks dear. This is the first step of preconditioning by
the input's covariance, and the one that pays.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.training.refinement.integers import LearnedIntegers
from qcompiler.training.refinement.student import Student


@dataclass(frozen=True)
class _Centre:
    weight: LearnedIntegers
    bias: Tensor
    means: Tensor  # of the input that each weight reads

    def offset(self) -> Tensor:
        return self.weight.by_row(self.weight(self.means) * self.means).sum(1).view_as(self.bias)


class Centring:
    def __init__(self, student: Student, teacher: Interpreter, feeds: Mapping[str, Tensor]) -> None:
        self._centres: list[_Centre] = []
        self._offsets: list[tuple[_Centre, Tensor]] = []
        own = [each for each in student.layers if each.node.owner is student.program.graph and not each.shares_weight]
        floats = {layer.name: teacher.constant(layer.weight.name).requires_grad_() for layer in own}
        outputs = teacher.run(feeds, [layer.output.name for layer in own])
        for layer in own:
            weight, y = student.weights[layer.weight.name], outputs[layer.output.name]
            bias = None if layer.bias is None else student.learned.biases.get(layer.bias.name)
            if bias is not None and y.requires_grad and bias.numel() == len(weight.by_row(weight.levels)):
                (means,) = torch.autograd.grad(y.mean() * layer.channels, floats[layer.name], retain_graph=True)
                self._centres.append(_Centre(weight, bias, means.nan_to_num(0, 0, 0)))
        teacher.requires_grad_(False)

    def attach(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """They step in this order."""
        optimizers[0].register_step_pre_hook(lambda *_: self.centre_gradients())
        optimizers[-1].register_step_post_hook(lambda *_: self._follow())

    def centred(self, backward_passes: Iterable[None]) -> Iterator[None]:
        for _ in backward_passes:
            self.centre_gradients()
            yield

    def centre_gradients(self) -> None:
        """Turn the gradients into those that hold where the biases follow."""
        self._offsets = []
        for centre in self._centres:
            if centre.bias.grad is not None and (offset := centre.offset()).requires_grad:
                offset.backward(-centre.bias.grad)  # type: ignore[no-untyped-call]
                self._offsets.append((centre, offset.detach()))

    @torch.no_grad()
    def _follow(self) -> None:
        for centre, before in self._offsets:
            centre.bias.add_(before - centre.offset())

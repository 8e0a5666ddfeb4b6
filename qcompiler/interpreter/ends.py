"""Where a model's answers are measured when gradients are wanted.

A confident Softmax hides its logits, an ArgMax has no gradient, and a Concat puts scores beside boxes a thousand times
their size. So the measure is taken in front of that tail of the graph, at the float tensors that enter it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from qcompiler.interpreter.interpreter import Input
from qcompiler.interpreter.ops.dtypes import at_least_float32, mask_of
from qcompiler.ir import ops
from qcompiler.ir import program as ir
from qcompiler.ir.masks import MASK_LEVEL
from qcompiler.ir.program import Program

_SOFTMAXES = ("Softmax", "LogSoftmax")
_TAIL = (
    *_SOFTMAXES,
    "Sigmoid",
    "Identity",
    "Cast",
    "Concat",
    "Reshape",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Transpose",
)


@dataclass(frozen=True)
class End:
    tensor: str
    softmax_axis: int | None = None

    def signal(self, value: Any, reference: Any = None) -> Tensor:
        """What matters of the tensor's value: logits are centred, and where `reference` is masked it is zero."""
        y, guide = _dense(value), _dense(value if reference is None else reference).detach()
        kept = ~mask_of(guide)
        if self.softmax_axis is None or not y.numel():
            return y.where(kept, 0)
        kept &= guide > guide.amax(self.softmax_axis, keepdim=True) + MASK_LEVEL
        y, count = y.where(kept, 0), kept.sum(self.softmax_axis, keepdim=True).clamp(min=1)
        return (y - y.sum(self.softmax_axis, keepdim=True) / count).where(kept, 0)


@dataclass(frozen=True)
class Tail:
    ends: tuple[End, ...]
    entries: tuple[Input, ...]  # where the tail reads the ends
    tensors: frozenset[str]  # those that it makes
    outputs: tuple[End, ...]  # the model's float outputs among them


def tail_of(program: Program) -> Tail:
    """The program's types must have been inferred."""
    final: set[int] = set()
    for node in reversed(program.graph.nodes):
        readers = (reader for output in node.outputs for reader in output.outputs)
        if (ir.kind(node) in _TAIL or not any(map(_is_real, node.outputs))) and all(id(r) in final for r in readers):
            final.add(id(node))
    ends: dict[str, End] = {}
    entries: dict[Input, None] = {}
    made: set[str] = set()

    def visit(tensor: ir.Tensor, softmax_axis: int | None, entry: Input | None) -> None:
        node = ir.producer(tensor)
        if node is None or id(node) not in final:
            if _is_real(tensor) and not ir.is_constant(tensor):
                shared = ends.get(tensor.name, End(tensor.name, softmax_axis)).softmax_axis == softmax_axis
                ends[tensor.name] = End(tensor.name, softmax_axis if shared else None)
                entries.update({} if entry is None else {entry: None})
        elif tensor.name not in made:
            made.add(tensor.name)
            axis = node.attrs.get("axis", -1) if ir.kind(node) in _SOFTMAXES else None
            for index, operand in _operands(node):
                visit(operand, axis, Input(tensor.name, index))

    for output in program.graph.outputs:
        visit(output, None, None)
    outputs = (End(output.name) for output in program.graph.outputs if output.name in made and _is_real(output))
    return Tail(tuple(ends.values()), tuple(entries), frozenset(made), tuple(outputs))


def _operands(node: ir.Node) -> Iterator[tuple[int, ir.Tensor]]:
    wanted = ops.op(node).data if ir.kind(node) in ops.OPS else None
    return ((index, t) for index, t in enumerate(node.inputs) if t.name and (wanted is None or index in wanted))


def _is_real(tensor: ir.Tensor) -> bool:
    return bool(tensor.name) and (tensor.dtype is None or "float" in str(tensor.dtype))


def _dense(value: Any) -> Tensor:
    """A sequence counts as its elements, and an empty optional as nothing."""
    if isinstance(value, Tensor):
        return at_least_float32(value) if value.is_floating_point() else value.float()
    return torch.cat([_dense(item).flatten() for item in value]) if value else torch.zeros(0)

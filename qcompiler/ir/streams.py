"""A transformer's residual stream: the layers that write to it, and the norms through which others read it.

A norm divides by the length of each token's vector, and may subtract its mean. A rotation that keeps the direction of
all ones changes neither, so once the norms' gains are in the weights, those can absorb it (QuaRot, Ashkboos et al.).
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from qcompiler.ir.composites import reduced_axes
from qcompiler.ir.layers import Layer, weight_indices
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, Tensor, given, is_constant, kind, producer, scalar, value

_NORMS = ("LayerNormalization", "RMSNormalization")
_MOVING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Cast", "Slice")
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Sqrt", "Reciprocal", "Pow", "Cast")


class UnknownStreamError(Exception):
    """Something reads or writes the stream channel by channel."""


@dataclass(frozen=True)
class Norm:
    """The node that applies a norm's gain, which is its input `at`."""

    node: Node
    at: int
    readers: list[Layer]

    @property
    def gain(self) -> Array:
        return np.asarray(self.node.inputs[self.at].values).ravel()

    @property
    def offset(self) -> Array | None:
        return value(self.node, 2) if kind(self.node) == "LayerNormalization" else None


@dataclass
class Stream:
    program: Program
    width: int
    constants: list[tuple[Node, int]] = field(default_factory=list)  # inputs whose last axis is the stream's
    writers: list[Layer] = field(default_factory=list)
    readers: list[Layer] = field(default_factory=list)  # with no gain in between
    norms: list[Norm] = field(default_factory=list)

    @classmethod
    def of(cls, program: Program) -> Stream:
        """The one that the largest table's rows start."""
        tables = [node for node in program.nodes("Gather") if weight_indices(node)]
        if not tables:
            raise UnknownStreamError("there is no table of embeddings")
        first = max(tables, key=lambda node: node.inputs[0].values.size)
        stream, pending, seen = cls(program, first.inputs[0].shape[1]), [first.outputs[0]], set[str]()
        while pending:
            if (tensor := pending.pop()).name not in seen:
                seen.add(tensor.name)
                if program.is_output(tensor) or not stream._may_be_as_wide(tensor):
                    raise UnknownStreamError(f"'{tensor.name}' is an output, or has another width")
                pending += stream._sources(tensor)
                pending += [each for node in list(tensor.outputs) for each in stream._results(node, tensor)]
        return stream

    def _may_be_as_wide(self, tensor: Tensor) -> bool:
        return not tensor.shape or not isinstance(tensor.shape[-1], int) or tensor.shape[-1] == self.width

    def _sources(self, tensor: Tensor) -> list[Tensor]:
        node = producer(tensor)
        if (layer := Layer.making(self.program, tensor)) is not None and not layer.kernel:
            self.writers.append(layer)
            return []
        if node is not None and kind(node) == "Gather" and weight_indices(node):
            self.constants.append((node, 0))
            return []
        if node is not None and (operands := self._operands(node)) is not None:
            if kind(node) == "Add":
                self.constants += [(node, at) for at, each in enumerate(node.inputs) if self._is_vector(each)]
            return operands
        raise UnknownStreamError(f"it cannot be followed back from '{tensor.name}'")

    def _operands(self, node: Node) -> list[Tensor] | None:
        """Those whose rotation rotates the node's result, if that is all it does."""
        op, inputs = kind(node), list(node.inputs)
        if op in _MOVING:
            return inputs[:1]
        wide = [each for each in inputs if not is_per_token(each)]
        if op == "Add":
            return [each for each in wide if not self._is_vector(each)]
        is_scaled = op in ("Mul", "Div", "Sub") and len(wide) == 1 and (op == "Mul" or wide[0] is inputs[0])
        return wide if is_scaled and not is_constant(wide[0]) else None

    def _is_vector(self, tensor: Tensor) -> bool:
        return is_constant(tensor) and tensor.values.shape[-1:] == (self.width,)

    def _results(self, node: Node, tensor: Tensor) -> list[Tensor]:
        """The tensors of the stream that a reader of `tensor` leads to."""
        if (
            kind(node) == "Shape"
            or _is_mean(node)
            or (_is_square(node) and all(map(_is_mean, node.outputs[0].outputs)))
        ):
            return []
        if (layer := Layer.of(self.program, node)) is not None and not layer.kernel:
            self.readers.append(layer)
            return []
        at = int(kind(node) != "Mul" or node.inputs[0] is tensor)
        if kind(node) in ("Mul", *_NORMS) and self._is_vector(node.inputs[at]):
            has_plain_offset = given(node, 2) is None or is_constant(node.inputs[2])
            if node.attrs.get("axis", -1) == -1 and has_plain_offset and node.inputs[at].values.size == self.width:
                self.norms.append(Norm(node, at, self._layers_after(node.outputs[0])))
                return []
        elif any(each is tensor for each in self._operands(node) or ()):
            return [node.outputs[0]]
        raise UnknownStreamError(f"node '{node.name}' reads its channels apart")

    def _layers_after(self, tensor: Tensor) -> list[Layer]:
        if self.program.is_output(tensor):
            raise UnknownStreamError(f"'{tensor.name}' is an output")
        found = []
        for node in (node for node in tensor.outputs if kind(node) != "Shape"):
            if (layer := Layer.of(self.program, node)) and not layer.kernel and layer.in_channels == self.width:
                found.append(layer)
            elif kind(node) in _MOVING:
                found += self._layers_after(node.outputs[0])
            else:
                raise UnknownStreamError(f"node '{node.name}' reads a norm's result, and is no layer")
        return found


def _is_mean(node: Node, *others: str) -> bool:
    return kind(node) in ("ReduceMean", *others) and reduced_axes(node) == [-1] and bool(node.attrs.get("keepdims", 1))


def _is_square(node: Node) -> bool:
    return scalar(node, 1) == 2 if kind(node) == "Pow" else kind(node) == "Mul" and node.inputs[0] is node.inputs[1]


def is_per_token(tensor: Tensor, depth: int = 6) -> bool:
    """Whether it is one number for each token, or for all."""
    if is_constant(tensor) or (node := producer(tensor)) is None:
        return is_constant(tensor) and tensor.values.size == 1
    follows = depth > 0 and kind(node) in _ELEMENTWISE
    return _is_mean(node, "ReduceMax") or (follows and all(is_per_token(each, depth - 1) for each in node.inputs))

"""Weighted ops, seen alike: each output channel is a row of weights times a patch of the input, plus a bias.

Axes of activations are counted from the end, so that they hold where the rank is unknown and follow broadcasting.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.masks import MASK_LEVEL
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, given, is_constant, is_float, kind, producer, value
from qcompiler.ir.sharing import is_shared

LINEAR = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_SMALLEST_TABLE = 2048  # a smaller Gather table is anchors or the like, and saves nothing


def weight_indices(node: Node) -> list[int]:
    """The inputs of `node` that are float weights."""
    found = [i for i in ops.op(node).weights if (w := value(node, i)) is not None and w.dtype == np.float32 and w.size]
    if kind(node) == "Gather" and found:
        table = node.inputs[0].values
        is_table = table.ndim == 2 and table.size >= _SMALLEST_TABLE and node.attrs.get("axis", 0) == 0
        return found if is_table else []
    return found


def weight_axes(node: Node, weight: Array) -> tuple[int | None, int | None]:
    """The weight's axis of output channels, and the axis along which it can be cut into blocks."""
    match kind(node):
        case "Conv":
            return 0, None
        case "Gemm" if node.attrs.get("transB", 0):
            return 0, 1
        case "Gemm" | "MatMul":
            return (1, 0) if weight.ndim == 2 else (None, None)
        case "Gather":
            return 1, 1
        case _:
            return 1, None


@dataclass(frozen=True)
class Layer:
    """A Conv, ConvTranspose, Gemm or MatMul with a constant weight. A MatMul's bias is the Add that follows it."""

    program: Program
    node: Node

    @classmethod
    def of(cls, program: Program, node: Node | None) -> Layer | None:
        if node is None or kind(node) not in LINEAR or not weight_indices(node) or is_constant(node.inputs[0]):
            return None
        weight, bias = node.inputs[1].values, given(node, 2)
        if kind(node) == "MatMul" and weight.ndim != 2:
            return None
        if kind(node) == "Gemm" and not _is_plain_gemm(node):
            return None
        layer = cls(program, node)
        return layer if bias is None or layer._can_be_bias(bias) else None

    def _can_be_bias(self, tensor: Tensor) -> bool:
        return (
            is_constant(tensor) and tuple(tensor.shape) == (self.channels,) and bool(np.isfinite(tensor.values).all())
        )

    @classmethod
    def making(cls, program: Program, tensor: Tensor) -> Layer | None:
        """The layer whose output, bias included, is `tensor`."""
        node = producer(tensor)
        sources = [producer(t) for t in node.inputs] if node is not None and kind(node) == "Add" else [node]
        layers = (cls.of(program, source) for source in sources)
        return next((layer for layer in layers if layer and layer.output is tensor), None)

    @property
    def name(self) -> str:
        return str(self.node.name)

    @property
    def input(self) -> Tensor:
        return self.node.inputs[0]

    @property
    def weight(self) -> Tensor:
        return self.node.inputs[1]

    @property
    def shares_weight(self) -> bool:
        """Whether rescaling the layer would make a second copy of a large weight."""
        return is_shared(self.weight)

    def siblings(self) -> list[Layer]:
        """The other layers that share its weight, and read it the same way round."""
        others = (Layer.of(self.program, node) for node in self.weight.outputs if node is not self.node)
        return [each for each in others if self.shares_weight and each and each._reading == self._reading]

    @property
    def _reading(self) -> tuple[int | None, int]:
        return weight_axes(self.node, self.weight.values)[0], self.groups

    @property
    def bias_add(self) -> Node | None:
        add = self.program.sole_reader(self.node.outputs[0], "Add") if kind(self.node) == "MatMul" else None
        return add if add is not None and any(map(self._can_be_bias, add.inputs)) and not adds_mask(add) else None

    @property
    def last(self) -> Node:
        return self.bias_add or self.node

    @property
    def output(self) -> Tensor:
        return self.last.outputs[0]

    @property
    def bias(self) -> Tensor | None:
        add = self.bias_add
        return given(self.node, 2) if add is None else next(filter(is_constant, add.inputs))

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(self.weight.shape[2:])

    @property
    def axis(self) -> int:
        """The axis of channels, in the input and the output."""
        return -1 - len(self.kernel)

    @property
    def groups(self) -> int:
        return int(self.node.attrs.get("group", 1))

    @property
    def channels(self) -> int:
        axis = weight_axes(self.node, self.weight.values)[0]
        return int(self.weight.shape[axis]) * (self.groups if kind(self.node) == "ConvTranspose" else 1)

    @property
    def in_channels(self) -> int:
        return int(self.weight.values.size) * self.groups // (self.channels * math.prod(self.kernel))

    @property
    def sees_padding(self) -> bool:
        """Whether some patches hold zeros that are not part of the input."""
        if kind(self.node) == "ConvTranspose":
            return True
        same = self.node.attrs.get("auto_pad", "").startswith("SAME") and math.prod(self.kernel) > 1
        return same or any(self.node.attrs.get("pads", ()))

    def to_matrix(self, weight: Array) -> Array:
        """An array of the weight's shape, as (groups, output channels of a group, patch)."""
        if kind(self.node) == "ConvTranspose":
            weight = weight.reshape(self.groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        elif weight_axes(self.node, weight)[0] == 1:
            weight = weight.T
        return weight.reshape(self.groups, self.channels // self.groups, -1)

    def from_matrix(self, matrix: Array) -> Array:
        shape = self.weight.values.shape
        if kind(self.node) == "ConvTranspose":
            matrix = matrix.reshape(self.groups, shape[1], -1, *self.kernel).swapaxes(1, 2)
        elif weight_axes(self.node, self.weight.values)[0] == 1:
            matrix = matrix[0].T
        return np.ascontiguousarray(matrix).reshape(shape)

    @property
    def matrix(self) -> Array:
        return self.to_matrix(self.weight.values)

    def per_tap(self, per_input_channel: Array) -> Array:
        """One value for each input channel, as (groups, 1, patch)."""
        return np.repeat(per_input_channel, math.prod(self.kernel)).reshape(self.groups, 1, -1)

    def by_group(self, rows: Array) -> Array:
        """Rows of patches or of outputs, as a view of shape (groups, rows, columns)."""
        return rows.reshape(len(rows), self.groups, -1).swapaxes(0, 1)

    def set_bias(self, values: Array) -> Tensor:
        values, name = np.asarray(values, np.float32), f"{self.name}.bias"
        if kind(self.node) != "MatMul":
            return self.program.set_input(self.node, 2, values, name)
        if (add := self.bias_add) is not None:
            return self.program.set_input(add, int(is_constant(add.inputs[1])), values)
        product, output = self.program.detach_output(self.node, f"{self.output.name}_product")
        self.program.add("Add", [product, bias := self.program.constant(name, values)], output, self.node)
        return bias

    def add_to_bias(self, shift: Array) -> None:
        if np.any(shift):
            self.set_bias(shift if self.bias is None else self.bias.values + shift)

    def transform_output(self, gain: Array, offset: Array | None = None) -> None:
        """Make the layer compute gain × y + offset, in each channel, where it computed y."""
        self._scale_matrix(gain.astype(np.float32).reshape(self.groups, -1, 1))
        if self.bias is not None:
            self.set_bias(self.bias.values * gain)
        if offset is not None:
            self.add_to_bias(offset)

    def transform_input(self, gain: Array, offset: Array | None = None) -> None:
        """Make the layer compute from x what it computed from gain × x + offset. An offset needs no padding."""
        if offset is not None:
            self.add_to_bias((self.matrix @ self.per_tap(offset.astype(np.float32)).swapaxes(1, 2)).ravel())
        self._scale_matrix(self.per_tap(gain.astype(np.float32)))

    def _scale_matrix(self, gain: Array) -> None:
        if (gain != 1).any():  # or else a shared weight stays shared
            self.program.set_input(self.node, 1, self.from_matrix(self.matrix * gain))


def layers(program: Program) -> Iterator[Layer]:
    for node in program.nodes(*LINEAR):
        if (layer := Layer.of(program, node)) is not None:
            yield layer


def adds_mask(node: Node) -> bool:
    """Whether the node's constant shuts some inputs of a Softmax out. As a bias, it would ruin the layer's scales."""
    if not any(kind(reader) in ("Softmax", "LogSoftmax") for reader in node.outputs[0].outputs):
        return False
    return any(is_constant(tensor) and np.any(np.abs(tensor.values) >= -MASK_LEVEL) for tensor in node.inputs)


def _is_plain_gemm(node: Node) -> bool:
    return not node.attrs.get("transA", 0) and node.attrs.get("alpha", 1) == node.attrs.get("beta", 1) == 1


def channel_vector(tensor: Tensor, axis: int, channels: int, most_dims: int | None) -> Array | None:
    """A float constant as one value a channel, if it varies along `axis` alone and adds no dimension."""
    if not is_constant(tensor) or not is_float(tensor) or tensor.values.ndim > (most_dims or -axis):
        return None
    values = tensor.values
    if values.size != 1 and not (values.ndim >= -axis and values.shape[axis] == values.size == channels):
        return None
    return np.broadcast_to(values.reshape(-1), (channels,))


def along(vector: Array, axis: int) -> Array:
    """A float32 array that broadcasts `vector` along a negative `axis`."""
    return vector.astype(np.float32).reshape(-1, *[1] * (-axis - 1))


def slot_seen(program: Program, node: Node, tensor: Tensor) -> Slot | None:
    """The slot whose grid `tensor` lies on where `node` reads it, looking back through ops that only move values."""
    while (slot := program.plan.slots.get(tensor.name)) is None or not slot.seen_by(node.name):
        node = producer(tensor)
        if node is None or not ops.op(node).keeps_grid or len(sources := ops.data_inputs(node)) != 1:
            return None
        tensor = sources[0]
    return slot

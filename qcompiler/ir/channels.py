"""Tensors whose channels can be rescaled together without changing what the network computes."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.gates import is_gate, ramp_of
from qcompiler.ir.layers import Layer, along
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, Tensor, given, is_constant, kind, producer, rank, value

_SPATIAL = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Resize", "Pad")


@dataclass(frozen=True)
class Gain:
    """A LayerNormalization, or a Mul by one constant for each channel: like a layer, it scales its output for free."""

    program: Program
    node: Node
    index: int

    @classmethod
    def making(cls, program: Program, tensor: Tensor, axis: int) -> Gain | None:
        node = producer(tensor, "LayerNormalization", "Mul")
        index = 1 if node is None or is_constant(node.inputs[1]) else 0
        if node is None or (gain := value(node, index)) is None or gain.ndim < -axis or gain.shape[axis] != gain.size:
            return None
        if kind(node) == "LayerNormalization":
            offset = given(node, 2)
            if index != 1 or (offset is not None and not (is_constant(offset) and offset.shape == gain.shape)):
                return None
        return cls(program, node, index) if tensor is node.outputs[0] else None

    @property
    def channels(self) -> int:
        return int(self.node.inputs[self.index].values.size)

    def transform_output(self, gain: Array, offset: Array | None = None) -> None:
        old = self.node.inputs[self.index].values
        self.program.set_input(self.node, self.index, old * gain.reshape(old.shape).astype(np.float32))
        bias = value(self.node, 2)
        if bias is not None or offset is not None:
            moved = (0 if bias is None else bias.ravel() * gain) + (0 if offset is None else offset)
            self.program.set_input(self.node, 2, np.asarray(moved, np.float32).reshape(old.shape))


@dataclass
class ChannelGroup:
    """`sources` make the tensors and `sinks` read them. Only ops that commute with a per-channel gain lie between."""

    tensors: dict[str, int] = field(default_factory=dict)  # the axis of channels in each
    sources: list[Layer | Gain] = field(default_factory=list)
    sinks: list[Layer] = field(default_factory=list)
    ramps: list[Layer] = field(default_factory=list)  # they read a tensor too, but only to gate it
    clips: list[Node] = field(default_factory=list)  # they commute only while no value reaches their bound
    gated: bool = False  # whether a gate scales one tensor into another
    closed: bool = True  # False if something else makes or reads one of the tensors, or shares a layer's weight

    @property
    def can_shift(self) -> bool:
        offsets = all(kind(source.node) != "Mul" for source in self.sources)
        return len(self.tensors) == 1 and offsets and not any(sink.sees_padding for sink in self.sinks)

    def transform(self, gain: Array, centre: Array | None = None) -> None:
        """Make each tensor gain × (x − centre)."""
        for source in self.sources:
            source.transform_output(gain, None if centre is None else -gain * centre)
        for sink in (*self.sinks, *self.ramps):
            sink.transform_input(1 / gain, centre)


def trace(program: Program, start: Tensor, axis: int) -> ChannelGroup:
    """The group of `start`, whose channels lie along `axis`."""
    group, pending = ChannelGroup(), [(start, axis)]
    while pending:
        tensor, axis = pending.pop()
        if tensor.name in group.tensors:
            group.closed &= group.tensors[tensor.name] == axis
            continue
        group.tensors[tensor.name] = axis
        group.closed &= not program.is_output(tensor)
        layer, maker = Layer.making(program, tensor), producer(tensor)
        if source := (layer if layer and layer.axis == axis else Gain.making(program, tensor, axis)):
            group.sources.append(source)
        elif maker is not None and (operands := _scaled_operands(maker)) and (inner := _axis_before(maker, axis)):
            pending += [(operand, inner) for operand in operands]
            group.gated |= kind(maker) == "Mul"
            group.clips += [maker] if kind(maker) == "Clip" else []
        else:
            group.closed = False
        for node in tensor.outputs:
            sink, reads = Layer.of(program, node), sum(each is tensor for each in node.inputs)
            if sink is not None and sink.axis == axis:
                (group.sinks if sink != ramp_of(program, tensor) else group.ramps).append(sink)
            elif reads == sum(each is tensor for each in _scaled_operands(node)):
                pending.append((node.outputs[0], -1 if kind(node) == "Flatten" else axis))
            elif kind(node) not in ("Shape", "Size"):
                group.closed = False
    counts = {source.channels for source in group.sources} | {sink.in_channels for sink in group.sinks}
    group.closed &= len(counts) == 1 and bool(group.sources) and bool(group.sinks)
    group.closed &= not any(isinstance(each, Layer) and each.shares_weight for each in (*group.sources, *group.sinks))
    return group


def _scaled_operands(node: Node) -> list[Tensor]:
    """The inputs that, all scaled alike in each channel, scale the output the same. Empty if there are none."""
    operands = ops.data_inputs(node)
    if kind(node) == "Mul":  # a squeeze-and-excite gate stays as it is
        gated = [tensor for tensor in operands if not is_gate(tensor)]
        operands = gated if len(gated) == 1 else []
    elif kind(node) == "Clip":
        operands = operands if ops.has_constant_bounds(node) and ops.bounds(node)[0] == 0 else []
    elif kind(node) == "Flatten":
        operands = operands if node.attrs.get("axis", 1) == 1 else []
    elif not ops.op(node).per_channel or (kind(node) == "Pad" and not ops.pads_with_zero(node)):
        return []
    return [] if any(map(is_constant, operands)) else operands


def _axis_before(node: Node, axis: int) -> int | None:
    dims = rank(node.inputs[0])
    if kind(node) == "Flatten":  # the channel counts agree only if nothing but channels is flattened
        return 1 - dims if dims and dims > 1 and axis == -1 else None
    if kind(node) in _SPATIAL and (axis == -1 or dims not in (None, 1 - axis)):
        return None
    return axis


def insert_transform(program: Program, sinks: list[Layer], gain: Array, centre: Array | None) -> Tensor:
    """Give layers with one input gain × (x − centre) instead, through new nodes. Returns that tensor."""
    near, x, axis = sinks[0].node, sinks[0].input, sinks[0].axis
    factor = program.constant(f"{x.name}_gain", along(gain, axis))
    moved = program.add("Mul", [x, factor], f"{x.name}_balanced", near)
    if centre is not None:
        offset = program.constant(f"{x.name}_offset", along(-gain * centre, axis))
        moved = program.add("Add", [moved, offset], f"{x.name}_centred", near)
    for sink in sinks:
        sink.node.inputs[0] = moved
        sink.transform_input(1 / gain, centre)
    return moved


def remove_transform(program: Program, mul: Node, among: Collection[str]) -> list[Layer]:
    """Undo `insert_transform`, if it made this Mul for convolutions `among` those named. Returns them.

    Before a dense layer a Mul costs little, and serves the weights too.
    """
    if not mul.outputs[0].name.endswith("_balanced") or (gain := value(mul, 1)) is None:
        return []
    add = program.sole_reader(mul.outputs[0], "Add")
    offset, moved = None if add is None else value(add, 1), (add or mul).outputs[0]
    sinks = [layer for node in moved.outputs if node.name in among and (layer := Layer.of(program, node))]
    fits = all(sink.kernel and gain.size == sink.in_channels and not sink.shares_weight for sink in sinks)
    if len(sinks) < len(moved.outputs) or not fits or (add is not None and offset is None):
        return []
    for sink in sinks:
        sink.node.inputs[0] = mul.inputs[0]
        sink.transform_input(gain.ravel(), None if offset is None else offset.ravel())
    return sinks

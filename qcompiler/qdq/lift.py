"""The inverse of `emit`: moving a graph's quantizers, ours or another tool's, into its plan.

What is not a quantize-dequantize pair (an integer input, an integer op between Q and DQ) stays in the graph.
"""

from __future__ import annotations

from dataclasses import replace

import ml_dtypes
import numpy as np

from qcompiler.ir import ops, serialize
from qcompiler.ir.layers import weight_indices
from qcompiler.ir.model import Array, Model
from qcompiler.ir.opsets import upgrade
from qcompiler.ir.plan import Role, Slot
from qcompiler.ir.program import Node, Program, Tensor, given, is_constant, kind, producer, rewrite, scalar, value
from qcompiler.ir.quantizer import Format, Granularity, Quantizer
from qcompiler.qdq import metadata

# ONNX Runtime's quantizer uses its own domain where the model's opset lacks a type.
QUANTIZE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")


def lift(model: Model) -> Program:
    """A float program whose plan holds the model's quantizers. Its constants are the dequantized ones."""
    program = serialize.read(upgrade(model))
    lift_nodes(program)
    serialize.infer_types(program)
    return program


def lift_nodes(program: Program) -> None:
    program.plan.folded |= restore_dequantizers(program)
    lifter = _Lifter(program)
    for node in program.nodes(*DEQUANTIZE):
        lifter.dequantize(node)
    for node in program.nodes("Sum"):
        reader = program.sole_reader(node.outputs[0]) if len(node.inputs) == 1 else None
        if reader is not None:
            program.plan.fenced.add(reader.name)
            lifter.rename_reader(node.inputs[0], node.name, reader.name)
            program.bypass(node)
    program.tidy()
    lifter.finish()
    _separate_ties(program)
    _restore_biases(program)


def restore_dequantizers(program: Program) -> set[str]:
    """Write as DequantizeLinear the weights that are spelled out for a runtime to fold. Returns their readers."""
    readers: set[str] = set()
    for node in program.nodes("Mul"):
        weight, shift = node.outputs[0], producer(node.inputs[0], "Sub")
        cast = producer((shift or node).inputs[0], "Cast")
        if cast is None or not any(_is_weight_of(reader, weight) for reader in weight.outputs):
            continue
        stored, (scale, back) = _stored(cast.inputs[0]), _unspread(node.inputs[1])
        if stored is None or stored[0].itemsize > 2 or not is_constant(scale) or scale.dtype != np.float32:
            continue
        integers, parameters = stored[0], [scale]
        if back > integers.ndim or scale.values.shape != ((integers.shape[-back],) if back else ()):
            continue
        if shift is not None:
            real, own_back = _unspread(shift.inputs[1])
            widened = producer(real, "Cast")
            zero_point = None if widened is None or own_back != back else value(widened, 0)
            if zero_point is None or (zero_point.dtype, zero_point.shape) != (integers.dtype, scale.values.shape):
                continue
            parameters += widened.inputs if widened else []
        layout = {"axis": integers.ndim - back} if back else {}
        rewrite(node, "DequantizeLinear", [cast.inputs[0], *parameters], **layout)
        readers.update(reader.name for reader in weight.outputs)
    if readers:
        program.tidy()
    return readers


def _is_weight_of(node: Node, tensor: Tensor) -> bool:
    return any(each is tensor and index in ops.op(node).weights for index, each in enumerate(node.inputs))


def _unspread(tensor: Tensor) -> tuple[Tensor, int]:
    """The vector that was reshaped to lie along one axis, and that axis counted back from the end; else 0."""
    reshape = producer(tensor, "Reshape")
    shape = None if reshape is None else value(reshape, 1)
    if reshape is None or shape is None or shape.tolist() != [-1] + [1] * (shape.size - 1):
        return tensor, 0
    return reshape.inputs[0], shape.size


class _Lifter:
    def __init__(self, program: Program) -> None:
        self.program, self.slots = program, program.plan.slots
        self.about = metadata.read(program.header) or metadata.Metadata()
        self.constants: dict[tuple[str, str, int | None, bytes], Tensor] = {}

    def dequantize(self, node: Node) -> None:
        source = node.inputs[0]
        if (dynamic := producer(source, "DynamicQuantizeLinear")) is not None:
            if [t.name for t in node.inputs] == [t.name for t in dynamic.outputs]:
                slot = Slot("", "activation", Format(signed=False, symmetric=False), dynamic=True)
                self.attach(node, dynamic, dynamic.inputs[0], slot)
        elif (stored := _stored(source)) is not None:
            if (quantizer := _quantizer(node, stored[0].dtype, stored[0].shape)) and not self.program.is_output(
                node.outputs[0]
            ):
                real = self.constant(node, quantizer, *stored)
                self.program.redirect(node.outputs[0], real)
                self.program.remove(node)
        elif (gather := producer(source, "Gather")) is not None and not self.pair(node):
            self.lookup(node, gather)
        elif gather is None:
            self.pair(node)

    def slot(self, node: Node, quantizer: Quantizer, storage: np.dtype, cast: bool = False) -> Slot:
        name, format = _scale_name(node), _observed_format(quantizer, ml_dtypes.iinfo(storage).bits, cast)
        # The metadata may narrow what the nodes allow, and is ignored where the nodes contradict it.
        if (said := self.about.formats.get(name)) is not None and _agrees(said, format):
            format = said
        return Slot("", "activation", format, tie=name, fixed=name in self.about.fixed, quantizer=quantizer)

    def constant(
        self, node: Node, quantizer: Quantizer, integers: Array, origin: Tensor, table: Array | None
    ) -> Tensor:
        key = origin.name, _scale_name(node), quantizer.axis, quantizer.zero_point.tobytes()
        if key not in self.constants:
            integers = integers.astype(quantizer.dtype, copy=False)
            quantizer = replace(quantizer, table=table)
            slot = self.slot(node, quantizer, origin.dtype, cast=table is None and origin.dtype != node.inputs[0].dtype)
            low, high = slot.format.levels(quantizer.signed)
            if integers.size and low <= integers.min() and integers.max() <= high:
                quantizer = replace(quantizer, low=low, high=high)
            if _stored(node.inputs[0]):  # the name is free once the node is gone
                self.program.tensor_names.taken.discard(name := node.outputs[0].name)
            else:
                name = origin.name.removesuffix("_q")
            real = self.program.constant(name, quantizer.dequantize(integers))
            slot = replace(slot, tensor=real.name, role="constant", quantizer=quantizer, integers=integers)
            self.slots[real.name], self.constants[key] = slot, real
        return self.constants[key]

    def lookup(self, node: Node, gather: Node) -> None:
        """Rows of an integer table, dequantized after they are gathered."""
        stored = _stored(gather.inputs[0])
        if stored is None or stored[0].ndim != 2 or gather.attrs.get("axis", 0) or len(gather.outputs[0].outputs) != 1:
            return
        quantizer = _quantizer(node, stored[0].dtype, stored[0].shape, rows=gather.inputs[1])
        if quantizer and (quantizer.axis is None or node.attrs.get("axis") == -1):
            node.inputs[0].dtype = stored[0].dtype
            gather.inputs[0] = self.constant(node, quantizer, *stored)
            self.program.absorb(gather, node)

    def pair(self, node: Node) -> bool:
        """QuantizeLinear, perhaps a Clip or a table on its integers, and DequantizeLinear."""
        ends: tuple[float | None, float | None] = None, None
        source, table = node.inputs[0], None
        if (clip := producer(source, "Clip")) is not None and ops.has_constant_bounds(clip):
            source, ends = clip.inputs[0], (scalar(clip, 1), scalar(clip, 2))
        elif (gather := producer(source, "Gather")) is not None:
            cast, entries = producer(gather.inputs[1], "Cast"), value(gather, 0)
            if cast is None or entries is None or entries.shape != (256,):
                return False
            source, table = cast.inputs[0], np.unique(entries)
        first = producer(source, *QUANTIZE)
        if first is None:
            return False
        real, zero_point = first.inputs[0], value(first, 2)
        declared = serialize.element_type(first.attrs.get("output_dtype", 0)) or np.dtype(np.uint8)
        dtype = declared if zero_point is None else zero_point.dtype
        shape = real.shape if is_constant(real) else None
        quantizer, other = _quantizer(node, dtype, shape), _quantizer(first, dtype, shape)
        if quantizer is None or other is None or not quantizer.same_grid(other) or quantizer.axis != other.axis:
            return False
        low, high = (
            int(own if end is None else end) for own, end in zip((quantizer.low, quantizer.high), ends, strict=True)
        )
        slot = self.slot(node, replace(quantizer, low=low, high=high, table=table), dtype)
        if is_constant(real):  # frameworks that train with fake quantization export the float weight
            real, slot = self.program.constant(real.name, real.values), replace(slot, role="constant")
        elif slot.format.storage_bits != 8 and (narrowed := self.real_clip(real, slot)):
            first, slot = narrowed
            real = first.inputs[0]
        self.attach(node, first, real, slot)
        return True

    def real_clip(self, real: Tensor, slot: Slot) -> tuple[Node, Slot] | None:
        """The Clip in front of QuantizeLinear that narrows a type other than 8 bits to the format's width."""
        clip, quantizer = producer(real, "Clip"), slot.quantizer
        if clip is None or quantizer is None or quantizer.axis is not None or real.name in self.slots:
            return None
        said = slot.format  # without metadata, any narrower width may be meant
        others = [
            replace(said, bits=bits, narrow=narrow) for bits in range(2, said.bits + 1) for narrow in (False, True)
        ]
        for format in (said, *others):
            low, high = format.levels(quantizer.signed)
            narrows = (low, high) != (quantizer.low, quantizer.high)
            if narrows and tuple(quantizer.dequantize(np.array([low, high]))) == ops.bounds(clip):
                return clip, replace(slot, format=format, quantizer=replace(quantizer, low=low, high=high))
        return None

    def attach(self, node: Node, first: Node, real: Tensor, slot: Slot) -> None:
        """Give the readers of DequantizeLinear `node` the tensor `real`, which `first` reads, seen through `slot`."""
        earlier = self.slots.get(real.name)
        if earlier is not None and (earlier.seen_by(first.name) or not _same(earlier, slot)):
            # A tensor has one slot, so a second quantizer gets a tensor of its own.
            twin = self.program.add("Identity", [real], f"{real.name}_again", first)
            self.rename_reader(real, first.name, twin.inputs[0].name)
            first.inputs[0] = real = twin
            earlier = None
        output, readers = node.outputs[0], {reader.name for reader in node.outputs[0].outputs}
        slot = earlier or replace(slot, tensor=real.name, readers=frozenset())
        self.slots[real.name] = slot
        if self.program.is_output(output):
            rewrite(node, "Identity", [real])
            readers = {node.name}
        else:
            self.program.remove(node)
            self.program.redirect(output, real)
        slot.readers = frozenset({*(slot.readers or ()), *readers})

    def rename_reader(self, tensor: Tensor, old: str, new: str) -> None:
        slot = self.slots.get(tensor.name)
        if slot is not None and slot.readers is not None and old in slot.readers:
            slot.readers = slot.readers - {old} | {new}

    def finish(self) -> None:
        """Settle what needs the whole graph: who sees each slot, its role, and the names of quantized outputs."""
        tensors, slots = self.program.tensors(), list(self.slots.values())
        self.slots.clear()
        for slot in (slot for slot in slots if slot.tensor in tensors):
            tensor = tensors[slot.tensor]
            readers = [node for node in tensor.outputs if slot.seen_by(node.name)]
            everyone = len(readers) == len(tensor.outputs) and not self.program.is_output(tensor)
            slot.readers = None if everyone else frozenset(node.name for node in readers)
            slot.candidates, slot.axis = (slot.format,), slot.quantizer.axis if slot.quantizer else None
            if slot.role == "constant":
                slot.role = _role(slot, tensor)
            elif everyone:
                for node in readers:
                    named = node.outputs[0]
                    gives_name = (
                        kind(node) == "Identity" and self.program.is_output(named) and named.name not in self.slots
                    )
                    if gives_name and producer(tensor) is not None and self.program.bypass(node):
                        slot.tensor = named.name
                        break
            self.slots[slot.tensor] = slot
        self.program.tidy()
        names = {node.name for node in self.program.nodes()}
        groups = (tuple(name for name in group if name in names) for group in self.about.groups)  # Clips are left out
        self.program.plan.groups = [group for group in groups if len(group) > 1]
        self.program.plan.schedule = self.about.schedule


def _separate_ties(program: Program) -> None:
    """Tensors with one scale are tied only if their whole grids agree: exporters merge equal constants."""
    for tied in program.plan.ties("activation", "constant", "weight", "bias").values():
        leaders: list[Slot] = []
        for slot in sorted(tied, key=lambda slot: slot.role != "activation"):
            alike = (each for each in leaders if each.format == slot.format and _same(each, slot))
            leader = next(alike, None) if slot.role in ("activation", "constant") else None
            slot.tie = None
            if leader is not None:
                leader.tie = slot.tie = leader.tensor
            elif slot.role == "activation":
                leaders.append(slot)


def _restore_biases(program: Program) -> None:
    """After a MatMul with a dynamic input, `emit` subtracts the negated bias."""
    for node in program.nodes("Sub"):
        product, bias = producer(node.inputs[0], "MatMul"), value(node, 1)
        slot = None if product is None else program.plan.slots.get(product.inputs[0].name)
        if slot and slot.dynamic and bias is not None and node.inputs[1].name not in program.plan.slots:
            rewrite(
                node, "Add", [node.inputs[0], program.constant(node.inputs[1].name.removesuffix("_negated"), -bias)]
            )


def _scale_name(node: Node) -> str:
    scale = node.inputs[1]
    return str((scale if is_constant(scale) else scale.inputs[0].inputs[0]).name)


def _role(slot: Slot, tensor: Tensor) -> Role:
    if any(node.inputs[index] is tensor for node in tensor.outputs for index in weight_indices(node)):
        return "weight"
    return "bias" if slot.format.storage_bits == 32 else "constant"


def _stored(tensor: Tensor) -> tuple[Array, Tensor, Array | None] | None:
    """The integers of a constant, perhaps transposed, widened or decoded; their tensor; and the codebook."""
    if is_constant(tensor):
        return (tensor.values, tensor, None) if _is_integer(tensor.dtype) else None
    if (turn := producer(tensor, "Transpose")) is not None and is_constant(source := turn.inputs[0]):
        tensor.dtype, turned = source.dtype, np.ascontiguousarray(source.values.transpose(turn.attrs.get("perm")))
        return (turned, tensor, None) if _is_integer(source.dtype) else None
    if (cast := producer(tensor, "Cast")) is not None and is_constant(source := cast.inputs[0]):
        dtype = serialize.element_type(cast.attrs["to"])
        tensor.dtype = dtype
        return (source.values.astype(dtype), source, None) if _is_integer(source.dtype) and _is_integer(dtype) else None
    if (gather := producer(tensor, "Gather")) is not None and (table := value(gather, 0)) is not None:
        indices = _stored(gather.inputs[1])
        if indices is not None and table.ndim == 1 and _is_integer(table.dtype):
            return table[indices[0].astype(np.int32)], indices[1], np.unique(table)
    return None


def _is_integer(dtype: np.dtype | None) -> bool:
    return dtype is not None and "int" in np.dtype(dtype).name


def _quantizer(
    node: Node, dtype: np.dtype, shape: tuple[int, ...] | None, rows: Tensor | None = None
) -> Quantizer | None:
    """The node's quantizer, if its parameters are constants, or gathered from constants by the indices `rows`."""

    def parameter(index: int) -> Array | None:
        gather = producer(node.inputs[index], "Gather")
        return value(gather, 0) if gather is not None and gather.inputs[1] is rows else value(node, index)

    scale = parameter(1)
    if scale is None or scale.dtype != np.float32 or not _is_integer(dtype):
        return None
    zero_point = parameter(2) if given(node, 2) is not None else np.zeros(scale.shape)
    if zero_point is None:
        return None
    whole, zero_point = ml_dtypes.iinfo(dtype), zero_point.astype(np.int32)
    block_size, axis = node.attrs.get("block_size", 0), node.attrs.get("axis", 1)
    if scale.size == 1 and not block_size:
        scale, zero_point, axis = scale.reshape(()), zero_point.reshape(()), None
    elif shape is not None:
        axis %= len(shape)
    return Quantizer(scale, zero_point, int(whole.min), int(whole.max), whole.min < 0, axis, block_size)


def _observed_format(quantizer: Quantizer, storage_bits: int, cast: bool) -> Format:
    bits = min(storage_bits, (quantizer.high - quantizer.low).bit_length())
    if quantizer.table is not None:
        bits = max(2, (len(quantizer.table) - 1).bit_length())
    granularity: Granularity = "tensor" if quantizer.axis is None else "block" if quantizer.block_size else "channel"
    return Format(
        bits=bits,
        signed=quantizer.signed,
        symmetric=not quantizer.zero_point.any(),
        granularity=granularity,
        block_size=quantizer.block_size,
        table_bits=None if quantizer.table is None else 8,
        storage_bits=storage_bits,
        cast=cast,
    )


def _agrees(said: Format, seen: Format) -> bool:
    return (
        said.storage_bits == seen.storage_bits
        and said.signed in (None, seen.signed)
        and (seen.symmetric or not said.symmetric)
        and (said.granularity == seen.granularity or seen.granularity == "tensor")
        and (said.table_bits is None) == (seen.table_bits is None)
    )


def _same(a: Slot, b: Slot) -> bool:
    if a.quantizer is None or b.quantizer is None:
        return a.dynamic and b.dynamic
    return a.quantizer.same_grid(b.quantizer) and a.quantizer.axis == b.quantizer.axis

"""Writing a Program's plan into its graph, as standard QuantizeLinear and DequantizeLinear nodes.

The forms are the ones that runtimes turn into integer kernels; docs/formats.md lists them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from qcompiler.ir import composites, ops, serialize
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array, Model
from qcompiler.ir.opsets import BASE, opset_for, upgrade
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, kind, position, producer, rewrite
from qcompiler.ir.quantizer import Quantizer
from qcompiler.ir.sharing import SMALL, fingerprint
from qcompiler.qdq import metadata
from qcompiler.qdq.adapting import add_conversions, fill_blocks
from qcompiler.qdq.propagation import repeated
from qcompiler.targets.schema import Target


def emit(program: Program, target: Target | None = None, only: Collection[str] | None = None) -> Model:
    """The QDQ model. With `only`, all other tensors stay in float. `program` is left as it was."""
    copy = serialize.copy(program)
    copy.plan.slots = {name: slot for name, slot in copy.plan.slots.items() if only is None or name in only}
    active = set(copy.plan.slots)
    conversions = add_conversions(copy, target) if target else set()
    parts, plan = composites.lower(copy), copy.plan
    opset = max([target.runtime.min_opset if target else BASE, *(opset_for(s.format) for s in plan.slots.values())])
    if opset > copy.opset:
        copy = serialize.read(upgrade(serialize.write(copy), opset))
        copy.plan = plan
    if target is not None and not target.runtime.partial_blocks:
        fill_blocks(copy)
    slots = list(plan.slots.values())
    about = metadata.read(program.header) or metadata.Metadata()
    name, revision = (target.name, target.version) if target else (about.target, about.target_version)
    about = metadata.Metadata(target=name, target_version=revision, groups=_groups(plan.groups, parts))
    about.schedule = program.plan.schedule
    emitter = _Emitter(copy, parts, about, gathers_integers=target is None or target.runtime.gathers_integers)

    for correction in program.plan.corrections.values():
        if correction.cause in active:
            bias = emitter.tensors[correction.bias]
            bias.values = bias.values + correction.shift.astype(np.float32)
    for node in copy.nodes():
        if node.name in program.plan.fenced:
            emitter.fence(node)
    if target is not None and target.runtime.engine == "onnxruntime":
        emitter.implied = {slot.tensor for slot in slots if _implies_clip(program, slot, emitter.tensors[slot.tensor])}
    for slot in sorted([*slots, *repeated(copy, slots)], key=lambda slot: slot.role != "activation"):
        emitter.slot(slot)
    copy.graph.nodes.sort(key=lambda node: emitter.places[id(node)])
    for node in copy.nodes("Identity"):
        if node.name in conversions:
            copy.bypass(node)
    copy.tidy()
    model = serialize.write(copy)
    metadata.write(model.proto, emitter.about)
    return model


def _groups(groups: list[tuple[str, ...]], parts: dict[str, str]) -> list[tuple[str, ...]]:
    """An op that had to be spelled out still runs as one."""
    spelled: dict[str, list[str]] = {}
    for part, whole in parts.items():
        spelled.setdefault(whole, []).append(part)
    grouped = {name for group in groups for name in group}
    every = [*groups, *((name,) for name in spelled if name not in grouped)]
    return [tuple(part for name in group for part in (*spelled.get(name, ()), name)) for group in every]


class _Emitter:
    def __init__(
        self, program: Program, parts: dict[str, str], about: metadata.Metadata, gathers_integers: bool
    ) -> None:
        self.program, self.parts, self.about, self.gathers_integers = program, parts, about, gathers_integers
        self.tensors = program.tensors()
        # A new node goes beside the one that it serves, so that no float result waits to be quantized.
        self.places = defaultdict(int, {id(node): place for place, node in enumerate(program.nodes())})
        self.shared: dict[str, list[Tensor]] = {}
        self.stored: dict[Hashable, list[Tensor]] = defaultdict(list)
        self.implied: set[str] = set()  # the outputs of Clips that are left out

    def add(self, op: str, inputs: list[Tensor], output: Tensor | str, near: Node, **attributes: Any) -> Tensor:
        """Such nodes are most of the file's text, so they go by their output and have no name of their own."""
        tensor = self.program.add(op, inputs, output, near, **attributes)
        tensor.inputs[0].scope = ""
        self.places[id(tensor.inputs[0])] = self.places[id(near)]
        if op in ("QuantizeLinear", "DequantizeLinear"):
            tensor.inputs[0].name = self.program.node_names.fresh(
                f"{op[0].lower()}{len(self.program.node_names.taken)}"
            )
        return tensor

    def slot(self, slot: Slot) -> None:
        tensor = self.tensors[slot.tensor]
        by_graph: dict[int, list[Node]] = {}  # runtimes fuse a DequantizeLinear only within its own graph
        for node in tensor.outputs:
            if slot.seen_by(self.parts.get(node.name, node.name)):
                by_graph.setdefault(id(node.owner), []).append(node)
        if slot.dynamic:
            for readers in by_graph.values():
                self.dynamic(tensor, readers)
        elif slot.role == "activation":
            self.activation(slot, tensor, list(by_graph.values()))
        else:
            self.constant(slot, tensor, list(by_graph.values()))

    def parameters(self, slot: Slot, dtype: np.dtype[Any]) -> list[Tensor]:
        """The scale and zero point. Tied slots share theirs."""
        quantizer, key = _fitted(slot), slot.tie or slot.tensor
        if key not in self.shared:
            scale = self.program.constant(f"{slot.tensor}_s", quantizer.scale.astype(np.float32))
            self.shared[key] = [scale]
            # Runtimes want zero points even where they are zero, except of blocks and biases, where they only add size.
            if quantizer.zero_point.any() or not (quantizer.block_size or dtype == np.int32):
                self.shared[key].append(self.program.constant(f"{slot.tensor}_z", quantizer.zero_point.astype(dtype)))
            if slot.role != "bias":
                self.about.formats[scale.name] = slot.format
            if slot.fixed and slot.role != "bias":
                self.about.fixed.append(scale.name)
        return self.shared[key]

    def activation(self, slot: Slot, tensor: Tensor, groups: list[list[Node]]) -> None:
        quantizer, maker, name = _fitted(slot), producer(tensor), slot.tensor
        parameters = self.parameters(slot, _container(quantizer, slot.format.storage_bits))
        layout = _layout(quantizer)
        source, is_output = tensor, slot.readers is None and maker is not None and self.program.is_output(tensor)
        if is_output and maker is not None:
            source, _ = self.program.detach_output(maker, f"{name}_float", position(maker.outputs, tensor))
        if maker is not None and name in self.implied:
            source = maker.inputs[0]
        integers = None if maker is None else self.quantize(slot, source, parameters, maker)
        if is_output:
            self.add("DequantizeLinear", [integers, *parameters], tensor, maker, **layout)
        for readers in groups:
            own = self.quantize(slot, source, parameters, readers[0]) if integers is None else integers
            real = self.add("DequantizeLinear", [own, *parameters], f"{name}_dq", readers[0], **layout)
            self.program.redirect(tensor, real, readers)

    def quantize(self, slot: Slot, source: Tensor, parameters: list[Tensor], near: Node) -> Tensor:
        quantizer, name = _fitted(slot), slot.tensor
        dtype = _container(quantizer, slot.format.storage_bits)
        whole = ml_dtypes.iinfo(dtype)
        ends = np.array([quantizer.low, quantizer.high])
        narrowed = (quantizer.low, quantizer.high) != (whole.min, whole.max) and quantizer.table is None
        if narrowed and whole.bits != 8:  # runtimes have integer Clip for 8 bits only
            limits = [self.program.constant(f"{name}_limit", end) for end in quantizer.dequantize(ends)]
            source = self.add("Clip", [source, *limits], f"{name}_clipped", near)
        integers = self.add("QuantizeLinear", [source, *parameters], f"{name}_q", near, **_layout(quantizer))
        if narrowed and whole.bits == 8:
            limits = [self.program.constant(f"{name}_limit", end) for end in ends.astype(dtype)]
            integers = self.add("Clip", [integers, *limits], f"{name}_clipped", near)
        if quantizer.table is not None:  # negative integers index from the end
            every = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
            nearest = self.program.constant(f"{name}_table", quantizer.snap(every, np.zeros(())).astype(dtype))
            index = self.add("Cast", [integers], f"{name}_index", near, to=TensorProto.INT32)
            integers = self.add("Gather", [nearest, index], f"{name}_entry", near)
        return integers

    def dynamic(self, tensor: Tensor, readers: list[Node]) -> None:
        integers = self.add("DynamicQuantizeLinear", [tensor], f"{tensor.name}_q", readers[0])
        integers.inputs[0].outputs.extend([self.program.variable(f"{tensor.name}_{part}") for part in "sz"])
        real = self.add("DequantizeLinear", list(integers.inputs[0].outputs), f"{tensor.name}_dq", readers[0])
        self.program.redirect(tensor, real, readers)
        for layer in (Layer.of(self.program, node) for node in readers):
            # A runtime would merge MatMul and Add into a Gemm, which has no kernel for a scale that changes.
            if layer and (add := layer.bias_add) is not None and (bias := layer.bias) is not None:
                negated = self.program.constant(f"{bias.name}_negated", -bias.values)
                rewrite(add, "Sub", [layer.node.outputs[0], negated])

    def constant(self, slot: Slot, tensor: Tensor, groups: list[list[Node]]) -> None:
        quantizer, format, name = _fitted(slot), slot.format, slot.tensor
        integers = quantizer.quantize(tensor.values) if slot.integers is None else slot.integers
        packed = _container(quantizer, format.storage_bits)
        stored_type = packed if quantizer.table is None else np.dtype(_TYPES[format.storage_bits][False])
        stored = integers if quantizer.table is None else np.searchsorted(quantizer.table, integers)
        read_type = quantizer.dtype if format.cast or quantizer.table is not None else packed
        may_turn = format.storage_bits == 8 or (format.storage_bits == 4 and read_type == packed)
        initializer, turned = self.initializer(f"{name}_q", stored.astype(stored_type, copy=False), may_turn)
        if sum(map(len, groups)) == len(tensor.outputs):  # the name goes to what the readers now read
            self.program.tensor_names.taken.discard(name)
        for readers in groups:
            near = self.site(readers)
            source = self.add("Transpose", [initializer], f"{name}_turned", near) if turned else initializer
            if quantizer.table is not None:
                table = self.program.constant(f"{name}_table", quantizer.table.astype(read_type))
                index = self.add("Cast", [source], f"{name}_index", near, to=TensorProto.INT32)
                source = self.add("Gather", [table, index], f"{name}_entry", near)
            elif read_type != packed:
                source = self.add("Cast", [source], f"{name}_wide", near, to=helper.np_dtype_to_tensor_dtype(read_type))
            parameters = self.parameters(slot, read_type)
            early = read_type.kind in "iu" and slot.role == "weight" and quantizer.axis in (None, 1)
            for node in [node for node in readers if early and self.gathers_integers and kind(node) == "Gather"]:
                self.lookup(node, source, parameters, quantizer)
            rest = [node for node in readers if any(operand is tensor for operand in node.inputs)]
            folds = slot.role == "weight" and not quantizer.block_size
            if folded := [node for node in rest if folds and node.name in self.program.plan.folded]:
                self.program.redirect(tensor, self.foldable(slot, source, parameters, tensor.values.ndim, near), folded)
            if rest := [node for node in rest if node not in folded]:
                real = self.add("DequantizeLinear", [source, *parameters], name, near, **_layout(quantizer))
                self.program.redirect(tensor, real, rest)

    def foldable(self, slot: Slot, integers: Tensor, parameters: list[Tensor], rank: int, near: Node) -> Tensor:
        """DequantizeLinear spelled out. A runtime folds these ops at load, but keeps that one for integer kernels."""
        quantizer, name = _fitted(slot), slot.tensor

        def as_float(tensor: Tensor) -> Tensor:
            return self.add("Cast", [tensor], f"{tensor.name}_real", near, to=TensorProto.FLOAT)

        def spread(tensor: Tensor) -> Tensor:
            if quantizer.axis is None:
                return tensor
            shape = np.array([-1] + [1] * (rank - 1 - quantizer.axis % rank), np.int64)
            return self.add("Reshape", [tensor, self.program.constant(f"{name}_shape", shape)], f"{name}_along", near)

        steps = as_float(integers)
        if quantizer.zero_point.any():
            steps = self.add("Sub", [steps, spread(as_float(parameters[1]))], f"{name}_steps", near)
        return self.add("Mul", [steps, spread(parameters[0])], name, near)

    def initializer(self, name: str, integers: Array, may_turn: bool) -> tuple[Tensor, bool]:
        """The constant that holds them, and whether as their transpose. Tied weights have one."""
        if integers.size <= SMALL or integers.dtype.itemsize > 1:
            return self.program.constant(name, integers), False
        known = self.stored[fingerprint(integers)]
        for earlier in known:
            if np.array_equal(earlier.values, integers):
                return earlier, False
        for earlier in self.stored[fingerprint(integers.T)] if integers.ndim == 2 and may_turn else ():
            if np.array_equal(earlier.values, integers.T):
                return earlier, True
        known.append(self.program.constant(name, integers))
        return known[-1], False

    def site(self, readers: list[Node]) -> Node:
        """The node beside which a constant is dequantized.

        ONNX Runtime fails to load a subgraph that multiplies floats by an outer weight that it dequantizes itself.
        """
        products = [node for node in readers if kind(node) in ("MatMul", "Gemm")]
        floats = any(producer(node.inputs[0], "DequantizeLinear") is None for node in products)
        return self.program.graph.nodes[0] if floats and readers[0].owner is not self.program.graph else readers[0]

    def lookup(self, gather: Node, table: Tensor, parameters: list[Tensor], quantizer: Quantizer) -> None:
        """Dequantize the rows that are looked up, not the whole table on every run."""
        gather.inputs[0] = table
        rows, output = self.program.detach_output(gather, f"{gather.outputs[0].name}_q")
        if quantizer.block_size:
            indices = gather.inputs[1]
            parameters = [self.add("Gather", [each, indices], f"{each.name}_rows", gather) for each in parameters]
        layout = {**_layout(quantizer), **({} if quantizer.axis is None else {"axis": -1})}
        self.add("DequantizeLinear", [rows, *parameters], output, gather, **layout)

    def fence(self, node: Node) -> None:
        """A Sum of one tensor changes nothing, but hides from the runtime that a float layer's input is quantized."""
        node.inputs[0] = self.add("Sum", [node.inputs[0]], f"{node.inputs[0].name}_fenced", node)
        self.parts[node.inputs[0].inputs[0].name] = node.name


_TYPES: dict[int, tuple[Any, Any]] = {
    2: (ml_dtypes.uint2, ml_dtypes.int2),
    4: (ml_dtypes.uint4, ml_dtypes.int4),
    8: (np.uint8, np.int8),
    16: (np.uint16, np.int16),
    32: (np.uint32, np.int32),
}


def _implies_clip(program: Program, slot: Slot, tensor: Tensor) -> bool:
    """ONNX Runtime drops a Clip only if all of the 8-bit type lies within it. A narrower grid has its own Clip."""
    clip, quantizer = producer(tensor, "Clip"), slot.quantizer
    if clip is None or quantizer is None or slot.readers is not None or slot.format.value_bits >= 8:
        return False
    (low, high), ends = ops.bounds(clip), quantizer.dequantize(np.array([quantizer.low, quantizer.high]))
    inside = ops.has_constant_bounds(clip) and low <= ends[0] and ends[1] <= high
    return bool(inside) and clip.inputs[0].name not in program.plan.slots


def _container(quantizer: Quantizer, bits: int) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(_TYPES[bits][quantizer.signed])
    return dtype


def _layout(quantizer: Quantizer) -> dict[str, int]:
    if quantizer.axis is None:
        return {}
    return {"axis": quantizer.axis, **({"block_size": quantizer.block_size} if quantizer.block_size else {})}


def _fitted(slot: Slot) -> Quantizer:
    if slot.quantizer is None:
        raise ValueError(f"'{slot.tensor}' has no quantizer yet: the pipeline must fit ranges before it emits")
    return slot.quantizer


def stored_values(slot: Slot, values: Array) -> Array:
    """The reals that the file will hold for a constant."""
    quantizer = _fitted(slot)
    return quantizer.fake(values) if slot.integers is None else quantizer.dequantize(slot.integers)

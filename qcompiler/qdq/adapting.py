"""Edits on the way out, for runtimes that take a plan's quantizers only in certain forms.

They change no value by more than a step of a 16-bit grid, so passes need not know of them.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.layers import slot_seen, weight_indices
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, kind, position
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.quantizers.grids import within
from qcompiler.targets.matching import Kernel, Matcher, dictated, outgrows
from qcompiler.targets.schema import Target


def add_conversions(program: Program, target: Target) -> set[str]:
    """Add second quantizers. A tensor has one slot, so each stands behind an Identity: those are returned by name."""
    before = {node.name for node in program.nodes()}
    if not target.runtime.clamps_in_kernels:
        for kernel in Matcher(target).kernels(program, cuts=program.plan.slots)[0]:
            _part_from_clamp(program, kernel)
    if not target.runtime.mixed_widths:
        for kernel in Matcher(target).kernels(program, cuts=program.plan.slots)[0]:
            _to_one_width(program, kernel)
    if not target.runtime.gathers_integers:
        for gather in program.nodes("Gather"):
            _repeat_table_grid(program, gather)
    added = {node.name for node in program.nodes()} - before
    _tidy(program)
    return added


def _part_from_clamp(program: Program, kernel: Kernel) -> None:
    """Rounding to the same grid before a clamp too changes nothing, and makes two integer kernels of one in float."""
    clamp, slots = kernel.nodes[-1], program.plan.slots
    is_whole = len(kernel.nodes) > 1 and not kernel.joints
    if is_whole and (slot := slots.get(clamp.outputs[0].name)) and outgrows(slot, clamp):
        inner = clamp.inputs[0].name
        slots[inner] = replace(slot, tensor=inner, readers=None, tie=slot.tie or slot.tensor)
        groups = (tuple(name for name in group if name != clamp.name) for group in program.plan.groups)
        program.plan.groups = [group for group in groups if len(group) > 1]


def _to_one_width(program: Program, kernel: Kernel) -> None:
    """A kernel with operands of two widths runs at the wider, and the narrower are converted on either side of it."""
    slots = program.plan.slots
    read = [(node, t, slot_seen(program, node, t)) for node, t in (*kernel.inputs, *kernel.constants(program))]
    written = [(t, slot) for t in kernel.outputs if (slot := slots.get(t.name)) and _seen_by_all(program, t, slot)]
    found = [slot for *_, slot in (*read, *written) if slot is not None and _is_plain(slot)]
    if kernel.treatment is None or not kernel.inputs or not written or len(found) < len(read) + len(written):
        return
    format = max((slot for slot in found if slot.role == "activation"), key=_width).format
    for node, tensor, slot in read:
        if slot and _width(slot) < format.storage_bits and any(each is tensor for each in node.inputs):
            # A layer's bias is held at the scale of its input, which must then stay.
            quantizer = _widened(slot, format, finer=not weight_indices(kernel.head))
            wide = _read_again(program, node, tensor, slot)
            slots[wide.name] = Slot(wide.name, slot.role, format, quantizer=quantizer)
    for tensor, slot in written:
        if _width(slot) < format.storage_bits:
            last, (low, high) = kernel.nodes[-1], ops.bounds(kernel.nodes[-1])
            fixed, own = dictated([kernel], format), _widened(slot, format, finer=True)
            quantizer = fixed or (within(own, low, high) if kind(last) == "Clip" and not format.symmetric else own)
            wide = _write_earlier(program, last, tensor, "wide")
            slots[wide.name] = Slot(wide.name, "activation", format, fixed=fixed is not None, quantizer=quantizer)


def _width(slot: Slot) -> int:
    return slot.format.storage_bits


def _is_plain(slot: Slot) -> bool:
    return slot.quantizer is not None and slot.quantizer.axis is None and slot.quantizer.table is None


def _seen_by_all(program: Program, tensor: Tensor, slot: Slot) -> bool:
    return slot.readers is None or (not program.is_output(tensor) and all(slot.seen_by(n.name) for n in tensor.outputs))


def _widened(slot: Slot, format: Format, finer: bool) -> Quantizer:
    """A grid of the wider format that holds every point of the slot's; if `finer`, with as many between as fit."""
    narrow, signed = slot.quantizer, format.signed is not False
    assert narrow is not None
    low, high = format.levels(signed)
    under, over = int(narrow.zero_point) - narrow.low, narrow.high - int(narrow.zero_point)
    most = high // max(under, over) if format.symmetric else (high - low) // (under + over)
    factor = most if finer else 1
    zero_point = 0 if format.symmetric else low + under * factor
    return Quantizer(np.asarray(narrow.scale / np.float32(factor)), np.array(zero_point), low, high, signed)


def _read_again(program: Program, node: Node, tensor: Tensor, slot: Slot) -> Tensor:
    """A tensor that `node` reads in place of `tensor`, with the values that it saw."""
    if slot.role == "activation":
        copy = program.add("Identity", [tensor], f"{tensor.name}_wide", node)
        if slot.readers is not None and slot.tensor == tensor.name:
            slot.readers |= {copy.inputs[0].name}
    else:
        assert slot.quantizer is not None
        integers = slot.quantizer.quantize(tensor.values) if slot.integers is None else slot.integers
        copy = program.constant(f"{tensor.name}_wide", slot.quantizer.dequantize(integers))
    program.redirect(tensor, copy, [node])
    return copy


def _write_earlier(program: Program, node: Node, tensor: Tensor, suffix: str) -> Tensor:
    """A tensor that `node` writes in place of `tensor`, which follows from it."""
    earlier, _ = program.detach_output(node, f"{tensor.name}_{suffix}", position(node.outputs, tensor))
    program.add("Identity", [earlier], tensor, node)
    return earlier


def _repeat_table_grid(program: Program, gather: Node) -> None:
    """Between two quantizers of the table's grid, a Gather of floats is one of integers."""
    slots, rows = program.plan.slots, gather.outputs[0]
    table, own = slots.get(gather.inputs[0].name), slots.get(rows.name)
    if table is None or table.role != "weight" or not table.seen_by(gather.name) or not _is_plain(table):
        return
    assert table.quantizer is not None
    if not (own and own.quantizer and own.quantizer.same_grid(table.quantizer) and _seen_by_all(program, rows, own)):
        name = _write_earlier(program, gather, rows, "rows").name
        slots[name] = Slot(name, "activation", table.format, quantizer=table.quantizer)


def fill_blocks(program: Program) -> None:
    """Lengthen each weight to whole blocks with zeros, and its inputs to match. It needs opset 18, as blocks have."""
    tensors = program.tensors()
    for slot in program.plan.of("weight"):
        quantizer, weight = slot.quantizer, tensors[slot.tensor]
        if quantizer is None or quantizer.axis is None or not quantizer.block_size:
            continue
        readers = [node for node in weight.outputs if slot.seen_by(node.name)]
        missing = -weight.shape[quantizer.axis] % quantizer.block_size
        if not missing or any(kind(node) not in ("Gemm", "MatMul") for node in readers):
            continue
        widths = [(0, missing * (axis == quantizer.axis)) for axis in range(weight.values.ndim)]
        longer = program.constant(f"{weight.name}_filled", np.pad(weight.values, widths))
        program.redirect(weight, longer, readers)
        integers = None if slot.integers is None else np.pad(slot.integers, widths)
        del program.plan.slots[slot.tensor]
        program.plan.slots[longer.name] = replace(slot, tensor=longer.name, integers=integers)
        for node in readers:
            x, axis = node.inputs[0], 0 if node.attrs.get("transA", 0) else -1
            given = {"pads": np.array([0, missing]), "zero": np.float32(0), "axis": np.array([axis])}
            operands = [program.constant(f"{x.name}_{name}", np.asarray(each)) for name, each in given.items()]
            node.inputs[0] = program.add("Pad", [x, *operands], f"{x.name}_filled", node)
    _tidy(program)


def _tidy(program: Program) -> None:
    program.tidy()
    tensors = program.tensors()
    program.plan.slots = {name: slot for name, slot in program.plan.slots.items() if name in tensors}

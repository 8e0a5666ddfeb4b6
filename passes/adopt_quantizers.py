"""Keeping the quantizers that a model came with."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qcompiler.ir.layers import weight_axes
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, is_constant, kind, producer, rewrite, value
from qcompiler.ir.serialize import infer_types
from qcompiler.job.context import Context, Pass
from qcompiler.log import listing
from qcompiler.qdq.lift import DEQUANTIZE, QUANTIZE, lift_nodes
from qcompiler.targets.format_rules import misfit


@dataclass(frozen=True)
class AdoptQuantizers(Pass):
    """Move existing Q/DQ nodes into the plan, fixed as they are.

    It comes after the passes that rewrite weights: as nodes, the quantizers are opaque to those, and so safe.
    """

    runs_as = "once"
    needed_as = "required"

    def run(self, program: Program, context: Context) -> None:
        if not any(program.nodes(*DEQUANTIZE)):
            return
        for node in program.nodes("Transpose", "Reshape"):
            if _move_into_constant(program, node):
                context.log.changed(node.name, "folded into the quantized constant before it")
        program.tidy()
        program.plan.slots.clear()
        lift_nodes(program)
        infer_types(program)
        if moved := [slot.tensor for slot in program.plan.of("weight") if _store_unsigned(program, context, slot)]:
            context.log.note(
                f"The target's kernels do not take the integers of {listing(moved)} as int8, so the same values are "
                "stored as uint8, which may run slower."
            )
        program.plan.adopted = {name: replace(slot, fixed=True) for name, slot in program.plan.slots.items()}
        if program.plan.adopted:
            context.log.note(f"The model came with {len(program.plan.adopted)} quantizers, which are kept as they are.")


def _store_unsigned(program: Program, context: Context, slot: Slot) -> bool:
    """Add 128 to a weight's integers and zero points, if it fits the target's formats only so."""
    weight, signed = program.tensors()[slot.tensor], slot.quantizer
    if signed is None or not signed.signed or signed.table is not None or slot.format.storage_bits != 8:
        return False
    integers = signed.quantize(weight.values) if slot.integers is None else slot.integers
    low, high, shifted = signed.low + 128, signed.high + 128, (integers.astype(np.int16) + 128).astype(np.uint8)
    quantizer = replace(signed, zero_point=signed.zero_point + 128, low=low, high=high, signed=False)
    format = replace(slot.format, signed=False, symmetric=False, narrow=False, limit=None)
    moved = replace(slot, format=format, quantizer=quantizer, integers=shifted)

    def needs_it(node: Node) -> bool:
        if (treatment := context.matcher.treatment(node)) is None or not treatment.weights:
            return False
        names, axes = (treatment.weights, treatment.adopted_weights), weight_axes(node, weight.values)
        usual, more = ([context.target.formats[name] for name in each] for each in names)
        return bool(misfit(slot, usual, integers, axes)) and not misfit(moved, more, moved.integers, axes)

    if not any(map(needs_it, weight.outputs)):
        return False
    program.plan.slots[slot.tensor] = replace(moved, candidates=(format,))
    return True


def _move_into_constant(program: Program, node: Node) -> bool:
    """Rearrange a weight before its quantizers, not after, so that its layer reads it directly."""
    last = producer(node.inputs[0], *DEQUANTIZE)
    if last is None or last.attrs.get("block_size") or (scale := value(last, 1)) is None:
        return False
    first = producer(last.inputs[0], *QUANTIZE)
    chain = [last] if first is None else [first, last]
    if not is_constant(stored := chain[0].inputs[0]):
        return False
    if kind(node) == "Transpose":
        order = list(node.attrs.get("perm", range(stored.values.ndim - 1, -1, -1)))
        values = stored.values.transpose(order)
    elif (shape := value(node, 1)) is not None and shape.all() and scale.size == 1:
        order, values = [], stored.values.reshape(shape)
    else:
        return False
    moved = program.constant(stored.name, np.ascontiguousarray(values))
    for old in chain:
        axis = {"axis": order.index(old.attrs.get("axis", 1) % len(order))} if scale.size > 1 else {}
        moved = program.add(old.op, [moved, *old.inputs[1:]], old.outputs[0].name, node, **{**old.attrs, **axis})
        moved.inputs[0].domain = old.domain
    rewrite(node, "Identity", [moved])
    program.bypass(node)
    return True

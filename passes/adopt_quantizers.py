"""Keeping the quantizers that a model came with."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qcompiler.ir.program import Node, Program, is_constant, kind, producer, rewrite, value
from qcompiler.ir.serialize import infer_types
from qcompiler.job.context import Context, Pass
from qcompiler.qdq.lift import DEQUANTIZE, QUANTIZE, lift_nodes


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
        program.plan.adopted = {name: replace(slot, fixed=True) for name, slot in program.plan.slots.items()}
        if program.plan.adopted:
            context.log.note(f"The model came with {len(program.plan.adopted)} quantizers, which are kept as they are.")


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

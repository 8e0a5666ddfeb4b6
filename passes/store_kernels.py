"""A kernel that is scaled at run time is no weight of its layer, but takes as much of the file."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.exact import exact_nodes
from qcompiler.ir.kernels import kernel_sources
from qcompiler.ir.plan import Choice, Slot
from qcompiler.ir.program import Program, kind
from qcompiler.job.context import Context, Pass
from qcompiler.quantizers.weights import fit_constant


@dataclass(frozen=True)
class StoreKernels(Pass):
    """Store as 8-bit integers the constant that a layer's kernel is computed from. It is dequantized before use."""

    runs_as = "fit"

    def run(self, program: Program, context: Context) -> None:
        plan, target = program.plan, context.target
        offered = (f for each in context.matcher.treatments.values() for f in target.offered(each.weights))
        formats = [each for each in offered if each.bits == 8 and not each.table_bits and not each.block_size]
        found = [(layer, *pair) for layer in program.nodes() for pair in kernel_sources(layer)]
        if not (found and formats and target.runtime.float_fallback):
            return
        format, exact = max(formats, key=lambda each: each.levels(True)[1]), exact_nodes(program)
        for layer, node, kernel in found:
            choice = context.config.choice()
            for each in (node, layer):
                choice = choice.then(plan.choices.get(each.name, Choice()))
            choice = choice.then(plan.repairs.get(kernel.name, Choice()))
            if choice.weight_bits == "float" or node.name in exact or not np.isfinite(kernel.values).all():
                continue
            if (slot := plan.slots.get(kernel.name)) is None:
                axes = [axis for axis, size in enumerate(kernel.shape) if size > 1]
                slot = plan.slots[kernel.name] = Slot(kernel.name, "constant", format, (format,), frozenset())
                slot.quantizer = fit_constant(kernel.values, format, axes[-(kind(layer) != "Conv")], slot.search)
                slot.axis = slot.quantizer.axis
            if slot.readers is not None and slot.tie is None:
                slot.readers |= {node.name}

"""Keras's Normalization, and many exports, divide each channel by a constant. Integer runtimes have no Div."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.program import Program, rewrite, value
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class InvertDivisors(Pass):
    """Turn each Div by several constants into a Mul by their reciprocals. A single one needs no kernel at all."""

    runs_as = "rewrite"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        for node in program.nodes("Div"):
            divisor = value(node, 1)
            if divisor is None or divisor.dtype != np.float32 or divisor.size == 1:
                continue
            if not (np.abs(divisor) >= np.finfo(np.float32).tiny).all():
                context.log.declined(node.name, "a divisor has no finite reciprocal")
                continue
            rewrite(node, "Mul", [node.inputs[0], program.constant(f"{node.inputs[1].name}_inverse", 1 / divisor)])
            context.log.changed(node.name, "is now a Mul")

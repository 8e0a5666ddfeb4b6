"""Exporters, and the folding of a Transpose for each use, leave one weight under several names."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.ir.layers import weight_indices
from qcompiler.ir.program import Program
from qcompiler.ir.sharing import equal_groups
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class MergeWeights(Pass):
    """Give layers whose weights are equal the same one."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        weights = {w.name: w for node in program.nodes() for w in (node.inputs[at] for at in weight_indices(node))}
        for first, *others in equal_groups((weight, weight.values) for weight in weights.values()):
            for other in others:
                program.redirect(other, first)
                context.log.changed(other.name, f"merged with '{first.name}', which it equals")

"""Stopping, before calibration, at a model that the target cannot run."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from qcompiler.errors import ModelError
from qcompiler.ir.program import Program, kind
from qcompiler.job.context import Context, Pass
from qcompiler.log import listing
from qcompiler.targets.conformance import refusals


@dataclass(frozen=True)
class RefuseOps(Pass):
    """List every op that the target refuses or lacks. It runs after the rewrites, which may have removed some."""

    runs_as = "once"
    needed_as = "required"

    def run(self, program: Program, context: Context) -> None:
        name, most = context.target.name, context.target.runtime.max_opset
        if most is not None and program.opset > most:
            raise ModelError(
                f"the model has opset {program.opset}, and target '{name}' loads {most} at most. "
                f"Export it at opset {most}."
            )
        refused = {each.node: each for each in refusals(program, context.matcher)}
        floats = [each for each in refused.values() if each.rule == "needs_float"]
        if floats and len(floats) == len(refused):
            raise ModelError(
                f"target '{name}' cannot run {listing([each.node for each in floats])}: {floats[0].message}. "
                "Export the model with fixed sizes and no mask, or choose a target that has floats."
            )
        by_op = defaultdict(list)
        for node in program.nodes():
            if node.name in refused:
                by_op[kind(node)].append(node.name)
        if by_op:
            found = "; ".join(f"{op} ({listing(names)})" for op, names in by_op.items())
            raise ModelError(
                f"target '{name}' cannot run these ops: {found}. "
                "Export the model without them, or choose another target."
            )

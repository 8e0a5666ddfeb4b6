"""A value that goes through a Concat is rounded twice, unless both sides have one grid."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class ShareConcatRanges(Pass):
    """Tie to a Concat's output the inputs that nothing else reads, and so have no use for a finer grid."""

    runs_as = "fit"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        slots = program.plan.slots
        for node in reversed(list(program.nodes("Concat"))):  # outer joins first, so that inner ones take their tie
            joined = slots.get(node.outputs[0].name)
            if joined is None or joined.fixed or joined.dynamic:
                continue
            for part in node.inputs:
                slot = slots.get(part.name)
                if slot and slot.tie is None and program.sole_reader(part) is node and _alike(slot, joined):
                    slot.tie = joined.tie = joined.tie or joined.tensor
                    slot.quantizer = joined.quantizer = None
                    context.log.changed(part.name, f"shares the range of '{joined.tensor}'")


def _alike(slot: Slot, joined: Slot) -> bool:
    same = all(getattr(slot, key) == getattr(joined, key) for key in ("role", "format", "search", "bounds"))
    return same and not slot.fixed and not slot.dynamic

"""The pass that makes the plan's slots. The work is in `fitting/placement.py`."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.fitting.placement import place
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class Place(Pass):
    """Fuse by the target's patterns, and fill the plan with a slot for each tensor to quantize.

    It can run again after a choice has changed: weights whose slot comes out the same keep their rounding.
    """

    runs_as = "place"
    needed_as = "foundation"

    def run(self, program: Program, context: Context) -> None:
        place(program, context)

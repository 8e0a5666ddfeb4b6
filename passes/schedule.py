"""Ordering the ops so that the activations that are live at once take the least memory."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.errors import ModelError
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.job.counting import ledger_of, reordered


@dataclass(frozen=True)
class Schedule(Pass):
    """Put the nodes in the order with the least peak memory, and record it with its cuts."""

    runs_as = "once"
    needed_as = "search"

    def run(self, program: Program, context: Context) -> None:
        program.plan.schedule = None
        if context.decoder is not None and not context.config.shape:  # its memory goes by the length of the cache
            return
        try:
            ledger = reordered(program, context, ledger_of(program, context))
        except ModelError as error:
            if context.config.searches or context.config.shape:
                raise
            context.log.declined(program.graph.name, str(error))
            return
        program.plan.schedule, context.log.usage = ledger.timeline(), ledger.count()

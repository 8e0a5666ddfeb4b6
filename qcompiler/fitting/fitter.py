"""Choices go in and a fitted program comes out, by the pipeline's own passes: what is measured is what is written."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from qcompiler.ir import serialize
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.log import Log
from qcompiler.progress import silent


class Fitter:
    """Serves a pass that changes the choices in a plan, with the passes before and after it in the pipeline."""

    def __init__(self, context: Context, caller: Pass) -> None:
        steps = context.pipeline
        at = next(index for index, step in enumerate(steps) if step is caller)
        start = max(index for index in range(at) if steps[index].runs_as == "place")
        self.earlier = [step for step in steps[start:at] if step.runs_as != "once"]
        self.later = [step for step in steps[at + 1 :] if step.runs_as in ("fit", "finish")]
        self.context = context
        # What is only tried stays off the record, and is held to no floor or time limit by the passes themselves.
        unbound = context.config.model_copy(update={"min_sqnr": None, "max_drop": None, "time_limit": None})
        self.aside = replace(context, config=unbound, log=Log(context.log.stage), progress=silent)

    def catch_up(self, program: Program, on_record: bool = True) -> None:
        """Place the program again, and bring it as far as the caller."""
        _run(self.earlier, program, self.context if on_record else self.aside)

    def sketch(self, program: Program) -> None:
        """Take it on from there with the quick passes, whose results are alike whenever they run."""
        _run((step for step in self.later if step.runs_as == "fit"), program, self.aside)

    def finished(self, program: Program, on_record: bool = False) -> Program:
        """A copy, as it would be handed over."""
        copy = serialize.copy(program)
        _run(self.later, copy, replace(self.aside, log=self.context.log) if on_record else self.aside)
        return copy

    @property
    def finishes(self) -> bool:
        return any(step.runs_as == "finish" for step in self.later)


def _run(steps: Iterable[Pass], program: Program, context: Context) -> None:
    for step in steps:
        step.run(program, context)

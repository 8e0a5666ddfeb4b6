"""Running a list of passes. It knows a pass only by the role that the pass declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qcompiler.fitting.invariants import check_program, run_foreign
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.job.job import Job
from qcompiler.qdq.emit import emit
from qcompiler.qdq.saving import save


def run(
    passes: Sequence[Pass], program: Program, job: Job, after: Callable[[str, Program], None] | None = None
) -> Context:
    """`after` is shown each pass's name, and the program as it left it. Returns the context that they ran in."""
    context = Context.of(job, passes)
    for number, step in enumerate(passes, 1):
        with context.stage(step.name):
            if step.runs_as == "foreign":
                run_foreign(step, program, context, placed=any(each.runs_as == "place" for each in passes[:number]))
            elif not (step.runs_as == "finish" and program.plan.finished):
                step.run(program, context)
            program.tidy()
            if context.config.debug:
                check_program(program, context)
        if after is not None:
            after(step.name, program)
        if (folder := context.config.dump) is not None:
            save(snapshot(program, context), folder / f"{number:02}_{step.name}.onnx", context.inputs)
    return context


def snapshot(program: Program, job: Job) -> Model:
    """The QDQ model if every slot has its quantizer by now, else the float one."""
    slots = program.plan.slots.values()
    fitted = slots and all(slot.quantizer is not None or slot.dynamic for slot in slots)
    return emit(program, job.target) if fitted else serialize.write(program)

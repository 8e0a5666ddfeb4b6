"""`--effort max`: gradient descent on integers, scales and biases, towards the float model's outputs."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from qcompiler import extras
from qcompiler.data import Dataset
from qcompiler.distributed.ranks import Ranks
from qcompiler.errors import ConfigError, ModelError
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.job.job import Job
from qcompiler.job.refining import checkpoint_of
from qcompiler.measure.errors import decibels

if TYPE_CHECKING:
    from qcompiler.distributed.devices import World
    from qcompiler.training.loop import Standing
    from qcompiler.training.refinement.distillation import Distillation
    from qcompiler.training.refinement.judge import Cost

_EPOCHS, _MOST_EPOCHS = 20, 500  # without a time limit, and with one
# What follows the last step: judging, emitting and verifying. In units of one judgement, and in seconds besides.
_ENDING, _ENDING_SECONDS = 4.0, 2.5
_KEPT = "so the model is as the closed form left it"
_FIGURES = {"held-out SQNR, dB": lambda cost: decibels(cost[1])}


@dataclass(frozen=True)
class Refine(Pass):
    """Distil the float model into the quantized one, and keep the result if it is better on held-out samples."""

    runs_as = "once"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        if context.config.effort != "max":  # which also keeps samples out of calibration, to judge by
            raise ConfigError("the pass 'refine' runs with effort = \"max\" only.")
        extras.require("torch", "--effort max")
        if program.plan.slots:
            checkpoint = checkpoint_of(context.files, context.config.refinement.checkpoint)
            context.crew.together(context, _take_part, program, checkpoint)


def _take_part(context: Job, ranks: Ranks, program: Program, checkpoint: Path | None) -> None:
    from qcompiler.distributed.devices import world_of

    with world_of(ranks, context.config.device) as world:
        _refine(program, context, world, checkpoint)


def _refine(program: Program, context: Job, world: World, checkpoint: Path | None) -> None:
    from qcompiler.training.checkpoint import Checkpoint, data_of
    from qcompiler.training.loop import Loop
    from qcompiler.training.refinement.distillation import identity
    from qcompiler.training.refinement.judge import Judge

    config, samples = context.config, context.reference.samples
    cost_of = Judge(program, context)
    began, before = time.monotonic(), cost_of(program.plan)
    ending = _ENDING * (time.monotonic() - began) + _ENDING_SECONDS

    def seconds_left() -> float | None:
        limit = config.time_limit
        return world.ask_leader(lambda: limit and context.log.began + limit - ending - time.monotonic())

    if (left := seconds_left()) is not None and left <= 0:
        context.log.warn(f"The time limit left no time to refine, {_KEPT}. Raise --time-limit.", "short_training")
        return
    data = context.samples.training or context.samples.fitting
    descends = _descends(program, context, world, data, checkpoint)
    if (distillation := _prepared(program, context, world, data, descends, left)) is None:
        return
    saved = None
    if checkpoint is not None:
        job = identity(program, data, config.refinement, config.seed, descends)
        saved = Checkpoint(checkpoint, job, data_of(context.samples))
    student, optimizers, left = distillation.student, distillation.optimizers(), seconds_left()
    course = distillation.schedule(config.refinement.epochs or (_EPOCHS if left is None else _MOST_EPOCHS), left)

    def judge() -> Cost:
        cost = cost_of(student.plan())
        context.log.changed(program.graph.name, f"from {decibels(before[1]):.2f} to {decibels(cost[1]):.2f} dB")
        return cost

    loop = Loop(
        student.module,
        optimizers,
        distillation.losses,
        judge,
        course,
        world,
        saved,
        context.progress,
        rounds=world.ask_leader(lambda: 4 if left is None or left > 8 * ending else 1),
        watch=lambda standing, ended: context.log.trained(standing.curves(ended, before, _FIGURES)),
    )
    standing = loop.run(world.ask_leader(lambda: before))
    if kept := bool(standing.best_step) and tuple(standing.best_cost) < world.ask_leader(lambda: before):
        program.plan = student.plan()
    if loop.resumed_at:
        context.log.note(f"Refinement went on from step {loop.resumed_at} of its checkpoint.")
    _record(context, standing, before, kept, samples)


def _descends(program: Program, context: Job, world: World, data: Dataset, checkpoint: Path | None) -> bool:
    """Whether integers move one at a time. That takes the curvature of our own loss over the whole network.

    A checkpoint from a release in which they always drifted goes on so.
    """
    from qcompiler.training.checkpoint import job_in
    from qcompiler.training.refinement.distillation import identity

    settings = context.config.refinement
    users_own = settings.loss is not None or settings.optimizers is not None
    if settings.rounding != "straight" or settings.scope != "network" or users_own:
        return False
    begun = world.ask_leader(lambda: checkpoint and job_in(checkpoint))
    return not begun or begun != identity(program, data, settings, context.config.seed, descends=False)


def _prepared(
    program: Program, context: Job, world: World, data: Dataset, descends: bool, seconds: float | None
) -> Distillation | None:
    from qcompiler.training.refinement.distillation import Distillation

    settings = context.config.refinement
    most_at_once = 1 if context.batch_size == 1 else settings.batch_size or context.batch_size
    try:
        distillation = Distillation(program, data, settings, context.config.seed, world, most_at_once, descends)
        if not distillation.can_learn:
            context.log.warn(f"No integer, scale or bias is free to learn from the outputs, {_KEPT}.")
            return None
        distillation.prepare(seconds)
    except ModelError as error:
        context.log.warn(f"Refinement cannot run, {_KEPT}. {' '.join(str(error).split())}")
        return None
    return distillation


def _record(context: Job, standing: Standing, before: Cost, kept: bool, samples: int) -> None:
    if standing.skipped:
        context.log.warn(
            f"{standing.skipped} steps were skipped, as their loss was not finite. Lower learning_rate.",
            "refinement_diverges",
        )
    if kept:
        gain = decibels(standing.best_cost[1]) - decibels(before[1])
        context.log.note(
            f"{standing.step} steps of refinement lowered the error by {gain:.2f} dB on {samples} held-out samples."
        )
    else:
        context.log.warn(
            f"{standing.step} steps of refinement did no better on {samples} held-out samples, {_KEPT}. "
            "Give more time or data.",
            "short_training",
        )

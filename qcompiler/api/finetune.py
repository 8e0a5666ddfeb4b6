"""`finetune`: the training loop, for those who do not want to write one."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from qcompiler import documents
from qcompiler.api.retraining import broken_rules, float_program, lifted, target_of, trainable, verified
from qcompiler.config import resolve
from qcompiler.data import Dataset, open_data
from qcompiler.errors import DataError, ModelError, VerificationError
from qcompiler.extras import require
from qcompiler.files import Files, PathLike
from qcompiler.frontends import is_onnx
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from qcompiler.job.job import Job, Progress
from qcompiler.job.opening import open_job
from qcompiler.job.refining import checkpoint_of
from qcompiler.job.reporting import together, write_report
from qcompiler.job.result import Outcome
from qcompiler.job.split import Share
from qcompiler.job.verification import verdict_after_training
from qcompiler.report.training import TrainingReport
from qcompiler.runtime.validation import validate
from qcompiler.training_options import Augment, Seconds

if TYPE_CHECKING:
    from qcompiler.distributed.devices import World
    from qcompiler.training.finetuning import Finetuning
    from qcompiler.training.loop import Loop, Standing

_RATE = 0.015  # of a unit, at the peak
_EPOCHS = 10
_JUDGING = Share(0.1, 1000, few=32)


class _Options(documents.Document):
    time_limit: Seconds | None = None
    epochs: float | None = Field(None, gt=0)
    batch_size: int = Field(32, ge=1)
    learning_rate: float = Field(1.0, gt=0)
    validation: float | None = Field(None, gt=0, lt=1)
    augment: Augment = None
    weight_training: str = "lsq"
    activation_training: str = "lsq"
    seed: int = Field(0, ge=0, lt=2**32)


class Finetuned(Outcome[TrainingReport]):
    """A verified model that is no worse than the one that was given, and the report on its training."""


def finetune(
    model: object,
    data: object,
    *,
    teacher: object | None = None,
    output: PathLike | None = None,
    report: PathLike | None = None,
    tensorboard: PathLike | None = None,
    checkpoint: PathLike | None = None,
    device: object = "cpu",
    preprocess: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> Finetuned:
    """Train a QDQ or float model on the labels in `data`, on the outputs of a float `teacher`, or on both.

    The `options` are `time_limit` (seconds, for the whole call), `epochs` (10, if there is no time limit),
    `batch_size`, `learning_rate` (a multiple of the default), `validation` (the share that is held out), `augment`,
    `weight_training`, `activation_training` and `seed`. `report` is a folder for `report.json` and `index.html`, and
    `tensorboard` one for event files.

    A run resumes from its `checkpoint`. With an `output` that defaults to a file beside it, which goes once the model
    is written. Under torchrun every process must make this call; the first one reports and writes.
    """
    began = time.monotonic()
    require("torch", "retraining")
    settings = documents.validate(_Options, {k: v for k, v in options.items() if v is not None}, "options")
    if data is None:
        raise DataError("training needs data: samples with labels, or samples alone and a teacher.")
    from qcompiler.distributed.devices import joined

    with joined(device) as world:
        if not world.leads:
            output = report = tensorboard = progress = None
        with together(output, report, [teacher]) as files:
            training = _Training(settings, world, began)
            path = world.ask_leader(lambda: checkpoint_of(files, checkpoint))
            details = None
            if report is not None or tensorboard is not None:
                from qcompiler.comparison.detailing import Detailing

                details = Detailing(report, tensorboard, files)
            training.open(model, data, teacher, preprocess, progress, files)
            if details is not None:
                details.follow(training.job)
            result = training.run(path)
            if details is not None:
                call = {"data": data, "teacher": teacher, "output": output, "preprocess": preprocess}
                call |= {"device": str(device), **vars(settings)}
                result._page = details.of_training(
                    result.report, result._model, training.teacher, training.job, model, call
                )
            write_report(result._page, report, files)
            result._write(output, files)
        world.ask_leader(lambda: None)  # the others return once the files are there
        return result


class _Training:
    job: Job
    finetuning: Finetuning
    data: Dataset
    teacher: Model | None = None

    def __init__(self, settings: _Options, world: World, began: float) -> None:
        self.settings, self.world, self.began = settings, world, began

    def open(
        self,
        model: object,
        data: object,
        teacher: object | None,
        preprocess: Any,
        progress: Progress | None,
        files: Files,
    ) -> None:
        from qcompiler.training.checkpoint import job_of
        from qcompiler.training.finetuning import Finetuning
        from qcompiler.training.float_start import start_from
        from qcompiler.training.module import QuantizedModule

        settings, config = self.settings, resolve(None, {"preprocess": preprocess})
        source = open_data(data, config.preprocess)
        job = open_job(model, source, config, progress, files)[1]
        if teacher is None and not job.data.has_labels:
            raise DataError(
                "the data has no labels, so there is nothing to learn from. Add a `labels` array or a sub-folder for "
                "each class, or give the float model as --teacher."
            )
        program, target, taught = lifted(job), target_of(job.source), None
        job = replace(job, target=target or job.target)
        if teacher is not None:
            # An ONNX teacher needs no example input, and so may name its inputs otherwise than the data does.
            original, other = float_program(teacher, None if is_onnx(teacher) else source)
            files.reads(*other.inputs)
            start_from(program, original)
            taught = QuantizedModule(original).eval().to(self.world.device), serialize.write(original)
            self.teacher = other.source
        module = trainable(program, job, settings.weight_training, settings.activation_training, target)
        if not list(module.parameters()):
            raise ModelError("the model has no float or dequantized weights, so there is nothing to train.")
        whole = job.samples.fitting
        split = job.samples.with_judging(settings.validation or _JUDGING.of(len(whole)), settings.seed)
        self.job, self.data = replace(job, split=split), split.fitting
        job.progress("validate", 0, 0)
        started = time.monotonic()
        self.finetuning = Finetuning(
            module.to(self.world.device), job.source, taught, split.judging or whole, job.batch_size, job.mode
        )
        verified(module)  # whatever would stop the result from being written does so before the training
        self.ending = 2 * (time.monotonic() - started) + 0.3
        self.finetuning.augment(settings.augment, self.data)
        models = [job.source, *([taught[1]] if taught else [])]
        self.identity = job_of(vars(settings) | {"time_limit": 0, "epochs": 0}, models, whole)

    def run(self, checkpoint: Path | None) -> Finetuned:
        from qcompiler.interpreter.batches import Batches
        from qcompiler.training.checkpoint import Checkpoint, data_of
        from qcompiler.training.loop import Loop
        from qcompiler.training.optimizer import ScaledAdam, units
        from qcompiler.training.schedule import Schedule

        settings, job, finetuning = self.settings, self.job, self.finetuning
        batches = Batches(self.data, settings.batch_size, settings.seed, self.world, 1 if job.batch_size == 1 else None)
        optimizer = ScaledAdam(units(finetuning.module), _RATE * settings.learning_rate)
        epochs = settings.epochs or (None if settings.time_limit else _EPOCHS)
        spent = time.monotonic() - self.began + self.ending
        seconds = self.world.ask_leader(lambda: settings.time_limit and settings.time_limit - spent)
        schedule = Schedule(None if epochs is None else math.ceil(epochs * batches.per_epoch), seconds)
        loop = Loop(
            finetuning.module,
            [optimizer],
            lambda step, fraction: finetuning.losses(batches, step),
            self._judge,
            schedule,
            self.world,
            None if checkpoint is None else Checkpoint(checkpoint, self.identity, data_of(job.samples)),
            job.progress,
            rounds=4 if seconds is None or seconds > 20 * self.ending else 1,
            watch=self._watch,
        )
        standing = loop.run(self.world.ask_leader(lambda: finetuning.before.cost))
        job.progress("verify", 0, 0)
        return self._result(loop, standing, batches.per_epoch)

    def _watch(self, standing: Standing, ended: bool) -> None:
        before = self.finetuning.before
        figures = {"held-out loss": lambda cost: cost[1]}
        if before.top1 is not None:
            figures["held-out top-1, %"] = lambda cost: -cost[0]
        self.job.log.trained(standing.curves(ended, before.cost, figures))

    def _judge(self) -> tuple[float, float]:
        from qcompiler.training.writeback import to_model

        try:
            return self.finetuning.validate(to_model(self.finetuning.module)).cost
        except VerificationError as error:
            self.job.log.warn(f"A state was passed over: {error}")
            return math.inf, math.inf

    def _result(self, loop: Loop, standing: Standing, per_epoch: int) -> Finetuned:
        finetuning, log = self.finetuning, self.job.log
        model, after, kept = self.job.source, finetuning.before, 0
        if standing.best_step:
            trained = verified(finetuning.module)
            if (result := finetuning.validate(trained)).cost <= after.cost:
                model, after, kept = trained, result, standing.best_step
        if not kept:
            validate(model, model)
            advice = "Give more data or time, or another --learning-rate." if standing.step else "Give it more time."
            log.warn(
                f"Training did not improve the model on the held-out samples, so it is as it came. {advice}",
                "short_training",
            )
        for warning in broken_rules(model, finetuning.module.target):
            log.warn(warning, "broken_rules")
        if standing.skipped:
            log.warn(
                f"{standing.skipped} steps were skipped, as their loss was not finite. Lower --learning-rate.",
                "training_diverges",
            )
        sources = {"labels": finetuning.objective.labels, "teacher": finetuning.teacher}
        report = TrainingReport(
            verdict=verdict_after_training(finetuning.quality(model), after.top1, self.job),
            learned_from=tuple(name for name, used in sources.items() if used is not None),
            augmentation=finetuning.augmentation.kinds,
            training_samples=len(self.data),
            validation_samples=finetuning.samples,
            steps=standing.step,
            epochs=standing.step / per_epoch,
            seconds=standing.seconds,
            processes=self.world.size,
            resumed_at=loop.resumed_at,
            kept_step=kept,
            before=finetuning.before,
            after=after,
            warnings=tuple(log.warnings),
            warning_kinds=dict(log.warnings),
            curves=log.curves,
        )
        return Finetuned(model, report, self.job.inputs)

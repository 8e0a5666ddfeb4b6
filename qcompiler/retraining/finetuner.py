"""One run of `finetune`: opening it, training within its limits, and the report."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from qcompiler.config import resolve
from qcompiler.data import Dataset, open_data
from qcompiler.distributed.devices import World
from qcompiler.errors import DataError, ModelError, VerificationError
from qcompiler.files import Files
from qcompiler.frontends import is_onnx
from qcompiler.interpreter.batches import Batches
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from qcompiler.job.job import Job
from qcompiler.job.opening import open_job
from qcompiler.job.split import Share
from qcompiler.job.verification import verdict_after_training
from qcompiler.progress import ProgressOption
from qcompiler.report.training import TrainingReport
from qcompiler.retraining.modules import broken_rules, float_program, lifted, target_of, trainable, verified
from qcompiler.runtime.validation import validate
from qcompiler.training.checkpoint import Checkpoint, data_of, job_of
from qcompiler.training.finetuning import Finetuning
from qcompiler.training.float_start import start_from
from qcompiler.training.loop import Loop, Standing
from qcompiler.training.module import QuantizedModule
from qcompiler.training.optimizer import ScaledAdam, units
from qcompiler.training.schedule import Schedule
from qcompiler.training.writeback import to_model
from qcompiler.training_options import FinetuneOptions

_RATE = 0.015  # of a unit, at the peak
_EPOCHS = 10
_JUDGING = Share(0.1, 1000, few=32)


class Finetuner:
    job: Job
    finetuning: Finetuning
    data: Dataset
    teacher: Model | None = None

    def __init__(self, settings: FinetuneOptions, world: World, began: float) -> None:
        self.settings, self.world, self.began = settings, world, began

    def open(
        self,
        model: object,
        data: object,
        teacher: object | None,
        preprocess: Any,
        progress: ProgressOption,
        files: Files,
    ) -> None:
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

    def run(self, checkpoint: Path | None) -> tuple[Model, TrainingReport]:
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
        try:
            return self.finetuning.validate(to_model(self.finetuning.module)).cost
        except VerificationError as error:
            self.job.log.warn(f"A state was passed over: {error}")
            return math.inf, math.inf

    def _result(self, loop: Loop, standing: Standing, per_epoch: int) -> tuple[Model, TrainingReport]:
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
        return model, report

"""`finetune`: the training loop, for those who do not want to write one."""

from __future__ import annotations

import time
from typing import Any

from qcompiler import documents
from qcompiler.errors import DataError
from qcompiler.extras import require
from qcompiler.files import PathLike
from qcompiler.job.refining import checkpoint_of
from qcompiler.job.reporting import together, write_report
from qcompiler.job.result import Outcome
from qcompiler.progress import ProgressOption, shows_progress
from qcompiler.report.training import TrainingReport
from qcompiler.training_options import FinetuneOptions


class Finetuned(Outcome[TrainingReport]):
    """A verified model that is no worse than the one that was given, and the report on its training."""


@shows_progress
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
    progress: ProgressOption = None,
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
    settings = documents.validate(FinetuneOptions, {k: v for k, v in options.items() if v is not None}, "options")
    if data is None:
        raise DataError("training needs data: samples with labels, or samples alone and a teacher.")
    from qcompiler.distributed.devices import joined
    from qcompiler.retraining.finetuner import Finetuner

    with joined(device) as world:
        if not world.leads:
            output = report = tensorboard = progress = None
        with together(output, report, [teacher]) as files:
            training = Finetuner(settings, world, began)
            path = world.ask_leader(lambda: checkpoint_of(files, checkpoint))
            details = None
            if report is not None or tensorboard is not None:
                from qcompiler.comparison.detailing import Detailing

                details = Detailing(report, tensorboard, files)
            training.open(model, data, teacher, preprocess, progress, files)
            if details is not None:
                details.follow(training.job)
            result = Finetuned(*training.run(path), training.job.inputs)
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

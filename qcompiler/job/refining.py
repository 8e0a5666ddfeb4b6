"""What a compile that takes gradients needs settled before its long work, and after it."""

from __future__ import annotations

import time
from dataclasses import replace
from pathlib import Path

from qcompiler import extras, frontends
from qcompiler.config import Config
from qcompiler.data import open_data
from qcompiler.files import Files, PathLike
from qcompiler.job.job import Job
from qcompiler.log import listing

_LATE = 1.05


def check_torch(config: Config) -> None:
    if config.effort == "max" or config.searches_by_hessian:
        extras.require("torch", "--effort max" if config.effort == "max" else 'the range search "hessian"')
        from qcompiler.distributed.devices import find_device

        find_device(config.device)


def open_refinement(job: Job) -> Job:
    """With the training data, and with a checkpoint that is known to be writable."""
    settings = job.config.refinement
    if job.split is None:
        return job
    if job.config.effort != "max":
        if not settings.is_default:  # no error: one config file may serve every effort
            job.log.warn("The refinement options have no effect without --effort max.", "idle_refinement")
        return job
    if settings.data is not None:
        source = open_data(settings.data, job.config.preprocess)
        training = source.bind(frontends.input_specs(job.source))
        job.files.reads(*source.paths)
        job = replace(job, split=replace(job.split, training=training))
        for warning in training.warnings:
            job.log.warn(f"Of the refinement's data: {warning}")
    checkpoint_of(job.files, settings.checkpoint)
    return job


def checkpoint_of(files: Files, named: PathLike | None) -> Path | None:
    """One that the user named is theirs to keep. Else it lies beside the output, and goes once that is written."""
    if named is None and files.output is not None:
        files.removes(named := f"{files.output}.checkpoint")
    files.writes(named, "the checkpoint")
    return None if named is None else Path(named)


def note_overrun(job: Job) -> None:
    limit, spent = job.config.time_limit, time.monotonic() - job.log.began
    if job.log.cut_short:
        job.log.note(f"The time limit cut short {listing(list(job.log.cut_short), 6)}. More may give a better result.")
    if limit is not None and spent > _LATE * limit:
        other = ", or give --effort fast" * (job.config.effort != "fast")
        job.log.warn(
            f"The compile took {spent:.3g} s, over its time limit of {limit:g} s: reading the model, a first fit "
            f"and verification cannot be cut short. Raise it{other}.",
            "overrun",
        )

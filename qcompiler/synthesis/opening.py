"""Opening a compile on synthetic data."""

from __future__ import annotations

import os
import time

from qcompiler.config import Config
from qcompiler.data import open_data
from qcompiler.errors import DataError
from qcompiler.files import Files
from qcompiler.ir.program import Program
from qcompiler.job.job import Job
from qcompiler.job.opening import open_job
from qcompiler.progress import ProgressOption
from qcompiler.synthesis.maker import Options, Synthesis, SyntheticData

_SYNTHESIS_SHARE = 0.6  # of a compile's time limit


def is_synthetic(data: object) -> bool:
    """A `Path` always names a file or a folder."""
    return isinstance(data, SyntheticData) or (isinstance(data, str) and data == "synthetic")


def open_synthetic_job(
    model: object, data: object, config: Config, progress: ProgressOption, files: Files
) -> tuple[Program, Job]:
    """`open_job`, for `data` that `is_synthetic`: made here, unless `synthesize` has made it."""
    began, maker = time.monotonic(), None
    if not isinstance(data, SyntheticData):
        if os.path.lexists("synthetic"):
            raise DataError(
                "'synthetic' asks for data made from the model, but a file or folder here has that name too. "
                "To calibrate on that one, write ./synthetic. To make data, run `qcompiler synthesize` first."
            )
        if config.max_drop is not None and config.metric is None:
            raise DataError("--max-drop needs labelled samples, and synthetic ones have no labels. Use --min-sqnr.")
        maker = Synthesis(model, config, Options(), progress, files)
        is_alone = os.environ.get("WORLD_SIZE", "1") == "1"  # under torchrun, every process must make the same data
        data = maker.run(_SYNTHESIS_SHARE * config.time_limit if config.time_limit and is_alone else None)
        model = maker.job.source.to_proto()
    program, job = open_job(model, open_data(dict(data)), config, progress, files)
    if maker is not None:
        job.log.seconds["synthesize"], job.log.began = job.log.began - began, began
    job.log.notes[:0] = data.notes
    own = "Quality was measured on synthetic data only. Check the model on real samples before you rely on it."
    job.log.warnings = {**dict.fromkeys((own, *data.warnings), "other"), **job.log.warnings}
    return program, job

"""`convert`: any model to clean float ONNX."""

from __future__ import annotations

import logging
from typing import Any

import onnx

from qcompiler.config import resolve
from qcompiler.errors import VerificationError
from qcompiler.files import PathLike
from qcompiler.fitting import runner
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from qcompiler.job.job import Job
from qcompiler.job.opening import completed, open_job
from qcompiler.job.reporting import together
from qcompiler.job.runnable import with_invented_data
from qcompiler.job.verification import verify
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.progress import ProgressOption, shows_progress
from qcompiler.qdq.saving import write_model

_SAME_DB = 45.0  # float16 models move nearly this much just by computing in float32


@shows_progress
def convert(
    model: object,
    data: object | None = None,
    *,
    preprocess: Any = None,
    output: PathLike | None = None,
    progress: ProgressOption = None,
) -> onnx.ModelProto:
    """A float ONNX model in canonical form, BatchNormalization kept, checked against its source.

    The check runs on `data`, or without it on seeded random input. A `torch.nn.Module` needs `data`.
    """
    with together(output) as files:
        program, job = open_job(model, data, resolve(None, {"preprocess": preprocess}), progress, files, may_cut=True)
        if data is None:
            job = with_invented_data(job)
        runner.run([Canonicalize()], program, job)
        with job.stage("verify"):
            converted = serialize.write(program)
            _check(converted, job)
        converted = completed(converted, job)
        for warning in job.log.warnings if job.remainder is not None else ():
            logging.getLogger("qcompiler").warning("%s", warning)
        if output is not None:
            write_model(converted, output, files)
    return converted.to_proto()


def _check(converted: Model, job: Job) -> None:
    level = verify(converted, job, timed=False, reference=job.original.reference(job.data.sample(4))).quality.level_db
    if level < _SAME_DB:
        raise VerificationError(f"the converted model differs from its source: {level:.1f} dB on the same input.")

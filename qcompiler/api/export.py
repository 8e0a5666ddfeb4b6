"""`export`: a QDQ or float model in the format of a runtime that does not read ONNX."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qcompiler.config import Io, resolve
from qcompiler.data import Dataset
from qcompiler.documents import word
from qcompiler.errors import ConfigError, OutputError, suggestion
from qcompiler.files import PathLike
from qcompiler.ir.model import Model
from qcompiler.job.exporting import to_imx500, to_litert
from qcompiler.job.opening import open_job
from qcompiler.job.reporting import together
from qcompiler.progress import ProgressOption, shows_progress
from qcompiler.report.deployment import Export


@dataclass(frozen=True)
class _Format:
    suffix: str
    export: Callable[[Model, Dataset | None, Io | None], tuple[bytes, Export]]  # which checks what it made


_FORMATS = {"litert": _Format(".tflite", to_litert), "imx500": _Format(".onnx", to_imx500)}


@shows_progress
def export(
    model: object,
    output: PathLike,
    *,
    format: str = "litert",
    io: str | None = None,
    data: object | None = None,
    preprocess: Any = None,
    progress: ProgressOption = None,
) -> Export:
    """Write a QDQ model from any tool, or a float one, in a runtime's own format, with the same integers and scales.

    `format` is "litert", or "imx500" for the ONNX file that Sony's converter takes.

    What is written is first run against `model`: on `data`, or without it on made-up input. `data` also gives the
    sizes of free dimensions. `io` is "float", "int8" or "uint8": the type of a .tflite file's inputs and outputs. It is
    "int8" for a model that was quantized for `litert-micro`, and else "float". The result prints as a summary.
    """
    if (chosen := _FORMATS.get(word(format))) is None:
        raise ConfigError(f"there is no format '{format}'.{suggestion(format, _FORMATS)} Give {' or '.join(_FORMATS)}.")
    settings = resolve(None, {"io": io, "preprocess": preprocess})
    with together(output, reads=[model, data], exports=True) as files:
        if (suffix := Path(output).suffix.lower()) in (".onnx", ".tflite") and suffix != chosen.suffix:
            raise OutputError(f"the format '{format}' is no {suffix} file. Name it {chosen.suffix}, or give --format.")
        _, job = open_job(model, data, settings, progress, files)
        with job.stage("export"):
            content, report = chosen.export(job.source, None if data is None else job.data, settings.io)
        with files.open(output) as file:
            file.write(content)
    return report

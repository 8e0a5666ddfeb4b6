"""`compare`: how far is a quantized model from its float source, where, and why?"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import onnx

from qcompiler import frontends
from qcompiler.comparison import compare_models
from qcompiler.comparison.pairing import SWAPPED, paired
from qcompiler.config import resolve
from qcompiler.data import open_data
from qcompiler.errors import ConfigError, DataError, ModelError
from qcompiler.files import PathLike
from qcompiler.ir.model import Array
from qcompiler.job.opening import open_job
from qcompiler.job.reporting import together, write_report
from qcompiler.job.result import Result
from qcompiler.job.runs import run_of
from qcompiler.progress import ProgressOption, shows_progress, silent
from qcompiler.report.comparison import Comparison


@shows_progress
def compare(
    model: object,
    quantized: onnx.ModelProto | Result | PathLike,
    data: object,
    *,
    validation: object | None = None,
    samples: int = 32,
    metrics: Mapping[str, Callable[[Array, Array], float]] | None = None,
    preprocess: Any = None,
    report: PathLike | None = None,
    progress: ProgressOption = None,
) -> Comparison:
    """Compare a quantized ONNX model, from any tool, with the float model, and find what causes its error.

    `model` is anything that `quantize` takes. Outputs are compared on all of `data`, and layers on at most `samples`
    of it. `validation` is a second set of data, which is shown beside the first and which the findings then come from.
    Each of `metrics` is a function of (float values, quantized values). `report` is a folder to write a page to.
    """
    _check(quantized, data, samples, metrics)
    config, progress = resolve(None, {"preprocess": preprocess}), progress or (silent)
    with together(None, report) as files:
        progress("read", 0, 0)
        sources = [open_data(each, config.preprocess) for each in (data, validation) if each is not None]
        other, parts = frontends.load(quantized.model if isinstance(quantized, Result) else quantized)
        files.reads(*parts, *sources[-1].paths)
        _, job = open_job(model, sources[0], config, files=files)
        other, sets, notes = paired(job.source, other, sources)
        found = compare_models(
            job.source,
            other,
            sets[0],
            validation=next(iter(sets[1:]), None),
            samples=int(samples),
            metrics=metrics,
            progress=progress,
        )
        warnings = dict.fromkeys(text[0].upper() + text[1:] for each in sets for text in each.warnings)
        found = found.model_copy(update={"notes": (*notes, *found.notes), "warnings": (*found.warnings, *warnings)})
        if report is not None:
            given: dict[str, Any] = {"data": data, "validation": validation, "samples": samples, "metrics": metrics}
            found = found.model_copy(
                update={"run": run_of("compare", model, quantized, **given, preprocess=preprocess)}
            )
        write_report(found, report, files)
    return found


def _check(quantized: object, data: object, samples: object, metrics: object) -> None:
    if data is None:
        raise DataError("comparing needs data: some samples like those that the model will see.")
    if isinstance(samples, bool) or not isinstance(samples, numbers.Integral) or int(samples) < 1:
        raise ConfigError(f"samples should be a whole number from 1 up, not {samples!r}.")
    named = isinstance(metrics, Mapping) and all(isinstance(k, str) and callable(f) for k, f in metrics.items())
    if metrics is not None and not named:
        raise ConfigError('metrics should be functions by name, as in {"worst": lambda a, b: abs(a - b).max()}.')
    if not (isinstance(quantized, Result) or frontends.is_onnx(quantized)):
        raise ModelError(f"the quantized model must be ONNX: a path, a ModelProto or a Result. {SWAPPED}")

"""`sweep`: the best model at each of several sizes, from one calibration."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qcompiler import pipeline
from qcompiler.api.quantize import ConfigLike, default_pipeline
from qcompiler.config import Config, resolve
from qcompiler.errors import ConfigError, DataError, VerificationError
from qcompiler.files import PathLike
from qcompiler.fitting import runner
from qcompiler.ir import serialize
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.job.counting import ledger_of, reordered
from qcompiler.job.finishing import finish
from qcompiler.job.job import Progress
from qcompiler.job.opening import open_job, with_vouching
from qcompiler.job.reporting import together, write_report
from qcompiler.job.result import Result
from qcompiler.job.runs import run_of
from qcompiler.measure.verdict import Verdict
from qcompiler.report.frontier import Point, Sweep
from qcompiler.resources.limits import Limit
from qcompiler.search import search_space
from qcompiler.search.choices import Choices

_MOST_POINTS = 99


def sweep(
    model: object,
    data: object,
    *,
    points: int = 7,
    models: PathLike | None = None,
    report: PathLike | None = None,
    config: ConfigLike = None,
    progress: Progress | None = None,
    **options: Any,
) -> Sweep:
    """Compile at `points` budgets, from the least that the candidate widths allow to the most.

    `options` are those of `quantize`, but for budgets and floors. The budget is on the weights, on the activations if
    only they have candidates, or on the total if both have. With `models`, each model is saved in that folder; with
    `report`, `report.json` and `index.html` are.
    """
    if data is None:
        raise DataError("a sweep needs data: a few hundred samples like those that the model will see.")
    if isinstance(points, bool) or not isinstance(points, int) or not 2 <= points <= _MOST_POINTS:
        raise ConfigError(f"a sweep takes 2 to {_MOST_POINTS} points, not {points!r}.")
    key, settings = _settings(config, options)
    steps = default_pipeline(settings)
    pipeline.checked(steps, settings, whole=True)
    with together(None, report, [config]) as files:
        paths = files.writes_in(models, "a model", (f"{number:02}.onnx" for number in range(1, points + 1)))
        program, job = open_job(model, data, settings, progress, files, may_cut=True)
        context = runner.run(steps[: steps.index("search_bits")], program, with_vouching(job))
        found, levels = list[Point](), list[float]()
        for amount in _amounts(program, context, key, points):
            result = _compiled(program, context, steps[steps.index("place") :], f"{key}={amount}")
            if found and result.report.widths == found[-1].widths:
                continue
            result._write(path := paths[len(found)] if paths else None, files)
            levels.append(result.report.sqnr_db or result.report.agreement or 0.0)
            kept = {"file": path and os.fspath(path)}
            found.append(
                _point(f"{key}={amount}", result, on_frontier=levels[-1] > max(levels[:-1], default=-np.inf), **kept)
            )
        last = result.report
        whole = Sweep(
            verdict=_verdict(found),
            target=last.target,
            samples=last.samples,
            float_size_bytes=last.float_size_bytes,
            float_score=last.float_score,
            points=tuple(found),
            notes=last.notes,
            warnings=tuple(context.log.warnings),
            warning_kinds=dict(context.log.warnings),
            run=run_of("sweep", model, data=data, points=points, config=settings.model_copy(update={"budget": None})),
        )
        write_report(whole, report, files)
    return whole


def _settings(config: ConfigLike, options: dict[str, Any]) -> tuple[str, Config]:
    """What is swept, and the options with a budget on it."""
    settings = resolve(config, {**options, "budget": {"total": "100%"}})
    if options.get("budget") is not None or settings.has_floor or settings.widths is not None:
        raise ConfigError("a sweep sets its own budgets: leave out budget, min_sqnr, max_drop and widths.")
    weights, activations = (isinstance(bits, tuple) for bits in (settings.weight_bits, settings.activation_bits))
    if not activations and not weights and settings.weight_bits is not None:
        raise ConfigError("a sweep needs widths to choose from, as in --weight-bits 2,4,8.")
    key = "weights" if not activations else "total" if weights else "activations"
    return key, resolve(settings, {"budget": {key: "100%"}})


def _amounts(program: Program, context: Context, key: str, points: int) -> list[str]:
    """In equal ratios, which at an odd number of points between 2 and 8 bits puts one at 4."""
    ledger = ledger_of(program := serialize.copy(program), context)
    ledger = reordered(program, context, ledger, ledger.uniform(8))
    choices, size = Choices(ledger, search_space.options(program, context)), Limit(key, "", "bytes", 0)
    least, most = (max(choices.used(size, pick), 1) for pick in (choices.least(size), choices.widest))
    return [f"{amount}B" for amount in dict.fromkeys(map(round, np.geomspace(least, most, points)))]


def _compiled(program: Program, shared: Context, steps: Sequence[Pass], asked: str) -> Result:
    """Statistics, sensitivities and roundings are shared with the other points; the record is its own."""
    context = replace(
        shared,
        config=resolve(shared.config, {"budget": asked}),
        log=copy.deepcopy(shared.log),
        progress=lambda stage, done, total: shared.progress(asked, done, total),
        histograms=dict(shared.histograms),
        moments=dict(shared.moments),
    )
    return finish(program := serialize.copy(program), runner.run(steps, program, context))


def _verdict(points: Sequence[Point]) -> Verdict | None:
    """That of the smallest good model, or else of the largest."""
    chosen = next((each for each in points if each.verdict and each.verdict.level == "good"), points[-1])
    if (verdict := chosen.verdict) is None or verdict.level != "good":
        return verdict and replace(verdict, reason=f"No size is good. At {chosen.budget}: {verdict.reason}")
    paste = f"--budget {chosen.budget}"
    reason = f"The smallest good model is at {chosen.budget}. {verdict.reason}"
    return replace(verdict, reason=reason, step=f"Compile it with {paste}.", paste=paste)


def _point(budget: str, result: Result, **more: Any) -> Point:
    report = result.report
    if report.usage is None or report.widths is None:
        raise VerificationError("a model of the sweep was neither searched nor counted.")
    more |= {"sqnr_db": report.sqnr_db, "agreement": report.agreement, "score": report.score, "verdict": report.verdict}
    return Point(budget=budget, usage=report.usage, size_bytes=report.size_bytes, widths=report.widths, **more)

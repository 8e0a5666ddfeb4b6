"""Compiling one calibrated program at several budgets."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from qcompiler.config import resolve
from qcompiler.errors import VerificationError
from qcompiler.files import Files
from qcompiler.fitting import runner
from qcompiler.ir import serialize
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.job.counting import ledger_of, reordered
from qcompiler.job.finishing import finish
from qcompiler.job.result import Result
from qcompiler.measure.verdict import Verdict
from qcompiler.report.frontier import Point, Sweep
from qcompiler.resources.limits import Limit
from qcompiler.search import search_space
from qcompiler.search.choices import Choices


def swept(
    program: Program, context: Context, steps: Sequence[Pass], key: str, points: int, paths: list[Path], files: Files
) -> Sweep:
    """Run `steps` at each budget on `key`. The models are written to `paths`, if there are any."""
    found, levels = list[Point](), list[float]()
    for amount in _amounts(program, context, key, points):
        result = _compiled(program, context, steps, f"{key}={amount}")
        if found and result.report.widths == found[-1].widths:
            continue
        result._write(path := paths[len(found)] if paths else None, files)
        levels.append(result.report.sqnr_db or result.report.agreement or 0.0)
        kept = {"file": path and os.fspath(path)}
        found.append(
            _point(f"{key}={amount}", result, on_frontier=levels[-1] > max(levels[:-1], default=-np.inf), **kept)
        )
    last = result.report
    return Sweep(
        verdict=_verdict(found),
        target=last.target,
        samples=last.samples,
        held_out=last.held_out,
        float_size_bytes=last.float_size_bytes,
        float_score=last.float_score,
        points=tuple(found),
        notes=last.notes,
        warnings=tuple(context.log.warnings),
        warning_kinds=dict(context.log.warnings),
    )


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

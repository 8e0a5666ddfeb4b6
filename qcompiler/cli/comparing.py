"""The command that says why a quantized model differs from its source."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qcompiler as qc
from qcompiler.cli import options as opt
from qcompiler.cli.terminal import call, say


def compare(
    model: Annotated[Path, Argument(metavar="FLOAT", help="An .onnx, .pt2, .keras or .h5 file.", show_default=False)],
    quantized: Annotated[Path, Argument(metavar="QDQ", help="An .onnx file from any tool.", show_default=False)],
    data: opt.Data,
    validation: Annotated[
        Path | None, Option(metavar="DATA", help="More data, to show beside the first and to take findings from.")
    ] = None,
    samples: Annotated[int, Option(metavar="N", help="The most samples to compare layers on.")] = 32,
    report: opt.ReportDir = None,
    as_json: opt.AsJson = False,
    preprocess: opt.Preprocess = None,
) -> None:
    """Find where a quantized model loses accuracy, and what to do about it.

    Example: qcompiler compare model.onnx model.qdq.onnx --data calibration.npz --report report
    """
    found = call(qc.compare, locals(), but=["as_json"])
    say(json.dumps(found.model_dump(mode="json"), indent=2) if as_json else str(found))
    if report is not None and not as_json:
        say(f"\nWrote     {report}")

"""The commands that help to choose a budget."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import qcompiler as qc
from qcompiler.cli import options as opt
from qcompiler.cli.terminal import call, say, say_folders


def inspect(
    model: opt.ModelPath,
    target: Annotated[
        str | None, Option(metavar="NAME|FILE", help="The runtime to count for. [default: the model's, or ort-cpu]")
    ] = None,
    data: opt.MaybeData = None,
    shape: opt.Shape = None,
    as_json: opt.AsJson = False,
    preprocess: opt.Preprocess = None,
) -> None:
    """Count a model's memory and operations, and the least and most that a target can reach.

    Example: qcompiler inspect model.onnx --target imx500
    """
    found = qc.inspect(model, data, target=target, shape=shape or None, preprocess=preprocess)
    say(json.dumps(found.model_dump(mode="json"), indent=2) if as_json else str(found))


def sweep(
    model: opt.ModelPath,
    data: opt.Data,
    target: opt.TargetName = None,
    weight_bits: Annotated[
        str | None, Option(metavar="2,4,8", help="The widths to choose from. [default: the target's, up to 8]")
    ] = None,
    activation_bits: opt.ActivationBits = None,
    points: Annotated[int, Option(metavar="N", help="How many budgets to try.")] = 7,
    models: Annotated[Path | None, Option(metavar="DIR", help="Keep the models.")] = None,
    report: opt.ReportDir = None,
    as_json: opt.AsJson = False,
    effort: Annotated[str | None, Option(metavar="fast|standard", help="As for quantize.")] = None,
    sensitivity: opt.Sensitivity = None,
    cache: opt.Cache = None,
    shape: opt.Shape = None,
    config: opt.ConfigFile = None,
    seed: opt.Seed = None,
    preprocess: opt.Preprocess = None,
) -> None:
    """Find the best model at each of several sizes, from one calibration.

    Example: qcompiler sweep model.onnx --data calibration.npz --weight-bits 2,4,8
    """
    found = call(qc.sweep, locals(), but=["as_json"])
    say(json.dumps(found.model_dump(mode="json"), indent=2) if as_json else str(found))
    if not as_json:
        say_folders(report)

"""The command that trains a model."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qcompiler as qc
from qcompiler.cli import options as opt
from qcompiler.cli.terminal import call, say, say_folders

_METHODS = "lsq|threshold|ste"


def finetune(
    model: Annotated[Path, Argument(metavar="MODEL", help="A QDQ .onnx file from any tool, or a float model.")],
    data: opt.Data,
    output: opt.Output,
    teacher: Annotated[Path | None, Option(metavar="FLOAT", help="A model to imitate. Needed without labels.")] = None,
    time_limit: opt.TimeLimit = None,
    epochs: Annotated[
        str | None, Option(metavar="N", help="Passes over the data. [default: 10, without a time limit]")
    ] = None,
    batch_size: Annotated[str | None, Option(metavar="N", help="Over all processes. [default: 32]")] = None,
    learning_rate: Annotated[str | None, Option(metavar="X", help="A multiple of the default. [default: 1]")] = None,
    validation: Annotated[str | None, Option(metavar="SHARE", help="Of the data, held out. [default: 0.1]")] = None,
    augment: Annotated[
        str | None, Option(metavar="auto|none|flip,shift", help="Random changes to images. [default: auto]")
    ] = None,
    weight_training: Annotated[str | None, Option(metavar=_METHODS, help="How scales learn. [default: lsq]")] = None,
    activation_training: Annotated[str | None, Option(metavar=_METHODS, help="Likewise. [default: lsq]")] = None,
    checkpoint: Annotated[
        Path | None,
        Option(metavar="FILE", help="Resume from it, and keep it. [default: OUTPUT.checkpoint, until done]"),
    ] = None,
    report: opt.ReportDir = None,
    tensorboard: opt.BoardDir = None,
    device: Annotated[str, Option(metavar="cpu|cuda", help="Where to train.")] = "cpu",
    seed: Annotated[int | None, Option(metavar="N", help="Of the split and the order. [default: 0]")] = None,
    preprocess: opt.Preprocess = None,
) -> None:
    """Train a quantized model on labels or on a teacher's outputs, and write it back.

    A run that was stopped goes on when the same command is given again. Under torchrun it is data-parallel.

    Example: qcompiler finetune model.qdq.onnx --data train.npz --time-limit 600 -o better.onnx
    """
    result = call(qc.finetune, locals())
    if result.report.processes == 1 or os.environ.get("RANK") == "0":
        say(f"{result.report}\nWrote    {output}")
        say_folders(report, tensorboard)

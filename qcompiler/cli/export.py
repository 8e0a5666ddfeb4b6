"""The command that writes a runtime's own format."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import qcompiler as qc
from qcompiler.cli import options as opt
from qcompiler.cli.terminal import call, say


def export(
    model: Annotated[Path, Argument(metavar="MODEL", help="A QDQ file from any tool, or a float model.")],
    output: opt.Output,
    format: Annotated[str, Option(metavar="litert|imx500", help="What to write.")] = "litert",
    io: opt.Io = None,
    data: opt.MaybeData = None,
    preprocess: opt.Preprocess = None,
) -> None:
    """Write a model in a runtime's own format, checked against the model on --data or on made-up input.

    Example: qcompiler export model.qdq.onnx -o model.tflite
    """
    say(f"{call(qc.export, locals())}\nWrote    {output}")

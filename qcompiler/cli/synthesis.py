"""The command that makes calibration data."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

import qcompiler as qc
from qcompiler.cli import options as opt
from qcompiler.cli.terminal import call, say


def synthesize(
    model: opt.ModelPath,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The .npz file to write.")],
    samples: Annotated[int, Option(metavar="N", help="How many to make.")] = 32,
    time_limit: opt.TimeLimit = None,
    epochs: Annotated[
        int | None, Option(metavar="N", help="Passes over the samples. [default: 40, or up to 200 with a time limit]")
    ] = None,
    shape: Annotated[
        list[str] | None,
        Option(metavar="NAME=DIMS", help="For free dimensions: image=1x3x224x224, or height=224. Repeatable."),
    ] = None,
    preprocess: opt.Scaling = None,
    input_range: Annotated[
        str | None, Option("--range", metavar="LOW,HIGH", help="The values that inputs can take. [default: inferred]")
    ] = None,
    contact_sheet: Annotated[Path | None, Option(metavar="FILE", help="Write a .png or .jpg of the images.")] = None,
    device: Annotated[str, Option(metavar="cpu|cuda", help="Where gradients are taken.")] = "cpu",
    seed: Annotated[int, Option(metavar="N", help="With no time limit, the same seed gives the same file.")] = 0,
) -> None:
    """Make calibration data from the model alone, for when real samples may not be used.

    Example: qcompiler synthesize model.onnx --samples 32 --time-limit 600 -o data.npz
    """
    data = call(qc.synthesize, locals())
    say("\n".join([str(data), *(f"Wrote    {path}" for path in (output, contact_sheet) if path is not None)]))

"""The command that removes channels."""

from __future__ import annotations

from typing import Annotated

from typer import Option

import qcompiler as qc
from qcompiler.cli import options as opt
from qcompiler.cli.terminal import call, say


def prune(
    model: opt.ModelPath,
    data: opt.Data,
    keep: Annotated[
        list[str],
        Option(metavar="KEY=VALUE", help="The most weights or macs to keep: 50%, 3MB or 1.5G. Repeatable."),
    ],
    output: opt.Output,
    score: Annotated[str, Option(metavar="hessian|magnitude", help="How channels are ranked.")] = "hessian",
    repair: Annotated[bool, Option(help="Refit the remaining weights to the original's outputs.")] = True,
    protect: Annotated[
        list[str] | None,
        Option(metavar="NAME|SCOPE|GLOB", help="Nodes that keep their shapes and weights. Repeatable."),
    ] = None,
    channel_group: Annotated[
        int | None, Option(metavar="N", help="Keep channels in multiples of this. [default: to suit the target]")
    ] = None,
    target: opt.TargetName = None,
    report: opt.ReportDir = None,
    seed: opt.Seed = None,
    preprocess: opt.Preprocess = None,
) -> None:
    """Remove whole channels and attention heads from a float model, and refit what is left.

    The result is float ONNX, which finetune and quantize take.

    Example: qcompiler prune model.onnx --data calibration.npz --keep weights=50% -o pruned.onnx
    """
    result = call(qc.prune, locals())
    say(f"{result.report}\nWrote    {output}")
    if report is not None:
        say(f"Wrote    {report}")

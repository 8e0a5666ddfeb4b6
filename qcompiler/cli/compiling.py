"""The commands that write a model from a float one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

from typer import Option

import qcompiler as qc
from qcompiler.cli import options as opt
from qcompiler.cli.terminal import call, say, say_folders


def demo(
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Keep the model.")] = None,
) -> None:
    """Quantize a small CNN that ships with qcompiler, and show the result.

    Example: qcompiler demo
    """
    report = call(qc.demo, locals()).report
    say("A depthwise CNN for Fashion-MNIST (Zalando Research), calibrated on 256 images.")
    scores = f"{report.float_score:.1f}% in float, {report.score:.1f}% in 8 bits"
    say(f"Top-1 accuracy on {report.samples} test images: {scores}.\n")
    say(str(report))


def quantize(
    model: opt.ModelPath,
    output: opt.Output,
    data: opt.DataOrSynthetic = None,
    target: opt.TargetName = None,
    weight_bits: Annotated[
        str | None, Option(metavar="N|2,4,8|float", help="The width of weights, or candidates. [default: 8]")
    ] = None,
    activation_bits: opt.ActivationBits = None,
    block_size: Annotated[
        int | None, Option(metavar="N", help="The weights that share a scale, where they are stored in blocks.")
    ] = None,
    budget: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUE",
            help="A limit on weights, activations, total, bops or latency: 3MB, 4bits, 2.5ms, or 50% of the 8-bit "
            "model. With latency=float, the result is no slower than float. Repeatable.",
        ),
    ] = None,
    state: Annotated[
        list[str] | None,
        Option(metavar="OUTPUT=INPUT", help="An output that is fed back. The data is then sequences. Repeatable."),
    ] = None,
    tokenizer: Annotated[
        Path | None, Option(metavar="FOLDER", help="For a decoder's text. [default: tokenizer.json beside the model]")
    ] = None,
    sensitivity: opt.Sensitivity = None,
    shape: opt.Shape = None,
    cache: opt.Cache = None,
    save_config: Annotated[
        Path | None, Option(metavar="FILE", help="Write the options and the chosen widths, for --config to replay.")
    ] = None,
    min_sqnr: Annotated[str | None, Option(metavar="DB", help="Repair until held-out samples reach this SQNR.")] = None,
    max_drop: Annotated[
        str | None, Option(metavar="POINTS", help="Repair until top-1 falls no more. Needs labels.")
    ] = None,
    effort: Annotated[
        str | None,
        Option(metavar="fast|standard|max", help="fast rounds to nearest; max adds gradients. [default: standard]"),
    ] = None,
    time_limit: opt.TimeLimit = None,
    device: Annotated[
        str | None, Option(metavar="cpu|cuda", help="For statistics and gradients. [default: cpu]")
    ] = None,
    checkpoint: Annotated[
        Path | None, Option(metavar="FILE", help="Of --effort max. [default: OUTPUT.checkpoint, until done]")
    ] = None,
    io: opt.Io = None,
    chip: Annotated[
        str | None,
        Option(metavar="NAME", help="The Qualcomm chip to verify qnn-htp on: SM8550, v73. [default: SM8650]"),
    ] = None,
    config: opt.ConfigFile = None,
    report: opt.ReportDir = None,
    tensorboard: opt.BoardDir = None,
    seed: opt.Seed = None,
    preprocess: opt.Preprocess = None,
    dump: Annotated[Path | None, Option(metavar="DIR", help="Write the model after each pass.")] = None,
    debug: Annotated[bool, Option("--debug", help="Check the program after each pass, and show tracebacks.")] = False,
) -> None:
    """Compile a float model into a verified QDQ ONNX model, or with -o NAME.tflite into one for LiteRT.

    Example: qcompiler quantize model.onnx --data calibration.npz -o model.qdq.onnx
    """
    flags = locals() | {"refinement": checkpoint and {"checkpoint": checkpoint}, "debug": debug or None}
    result = call(qc.quantize, flags, but=["checkpoint"])
    if os.environ.get("RANK", "0") == "0" or not result.config.shard:  # one process writes
        say(f"{result.report}\nWrote    {output}")
        if save_config is not None:
            say(f"Wrote    {save_config}")
        say_folders(report, tensorboard)


def convert(
    model: opt.ModelPath,
    output: opt.Output,
    data: opt.MaybeData = None,
    preprocess: opt.Preprocess = None,
) -> None:
    """Write a model as clean float ONNX, checked against its source.

    Example: qcompiler convert model.keras -o model.onnx
    """
    converted = call(qc.convert, locals())
    checked = "made-up input" if data is None else "the data"
    say(f"Wrote {output}: {len(converted.graph.node)} nodes, with the same outputs as its source on {checked}.")

"""Arguments and options that several commands take."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

ModelPath = Annotated[Path, Argument(metavar="MODEL", help="An .onnx, .pt2, .keras or .h5 file.", show_default=False)]
_DATA = "An .npz or .npy file, or a folder of images, of arrays or of ONNX test data sets."
Data = Annotated[Path, Option("--data", metavar="DATA", help=_DATA)]
DataOrSynthetic = Annotated[  # not a Path, which would turn ./synthetic into synthetic
    str | None,
    Option(
        "--data",
        metavar="DATA|synthetic",
        help=f"{_DATA} 'synthetic' makes samples from the model alone. With --activation-bits float, none is needed.",
    ),
]
MaybeData = Annotated[Path | None, Option("--data", metavar="DATA", help=_DATA)]
Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="Where to write the model.")]
TargetName = Annotated[str | None, Option(metavar="NAME|FILE", help="The runtime to compile for. [default: ort-cpu]")]
Io = Annotated[
    str | None,
    Option(
        metavar="float|int8|uint8", help="A .tflite file's inputs and outputs. [default: float; litert-micro: int8]"
    ),
]
Seed = Annotated[int | None, Option(metavar="N", help="The same seed gives the same file. [default: 0]")]
Shape = Annotated[
    list[str] | None,
    Option(metavar="NAME=DIMS", help="The size to count memory at: image=1x3x224x224, or tokens=128. Repeatable."),
]
ActivationBits = Annotated[
    str | None, Option(metavar="N|4,8|float", help="The width of activations, or candidates. [default: 8]")
]
Sensitivity = Annotated[
    str | None, Option(metavar="hessian|measured", help="How the search judges a width. [default: hessian]")
]
Cache = Annotated[Path | None, Option(metavar="DIR", help="Keep statistics and sensitivities for the next run.")]
ReportDir = Annotated[Path | None, Option("--report", metavar="DIR", help="Write report.json and index.html there.")]
BoardDir = Annotated[Path | None, Option("--tensorboard", metavar="DIR", help="Write TensorBoard events there.")]
ConfigFile = Annotated[Path | None, Option(metavar="FILE", help="Options and rules, as TOML or JSON.")]
TimeLimit = Annotated[str | None, Option(metavar="SECONDS", help="Fit the whole run into this time.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]

# The flags that make up the argument `preprocess`, each under its key in `qc.Preprocess`.
_SCALING = {
    "preset": Annotated[str | None, Option("--preprocess", metavar="imagenet|unit|raw", help="How pixels are scaled.")],
    "mean": Annotated[str | None, Option(metavar="R,G,B", help="Subtracted from the pixels.")],
    "std": Annotated[str | None, Option(metavar="R,G,B", help="Divides the pixels.")],
}
_READING = {
    "resize": Annotated[str | None, Option(metavar="N|HxW", help="The size of the shorter side, or of both.")],
    "crop": Annotated[str | None, Option(metavar="N|HxW", help="The size cut from the centre.")],
    "layout": Annotated[str | None, Option(metavar="nchw|nhwc", help="The layout of the data.")],
    "letterbox": Annotated[bool | None, Option(help="Fit the whole image inside the size, and pad it.")],
    "fill": Annotated[int | None, Option(metavar="N", help="The grey level of that padding. [default: 114]")],
    "bgr": Annotated[bool | None, Option(help="Order the channels blue, green, red; --mean and --std too.")],
}
_MAKING = {
    "layout": Annotated[str | None, Option(metavar="nchw|nhwc", help="The model's, if its shape does not tell.")]
}
Preprocess = Annotated[dict[str, Any] | None, _SCALING | _READING]
Scaling = Annotated[dict[str, Any] | None, _SCALING | _MAKING]  # of images that are made, not read


def with_image_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show a command's `preprocess` as the flags in its annotation, and hand it those that were given."""
    signature = inspect.signature(command, eval_str=True)
    if (whole := signature.parameters.get("preprocess")) is None:
        return command
    flags = get_args(whole.annotation)[1]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        given = {key: text for key in flags if (text := arguments.pop(key)) is not None}
        command(**arguments, preprocess=given or None)

    parameters = list(signature.parameters.values())
    place = parameters.index(whole)
    parameters[place : place + 1] = [whole.replace(name=key, annotation=flag) for key, flag in flags.items()]
    run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return run

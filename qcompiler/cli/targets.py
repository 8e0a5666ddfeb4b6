"""The commands about targets."""

from __future__ import annotations

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

import qcompiler as qc
from qcompiler.cli import options as opt
from qcompiler.cli.terminal import say
from qcompiler.errors import printable


def check(
    model: Annotated[Path, Argument(metavar="QDQ.onnx", help="A quantized model, from any tool.", show_default=False)],
    target: Annotated[str, Option(metavar="NAME|FILE", help="The runtime whose rules it must meet.")] = "ort-cpu",
    as_json: opt.AsJson = False,
) -> None:
    """List each way in which a QDQ model breaks a target's rules. Exits with 1 if there is any.

    Example: qcompiler check model.qdq.onnx --target tensorrt
    """
    descriptor = qc.targets.load(target)
    found = qc.check(model, descriptor)
    for note in descriptor.notes:
        say(f"note: {note}", sys.stderr)
    if as_json:
        violations = [dataclasses.asdict(each) for each in found]
        say(json.dumps({"format_version": 1, "target": descriptor.name, "violations": violations}, indent=2))
    else:
        verdict = f"has {len(found)} violation{'s' * (len(found) > 1)} of" if found else "meets all"
        lines = [*map(str, found), f"{model} {verdict} the rules of target '{descriptor.name}'."]
        say("\n".join(map(printable, lines)))
    if found:
        raise Exit(1)


def targets(
    name: Annotated[
        str | None, Argument(metavar="[NAME|FILE]", help="A target, or a descriptor or MCT platform file.")
    ] = None,
    schema: Annotated[bool, Option("--schema", help="Print the JSON Schema of descriptors.")] = False,
) -> None:
    """List the targets, or print one as a descriptor that you can edit.

    Example: qcompiler targets litert > my-npu.toml
    """
    from qcompiler.targets.publishing import as_toml, json_schema

    if schema and name is not None:
        raise BadParameter("all targets have one schema: leave out the name.", param_hint="--schema")
    if schema or name is not None:
        text = json_schema() if name is None else as_toml(qc.targets.load(name))
        sys.stdout.buffer.write(text.encode())  # TOML and JSON are UTF-8, whatever the terminal is
        return
    names = qc.targets.names()
    for each in names:
        try:
            about = qc.targets.load(each).description
        except qc.ConfigError as error:  # another package's must not hide the rest
            about = f"(cannot be used: {error})"
        say(printable(f"{each:{max(map(len, names))}}  {about}"))

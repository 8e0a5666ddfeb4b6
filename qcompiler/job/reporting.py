"""A command's outputs, written together. `--report` adds `report.json` for programs, and `index.html` for people."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from qcompiler import interrupts
from qcompiler.errors import OutputError
from qcompiler.files import Files, PathLike, is_tflite

_TABLE, _PAGE = "report.json", "index.html"


@contextlib.contextmanager
def together(
    output: PathLike | None, report: PathLike | None = None, reads: Iterable[object] = (), exports: bool = False
) -> Iterator[Files]:
    """Around a command's work: its outputs are checked before, and replaced after, unless it fails."""
    if is_tflite(output) and not exports:
        raise OutputError(
            f"this command writes ONNX, not '{output}'. Name it .onnx, and give that to `qcompiler export`."
        )
    with Files(reads) as files:
        files.writes_in(report, "the report", (_TABLE, _PAGE))  # first, as the output may lie in it
        files.writes(output)
        files.output = None if output is None else Path(output)
        yield files
        interrupts.ignore_from_now()


def write_report(record: BaseModel, folder: PathLike | None, files: Files) -> None:
    """The folder's other files are left."""
    if folder is None:
        return
    from qcompiler.report.page.document import render

    table = json.dumps(_finite(record.model_dump(mode="json")), indent=1)
    for name, text in ((_TABLE, table), (_PAGE, render(record))):
        with files.open(Path(folder, name)) as file:
            file.write(text.encode())


def _finite(item: Any) -> Any:
    """JSON has no infinities."""
    if isinstance(item, dict):
        return {key: _finite(each) for key, each in item.items()}
    if isinstance(item, list):
        return [_finite(each) for each in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item

"""The folder that `--report` names: `report.json` for programs, and `index.html` for people."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from qcompiler.errors import OutputError
from qcompiler.files import PathLike, atomic_write, check_output

_NAMES = ("report.json", "index.html")


def check_report(folder: PathLike | None, inputs: Iterable[PathLike] = ()) -> None:
    """Make the folder, and refuse, before any work, one that cannot be written or whose files are among `inputs`.

    Those need not exist yet, so the run's other outputs belong among them.
    """
    if folder is not None:
        check_folder(folder, _NAMES, inputs)


def check_folder(folder: PathLike, names: Iterable[str], inputs: Iterable[PathLike] = ()) -> list[Path]:
    """As `check_report`, for any files. Returns their paths."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        raise OutputError(f"{folder!r} is not the path of a folder. Give one, such as 'report'.")
    kept, paths = list(inputs), [Path(folder) / name for name in names]
    try:
        taken = {os.path.realpath(each) for each in kept}
        for path in paths if Path(folder).is_dir() else [Path(folder), *paths]:
            if os.path.realpath(path) in taken:
                raise OutputError(f"'{path}' is also an input or an output of this run. Choose another folder.")
        Path(folder).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else getattr(error, "strerror", None) or error
        raise OutputError(f"cannot make the folder '{folder}': {reason}. Choose another path.") from error
    for path in paths:
        check_output(path, kept)
    return paths


def write_report(record: BaseModel, folder: PathLike | None, inputs: Iterable[PathLike] = ()) -> None:
    """Write the record's files, and leave the folder's others. Call it once the model, if there is one, is saved."""
    if folder is None:
        return
    from qcompiler.report.page.document import render

    first, second = check_folder(folder, _NAMES, inputs)
    table, page = json.dumps(_finite(record.model_dump(mode="json")), indent=1), render(record)
    with atomic_write(first) as data, atomic_write(second) as document:  # neither changes until both are written
        data.write(table.encode())
        data.flush()
        document.write(page.encode())


def _finite(item: Any) -> Any:
    """JSON has no infinities."""
    if isinstance(item, dict):
        return {key: _finite(each) for key, each in item.items()}
    if isinstance(item, list):
        return [_finite(each) for each in item]
    return None if isinstance(item, float) and not math.isfinite(item) else item

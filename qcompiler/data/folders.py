"""Data on disk: one file, a list of files, or a folder whose sub-folders may be the labels."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from qcompiler.data.archives import read_numpy, read_tensors
from qcompiler.data.columns import Column, InMemory, Spool, unreadable
from qcompiler.data.images import IMAGE_SUFFIXES, image_columns
from qcompiler.data.preprocess import Preprocess
from qcompiler.data.records import LABEL_KEYS, Contents, Record, Wanted, label_key
from qcompiler.data.text import is_text
from qcompiler.errors import DataError, suggestion

_KINDS = {".npy": "arrays", ".npz": "arrays", **dict.fromkeys(IMAGE_SUFFIXES, "images")}
_LITTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__")


def open_paths(paths: Sequence[Path], preprocess: Preprocess) -> tuple[Contents, list[Path]]:
    """The data at `paths`, and the files that it comes from."""
    files = [file for path in paths for file in _files(path)]
    if is_text(files):
        return Contents(_no_records, texts=files), files
    if len(paths) == 1 and files == list(paths) and _kind(files[0]) != "images":
        return _open_arrays(files, [None], []), files
    by_kind: dict[str, list[Path]] = {}
    for file in files:
        if kind := _kind(file):
            by_kind.setdefault(kind, []).append(file)
    if not by_kind:
        found = f"only other files, such as '{files[0].name}'" if files else "no files"
        raise DataError(f"'{paths[0]}' holds {found}. Give images, .npy or .npz files, or test_data_set_* folders.")
    kind = max(by_kind, key=lambda kind: len(by_kind[kind]))
    used = by_kind[kind]
    if kind == "tensors":
        return _open_tensors(used), used
    warnings = _skipped(sorted(set(files) - set(used)), kind)
    labels = _labels(paths[0], used, warnings) if len(paths) == 1 and paths[0].is_dir() else [None] * len(used)
    if kind == "arrays":
        return _open_arrays(used, labels, warnings), used
    return _open_images(used, labels, warnings, preprocess), used


def _no_records(wanted: Wanted) -> list[Record]:
    raise DataError(
        "text is data only for a decoder, in `quantize`. Otherwise give arrays: .npy or .npz files, or images."
    )


def _kind(file: Path) -> str | None:
    return "tensors" if fnmatch.fnmatch(file.name, "input_*.pb") else _KINDS.get(file.suffix.lower())


def _natural(path: Path) -> tuple[list[int | str], str]:
    """A sort key that puts 2 before 10."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if position % 2 else piece for position, piece in enumerate(pieces)], path.name


def _children(folder: Path) -> list[Path]:
    visible = [path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in _LITTER]
    return sorted(visible, key=_natural)


def _files(path: Path) -> list[Path]:
    try:
        if not path.exists():
            near = suggestion(path.name, [other.name for other in path.parent.glob("*")])
            raise DataError(f"there is no file or folder '{path}'.{near or ' Check the path.'}")
        if not path.is_dir() and not path.is_file():
            raise DataError(f"'{path}' is not a regular file or a folder. Save the data to a file first.")
        return list(_walk(path, set())) if path.is_dir() else [path]
    except OSError as error:
        raise unreadable(error.filename or path, error) from error
    except ValueError as error:
        raise DataError(f"{str(path)!r} is not a valid path.") from error


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for path in _children(folder):
        if path.is_dir():
            if path.resolve() not in seen:  # links may form a loop
                yield from _walk(path, seen)
        elif path.is_file() or not path.exists():  # a broken link to a sample is an error when it is read
            yield path


def _skipped(files: list[Path], kind: str) -> list[str]:
    names = ", ".join(repr(file.name) for file in files[:3]) + (", …" if len(files) > 3 else "")
    return [f"Skipped {len(files)} file(s) that are not {kind}: {names}."] if files else []


def _labels(folder: Path, files: list[Path], warnings: list[str]) -> list[Column | None]:
    """Each file's class: the number that its sub-folder is named, or else that folder's place in sorted order."""
    root = Path(os.path.commonpath([file.parent for file in files]))
    if root != folder and root.name.isdecimal() and all(file.parent == root for file in files):
        root = root.parent
    places = [file.relative_to(root).parts for file in files]
    if loose := sum(len(place) == 1 for place in places):
        if loose < len(files):
            warnings.append(f"{loose} file(s) lie outside the sub-folders, so those are not taken as labels.")
        return [None] * len(files)
    names = {place[0] for place in places}
    if all(name.isdecimal() and len(name) < 19 for name in names):
        classes = {name: int(name) for name in names}
    else:
        empty = {path.name for path in _children(root) if path.is_dir() and not _children(path)}
        classes = {name: index for index, name in enumerate(sorted(names | empty))}
    columns = {name: InMemory(np.array(index, np.int64)) for name, index in classes.items()}
    return [columns[place[0]] for place in places]


def _open_images(
    files: list[Path], labels: Sequence[Column | None], warnings: list[str], preprocess: Preprocess
) -> Contents:
    def records(wanted: Wanted) -> list[Record]:
        columns = image_columns(files, wanted.specs, preprocess, Spool())
        return [
            Record(f"'{file}'", {"0": column}, label, ordered=True, ready=True)
            for file, column, label in zip(files, columns, labels, strict=True)
        ]

    return Contents(records, warnings)


def _open_arrays(files: list[Path], labels: Sequence[Column | None], warnings: list[str]) -> Contents:
    spool = Spool()
    apart = [read_numpy(file, spool) for file in files]
    by_stem = {file.stem: one.entries["0"] for file, one in zip(files, apart, strict=True) if "0" in one.entries}
    apart = [one if label_key(one) else replace(one, labels=label) for one, label in zip(apart, labels, strict=True)]

    def records(wanted: Wanted) -> list[Record]:
        # A file per key, such as input_ids.npy, attention_mask.npy and labels.npy.
        named = wanted.specs and len(wanted.specs) > 1 and all(spec.name in by_stem for spec in wanted.specs)
        if len(by_stem) == len(files) > 1 and (named or any(key in by_stem for key in LABEL_KEYS)):
            return [Record(f"'{files[0].parent}'", by_stem)]
        return apart

    return Contents(records, warnings)


def _open_tensors(files: list[Path]) -> Contents:
    spool = Spool()
    by_folder: dict[Path, list[Path]] = {}
    for file in files:
        by_folder.setdefault(file.parent, []).append(file)
    records = [read_tensors(inputs, spool) for inputs in by_folder.values()]
    return Contents(lambda _: records)

"""Text files and JSON Lines, as a decoder's tokens."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from qcompiler import extras
from qcompiler.data.columns import unreadable
from qcompiler.data.spec import Array
from qcompiler.errors import ConfigError, DataError, brief

_LINES = (".jsonl", ".ndjson")
SUFFIXES = (".txt", ".text", ".md", *_LINES)
TOKENIZER = "tokenizer.json"
_MOST_CHARACTERS, _STRETCHES = 2_000_000, 256  # of a longer text, so many are read, from all over it


@dataclass(frozen=True)
class Tokens:
    ids: Array
    start: Sequence[int] = ()  # what the tokenizer puts before every text
    vocabulary: int | None = None


def is_text(files: Sequence[Path]) -> bool:
    return bool(files) and all(file.suffix.lower() in SUFFIXES for file in files)


def tokenized(files: Sequence[Path], tokenizer: Any) -> Tokens:
    text = "\n\n".join(part for file in files for part in _texts(file))
    if not text.strip():
        raise DataError(f"'{files[0]}' holds no text. Give some pages like those that the model will see.")
    if len(text) > _MOST_CHARACTERS:
        size = _MOST_CHARACTERS // _STRETCHES
        text = "\n\n".join(text[at : at + size] for at in np.linspace(0, len(text) - size, _STRETCHES, dtype=int))
    ids, probe = tokenizer.encode(text, add_special_tokens=False).ids, tokenizer.encode("a")
    start = probe.ids[: [*probe.special_tokens_mask, 0].index(0)]
    return Tokens(np.array(ids, np.int64), start, max(tokenizer.get_vocab().values()) + 1)


def _texts(file: Path) -> Iterator[str]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise unreadable(file, error) from error
    except UnicodeDecodeError as error:
        raise DataError(f"'{file}' is not UTF-8 text, at byte {error.start}. Save it as UTF-8.") from error
    if file.suffix.lower() not in _LINES:
        yield text
        return
    for number, line in enumerate(text.split("\n"), 1):
        try:
            yield from [_text_of(json.loads(line))] if line.strip() else []
        except (ValueError, LookupError, TypeError) as error:
            raise DataError(
                f"line {number} of '{file}' gives no text. Each line is JSON: a string, or an object with a "
                '"text", or with "messages" that each have a "content".'
            ) from error


def _text_of(item: Any) -> str:
    if isinstance(item, str):
        return item
    return "\n".join([item["text"]] if "text" in item else (message["content"] for message in item["messages"]))


def open_tokenizer(given: Any, model: Path | None) -> tuple[Any, list[Path]]:
    """The one that was given, or else the one in or beside the model's path; and its file. It pads and cuts nothing."""
    extras.require("tokenizers", "text as data")
    from tokenizers import Tokenizer

    if given is None or isinstance(given, str | os.PathLike):
        file = _tokenizer_file(None if given is None else Path(given).expanduser(), model)
        try:
            tokenizer, files = Tokenizer.from_file(os.fspath(file)), [file]
        except Exception as error:  # the library raises no narrower one
            raise ConfigError(f"'{file}' is not a tokenizer: {brief(error)}. Give the model's {TOKENIZER}.") from error
    else:
        tokenizer, files = Tokenizer.from_str(getattr(given, "backend_tokenizer", given).to_str()), []
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer, files


def _tokenizer_file(given: Path | None, model: Path | None) -> Path:
    if given is not None:
        if not (file := given / TOKENIZER if given.is_dir() else given).is_file():
            raise ConfigError(f"there is no tokenizer at '{file}'. Give a {TOKENIZER}, or the folder that holds it.")
        return file
    folders = [] if model is None else [model] if model.is_dir() else [model.parent]
    folders += [folder.parent for folder in folders if folder.name == "onnx"]  # as model hubs keep them
    for folder in (folder for folder in folders if (folder / TOKENIZER).is_file()):
        return folder / TOKENIZER
    where = f", and '{folders[0]}' holds no {TOKENIZER}" if folders else ""
    raise ConfigError(f"text needs the model's tokenizer{where}. Give its folder as --tokenizer.")

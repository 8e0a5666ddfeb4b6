"""Writing a config, with the widths that a search chose, so that a later run needs no search."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from qcompiler import targets
from qcompiler.config import FORMAT_VERSION, Config
from qcompiler.documents import word
from qcompiler.errors import ConfigError
from qcompiler.files import PathLike

_OF_ONE_RUN = ("debug", "dump", "cache", "device", "sensitivity")


def config_text(config: Config, path: PathLike) -> str:
    """What a file at `path` would hold: JSON if its name ends so, and else TOML."""
    import tomlkit

    path, given = (
        Path(path),
        {key: getattr(config, key) for key in Config.model_fields if key in config.model_fields_set},
    )
    target = given.get("target")
    if isinstance(target, os.PathLike) or (isinstance(target, str) and word(target) not in map(word, targets.names())):
        given["target"] = Path(os.path.relpath(target, path.resolve().parent)).as_posix()  # as a config's paths are
    elif target is not None and not isinstance(target, str):
        raise ConfigError("a config file cannot hold a Target object. Give the target by its name or its file.")
    table = {"format_version": FORMAT_VERSION, **plain({k: v for k, v in given.items() if k not in _OF_ONE_RUN}, "")}
    return json.dumps(table, indent=2) + "\n" if path.suffix.lower() == ".json" else tomlkit.dumps(table)


def plain(item: Any, key: str) -> Any:
    """The setting `key`, as a config file holds it."""
    if isinstance(item, BaseModel):
        item = {name: each for name, each in item if name in item.model_fields_set}
    if isinstance(item, dict):
        return {name: plain(each, name) for name, each in item.items() if each is not None}
    if isinstance(item, list | tuple):
        return [plain(each, key) for each in item]
    if isinstance(item, Path):
        return os.fspath(item.absolute())
    if key == "tokenizer":
        raise ConfigError("a config file cannot hold a tokenizer object. Give the tokenizer by its file.")
    if callable(item):
        raise ConfigError(f"a config file cannot hold the function given as '{key}'. Pass `result.config` instead.")
    return item.pattern if isinstance(item, re.Pattern) else item

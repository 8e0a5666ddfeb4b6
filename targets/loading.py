"""Finding and reading descriptors: shipped, registered by other packages, or in a file."""

from __future__ import annotations

import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from qcompiler import documents
from qcompiler.errors import ConfigError, brief, suggestion
from qcompiler.files import PathLike
from qcompiler.targets import mct
from qcompiler.targets.schema import FORMAT_VERSION, Target

ENTRY_POINTS = "qcompiler.targets"
_SHIPPED = Path(__file__).parent


def names() -> list[str]:
    shipped = [path.stem for path in _SHIPPED.glob("*.toml")]
    return sorted({*shipped, *(entry.name for entry in entry_points(group=ENTRY_POINTS))})


def load(target: PathLike | Target) -> Target:
    """The target of that name, or in that file."""
    if isinstance(target, Target):
        return target
    table, where = _resolve(target, Path(), [])
    return documents.validate(Target, table, where)


def descriptor_files(target: PathLike | Target) -> list[Path]:
    """The target's file, and those that it extends."""
    chain: list[Path] = []
    if not isinstance(target, Target):
        _resolve(target, Path(), chain)
    return chain


def _resolve(target: PathLike, folder: Path, chain: list[Path]) -> tuple[dict[str, Any], str]:
    """The descriptor's table, merged over what it extends, and a name for it in messages. `chain` gains the files."""
    found = _find(target, folder)
    if isinstance(found, Target):
        return found.model_dump(exclude_unset=True), f"target '{found.name}'"
    where = f"target '{found}'"
    if found.resolve() in chain:
        raise ConfigError(f"{where} extends itself. Break the loop in 'extends'.")
    chain.append(found.resolve())
    table = _spelled(documents.read(found, "target"), where)
    if mct.is_platform(table):
        return mct.translate(table, found.stem, where), where
    version = table.get("format_version", FORMAT_VERSION)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ConfigError(f"{where} has format_version {version}; this qcompiler reads {FORMAT_VERSION}. Upgrade it.")
    table.setdefault("name", found.stem)
    if isinstance(parent := table.get("extends"), str):
        inherited, _ = _resolve(parent, found.parent, chain)
        table = _merged({key: item for key, item in inherited.items() if key not in ("version", "description")}, table)
        del table["extends"]
    return table, where


def _find(target: PathLike, folder: Path) -> Path | Target:
    text = os.fspath(target)
    if isinstance(target, str) and text in (path.stem for path in _SHIPPED.glob("*.toml")):
        return _SHIPPED / f"{text}.toml"  # with no look through every installed package
    spelled = {documents.word(name): name for name in names()}
    if isinstance(target, str) and (name := spelled.get(documents.word(text))):
        if (shipped := _SHIPPED / f"{name}.toml").exists():
            return shipped
        try:
            registered = entry_points(group=ENTRY_POINTS)[name].load()
            return registered if isinstance(registered, Target) else Path(registered)
        except Exception as error:  # another package's code
            raise ConfigError(f"the package that registers target '{name}' failed to load: {brief(error)}") from error
    path = folder / Path(text).expanduser()
    if not path.suffix and not path.exists():
        hint = suggestion(text, names()) or f" The targets are {', '.join(names())}."
        raise ConfigError(f"there is no target or file '{text}'.{hint}")
    return path


def _spelled(table: Mapping[str, Any], where: str) -> dict[str, Any]:
    try:
        spelled = documents.spell_keys(table)
    except ValueError as error:
        raise ConfigError(f"{where}: {error}.") from None
    return {key: _spelled(item, where) if isinstance(item, Mapping) else item for key, item in spelled.items()}


def _merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Tables merge key by key; anything else replaces. `false` in place of a table removes it."""
    merged = dict(base)
    for key, item in over.items():
        if isinstance(base.get(key), Mapping) and item is False:
            del merged[key]
        else:
            both = isinstance(item, Mapping) and isinstance(base.get(key), Mapping)
            merged[key] = _merged(base[key], item) if both else item
    return merged

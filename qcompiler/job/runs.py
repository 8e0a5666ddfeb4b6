"""Noting down a call as the command line that repeats it, with the versions that it ran on."""

from __future__ import annotations

import contextlib
import numbers
import os
import platform
import sys
from collections.abc import Collection, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from qcompiler.config import FORMAT_VERSION, Config, resolve
from qcompiler.data import Preprocess
from qcompiler.errors import ConfigError
from qcompiler.job.saved_config import plain
from qcompiler.report.run import CONFIG_FILE, Run
from qcompiler.runtime.session import sums_clip
from qcompiler.version import __version__

_PACKAGES = ("onnx", "onnxruntime", "numpy", "scipy", "highspy", "torch", "onnxscript", "keras")
_FILES = {"data": "DATA", "teacher": "FLOAT", "output": "OUT.onnx"}  # and what stands for one that has no path
_REPEATED = ("keep", "protect", "budget", "shape", "state")
_SHARED = ("target", "weight_bits", "activation_bits", "sensitivity", "shape", "effort", "seed", "preprocess")
_OF_LOOPS = ("state", "tokenizer", "block_size")
_CONFIG_FLAGS = {  # the fields of `Config` that each command has flags for
    "sweep": _SHARED,
    "quantize": (*_SHARED, "budget", "min_sqnr", "max_drop", "time_limit", "device", "io", "chip", *_OF_LOOPS),
}
_OF_ONE_RUN = ("debug", "dump", "cache")


def run_of(
    command: str, *models: object, config: Config | None = None, config_file: object = None, **flags: Any
) -> Run:
    """`flags` are the command's options by their Python names. `config` is in force, and began as `config_file`."""
    paths = [_path(model) for model in models]
    words = ["qcompiler", command, *(path or name for path, name in zip(paths, ("MODEL", "QDQ"), strict=False))]
    settings, left_out = dict[str, Any](), list[str]()
    if config is not None:
        table, left_out = _table(config)
        given = {key: item for key, item in table.items() if key in config.model_fields_set}
        more, rest = _as_flags(given, _CONFIG_FLAGS[command])
        flags |= more | {"config": _file_with(rest, config, config_file)}
    if (preprocess := flags.pop("preprocess", None)) is not None:
        own = Preprocess.model_validate(preprocess).model_dump(exclude_defaults=True)
        flags |= {"preprocess": own.pop("preset", None), **own}
    for key, value in flags.items():
        if key in _FILES and (value is not None or key == "output"):
            words += [f"--{key}", _path(value) or _FILES[key]]
        elif value is not None and (spelled := _flag(key, value)) is None:
            left_out.append(key)
        elif value is not None and spelled:
            words += spelled
            settings[key] = value if isinstance(value, int | float) else " ".join(spelled[1::2])
    return Run(
        command=tuple(words),
        model=paths[0],
        output=_path(flags.get("output")) if len(paths) == 1 else paths[1],
        settings=settings if config is None else table,
        left_out=tuple(left_out),
        versions=_versions(),
        machine=f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores" + ", 8-bit sums clip" * sums_clip(),
    )


def _table(config: Config) -> tuple[dict[str, Any], list[str]]:
    """What a config file would hold, and the keys that it cannot."""
    table, left_out = {"format_version": FORMAT_VERSION}, []
    for key in Config.model_fields:
        if key in ("target", "seed", "effort") or (key in config.model_fields_set and key not in _OF_ONE_RUN):
            try:
                table |= _setting(key, getattr(config, key))
            except ConfigError:
                left_out.append(key)
    return table, left_out


def _as_flags(table: Mapping[str, Any], known: Collection[str]) -> tuple[dict[str, Any], list[str]]:
    """The settings that have flags, and the keys of the others."""
    flags, rest = dict[str, Any](), []
    for key, item in table.items():
        if key == "shape":
            flags[key] = [f"{name}={'x'.join(map(str, sizes))}".removeprefix("=") for name, sizes in item.items()]
        elif key == "state" and key in known:
            flags[key] = [f"{output}={name}" for output, name in item.items()]
        elif key == "sensitivity" and list(item) == ["method"]:
            flags[key] = item["method"]
        elif key == "refinement" and list(item) == ["checkpoint"] and "time_limit" in known:
            flags |= item
        elif key in known and key != "sensitivity":
            flags[key] = item
        elif key != "format_version":
            rest.append(key)
    return flags, rest


def _file_with(keys: Collection[str], config: Config, given: object) -> str | None:
    """The user's own file, if it has all these settings, so that the command runs as it stands."""
    if keys and isinstance(given, str | os.PathLike) and Path(given).is_file():
        with contextlib.suppress(ConfigError):
            own = resolve(given, {})
            if all(getattr(own, key) == getattr(config, key) for key in keys):
                return _path(given)
    return CONFIG_FILE if keys else None


def _path(given: object) -> str | None:
    """A file's name need not be text, and one that starts with a hyphen would be taken for an option."""
    if not isinstance(given, str | os.PathLike):
        return None
    text = os.fsencode(given).decode(errors="backslashreplace")
    return f"./{text}" if text.startswith("-") else text


def _flag(key: str, value: object) -> list[str] | None:
    """None for what a command line cannot hold."""
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    items = list(
        value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
    )
    if not all(isinstance(each, str | numbers.Real | os.PathLike) for each in items):
        return None
    texts = [str(_path(each) if isinstance(each, os.PathLike) else each) for each in items]
    if isinstance(value, Mapping):
        texts = [f"{part}={text}" for part, text in zip(value, texts, strict=True)]
    return [
        word for text in (texts if key in _REPEATED else [",".join(texts) or "none"]) for word in (f"--{name}", text)
    ]


def _setting(key: str, value: object) -> dict[str, Any]:
    def is_data(item: object) -> bool:
        inner = item.values() if isinstance(item, dict) else item if isinstance(item, list) else None
        return isinstance(item, str | int | float) if inner is None else all(map(is_data, inner))

    table: dict[str, Any] = plain({key: value}, key)
    if not is_data(table) or (key == "target" and not isinstance(table[key], str)):
        raise ConfigError(f"a config file cannot hold '{key}'.")
    return table


def _versions() -> dict[str, str]:
    found = {"qcompiler": __version__, "python": platform.python_version()}
    for name in (name for name in _PACKAGES if name in sys.modules):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found

"""What it takes to repeat a run."""

from __future__ import annotations

from pydantic import JsonValue

from qcompiler.report.records import Record

CONFIG_FILE = "settings.toml"


class Run(Record):
    """Paths are as they were given. What was given as a Python object has a word in capitals in its place."""

    command: tuple[str, ...]  # the words of a command line; where it names `settings.toml`, that holds `settings`
    model: str | None
    output: str | None
    settings: dict[str, JsonValue]
    left_out: tuple[str, ...]  # the settings that only Python can give, such as functions
    versions: dict[str, str]
    machine: str

"""What it takes to repeat a run."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Collection
from pathlib import PurePath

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

    @property
    def is_whole(self) -> bool:
        """Whether the command needs nothing that only Python can give."""
        return bool(self.model) and not self.left_out and not {"QDQ", "DATA", "FLOAT"} & set(self.command)

    @property
    def options(self) -> list[list[str]]:
        """Each flag, with its value if it has one."""
        starts = [index for index, word in enumerate(self.command) if word.startswith("--")]
        return [list(self.command[start:end]) for start, end in itertools.pairwise([*starts, len(self.command)])]

    def words(self, flags: Collection[str]) -> list[str]:
        """Of those options."""
        return [word for option in self.options if option[0] in flags for word in option]

    def again(self, *more: str, without: Collection[str] = (), command: str | None = None) -> str:
        """The command line, with `more` options in place of any of the same names. Budgets add up."""
        dropped = {*without, *more} - {"--budget"}
        first = itertools.takewhile(lambda word: not word.startswith("--"), self.command[2:])
        kept = self.words({option[0] for option in self.options} - dropped)
        return shlex.join(["qcompiler", command or self.command[1], *first, *kept, *more])


def beside(path: str, label: str) -> str:
    """A name for a new model that is not that of the one at `path`."""
    return str(PurePath(path).with_name(f"{PurePath(path).stem}.{label}.onnx"))

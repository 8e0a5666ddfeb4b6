"""Showing how far long work has come, in a terminal or a notebook."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Literal, ParamSpec, TypeVar

from qcompiler.errors import printable

P = ParamSpec("P")
T = TypeVar("T")

Progress = Callable[[str, int, int], None]  # (stage, steps done, steps in all); 0 in all where they are not counted
ProgressOption = Progress | Literal[False] | None

_REDRAW_SECONDS = 0.5  # a notebook gets a message for each write


def silent(stage: str, done: int, total: int) -> None:
    """The progress of work that nobody watches."""


def shows_progress(function: Callable[P, T]) -> Callable[P, T]:
    """Where the caller gives no `progress` and somebody may be watching, draw it."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        in_terminal = sys.stderr is not None and sys.stderr.isatty()
        is_watched = (in_terminal or "ipykernel" in sys.modules) and os.environ.get("RANK", "0") == "0"
        if kwargs.get("progress") is not None or not is_watched:
            return function(*args, **kwargs)
        with bar() if in_terminal else _line() as kwargs["progress"]:
            return function(*args, **kwargs)

    return run


def stage_title(stage: str) -> str:
    return printable(stage.replace("_", " "))


@contextlib.contextmanager
def bar() -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    title = progress.TextColumn("{task.description:<24}", markup=False)
    columns = progress.SpinnerColumn(), title, progress.BarColumn(), progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as drawn:
        task = drawn.add_task("", total=None)

        def draw(stage: str, done: int, total: int) -> None:
            drawn.update(task, description=stage_title(stage), completed=done if total else 0, total=total or 1)

        yield draw


@contextlib.contextmanager
def _line() -> Iterator[Progress]:
    """One line that is written over, and wiped at the end. A notebook cannot move the cursor, as a bar must."""
    began, latest, shown = time.monotonic(), 0.0, ""

    def write(text: str) -> None:
        nonlocal shown
        print(f"\r{text.ljust(len(shown))}\r{text}", end="", file=sys.stderr, flush=True)
        shown = text

    def draw(stage: str, done: int, total: int) -> None:
        nonlocal latest
        if not done or time.monotonic() - latest > _REDRAW_SECONDS:
            latest = time.monotonic()
            write(f"{stage_title(stage)}{f' {done}/{total}' * bool(total)} ({latest - began:.0f} s)")

    try:
        yield draw
    finally:
        write("")

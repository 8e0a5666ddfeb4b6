"""Drawing progress, printing results, and turning errors into one line and an exit status."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TextIO, TypeVar

import typer

from qcompiler import errors, interrupts
from qcompiler.errors import printable
from qcompiler.progress import Progress, bar, stage_title

P = ParamSpec("P")
T = TypeVar("T")

_BAD_INPUT = (errors.ModelError, errors.DataError, errors.ConfigError, errors.OutputError, errors.RankError)
_OUR_FAULT = 70


def say(text: str, stream: TextIO | None = None) -> None:
    """Print text that may hold users' names, in whatever encoding the stream has."""
    stream = stream or sys.stdout
    safe = "\n".join(map(printable, text.split("\n")))
    encoding = stream.encoding or "utf-8"
    if not encoding.lower().startswith("utf"):
        safe = safe.replace("→", "->").replace("×", "x").replace("±", "+-")
    print(safe.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_folders(report: Path | None, tensorboard: Path | None = None) -> None:
    for written in filter(None, (report and report / "index.html", tensorboard)):
        say(f"Wrote    {written}")


def call(function: Callable[..., T], flags: Mapping[str, Any], but: Collection[str] = ()) -> T:
    """Call the API with each flag that was given, as the keyword of its name, and show the progress."""
    given = {name: value for name, value in flags.items() if name not in but and value not in (None, [])}
    with progress() as callback:
        return function(**given, progress=callback)


def guarded(command: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        logger, handler = logging.getLogger("qcompiler"), _Warnings(logging.WARNING)
        logger.addHandler(handler)
        try:
            command(*args, **kwargs)
        except (typer.Exit, typer.BadParameter, BrokenPipeError):
            raise
        except (Exception, KeyboardInterrupt) as error:
            if interrupts.requested.is_set():  # whatever has become of it on the way
                raise typer.Exit(interrupts.STATUS) from None
            if kwargs.get("debug") or os.environ.get("QCOMPILER_DEBUG"):
                raise
            status, message = _explain(error)
            say("error: " + re.sub(r"\n(?! )", "\n       ", message), sys.stderr)
            raise typer.Exit(status) from None
        finally:
            logger.removeHandler(handler)

    return run


def _explain(error: BaseException) -> tuple[int, str]:
    if isinstance(error, KeyboardInterrupt) or isinstance(error.__cause__, KeyboardInterrupt):
        return interrupts.STATUS, interrupts.MESSAGE
    if isinstance(error, errors.RequirementError):
        return 3, str(error)
    if isinstance(error, _BAD_INPUT):
        return 2, str(error)
    if isinstance(error, MemoryError):
        return 2, "out of memory. Free some, or try --effort fast."
    if isinstance(error, OSError):
        return 2, f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}."
    what = str(error) if isinstance(error, errors.QCompilerError) else f"{type(error).__name__}: {errors.brief(error)}"
    return _OUR_FAULT, f"{what}\nThis is a fault in qcompiler, and nothing was written. QCOMPILER_DEBUG=1 shows where."


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}", sys.stderr)


@contextlib.contextmanager
def progress() -> Iterator[Progress]:
    """A callback that draws a bar on a terminal, and elsewhere writes a line for each stage."""
    if not sys.stderr.isatty():
        seen: set[str] = set()

        def announce(stage: str, done: int, total: int) -> None:
            if stage not in seen:
                seen.add(stage)
                say(f"{stage_title(stage)} ...", sys.stderr)

        yield announce
        return
    with bar() as draw:
        yield draw

"""Every error that qcompiler raises on purpose. A message names the cause and the fix."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class QCompilerError(Exception):
    """The base of all of qcompiler's errors."""


class ModelError(QCompilerError):
    """The model cannot be read, converted or run."""


class DataError(QCompilerError):
    """The data cannot be read, or does not fit the model."""


class ConfigError(QCompilerError):
    """An option, a config file or a target descriptor is wrong, or an optional dependency is missing."""


class OutputError(QCompilerError):
    """A result cannot be written."""


class RankError(QCompilerError):
    """Another of the processes that work together has stopped."""


class VerificationError(QCompilerError):
    """A model that qcompiler made failed its checks, and was not handed over."""


class RequirementError(QCompilerError):
    """A budget or a quality floor cannot be met. The message gives the best figure reached."""


@contextlib.contextmanager
def users_code(failure: str, advice: str = "") -> Iterator[None]:
    """Whatever a function of the user's raises within this is a fault in the options."""
    try:
        yield
    except Exception as error:
        raise ConfigError(f"{failure} with {type(error).__name__}: {brief(error)}. {advice}".rstrip()) from error


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `wrong`, with a space in front; empty if none is near."""
    by_lower_case = {name.lower(): name for name in known}
    near = difflib.get_close_matches(wrong.lower(), by_lower_case, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(by_lower_case[name]) for name in near)}?" if near else ""


def printable(text: str) -> str:
    """Names come from the model, and a terminal must not act on what is in them."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def brief(error: BaseException, limit: int = 400) -> str:
    """Another library's message, on one line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[:limit]}…"

"""Write docs/reference.md from the commands' help and the functions' docstrings. A test holds the two together.

python scripts/write_reference.py
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

import qcompiler as qc
from qcompiler.cli import app

PAGE = Path(__file__).resolve().parents[1] / "docs" / "reference.md"

_OPENING = """\
# Command and API reference

Each command is also a function of the same name. The options of `quantize` and its config file are in
[options.md](options.md), and exit statuses in [formats.md](formats.md#exit-status). Progress goes to stderr, and
results to stdout. `scripts/write_reference.py` writes this page from the code."""
_IMAGE_FLAGS = ("--preprocess", "--mean", "--std", "--resize", "--crop", "--layout", "--letterbox", "--fill", "--bgr")
_TOPICS = {
    "quantize": "accuracy",
    "convert": "pytorch",
    "export": "deploying",
    "inspect": "budgets",
    "sweep": "budgets",
    "compare": "compare",
    "finetune": "retraining",
    "prune": "pruning",
    "synthesize": "no-data",
    "check": "targets",
    "targets": "targets",
}


def page() -> str:
    return "\n\n".join([_OPENING, "## Commands", *_commands(), "## Functions", *_functions(), *_classes()]) + "\n"


def _table(heads: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    cells = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (heads, *rows))
    first, *rest = (f"| {line} |" for line in cells)
    return "\n".join([first, "|---" * len(heads) + "|", *rest])


def _row(parameter: Any) -> tuple[str, str]:
    names = ", ".join([*parameter.opts, *parameter.secondary_opts]) if parameter.opts[0].startswith("-") else ""
    text = parameter.help.replace("[default: ", "Default: ").removesuffix("]")
    if parameter.required and names:
        text += " Required."
    elif names and parameter.default is not None and not parameter.is_flag:
        text += f" Default: {parameter.default}"
    return f"`{' '.join(filter(None, (names, parameter.metavar)))}`", text


def _commands() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        text, _, example = command.help.partition("\n\nExample: ")
        flags = {parameter.opts[0] for parameter in command.params}
        shared = _IMAGE_FLAGS if flags.issuperset(_IMAGE_FLAGS) else ()
        more = [f"See [{_TOPICS[name]}.md]({_TOPICS[name]}.md)."] if name in _TOPICS else []
        more += ["It also takes the [flags for images](#flags-for-images)."] if shared else []
        yield f"### `qcompiler {name}`"
        yield "\n".join([textwrap.fill(" ".join(text.split()), 120), *more])
        yield f"```sh\n{example}\n```"
        yield _table(("Argument", "Meaning"), [_row(each) for each in command.params if each.opts[0] not in shared])
    yield "### Flags for images"
    yield "In Python they are one argument, `preprocess`: a [preset](data.md#images)'s name or a `qc.Preprocess`."
    rows = [_row(each) for each in group.commands["quantize"].params if each.opts[0] in _IMAGE_FLAGS]
    yield _table(("Argument", "Meaning"), rows)


def _functions() -> Iterator[str]:
    for name in qc.__all__:
        if inspect.isfunction(function := getattr(qc, name)):
            signature = inspect.signature(function)
            bare = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
            call = f"qc.{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
            yield f"### `qc.{name}`"
            yield f"```text\n{textwrap.fill(call, 120, subsequent_indent='    ')}\n```"
            yield inspect.getdoc(function) or ""
    yield "### `qc.targets`"
    yield (
        "`qc.targets()` gives every installed `Target`, and `qc.targets(name)` or `qc.targets.load(name)` the one of\n"
        "that name or in that file. `qc.targets.names()` lists the names."
    )


def _classes() -> Iterator[str]:
    classes = {name: each for name in qc.__all__ if inspect.isclass(each := getattr(qc, name))}
    for title, errors in (("Classes", False), ("Errors", True)):
        chosen = {name: each for name, each in classes.items() if issubclass(each, Exception) == errors}
        yield f"## {title}"
        yield _table(("Name", "Meaning"), [(f"`qc.{name}`", _summary(each)) for name, each in chosen.items()])


def _summary(kind: type) -> str:
    return " ".join((inspect.getdoc(kind) or "").partition("\n\n")[0].split())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

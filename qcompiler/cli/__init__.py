"""The command line. Progress goes to stderr and results to stdout; the work is all in the API."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated

import typer

from qcompiler.cli import budgets, comparing, compiling, export, pruning, retraining, synthesis, targets
from qcompiler.cli.options import with_image_flags
from qcompiler.cli.terminal import guarded
from qcompiler.version import __version__

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

_COMMANDS: tuple[Callable[..., None], ...] = (
    compiling.demo,
    compiling.quantize,
    compiling.convert,
    export.export,
    budgets.inspect,
    budgets.sweep,
    comparing.compare,
    retraining.finetune,
    pruning.prune,
    synthesis.synthesize,
    targets.check,
    targets.targets,
)
for command in _COMMANDS:
    app.command()(guarded(with_image_flags(command)))


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"qcompiler {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make trained networks small and fast for edge runtimes, and check the result.

    Exit status: 0 done, 1 `check` found violations, 2 bad input or usage, 3 a budget or floor cannot be met.
    """


def main() -> None:
    app(prog_name="qcompiler")

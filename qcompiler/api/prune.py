"""`prune`: a float model with whole channels removed."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from qcompiler import documents, extras
from qcompiler.config import Select, resolve
from qcompiler.errors import DataError, ModelError
from qcompiler.files import Files, PathLike
from qcompiler.fitting import runner
from qcompiler.ir import serialize
from qcompiler.ir.model import Array
from qcompiler.ir.ops import QUANTIZERS
from qcompiler.job.opening import open_job
from qcompiler.job.reporting import together, write_report
from qcompiler.job.result import Outcome
from qcompiler.job.runs import run_of
from qcompiler.job.split import Share, Split
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.progress import ProgressOption, shows_progress
from qcompiler.pruning.options import Options
from qcompiler.pruning.pruner import Pruner
from qcompiler.pruning.verification import report_on
from qcompiler.report.pruning import PruningReport

_VOUCHING = Share(0.2, 256)


class Pruned(Outcome[PruningReport]):
    """A verified float model with fewer channels, and the report on it."""


@shows_progress
def prune(
    model: object,
    data: object,
    *,
    keep: str | Sequence[str] | Mapping[str, str | float],
    score: str | Callable[[str, Array], Any] = "hessian",
    repair: bool = True,
    protect: str | Select | Sequence[str | Select] = (),
    channel_group: int | None = None,
    target: Any = None,
    seed: int | None = None,
    preprocess: Any = None,
    output: PathLike | None = None,
    report: PathLike | None = None,
    progress: ProgressOption = None,
) -> Pruned:
    """Remove whole channels and attention heads until the model is within `keep`, and refit what is left.

    `keep` limits `weights`, `macs` or both: "weights=50%", or {"weights": "3MB", "macs": "1.5G"}. `score` is "hessian",
    "magnitude", or a function of a layer's name and weights (a row for each output channel) that gives each row's
    worth. The nodes that `protect` selects keep their shapes and weights. Layers keep multiples of `channel_group`
    channels, which by default suits the `target`. With `output`, the result is also saved there, and with `report` its
    report is written to that folder.
    """
    given = {"keep": keep, "score": score, "repair": repair, "protect": protect, "channel_group": channel_group}
    options = documents.validate(Options, {key: item for key, item in given.items() if item is not None}, "options")
    settings = {"target": target, "seed": seed, "preprocess": preprocess}
    with together(output, report) as files:
        pruner = open_pruner(model, data, options, settings, progress, files)
        kept = pruner.choose(options.keep)
        written = serialize.write(pruner.pruned(kept))
        result = Pruned(written, report_on(written, pruner, options.keep, kept), files.inputs)
        if report is not None:
            flags: dict[str, Any] = given | settings
            run = run_of("prune", model, data=data, output=output, **flags)
            result.report = result._page = result.report.model_copy(update={"run": run})
        write_report(result.report, report, files)
        result._write(output, files)
    return result


def open_pruner(
    model: object,
    data: object,
    options: Options,
    settings: Mapping[str, Any],
    progress: ProgressOption = None,
    files: Files | None = None,
) -> Pruner:
    """Read and check everything that can be, before any long work. `settings` are options of `Config`."""
    if data is None:
        raise DataError("pruning needs data: a few hundred samples like those that the model will see.")
    if options.score == "hessian":
        extras.require("torch", "pruning by Hessian scores (but not --score magnitude)")
    config = resolve(None, settings)
    program, job = open_job(model, data, config, progress, files)
    if any(node.op in QUANTIZERS for node in program.nodes()):
        raise ModelError("the model is quantized already. Prune the float model, and quantize the result.")
    if options.repair or options.score == "hessian":
        split = Split(job.data).with_vouching(_VOUCHING.of(len(job.data)), config.seed)
    else:  # nothing is fitted
        split = Split(job.data, vouching=job.data.sample(_VOUCHING.most))
    job = replace(job, split=split)
    runner.run([Canonicalize()], program, job)
    return Pruner(program, job, options)

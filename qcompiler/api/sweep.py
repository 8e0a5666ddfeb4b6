"""`sweep`: the best model at each of several sizes, from one calibration."""

from __future__ import annotations

from typing import Any

from qcompiler import pipeline
from qcompiler.api.quantize import ConfigLike, default_pipeline
from qcompiler.config import Config, resolve
from qcompiler.errors import ConfigError, DataError
from qcompiler.files import PathLike
from qcompiler.fitting import runner
from qcompiler.job.opening import open_job, with_vouching
from qcompiler.job.reporting import together, write_report
from qcompiler.job.runs import run_of
from qcompiler.progress import ProgressOption, shows_progress
from qcompiler.report.frontier import Sweep
from qcompiler.sweeping import swept

_MOST_POINTS = 99


@shows_progress
def sweep(
    model: object,
    data: object,
    *,
    points: int = 7,
    models: PathLike | None = None,
    report: PathLike | None = None,
    config: ConfigLike = None,
    progress: ProgressOption = None,
    **options: Any,
) -> Sweep:
    """Compile at `points` budgets, from the least that the candidate widths allow to the most.

    `options` are those of `quantize`, but for budgets and floors. The budget is on the weights, on the activations if
    only they have candidates, or on the total if both have. With `models`, each model is saved in that folder; with
    `report`, `report.json` and `index.html` are.
    """
    if data is None:
        raise DataError("a sweep needs data: a few hundred samples like those that the model will see.")
    if isinstance(points, bool) or not isinstance(points, int) or not 2 <= points <= _MOST_POINTS:
        raise ConfigError(f"a sweep takes 2 to {_MOST_POINTS} points, not {points!r}.")
    key, settings = _settings(config, options)
    steps = default_pipeline(settings)
    pipeline.checked(steps, settings, whole=True)
    with together(None, report, [config]) as files:
        paths = files.writes_in(models, "a model", (f"{number:02}.onnx" for number in range(1, points + 1)))
        program, job = open_job(model, data, settings, progress, files, may_cut=True)
        context = runner.run(steps[: steps.index("search_bits")], program, with_vouching(job))
        whole = swept(program, context, steps[steps.index("place") :], key, points, paths, files)
        unlimited = settings.model_copy(update={"budget": None})
        run = run_of("sweep", model, data=data, points=points, config=unlimited, config_file=config)
        whole = whole.model_copy(update={"run": run})
        write_report(whole, report, files)
    return whole


def _settings(config: ConfigLike, options: dict[str, Any]) -> tuple[str, Config]:
    """What is swept, and the options with a budget on it."""
    settings = resolve(config, {**options, "budget": {"total": "100%"}})
    if options.get("budget") is not None or settings.has_floor or settings.widths is not None:
        raise ConfigError("a sweep sets its own budgets: leave out budget, min_sqnr, max_drop and widths.")
    weights, activations = (isinstance(bits, tuple) for bits in (settings.weight_bits, settings.activation_bits))
    if not activations and not weights and settings.weight_bits is not None:
        raise ConfigError("a sweep needs widths to choose from, as in --weight-bits 2,4,8.")
    key = "weights" if not activations else "total" if weights else "activations"
    return key, resolve(settings, {"budget": {key: "100%"}})

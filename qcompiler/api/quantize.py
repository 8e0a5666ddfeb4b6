"""`quantize`, and the pipeline behind it as a list that toolchains can edit."""

from __future__ import annotations

import gc
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import onnx

from qcompiler import pipeline as passes
from qcompiler import targets
from qcompiler.config import Config, resolve
from qcompiler.errors import ConfigError, DataError
from qcompiler.files import PathLike, is_tflite
from qcompiler.fitting import runner
from qcompiler.ir.program import Program
from qcompiler.job.context import Pass
from qcompiler.job.deployment import refuse_undeployable
from qcompiler.job.finishing import finish
from qcompiler.job.job import Job
from qcompiler.job.opening import open_job, with_vouching
from qcompiler.job.reporting import together, write_report
from qcompiler.job.result import Result
from qcompiler.job.runnable import with_invented_data
from qcompiler.job.saved_config import config_text
from qcompiler.job.sharding import ranks_for, shared
from qcompiler.passes.refuse_ops import RefuseOps
from qcompiler.progress import ProgressOption, shows_progress
from qcompiler.synthesis.opening import is_synthetic, open_synthetic_job

ConfigLike = Config | Mapping[str, Any] | PathLike | None


@shows_progress
def quantize(
    model: object,
    data: object = None,
    *,
    config: ConfigLike = None,
    pipeline: Sequence[Pass] | None = None,
    output: PathLike | None = None,
    report: PathLike | None = None,
    tensorboard: PathLike | None = None,
    save_config: PathLike | None = None,
    progress: ProgressOption = None,
    **options: Any,
) -> Result:
    """Compile a float model into a verified QDQ ONNX model.

    `model` is a path, an `onnx.ModelProto`, a `torch.nn.Module` or a `keras.Model`, and is not changed. `data` holds
    the samples to calibrate on, which weights alone (`activation_bits="float"`) can do without. A decoder
    takes a text file, and may be a `transformers` causal model or its folder. `options` are the
    fields of `Config` (`target`, `weight_bits`, `min_sqnr`, ...), and override `config`. `pipeline` replaces the list
    of passes. Progress is drawn in a terminal or a notebook, unless `progress` is False, or a function: that is called
    with a stage's name, its steps done, and their total.
    `output` is a file for the model, `save_config` one for `result.config`, and `report` a folder for
    `report.json` and `index.html`: all are checked before the work starts, and replaced together. `tensorboard` is a
    folder for event files. Under torchrun, every process must make the same call: they share the work, all get the
    result, and only the first writes.
    With `data="synthetic"`, the samples are made from the model, as `synthesize` does. An `output` named .tflite is
    written for LiteRT, and makes `litert` the default target.
    """
    settings = resolve(config, options)
    if data is None:
        _refuse_without_data(settings, has_page=report is not None or tensorboard is not None)
    if settings.state and is_synthetic(data):
        raise DataError("--state needs real sequences, and synthetic samples are none. Give some as --data.")
    if is_tflite(output) and "target" not in settings.model_fields_set:
        settings = resolve(settings, {"target": "litert"})
    if options.get("io") is not None and output is not None and not is_tflite(output):
        raise ConfigError(f"--io is for a .tflite file, and the output is '{output}'. Drop it, or name that .tflite.")
    steps = passes.checked(default_pipeline(settings) if pipeline is None else pipeline, settings, whole=True)
    if save_config is not None:
        config_text(settings, save_config)  # refuses what no file can hold
    with ExitStack() as writing:
        with ranks_for(settings) as ranks:
            if not ranks.leads:
                output = report = tensorboard = save_config = progress = None
            files, details = writing.enter_context(together(output, report, [model, data, config], exports=True)), None
            files.writes(save_config, "the saved config")
            if report is not None or tensorboard is not None:
                from qcompiler.comparison.detailing import Detailing

                details = Detailing(report, tensorboard, files)
            opener = open_synthetic_job if is_synthetic(data) else partial(open_job, may_cut=True, decodes=True)
            program, job = opener(model, data, settings, progress, files)
            job = _without_data(job) if data is None else with_vouching(job)
            if details is not None:
                details.follow(job, program)
            result = shared(job, ranks, partial(_compile, steps, program, details and details.stage))
        if details is not None:
            call = {"data": data, "output": output, "pipeline": pipeline, "config_file": config}
            result._page = details.of_quantization(result.report, result._model, job, model, call)
        if job.source.is_huge:  # writing takes memory, and graphs are cycles that hold on to their weights
            del program
            job.source.weights.clear()
            gc.collect()
        write_report(result._page, report, files)
        result._write_config(save_config, files)
        result._write(output, files)
    return result


def _without_data(job: Job) -> Job:
    if job.choice.activation_bits != "float":
        raise DataError(
            "quantizing needs data: a few hundred samples like those that the model will see. Give --data, or "
            "--activation-bits float to quantize the weights alone."
        )
    if job.config.state and job.decoder is None:
        raise DataError("--state needs data. Give --data, or do without it.")
    return job if job.is_blind else with_invented_data(job)


def _refuse_without_data(config: Config, has_page: bool) -> None:
    needs = {
        "a quality floor": config.has_floor,
        "a search for widths": config.searches and config.widths is None,
        "--effort max": config.effort == "max",
        'the range search "hessian"': config.searches_by_hessian,
        "a report": has_page,
    }
    for what in (what for what, is_asked in needs.items() if is_asked):
        raise DataError(f"{what} needs data. Give --data, or do without it.")


def _compile(steps: Sequence[Pass], program: Program, watch: Any, job: Job) -> Result:
    def after(name: str, program: Program) -> None:
        if name == RefuseOps().name:
            refuse_undeployable(program, job)
        if watch is not None:
            watch(name, program)

    return finish(program, runner.run(steps, program, job, after))


def default_pipeline(config: ConfigLike = None, **options: Any) -> passes.Pipeline:
    """The passes that `quantize` runs with these options, in order."""
    settings = resolve(config, options)
    return passes.passes_for(settings, targets.load(settings.target))


def run_passes(
    pipeline: Sequence[Pass], model: object, data: object | None = None, *, config: ConfigLike = None, **options: Any
) -> onnx.ModelProto:
    """The model as some passes leave it, not verified: with Q/DQ nodes if they fitted its ranges, else in float."""
    settings = resolve(config, options)
    steps = passes.checked(pipeline, settings, whole=False)
    program, job = open_job(model, data, settings, decodes=True)
    runner.run(steps, program, job)
    return runner.snapshot(program, job).to_proto()

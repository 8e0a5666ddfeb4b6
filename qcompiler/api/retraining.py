"""`to_torch`, `prepare_qat` and `to_onnx`: into a trainable module, and back."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import onnx

from qcompiler import pipeline as passes
from qcompiler.api.quantize import ConfigLike, default_pipeline
from qcompiler.config import resolve
from qcompiler.data import open_data
from qcompiler.errors import DataError
from qcompiler.extras import require
from qcompiler.files import Files, PathLike
from qcompiler.fitting import runner
from qcompiler.frontends import input_specs
from qcompiler.job.context import Pass
from qcompiler.job.opening import open_job, with_vouching
from qcompiler.job.reporting import together
from qcompiler.progress import ProgressOption, shows_progress
from qcompiler.qdq.saving import write_model

if TYPE_CHECKING:
    from qcompiler.training.module import QuantizedModule

_LOGGER = logging.getLogger("qcompiler")


def to_torch(
    model: object,
    *,
    float_model: object | None = None,
    weight_training: str = "lsq",
    activation_training: str = "lsq",
    weight_candidates: tuple[int, ...] = (),
    activation_candidates: tuple[int, ...] = (),
) -> QuantizedModule:
    """A float or QDQ model as a `torch.nn.Module` that computes the same, with a trainable quantizer for each scale.

    The training methods are "lsq", "threshold" (only clipped values move a scale), "ste" (scales stay as they are), or
    one from `register_quantizer`. With `float_model`, the one that `model` was made from, the weights start from their
    unrounded values; they still round to the file's integers. With `weight_candidates` or `activation_candidates`, each
    quantizer also holds grids of those widths, and the module's `switch` makes one of them active.
    """
    require("torch", "retraining")
    from qcompiler.retraining import modules
    from qcompiler.training.candidates import Candidates

    candidates = Candidates(weight_candidates=weight_candidates, activation_candidates=activation_candidates)
    _, job = open_job(model, None, resolve(None, {}))
    program = modules.lifted(job)
    if float_model is not None:
        modules.start_from_float(program, modules.float_program(float_model, None)[0], job)
    target = modules.target_of(job.source)
    module = modules.trainable(program, job, weight_training, activation_training, target, candidates)
    for warning in job.log.warnings:
        _LOGGER.warning(warning)
    return module


@shows_progress
def prepare_qat(
    model: object,
    data: object,
    *,
    weight_training: str = "lsq",
    activation_training: str = "lsq",
    weight_candidates: tuple[int, ...] = (),
    activation_candidates: tuple[int, ...] = (),
    config: ConfigLike = None,
    pipeline: Sequence[Pass] | None = None,
    progress: ProgressOption = None,
    **options: Any,
) -> QuantizedModule:
    """Compile a float model as `quantize` does, with the same options, into a module for quantization-aware training.

    Untrained, it gives the file that `quantize` would. Its weights are the float ones, each moved no further than it
    takes to round as the compiler chose. The training methods and candidates are those of `to_torch`.
    """
    require("torch", "retraining")
    from qcompiler.retraining import modules
    from qcompiler.training.candidates import Candidates
    from qcompiler.training.quantizers import known_method

    candidates = Candidates(weight_candidates=weight_candidates, activation_candidates=activation_candidates)
    known_method("weights", weight_training)
    known_method("activations", activation_training)
    if data is None:
        raise DataError("quantizing needs data: a few hundred samples like those that the model will see.")
    settings = resolve(config, options)
    steps = passes.checked(default_pipeline(settings) if pipeline is None else pipeline, settings, whole=True)
    program, job = open_job(model, data, settings, progress, Files([config]))
    runner.run(steps, program, with_vouching(job))
    for warning in job.log.warnings:
        _LOGGER.warning(warning)
    return modules.trainable(program, job, weight_training, activation_training, job.target, candidates)


def to_onnx(
    module: object, data: object | None = None, *, preprocess: Any = None, output: PathLike | None = None
) -> onnx.ModelProto:
    """The module's graph with its present integers and scales, verified. With `output`, it is also saved there.

    It is run against the module on a few samples: of `data`, else of the data that `prepare_qat` had, else made up.
    """
    require("torch", "retraining")
    from qcompiler.retraining import modules

    own = modules.unwrapped(module)
    source = None if data is None else open_data(data, resolve(None, {"preprocess": preprocess}).preprocess)
    with together(output, reads=[*own.sources, *(source.paths if source else ())]) as files:
        model = modules.verified(own, None if source is None else source.bind(input_specs(own.skeleton)))
        for warning in modules.broken_rules(model, own.target):
            _LOGGER.warning(warning)
        if output is not None:
            write_model(model, output, files)
    return model.to_proto()

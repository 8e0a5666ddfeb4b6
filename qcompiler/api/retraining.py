"""`to_torch`, `prepare_qat` and `to_onnx`: into a trainable module, and back."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx

from qcompiler import pipeline as passes
from qcompiler import targets
from qcompiler.api.quantize import ConfigLike, default_pipeline
from qcompiler.config import resolve
from qcompiler.data import Dataset, open_data
from qcompiler.errors import DataError, ModelError
from qcompiler.extras import require
from qcompiler.files import Files, PathLike
from qcompiler.fitting import runner
from qcompiler.frontends import input_specs
from qcompiler.ir.model import Array, Model
from qcompiler.ir.program import Program
from qcompiler.job.context import Pass
from qcompiler.job.job import Job, Progress
from qcompiler.job.opening import open_job, with_vouching
from qcompiler.job.reporting import together
from qcompiler.job.runnable import with_invented_data
from qcompiler.log import listing
from qcompiler.measure.original import Original
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.passes.fold_batch_norm import FoldBatchNorm
from qcompiler.qdq import metadata
from qcompiler.qdq.checking import violations
from qcompiler.qdq.foreign import infer_rules
from qcompiler.qdq.lift import QUANTIZE, lift
from qcompiler.qdq.saving import write_model
from qcompiler.runtime.validation import validate
from qcompiler.targets.schema import Target

if TYPE_CHECKING:
    from qcompiler.training.module import QuantizedModule

_LOGGER = logging.getLogger("qcompiler")
_EXAMPLES = 4
_MADE_UP_GAINS = (1, -1, 0.5, 2)


def to_torch(
    model: object, *, float_model: object | None = None, weight_training: str = "lsq", activation_training: str = "lsq"
) -> QuantizedModule:
    """A float or QDQ model as a `torch.nn.Module` that computes the same, with a trainable quantizer for each scale.

    The training methods are "lsq", "threshold" (only clipped values move a scale), "ste" (scales stay as they are), or
    one from `register_quantizer`. With `float_model`, the one that `model` was made from, the weights start from their
    unrounded values; they still round to the file's integers.
    """
    require("torch", "retraining")
    _, job = open_job(model, None, resolve(None, {}))
    program = lifted(job)
    if float_model is not None:
        start_from_float(program, float_program(float_model, None)[0], job)
    module = trainable(program, job, weight_training, activation_training, target_of(job.source))
    for warning in job.log.warnings:
        _LOGGER.warning(warning)
    return module


def prepare_qat(
    model: object,
    data: object,
    *,
    weight_training: str = "lsq",
    activation_training: str = "lsq",
    config: ConfigLike = None,
    pipeline: Sequence[Pass] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> QuantizedModule:
    """Compile a float model as `quantize` does, with the same options, into a module for quantization-aware training.

    Untrained, it gives the file that `quantize` would. Its weights are the float ones, each moved no further than it
    takes to round as the compiler chose.
    """
    require("torch", "retraining")
    from qcompiler.training.quantizers import known_method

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
    return trainable(program, job, weight_training, activation_training, job.target)


def to_onnx(
    module: object, data: object | None = None, *, preprocess: Any = None, output: PathLike | None = None
) -> onnx.ModelProto:
    """The module's graph with its present integers and scales, verified. With `output`, it is also saved there.

    It is run against the module on a few samples: of `data`, else of the data that `prepare_qat` had, else made up.
    """
    require("torch", "retraining")
    own = _unwrapped(module)
    source = None if data is None else open_data(data, resolve(None, {"preprocess": preprocess}).preprocess)
    with together(output, reads=[*own.sources, *(source.paths if source else ())]) as files:
        model = verified(own, None if source is None else source.bind(input_specs(own.skeleton)))
        for warning in broken_rules(model, own.target):
            _LOGGER.warning(warning)
        if output is not None:
            write_model(model, output, files)
    return model.to_proto()


def lifted(job: Job) -> Program:
    """The job's model, with its quantizers and the rules that they keep to in the plan."""
    program = lift(job.source)
    infer_rules(program)
    if opaque := [node.name for node in program.nodes(*QUANTIZE, "DynamicQuantizeLinear")]:
        job.log.warn(
            f"No gradient passes {listing(opaque)}, whose integers do not go straight to a DequantizeLinear with a "
            "constant float32 scale. The layers before them will not train."
        )
    return program


def float_program(model: object, data: object | None) -> tuple[Program, Job]:
    """A model with its constants and BatchNormalization folded."""
    program, job = open_job(model, data, resolve(None, {}))
    runner.run([Canonicalize(), FoldBatchNorm()], program, job)
    return program, job


def start_from_float(program: Program, original: Program, job: Job) -> None:
    from qcompiler.training.float_start import start_from

    left = start_from(program, original)
    if left and len(left) == len(program.plan.of("weight")):
        raise ModelError(
            "none of the float model's weights are the quantized model's before rounding. Give the model that it was "
            "made from, or leave float_model out."
        )
    if left:
        job.log.warn(f"The float model has no match for {listing(left)}, which start from the file's own values.")


def target_of(model: Model) -> Target | None:
    """The target that a file names, if it is installed."""
    about = metadata.read(model.proto)
    return targets.load(about.target) if about and about.target in targets.names() else None


def trainable(
    program: Program, job: Job, weight_training: str, activation_training: str, target: Target | None
) -> QuantizedModule:
    from qcompiler.training.module import QuantizedModule

    module = QuantizedModule(program, weight_training, activation_training, target)
    module.sources = job.inputs
    if job.split is not None:
        module.examples = _examples(job.data)
    return module


def verified(module: QuantizedModule, data: Dataset | None = None) -> Model:
    """The module as a model that passes the checker, loads, and agrees with the module."""
    from qcompiler.training.agreement import check_agreement
    from qcompiler.training.writeback import to_model

    model = to_model(module)
    validate(model, module.skeleton)
    check_agreement(module, model, _examples(data) if data is not None else module.examples or _made_up(model))
    return model


def broken_rules(model: Model, target: Target | None) -> list[str]:
    """A warning, if the model does not conform to its target."""
    broken = [] if target is None else violations(model, target)
    if target is None or not broken:
        return []
    return [f"The result breaks {len(broken)} of the rules of target '{target.name}'. The first is {broken[0]}"]


def _examples(data: Dataset) -> list[dict[str, Array]]:
    return [batch.feeds for batch in data.sample(_EXAMPLES).batches(1)]


def _made_up(model: Model) -> list[dict[str, Array]]:
    settings = resolve(None, {})
    try:
        job = with_invented_data(Job(targets.load(settings.target), settings, Original(model)))
    except DataError as error:
        raise DataError(
            "the model does not run on made-up input, so it cannot be checked. Give to_onnx a few samples as `data`."
        ) from error
    feeds = next(job.data.batches(1)).feeds
    return [
        {name: np.asarray(x * gain, x.dtype) if x.dtype.kind == "f" else x for name, x in feeds.items()}
        for gain in _MADE_UP_GAINS
    ]


def _unwrapped(module: object) -> QuantizedModule:
    """The module itself, or the one that DistributedDataParallel, torch.compile or a Keras layer holds."""
    from qcompiler.training.module import QuantizedModule

    inner: Any = module
    while not isinstance(inner, QuantizedModule):
        if (inner := getattr(inner, "_orig_mod", None) or getattr(inner, "module", None)) is None:
            raise ModelError(
                f"to_onnx takes a module from to_torch or prepare_qat, not a {type(module).__name__}. "
                "For a float model, use qcompiler.convert."
            )
    return inner

"""From an open job to a trainable module, and from that to a verified model."""

from __future__ import annotations

from typing import Any

import numpy as np

from qcompiler import targets
from qcompiler.config import resolve
from qcompiler.data import Dataset
from qcompiler.errors import DataError, ModelError
from qcompiler.fitting import runner
from qcompiler.ir.model import Array, Model
from qcompiler.ir.program import Program
from qcompiler.job.job import Job
from qcompiler.job.opening import open_job
from qcompiler.job.runnable import with_invented_data
from qcompiler.log import listing
from qcompiler.measure.original import Original
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.passes.fold_batch_norm import FoldBatchNorm
from qcompiler.qdq import metadata
from qcompiler.qdq.checking import violations
from qcompiler.qdq.foreign import infer_rules
from qcompiler.qdq.lift import QUANTIZE, lift
from qcompiler.runtime.validation import validate
from qcompiler.targets.schema import Target
from qcompiler.training.agreement import check_agreement
from qcompiler.training.candidates import Candidates
from qcompiler.training.float_start import start_from
from qcompiler.training.module import QuantizedModule
from qcompiler.training.writeback import to_model

_EXAMPLES = 4
_MADE_UP_GAINS = (1, -1, 0.5, 2)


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
    program: Program,
    job: Job,
    weight_training: str,
    activation_training: str,
    target: Target | None,
    candidates: Candidates | None = None,
) -> QuantizedModule:
    module = QuantizedModule(program, weight_training, activation_training, target, candidates)
    module.sources = job.inputs
    if job.split is not None:
        module.examples = _examples(job.data)
    return module


def verified(module: QuantizedModule, data: Dataset | None = None) -> Model:
    """The module as a model that passes the checker, loads, and agrees with the module."""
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


def unwrapped(module: object) -> QuantizedModule:
    """The module itself, or the one that DistributedDataParallel, torch.compile or a Keras layer holds."""
    inner: Any = module
    while not isinstance(inner, QuantizedModule):
        if (inner := getattr(inner, "_orig_mod", None) or getattr(inner, "module", None)) is None:
            raise ModelError(
                f"to_onnx takes a module from to_torch or prepare_qat, not a {type(module).__name__}. "
                "For a float model, use qcompiler.convert."
            )
    return inner

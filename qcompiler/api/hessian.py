"""`hessian`: how much a model's weights and activations matter to its outputs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from qcompiler import documents, extras
from qcompiler.config import resolve
from qcompiler.data import Preprocess
from qcompiler.documents import Document, Many, Word
from qcompiler.errors import ConfigError, DataError, ModelError
from qcompiler.ir import serialize
from qcompiler.ir.model import Array
from qcompiler.ir.ops import QUANTIZERS
from qcompiler.job.opening import open_job

_BATCH = 4


class _Options(Document):
    of: Many[str]
    per: Annotated[Literal["tensor", "channel", "element"], Word]
    axis: int | None
    per_sample: bool
    samples: int = Field(ge=1)
    tolerance: float = Field(ge=0)
    max_iterations: int = Field(ge=1)


def hessian(
    model: object,
    data: object,
    of: str | list[str] | tuple[str, ...] = "weights",
    *,
    per: Literal["tensor", "channel", "element"] = "tensor",
    axis: int | None = None,
    per_sample: bool = False,
    samples: int = 32,
    tolerance: float = 0.1,
    max_iterations: int = 32,
    seed: int = 0,
    device: str = "cpu",
    preprocess: Preprocess | Mapping[str, Any] | None = None,
) -> dict[str, Array]:
    """Label-free Hutchinson estimates of the Hessian's diagonal, by tensor name.

    `of` is "weights", "activations" (the outputs of the ops that have weights), or a list of tensor names. The diagonal
    is summed `per` tensor or channel, or left per element: an error of mean square e in each of the elements summed
    adds e × the estimate to the outputs' noise over their signal. Channels lie along `axis`; by default they are the
    layer's output channels. It is the mean over at most `samples` of the data, or with `per_sample` a row for each.

    Random projections are added until the relative standard error of every estimate is under `tolerance`, or there
    have been `max_iterations` of them.
    """
    extras.require("torch", "estimating Hessians")
    given = {"of": of, "per": per, "axis": axis, "per_sample": per_sample, "samples": samples}
    options = documents.validate(
        _Options, given | {"tolerance": tolerance, "max_iterations": max_iterations}, "options"
    )
    if options.axis is not None and options.per != "channel":
        raise ConfigError('axis goes with per="channel" only.')
    if data is None:
        raise DataError("a Hessian needs data: a few dozen samples like those that the model will see.")
    config = resolve(None, {"seed": seed, "device": device, "preprocess": preprocess})
    program, job = open_job(model, data, config)
    if any(program.nodes(*QUANTIZERS)):
        raise ModelError("the model is quantized already. Give the float model that it was made from.")
    serialize.infer_types(program)
    from qcompiler.interpreter.hessian import Hessians
    from qcompiler.interpreter.requests import requests_for

    wanted = of if isinstance(of, str) else list(options.of)
    requests = requests_for(program, wanted, options.per, options.axis, options.per_sample)
    subset, batch_size = job.data.sample(options.samples), min(job.batch_size, _BATCH)
    service = Hessians(
        program, subset, config.seed, config.device, batch_size, options.tolerance, options.max_iterations
    )
    return {name: array.copy() for name, array in service.estimate(requests).items()}

"""`inspect`: what a model costs, and what its target could make of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from qcompiler import frontends, targets
from qcompiler.config import resolve
from qcompiler.data import open_data
from qcompiler.files import PathLike
from qcompiler.inspection import inspection_of
from qcompiler.job.context import Context
from qcompiler.job.split import Split
from qcompiler.log import Log
from qcompiler.measure.original import Original
from qcompiler.qdq import metadata
from qcompiler.report.inspection import Inspection
from qcompiler.targets.schema import Target


def inspect(
    model: object,
    data: object | None = None,
    *,
    target: PathLike | Target | None = None,
    shape: Mapping[str, Sequence[int] | int] | Sequence[int] | Sequence[str] | str | None = None,
    preprocess: Any = None,
) -> Inspection:
    """Count a float or quantized model's memory and operations, for each layer and in total.

    `target` defaults to the one that the model was compiled for, or else ort-cpu. Free dimensions come from `shape`
    (by input or by symbolic name), from `data`, or from the model's own record; a free batch is one.
    """
    config = resolve(None, {"target": target, "shape": shape, "preprocess": preprocess})
    descriptor = targets.load(config.target)
    source = None if data is None else open_data(data, config.preprocess)
    loaded, _ = frontends.load(model, source)
    about, log = metadata.read(loaded.proto), Log()
    split = None if source is None else Split(source.bind(frontends.input_specs(loaded)))
    if split is None and about is not None and about.schedule is not None and not config.shape:
        config = config.model_copy(update={"shape": about.schedule.shapes})
    if about is not None and about.target and target is None:
        if about.target in targets.names():
            descriptor = targets.load(about.target)
        else:
            log.note(f"The model was compiled for '{about.target}'. Give its descriptor with --target.")
    return inspection_of(Context(descriptor, config, Original(loaded), split, log=log))

"""Making sure that two models can be compared, on data that suits both."""

from __future__ import annotations

from collections.abc import Sequence

from qcompiler import frontends
from qcompiler.comparison.interface import conformed
from qcompiler.data import Dataset, InputSpec, Source
from qcompiler.errors import ModelError
from qcompiler.ir import ops
from qcompiler.ir.model import Model, graphs
from qcompiler.runtime.session import Session

SWAPPED = "Give the float model first, and the quantized one second."


def paired(model: Model, other: Model, sources: Sequence[Source]) -> tuple[Model, list[Dataset], list[str]]:
    """The quantized model with the float one's names, the data as both take it, and notes on the two."""
    if _is_quantized(model) and not _is_quantized(other):
        raise ModelError(f"the first model has quantizers, and the second has none. {SWAPPED}")
    other, renamed = conformed(other, model)
    specs = [_narrower(spec, other) for spec in frontends.input_specs(model)]
    sets = [source.bind(specs) for source in sources]
    try:
        Session(other, "unoptimized", lean=True).run(next(sets[0].batches(1)).feeds)
    except ModelError as error:
        raise ModelError(f"the quantized model does not run. {error}") from error
    notes = [f"The quantized model's '{old}' is taken for '{new}'." for old, new in renamed.items()]
    return other, sets, notes + ["The first model has quantizers too."] * _is_quantized(model)


def _is_quantized(model: Model) -> bool:
    return any(node.op_type in ops.QUANTIZERS for graph in graphs(model.proto.graph) for node in graph.node)


def _narrower(spec: InputSpec, other: Model) -> InputSpec:
    """With the sizes that either model fixes."""
    shape = next(each.shape for each in frontends.input_specs(other) if each.name == spec.name)
    if spec.shape is None or shape is None:
        return InputSpec(spec.name, spec.dtype, spec.shape or shape)
    pairs = list(zip(spec.shape, shape, strict=True))
    if any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise ModelError(
            f"the float model's input '{spec.name}' has shape {spec.shape}, and the quantized one's {shape}. "
            "Export the float model with the same shape, or with a free batch."
        )
    return InputSpec(spec.name, spec.dtype, tuple(b if isinstance(b, int) else a for a, b in pairs))

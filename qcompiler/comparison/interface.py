"""Giving a quantized model the float model's names for its inputs and outputs, which other tools change."""

from __future__ import annotations

from collections.abc import Sequence

import onnx

from qcompiler.errors import ModelError
from qcompiler.ir.model import Model, graphs, rename_tensors
from qcompiler.ir.program import Names
from qcompiler.ir.serialize import tensor_type
from qcompiler.log import listing

_ADVICE = "Give the float model that the file was made from."
Infos = Sequence[onnx.ValueInfoProto]


def conformed(quantized: Model, source: Model) -> tuple[Model, dict[str, str]]:
    """The model with the source's inputs and outputs, and what was renamed. Names decide first, and then the order."""
    inputs = _paired("input", source.inputs, quantized.inputs)
    outputs = _paired("output", source.proto.graph.output, quantized.proto.graph.output)
    renamed = {have.name: want.name for want, have in (*inputs, *outputs) if have.name != want.name}
    model = quantized.copy()
    graph = model.proto.graph
    del graph.output[:]
    graph.output.extend(have for _, have in outputs)
    if not renamed:
        return model, renamed
    used = {name for part in graphs(graph) for node in part.node for name in (*node.input, *node.output)}
    unique = Names(used | set(renamed.values()), first=1)
    names = {name: unique.fresh(name) for name in renamed.values() if name in used} | renamed
    rename_tensors(graph, names)
    return Model(model.proto, {names.get(name, name): array for name, array in model.weights.items()}), renamed


def _paired(what: str, wanted: Infos, given: Infos) -> list[tuple[onnx.ValueInfoProto, onnx.ValueInfoProto]]:
    by_name, names = {info.name: info for info in given}, [info.name for info in wanted]
    if len(wanted) != len(given) and not (what == "output" and set(names) <= set(by_name)):
        raise ModelError(
            f"the float model has the {what}s {listing(names)}, and the quantized one {listing(list(by_name))}. "
            + _ADVICE
        )
    others = (info for info in given if info.name not in names)
    pairs = [(info, by_name[info.name] if info.name in by_name else next(others)) for info in wanted]
    for want, have in pairs:
        (dtype, shape), (other_dtype, other_shape) = tensor_type(want), tensor_type(have)
        if dtype != other_dtype or not _may_agree(shape, other_shape):
            raise ModelError(
                f"the float model's {what} '{want.name}' is {dtype} {shape or []}, and the quantized one's "
                f"'{have.name}' is {other_dtype} {other_shape or []}. {_ADVICE}"
            )
    return pairs


def _may_agree(first: list[int | str | None] | None, second: list[int | str | None] | None) -> bool:
    if first is None or second is None:
        return True
    sizes = zip(first[1:], second[1:], strict=False)  # a batch that was freed by hand may still be declared
    return len(first) == len(second) and all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))

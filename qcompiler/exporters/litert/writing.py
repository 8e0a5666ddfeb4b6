"""The steps from a model to a .tflite file, and the file's inputs and outputs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from qcompiler import extras
from qcompiler.config import Io
from qcompiler.errors import ConfigError
from qcompiler.exporters.litert import grids
from qcompiler.exporters.litert.graph import FLOAT, Graph, Op, Tensor
from qcompiler.exporters.litert.integers import Integers
from qcompiler.exporters.litert.kernels import LAYERS
from qcompiler.exporters.litert.lowering import Lowered, lower, refuse_unknown
from qcompiler.exporters.litert.source import Source
from qcompiler.ir.model import Array, Model
from qcompiler.ir.quantizer import Quantizer
from qcompiler.runtime.adapters.flatbuffer import End, Flatbuffer

_FULL_RANGE = (
    "Some weights are -128, which LiteRT's specification rules out, so other CPUs' kernels may overflow on them. "
    "Test it on your device, or quantize the float model with --target litert."
)


def refuse_unwritable(model: Model, feeds: Mapping[str, Array]) -> None:
    """Stop at what cannot be written, whether or not the model is quantized yet."""
    _lowered(model, feeds)


def _lowered(model: Model, feeds: Mapping[str, Array]) -> tuple[Lowered, list[np.dtype[Any]]]:
    """Also the ONNX type of each output."""
    source = Source.of(model)
    refuse_unknown(source)
    source.settle(feeds)
    return lower(source), [tensor.dtype for tensor in source.program.graph.outputs]


def write(model: Model, feeds: Mapping[str, Array], io: Io = "float", for_micro: bool = False) -> Flatbuffer:
    """The file for inputs of the shapes in `feeds`. `io` is the type of the inputs and outputs that hold reals."""
    extras.require("litert", "writing a .tflite file")
    from qcompiler.exporters.litert.flatbuffer import serialize

    lowered, output_types = _lowered(model, feeds)
    source, integers = lowered.graph, Integers(lowered.graph, for_micro)
    graph = integers.graph
    for tensor in source.inputs:
        grid = integers.wanted.get(tensor) if tensor.dtype == FLOAT else None
        outer = _outer_grid(f"input '{tensor.name}'", grid, io) if tensor.dtype == FLOAT else None
        graph.inputs.append(end := tensor if outer is None else replace(tensor, dtype=outer.dtype, grid=outer))
        integers.forms[tensor] = end if grid is None else integers.on(end, grid)
    integers.run()
    names = [info.name for info in model.proto.graph.output]
    for name, dtype, tensor in zip(names, output_types, map(integers.form, source.outputs), strict=True):
        if tensor.is_real and dtype.kind not in "iu":
            is_fixed = tensor.data is not None and tensor.grid is None
            tensor = integers.on(tensor, None if is_fixed else _outer_grid(f"output '{name}'", tensor.grid, io))
        graph.outputs.append(tensor)
    graph.tidy()
    _name_outputs(graph, names)
    input_types = [feeds[tensor.name].dtype for tensor in graph.inputs]
    return Flatbuffer(
        serialize(graph),
        tuple(map(_end, graph.inputs, lowered.last_inputs, input_types)),
        tuple(map(_end, graph.outputs, lowered.last_outputs, output_types)),
        _float_ops(graph),
        sum(_products(op) for op in graph.ops if op.code in LAYERS),
        {tensor.name: grids.span(grid) for tensor in source.inputs if (grid := integers.wanted.get(tensor))},
        (_FULL_RANGE,) * any(_has_lowest_weight(op) for op in graph.ops if op.code in LAYERS),
    )


def _outer_grid(what: str, grid: Quantizer | None, io: Io) -> Quantizer | None:
    """An end with 16 bits keeps them."""
    if io == "float":
        return None
    if grid is None or grid.axis is not None:
        raise ConfigError(
            f"{what} is not quantized, so it cannot be {io}. "
            "Use --io float, or quantize the float model with --target litert-micro."
        )
    if io == "int8" or grids.bits(grid) > 8:
        return grid
    return replace(grid, zero_point=grid.zero_point + 128, low=0, high=255, signed=False)


def _name_outputs(graph: Graph, names: list[str]) -> None:
    """Each output must be a tensor of its own, which an op makes."""
    for index, (tensor, name) in enumerate(zip(list(graph.outputs), names, strict=True)):
        if tensor.data is not None or tensor in (*graph.inputs, *graph.outputs[:index]):
            tensor = graph.copied(tensor, tensor.shape)
        tensor.name, graph.outputs[index] = name, tensor


def _end(tensor: Tensor, channels_last: bool, source_type: np.dtype[Any]) -> End:
    scale, zero_point = (
        (None, None) if tensor.grid is None else (tensor.grid.scale.item(), tensor.grid.zero_point.item())
    )
    return End(tensor.name, tensor.shape, tensor.dtype.name, channels_last, scale, zero_point, source_type.name)


def _has_lowest_weight(layer: Op) -> bool:
    weights = layer.inputs[1]
    return weights.grid is not None and weights.data is not None and bool(weights.data.min() == -128)


def _products(layer: Op) -> int:
    result = layer.outputs[0].shape
    return math.prod(result[:-1]) * math.prod(layer.inputs[1].shape)


def _float_ops(graph: Graph) -> dict[str, int]:
    computing = (op for op in graph.ops if op.code not in ("QUANTIZE", "DEQUANTIZE"))
    return dict(
        Counter(op.code for op in computing if any(t.dtype == FLOAT for t in (*op.inputs, *op.outputs))).most_common()
    )

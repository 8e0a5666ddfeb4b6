"""Merging ops into the layers beside them. Nothing is merged across a rounding that it would change."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from qcompiler.exporters.litert.graph import SNAP, Graph, Op, Tensor, constant, indices
from qcompiler.exporters.litert.kernels import CLAMPS, LAYERS, kernel
from qcompiler.ir.model import Array

ACTIVATION = "fusedActivationFunction"
_ACTIVATIONS = {"RELU": 1, "RELU6": 3}  # the schema's numbers
_POINTWISE = (SNAP, *CLAMPS, "LEAKY_RELU", "HARD_SWISH", "LOGISTIC", "TANH", "GELU", "ELU")

Readers = Mapping[Tensor, list[Op | None]]


def fuse(graph: Graph) -> None:
    graph.tidy()
    readers = graph.readers()
    for op in graph.ops:
        if op.code == "TRANSPOSE":
            _transpose_weights_instead(op, readers)
        elif op.code == "CONV_2D":
            _reorder_filters_instead(op, readers)
        while _absorb(op, readers):
            pass
    graph.tidy()


def _as_reshape(op: Op, source: Tensor) -> None:
    """Leave the op nothing to do, so that tidying drops it."""
    shape = op.outputs[0].shape
    op.code, op.inputs, op.options = "RESHAPE", [source, indices(shape)], {"newShape": list(shape)}


def _next(op: Op, readers: Readers, passing: tuple[str, ...]) -> tuple[Op | None, Tensor]:
    """The one op that reads the result, beyond any of `passing`, and the tensor that it reads."""
    while True:
        tensor = op.outputs[0]
        if len(readers[tensor]) != 1 or (reader := readers[tensor][0]) is None:
            return None, tensor
        if reader.code not in passing:
            return reader, tensor
        op = reader


def _absorb(op: Op, readers: Readers) -> bool:
    """Take in a constant gain or offset for each channel, or an activation."""
    reader, tensor = _next(op, readers, ("RESHAPE",))
    if reader is None or ACTIVATION in op.options or not tensor.is_real:
        return False
    if reader.code in CLAMPS and kernel(op).fuses:
        op.options[ACTIVATION] = _ACTIVATIONS[reader.code]
    elif not (op.code in LAYERS and reader.code in ("ADD", "MUL") and _fold(op, reader, tensor)):
        return False
    _as_reshape(reader, tensor)
    op.outputs[0].name = reader.outputs[0].name
    return True


def _fold(layer: Op, reader: Op, tensor: Tensor) -> bool:
    other = next(each for each in reader.inputs if each is not tensor)
    weights, bias, channels = layer.inputs[1], layer.inputs[-1], layer.outputs[0].shape[-1:]
    if other.data is None or other.shape not in ((), channels) or tensor.shape[-1:] != channels:
        return False
    if not np.isfinite(other.values).all():
        return False
    if reader.code == "ADD":
        is_whole = other.shape == channels and not bias.values.any()
        layer.inputs[-1] = other if is_whole else constant(bias.name, bias.values + other.values)
        return True
    if weights.data is None or weights.grid is not None:
        return False
    trailing = 0 if layer.code == "DEPTHWISE_CONV_2D" else len(weights.shape) - 1
    layer.inputs[1] = constant(weights.name, weights.data * other.values.reshape(-1, *[1] * trailing))
    layer.inputs[-1] = constant(bias.name, bias.values * other.values)
    return True


def _transpose_weights_instead(transpose: Op, readers: Readers) -> None:
    """Flattening a channels-last image for a dense layer: the layer can take its columns in that order."""
    layers, pending = [], [transpose.outputs[0]]
    while pending:
        for reader in readers[tensor := pending.pop()]:
            if reader is not None and reader.code in ("RESHAPE", *_POINTWISE):
                pending.append(reader.outputs[0])
            elif reader is not None and reader.code == "FULLY_CONNECTED" and reader.inputs[0] is tensor:
                layers.append(reader)
            else:
                return
    source, permutation = transpose.inputs
    places = np.arange(math.prod(source.shape)).reshape(source.shape).transpose(permutation.values).ravel()
    widths = {layer.inputs[1].shape[1] for layer in layers}
    if len(widths) != 1:
        return
    rows = places.reshape(-1, width := widths.pop())
    if (rows == rows[0] + width * np.arange(len(rows))[:, None]).all():
        for layer in layers:
            layer.inputs[1] = _taken(layer.inputs[1], np.argsort(rows[0]), 1)
        _as_reshape(transpose, source)


def _reorder_filters_instead(conv: Op, readers: Readers) -> None:
    """A pixel shuffle wants its channels in another order, which the convolution before it can give."""
    gather, tensor = _next(conv, readers, _POINTWISE)
    x, weights, bias = conv.inputs
    if gather is None or gather.code != "GATHER" or gather.options.get("axis") != 3 or weights.data is None:
        return
    order = gather.inputs[1].data
    if order is not None and gather.outputs[0].shape == tensor.shape and x.shape[3] == weights.shape[3]:
        conv.inputs[1:] = _taken(weights, order, 0), _taken(bias, order, 0)
        _as_reshape(gather, tensor)


def _taken(tensor: Tensor, order: Array, axis: int) -> Tensor:
    return tensor.rearranged(lambda array: array.take(order, axis))

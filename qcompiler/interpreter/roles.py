"""Which of a graph's constants are trained, and which are read on the host as plain numbers."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from qcompiler.interpreter.graph import Graph, Node
from qcompiler.interpreter.ops.dtypes import mask_of

_ANY = range(1 << 30)
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare")

# Inputs that an op turns into Python numbers. They stay on the CPU, so that reading them waits for no device.
HOST_INPUTS: dict[str, Container[int]] = {
    **{f"Reduce{name}": (1,) for name in _REDUCTIONS},
    **dict.fromkeys(("CumSum", "Expand", "OneHot", "Pow", "Reshape", "Split", "Squeeze", "Tile", "TopK"), (1,)),
    **dict.fromkeys(("Gather", "SequenceAt", "SequenceErase", "SplitToSequence", "Trilu", "Unsqueeze"), (1,)),
    **dict.fromkeys(("BlackmanWindow", "HannWindow"), (0,)),
    "Clip": (1, 2),
    "ConstantOfShape": (0,),
    "DFT": (1, 2),
    "Dropout": (1, 2),
    "If": (0,),
    "Loop": (0, 1),
    "NonMaxSuppression": (2, 3, 4),
    "Pad": (1, 2, 3),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "STFT": (1, 3),
    "SequenceInsert": (2,),
    "Slice": (1, 2, 3, 4),
}

_WEIGHT_INPUTS: dict[str, Container[int]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul"), _ANY),
    **{f"{name}Normalization": (1, 2) for name in ("Batch", "Group", "Instance", "Layer", "RMS")},
    "PRelu": (1,),
    "GRU": (1, 2, 3),
    "RNN": (1, 2, 3),
    "LSTM": (1, 2, 3, 7),
}
_FIXED_INPUTS: dict[str, Container[int]] = {
    "BatchNormalization": (3, 4),
    "DequantizeLinear": (1, 2),
    "QuantizeLinear": (1, 2),
}
# A constant that these read may be a bias, a gain, an embedding or a class token, or else a mask or a grid.
_MAY_READ_WEIGHTS = frozenset({"Add", "Concat", "Gather", "If", "Loop", "Mul", "Scan", "Sum"})
_REARRANGES = frozenset({
    "Cast", "CastLike", "Concat", "DequantizeLinear", "Expand", "Flatten", "Identity", "QuantizeLinear", "Reshape",
    "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
})  # fmt: skip

_MAX_SHAPE_SIZE = 64


def host_constants(graph: Graph, constants: Mapping[str, Tensor]) -> set[str]:
    """Operands that are read as numbers, and the small tensors that shape arithmetic is made of."""
    operands = _read_at(graph, HOST_INPUTS)
    computing = _live(graph) | _read_at(graph, _FIXED_INPUTS)
    return {
        name
        for name, value in constants.items()
        if value.numel() <= _MAX_SHAPE_SIZE
        if name in operands or name not in computing or value.dtype is torch.int64
    }


def trainable_constants(graph: Graph, constants: Mapping[str, Tensor]) -> set[str]:
    """The weights, biases and gains: float constants that reach an output by way of an input made for them."""
    live, static = _live(graph), _static(graph, constants)
    nodes = [node for node in graph.walk() if not live.isdisjoint(node.outputs)]
    products = {name for node in nodes if node.kind in ("Conv", "Gemm", "MatMul") for name in node.outputs}
    certain, possible, fixed = set[str](), set[str](), _read_at(graph, _FIXED_INPUTS)
    for node in reversed(nodes):
        possible.update(name for subgraph in node.subgraphs.values() for name in subgraph.outputs)
        for index, name in _value_inputs(node):
            if static.issuperset(node.outputs):  # it prepares a constant, whose reader decides
                if node.kind in _REARRANGES and not certain.isdisjoint(node.outputs):
                    certain.add(name)
                elif not certain.isdisjoint(node.outputs) or not possible.isdisjoint(node.outputs):
                    possible.add(name)
            elif index in _WEIGHT_INPUTS.get(node.kind, ()) or _is_lone_bias(node, constants.get(name), products):
                certain.add(name)
            elif node.kind in _MAY_READ_WEIGHTS or node.op.domain:
                possible.add(name)
    return {
        name
        for name, value in constants.items()
        if value.is_floating_point() and value.numel() and name not in fixed
        if name in certain or (name in possible and _looks_learned(value))
    }


def _read_at(graph: Graph, inputs: Mapping[str, Container[int]]) -> set[str]:
    return {name for node in graph.walk() for i, name in enumerate(node.inputs) if i in inputs.get(node.kind, ())}


def _live(graph: Graph) -> set[str]:
    """The tensors whose values flow into an output."""
    live = set(graph.outputs)
    for node in reversed(list(graph.walk())):
        if not live.isdisjoint(node.outputs):
            live.update(name for subgraph in node.subgraphs.values() for name in subgraph.outputs)
            live.update(name for _, name in _value_inputs(node))
    return live


def _static(graph: Graph, constants: Iterable[str]) -> set[str]:
    """The tensors into which no value of an input flows."""
    static = set(constants)
    for node in graph.walk():
        if not node.subgraphs and all(name in static for _, name in _value_inputs(node)):
            static.update(node.outputs)
    return static


def _value_inputs(node: Node) -> Iterator[tuple[int, str]]:
    """The inputs whose values flow into the result, as opposed to those that give it a shape, a type or a grid."""
    if node.kind in ("Shape", "Size"):
        return
    host = () if node.kind in ("Gather", "If", "Pow") else HOST_INPUTS.get(node.kind, ())
    for index, name in enumerate(node.inputs[:1] if node.kind == "CastLike" else node.inputs):
        if name and index not in host and index not in _FIXED_INPUTS.get(node.kind, ()):
            yield index, name


def _is_lone_bias(node: Node, value: Tensor | None, products: set[str]) -> bool:
    """A vector added to a product is its bias, even if it has one element or round values."""
    if node.kind != "Add" or value is None or value.ndim != 1 or products.isdisjoint(node.inputs):
        return False
    return not mask_of(value).any()


def _looks_learned(value: Tensor) -> bool:
    """Not a scalar factor, an additive mask, or a table of whole and half numbers (a mask, anchors, strides)."""
    if value.numel() < 2 or mask_of(value).any():
        return False
    return bool(value.min() == value.max() or (value.float() * 2).frac().any())

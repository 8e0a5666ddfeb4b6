"""Finding the nodes that must stay in float on any target: shape arithmetic, and attention masks."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np
from onnx.numpy_helper import to_array

from qcompiler.ir import ops
from qcompiler.ir.layers import LINEAR, weight_indices
from qcompiler.ir.masks import MASK_LEVEL
from qcompiler.ir.program import Node, Program, Tensor, is_constant, is_float, kind, producer, subgraphs

_SOFTMAXES = ("Softmax", "LogSoftmax")
_SIZE_READERS = ("Shape", "Size")
_FILLS = ("Expand", "Tile", "ConstantOfShape", "Reshape", "Slice")  # their values do not depend on the size


def exact_nodes(program: Program) -> dict[str, str]:
    """Those nodes' names, each with the reason."""
    return {
        **dict.fromkeys(_from_shapes(program), "it computes with the size of a tensor"),
        **dict.fromkeys(_size_arithmetic(program), "its result decides the size of a tensor"),
        **dict.fromkeys(masked_nodes(program), "it handles an attention mask"),
    }


def _from_shapes(program: Program) -> set[str]:
    """What is computed from sizes and constants alone: calibration says nothing of its range at another size."""
    found: set[str] = set()
    for node in program.nodes():
        sources = [producer(tensor) for tensor in node.inputs if tensor.name and not is_constant(tensor)]
        derived = bool(sources) and all(source is not None and source.name in found for source in sources)
        if kind(node) in _SIZE_READERS or (
            derived and kind(node) not in (*ops.RANDOM, *_FILLS) and not subgraphs(node)
        ):
            found.add(node.name)
    return found


def _size_arithmetic(program: Program) -> set[str]:
    """What the sizes of tensors are computed from, layers too: one frame more in a spectrogram shifts all the rest."""
    sizes = [
        node.inputs[index]
        for node in program.nodes(*ops.SIZE_INPUTS)
        for index in ops.SIZE_INPUTS[kind(node)]
        if index < len(node.inputs)
    ]
    return set(upstream(sizes, lambda node: kind(node) not in (*_SIZE_READERS, "NonMaxSuppression", "NonZero")))


def masked_nodes(program: Program) -> set[str]:
    """The nodes between a hugely negative constant and a Softmax, that Softmax included."""
    found: set[str] = set()
    for softmax in program.nodes(*_SOFTMAXES):
        before = upstream([softmax.inputs[0]], lambda node: kind(node) not in (*LINEAR, *_SIZE_READERS, *_SOFTMAXES))
        pending = [node for node in before.values() if _holds_mask(node)]
        if pending:
            found.add(softmax.name)
        seen: set[str] = set()
        while pending:
            if (node := pending.pop()).name not in seen:
                seen.add(node.name)
                pending += [reader for t in node.outputs for reader in t.outputs if reader.name in before]
        found |= seen
    return found


def mask_sources(program: Program) -> set[str]:
    """The nodes that bring those constants in."""
    masked = masked_nodes(program)
    return {node.name for node in program.nodes() if node.name in masked and _holds_mask(node)}


def _holds_mask(node: Node) -> bool:
    if kind(node) == "ConstantOfShape" and "value" in node.attrs:
        return bool(np.any(to_array(node.attrs["value"].t) <= MASK_LEVEL))
    constants = [t.values for t in node.inputs if is_constant(t) and is_float(t) and t.values.size]
    if kind(node) in ("Mul", "Sub"):  # either sign makes a mask: (mask - 1) × 1e9
        constants = [-np.abs(values) for values in constants]
    return not weight_indices(node) and any(values.min() <= MASK_LEVEL for values in constants)


def upstream(tensors: Iterable[Tensor], enter: Callable[[Node], bool]) -> dict[str, Node]:
    """The nodes that `tensors` are computed from, going back only through nodes that `enter` accepts."""
    found: dict[str, Node] = {}
    pending = list(tensors)
    while pending:
        node = producer(pending.pop())
        if node is not None and node.name not in found and enter(node):
            found[node.name] = node
            pending += node.inputs
    return found

"""Kernels that a model computes at run time from a constant, as StyleGAN scales its own by a style vector."""

from __future__ import annotations

from collections.abc import Iterator

from qcompiler.ir import ops
from qcompiler.ir.exact import upstream
from qcompiler.ir.layers import LINEAR, weight_indices
from qcompiler.ir.program import Node, Tensor, is_constant, is_float, kind
from qcompiler.ir.sharing import SMALL


def all_weights(node: Node) -> list[tuple[Node, Tensor]]:
    """The node's own weights, and what its kernel is computed from; each with its reader."""
    return [*((node, node.inputs[index]) for index in weight_indices(node)), *kernel_sources(node)]


def kernel_sources(layer: Node) -> Iterator[tuple[Node, Tensor]]:
    """The large constants that the layer's kernel is computed from, each with its reader."""
    if kind(layer) not in LINEAR or any(map(is_constant, layer.inputs[:2])):
        return
    convolves = kind(layer) in ("Conv", "ConvTranspose")
    for node in upstream(layer.inputs[int(convolves) : 2], _is_linear).values():
        for constant in filter(is_constant, ops.data_inputs(node) if ops.op(node).elementwise else ()):
            large = is_float(constant) and constant.values.size > SMALL and constant.values.squeeze().ndim > 1
            if large and (convolves or _scales(node, constant)):
                yield node, constant


def _is_linear(node: Node) -> bool:
    return kind(node) in ("Mul", "Div", "Add", "Sub") or ops.op(node).keeps_grid


def _scales(node: Node, constant: Tensor) -> bool:
    """Whether the node spreads gains over the constant. A table of positions meets an activation of its own size."""
    gains = node.inputs[node.inputs[0] is constant].shape
    if kind(node) not in ("Mul", "Div") or gains is None:
        return False
    sizes = [*reversed(gains), *[1] * len(constant.shape)]
    return any(own == 1 < size for own, size in zip(sizes, reversed(constant.shape), strict=False))

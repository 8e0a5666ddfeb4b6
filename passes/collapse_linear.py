"""Two layers with nothing between them are one layer, with one rounding less."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, kind
from qcompiler.job.context import Context, Pass
from qcompiler.passes.normalize_linear import NormalizeLinear


@dataclass(frozen=True)
class CollapseLinear(Pass):
    """Multiply out two consecutive layers, where one is pointwise and the product is no larger than the pair."""

    runs_as = "rewrite"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        for second in layers(program):
            first = Layer.making(program, second.input)
            if first is None or program.sole_reader(second.input) is not second.node:
                continue
            if reason := _why_not(first, second):
                context.log.declined(second.name, reason)
                continue
            context.log.changed(first.name, f"collapsed into '{second.name}'")
            _collapse(program, first, second)
        NormalizeLinear().run(program, context)  # a MatMul that gained a bias may now be a Gemm


def _is_pointwise(layer: Layer) -> bool:
    return math.prod(layer.kernel) == math.prod(layer.node.attrs.get("strides", ())) == 1 and not layer.sees_padding


def _why_not(first: Layer, second: Layer) -> str | None:
    ops, choices = {kind(first.node), kind(second.node)}, first.program.plan.choices
    if not (ops == {"Conv"} or ops <= {"Gemm", "MatMul"}) or first.groups * second.groups > 1:
        return "only plain convolutions, or two dense layers, collapse"
    if len({choices.get(node.name) for node in (first.node, first.last, second.node)}) > 1:
        return "rules treat the two layers differently"
    if not (_is_pointwise(first) or _is_pointwise(second)):
        return "neither layer is pointwise"
    if second.sees_padding and first.bias is not None and first.bias.values.any():
        return "its padding would take in the bias of the layer before it"
    size = second.channels * first.in_channels * math.prod(first.kernel) * math.prod(second.kernel)
    if size > sum(layer.weight.values.size for layer in (first, second) if len(layer.weight.outputs) == 1):
        return "one layer would have more weights than the two"
    return None


def _collapse(program: Program, first: Layer, second: Layer) -> None:
    outer = second.matrix.reshape(second.channels, first.channels, -1).astype(np.float64)
    inner = first.matrix[0].astype(np.float64)
    product: Array = (outer.swapaxes(1, 2) @ inner).swapaxes(1, 2).astype(np.float32)
    if first.bias is not None:
        second.add_to_bias(outer.sum(2) @ first.bias.values)
    if kind(second.node) == "Conv":
        window = first if _is_pointwise(second) else second
        weight = product.reshape(second.channels, first.in_channels, *window.kernel)
        second.node.attrs = dict(window.node.attrs)
    else:
        weight = product[..., 0] if second.node.attrs.get("transB", 0) else product[..., 0].T
    program.set_input(second.node, 1, np.ascontiguousarray(weight))
    second.node.inputs[0] = first.input
    program.plan.inherit(second.name, first.name)
    for node in (first.last, first.node):
        program.remove(node)

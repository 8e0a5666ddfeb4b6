"""Bringing every Gemm and MatMul with a weight to one form: input × weight + a bias for each output channel."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.layers import Layer, adds_mask, channel_vector
from qcompiler.ir.program import Node, Program, given, is_constant, is_float, kind, rank, rewrite, value
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class NormalizeLinear(Pass):
    """Put the weight second, fold Gemm's factors into its constants, and make MatMul + Add on matrices a Gemm."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        for node in program.nodes("Gemm", "MatMul"):
            if not any(is_constant(tensor) and is_float(tensor) for tensor in node.inputs[:2]):
                continue
            steps = (_weight_second, _plain_gemm if kind(node) == "Gemm" else _take_bias)
            if [step for step in steps if step(program, node)]:
                context.log.changed(node.name, "brought to the form input × weight + bias")


def _weight_second(program: Program, node: Node) -> bool:
    """W·x is (xᵀ·Wᵀ)ᵀ. Integer kernels want their weight on the right."""
    weight, x = node.inputs[:2]
    dims = 2 if kind(node) == "Gemm" else rank(x)
    if not is_constant(weight) or is_constant(x) or not dims:
        return False
    if weight.values.ndim == 1 and dims > 1:  # ONNX Runtime gets a Transpose times a vector wrong
        weight = program.set_input(node, 0, weight.values[None])
        row, output = program.detach_output(node, f"{node.outputs[0].name}_row")
        program.add("Squeeze", [row, program.constant(f"{row.name}_axis", np.array([-2]))], output, node)
    if (bias := given(node, 2)) is not None and not is_constant(bias):
        _add_afterwards(program, node)
        bias = None
    if kind(node) == "Gemm":
        flags = {"transA": 1 - node.attrs.get("transB", 0), "transB": 1 - node.attrs.get("transA", 0)}
        node.inputs[0], node.inputs[1] = x, weight
        node.attrs.update(flags)
        if bias is not None:
            program.set_input(node, 2, np.ascontiguousarray(np.atleast_2d(bias.values).T))
    else:
        if dims > 1:
            x = program.add("Transpose", [x], f"{x.name}_transposed", node, perm=_swap(dims))
        node.inputs[0], node.inputs[1] = x, weight
        program.set_input(node, 1, np.ascontiguousarray(weight.values.transpose(_swap(weight.values.ndim))))
    if min(dims, weight.values.ndim) > 1:  # a vector leaves no axis in the product
        inner, output = program.detach_output(node, f"{node.outputs[0].name}_transposed")
        inner.shape = None
        program.add("Transpose", [inner], output, node, perm=_swap(max(dims, weight.values.ndim)))
    return True


def _swap(dims: int) -> list[int]:
    return [*range(dims - 2), dims - 1, dims - 2] if dims > 1 else [0]


def _plain_gemm(program: Program, node: Node) -> bool:
    weight = value(node, 1)
    if weight is None or is_constant(node.inputs[0]) or Layer.of(program, node) or not weight.size:
        return False
    if node.attrs.pop("transA", 0):
        node.inputs[0] = program.add(
            "Transpose", [node.inputs[0]], f"{node.inputs[0].name}_transposed", node, perm=[1, 0]
        )
    if (alpha := node.attrs.pop("alpha", 1.0)) != 1:
        program.set_input(node, 1, weight * np.float32(alpha))
    if (bias := given(node, 2)) is not None:
        vector = channel_vector(bias, -1, weight.shape[0 if node.attrs.get("transB", 0) else 1], 2)
        if vector is not None and np.isfinite(vector).all():
            program.set_input(node, 2, vector * np.float32(node.attrs.get("beta", 1.0)))
        else:
            _add_afterwards(program, node)
    node.attrs.pop("beta", None)
    return True


def _add_afterwards(program: Program, node: Node) -> None:
    """A Gemm's third input that is computed, varies by row or is not finite is no bias."""
    bias, beta = node.inputs.pop(), np.float32(node.attrs.pop("beta", 1.0))
    if beta == 0:
        return
    if beta != 1:
        bias = program.add(
            "Mul", [bias, program.constant(f"{node.name}.beta", np.array(beta))], f"{bias.name}_scaled", node
        )
    product, output = program.detach_output(node, f"{node.outputs[0].name}_product")
    program.add("Add", [product, bias], output, node)


def _take_bias(program: Program, node: Node) -> bool:
    layer, add = Layer.of(program, node), program.sole_reader(node.outputs[0], "Add")
    if layer is None or add is None or adds_mask(add):
        return False
    index = int(is_constant(add.inputs[1]))
    vector = channel_vector(add.inputs[index], -1, layer.channels, rank(layer.input))
    if vector is None or not np.isfinite(vector).all() or (layer.bias is not None and rank(layer.input) != 2):
        return False
    bias = program.set_input(add, index, vector.copy())
    if rank(layer.input) == 2:
        rewrite(node, "Gemm", [layer.input, layer.weight, bias])
        program.absorb(node, add)
    return True

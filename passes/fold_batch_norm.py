"""Merging BatchNormalization, and other per-channel gains and offsets, into the layers beside them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.exact import mask_sources
from qcompiler.ir.layers import Layer, channel_vector
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, Tensor, is_constant, is_float, kind, producer, rank, rewrite, value
from qcompiler.job.context import Context, Pass

Affine = tuple[Array, Array]  # gain and offset


@dataclass(frozen=True)
class FoldBatchNorm(Pass):
    """Fold each into the layer before it or, failing that, after it. What is left becomes a depthwise Conv."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        masked = mask_sources(program)
        for node in program.nodes("BatchNormalization", "Mul", "Div", "Add", "Sub"):
            choice = program.plan.choices.get(node.name)
            if (choice is not None and choice.activation_bits == "float") or node.name in masked:
                continue
            if layer := _fold_backward(program, node):
                context.log.changed(node.name, f"folded into '{layer.name}'")
        for node in program.nodes("BatchNormalization"):
            choice, affine = program.plan.choices.get(node.name), _norm(node)
            if affine is None or (choice is not None and choice.activation_bits == "float"):
                context.log.declined(
                    node.name, "its statistics are not finite constants" if affine is None else "a rule keeps it"
                )
            elif _fold_forward(program, node, affine):
                context.log.changed(node.name, "folded into the layers after it")
            elif _as_depthwise(program, node, affine, context):
                context.log.changed(node.name, "has no layer to fold into, and is now a depthwise Conv")
            else:
                context.log.declined(node.name, "no layer beside it can take its gain and offset")


def _norm(node: Node) -> Affine | None:
    gamma, beta, mean, variance = (value(node, index) for index in range(1, 5))
    if gamma is None or beta is None or mean is None or variance is None or gamma.ndim != 1:
        return None
    if node.attrs.get("training_mode", 0) or len(node.outputs) > 1 or not is_float(node.inputs[0]):
        return None
    with np.errstate(all="ignore"):
        gain = gamma / np.sqrt(variance.astype(np.float64) + node.attrs.get("epsilon", 1e-5))
        offset = beta - mean * gain
    return (gain, offset) if np.isfinite(gain).all() and np.isfinite(offset).all() else None


def _channels_first(layer: Layer, tensor: Tensor) -> bool:
    return kind(layer.node) != "MatMul" or rank(tensor) == 2


def _arithmetic(node: Node, layer: Layer) -> Affine | None:
    first_is_constant = is_constant(node.inputs[0])
    dims = rank(layer.output) or (None if kind(layer.node) == "MatMul" else len(layer.kernel) + 2)
    vector = channel_vector(node.inputs[0 if first_is_constant else 1], layer.axis, layer.channels, dims)
    if vector is None or not np.isfinite(vector).all():
        return None
    ones, zeros = np.ones_like(vector), np.zeros_like(vector)
    if kind(node) == "Div":
        return None if first_is_constant or not vector.all() else (1 / vector, zeros)
    if kind(node) == "Sub":
        return (-ones, vector) if first_is_constant else (ones, -vector)
    return (vector, zeros) if kind(node) == "Mul" else (ones, vector)


def _fold_backward(program: Program, node: Node) -> Layer | None:
    x = next((tensor for tensor in node.inputs if not is_constant(tensor)), None)
    layer = None if x is None or program.sole_reader(x) is not node else Layer.making(program, x)
    if layer is None:
        return None
    if kind(node) == "BatchNormalization":
        affine = _norm(node) if _channels_first(layer, x) else None
    else:
        affine = _arithmetic(node, layer)
    if affine is None:
        return None
    program.absorb(layer.last, node)
    program.plan.inherit(layer.name, node.name)
    layer.transform_output(*affine)
    if kind(node) == "BatchNormalization":
        program.plan.normalized.add(layer.name)
    return layer


def _fold_forward(program: Program, node: Node, affine: Affine) -> bool:
    output = node.outputs[0]
    readers = [Layer.of(program, reader) for reader in output.outputs]
    layers = [layer for layer in readers if layer and not layer.sees_padding and _channels_first(layer, output)]
    if len(layers) < len(readers) or program.is_output(output):
        return False
    for layer in layers:
        layer.transform_input(*affine)
    return program.bypass(node)


def _as_depthwise(program: Program, node: Node, affine: Affine, context: Context) -> bool:
    """In the middle of a CNN, that keeps it on integer kernels, with a scale for each channel."""
    x, (gain, offset) = node.inputs[0], affine
    own_kernel = any("BatchNormalization" in members.ops for members in context.target.sets.values())
    if rank(x) not in (3, 4) or own_kernel or (producer(x) is None and context.target.runtime.float_fallback):
        return False
    weight = program.constant(f"{node.name}.weight", gain.astype(np.float32).reshape(-1, *[1] * (len(x.shape) - 1)))
    rewrite(
        node, "Conv", [x, weight, program.constant(f"{node.name}.bias", offset.astype(np.float32))], group=len(gain)
    )
    return True

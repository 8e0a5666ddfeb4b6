"""Merging BatchNormalization, and other per-channel gains and offsets, into the layers beside them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.exact import mask_sources
from qcompiler.ir.layers import Layer, channel_vector
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, Tensor, is_constant, is_float, kind, producer, rank, rewrite, value
from qcompiler.job.context import Context, Pass
from qcompiler.log import Log

Affine = tuple[Array, Array]  # gain and offset
_AFFINE = ("BatchNormalization", "Mul", "Div", "Add", "Sub")


@dataclass(frozen=True)
class FoldBatchNorm(Pass):
    """Fold each into the layer before it or, failing that, after it. What is left becomes a depthwise Conv."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        floats = {name for name, choice in program.plan.choices.items() if choice.activation_bits == "float"}
        kept = floats | mask_sources(program)
        for node in program.nodes(*_AFFINE):
            _fold_backward(program, node, kept, context.log)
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


def _following(layer: Layer, kept: set[str]) -> tuple[Node, Affine] | None:
    """The node that alone reads the layer's output, if it is a gain and an offset for each channel."""
    node = layer.program.sole_reader(layer.output, *_AFFINE)
    if node is None or node.name in kept:
        return None
    if kind(node) == "BatchNormalization":
        affine = _norm(node) if _channels_first(layer, layer.output) else None
    else:
        affine = _arithmetic(node, layer)
    return None if affine is None else (node, affine)


def _fold_backward(program: Program, node: Node, kept: set[str], log: Log) -> None:
    """A gain goes into a shared weight only if it follows all of that weight's layers, which then still share it."""
    x = next((tensor for tensor in node.inputs if not is_constant(tensor)), None)
    layer = None if x is None else Layer.making(program, x)
    if layer is None or (own := _following(layer, kept)) is None:
        return
    gain, folds = own[1][0], [(layer, own)]
    if layer.shares_weight and (gain != 1).any():
        afters = ((other, _following(other, kept)) for other in layer.siblings())
        folds += [(other, after) for other, after in afters if after and np.array_equal(after[1][0], gain)]
        if len(folds) < len(layer.weight.outputs):
            log.declined(node.name, f"other layers read the weight of '{layer.name}'")
            return
    for each, (follower, affine) in folds:
        program.absorb(each.last, follower)
        program.plan.inherit(each.name, follower.name)
        each.transform_output(*affine)
        each.node.inputs[1] = layer.weight
        if kind(follower) == "BatchNormalization":
            program.plan.normalized.add(each.name)
        log.changed(follower.name, f"folded into '{each.name}'")


def _fold_forward(program: Program, node: Node, affine: Affine) -> bool:
    output = node.outputs[0]
    readers = [Layer.of(program, reader) for reader in output.outputs]
    layers = [layer for layer in readers if layer and not layer.sees_padding and _channels_first(layer, output)]
    if len(layers) < len(readers) or program.is_output(output) or any(each.shares_weight for each in layers):
        return False
    for layer in layers:
        layer.transform_input(*affine)
    return program.bypass(node)


def _as_depthwise(program: Program, node: Node, affine: Affine, context: Context) -> bool:
    """In the middle of a CNN, that keeps it on integer kernels, with a scale for each channel."""
    x, (gain, offset) = node.inputs[0], affine
    own_kernel = (members := context.matcher.treatment(node)) is not None and "BatchNormalization" in members.ops
    if rank(x) not in (3, 4) or own_kernel or (producer(x) is None and context.target.runtime.float_fallback):
        return False
    weight = program.constant(f"{node.name}.weight", gain.astype(np.float32).reshape(-1, *[1] * (len(x.shape) - 1)))
    rewrite(
        node, "Conv", [x, weight, program.constant(f"{node.name}.bias", offset.astype(np.float32))], group=len(gain)
    )
    return True

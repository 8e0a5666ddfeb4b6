"""Gates: factors from 0 to 1 that scale another tensor, or the very one that they are computed from."""

from __future__ import annotations

import math

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, Tensor, producer


def is_gate(tensor: Tensor) -> bool:
    clip = producer(tensor, "Clip")
    is_unit = clip is not None and ops.has_constant_bounds(clip) and ops.bounds(clip) == (0, 1)
    return is_unit or producer(tensor, "Sigmoid", "HardSigmoid") is not None


def ramp_of(program: Program, x: Tensor) -> Layer | None:
    """In x × Clip(slope × x + offset, 0, 1), which is all that reads x: the depthwise layer that has the slopes."""
    layer = next(filter(None, (Layer.of(program, node) for node in x.outputs)), None)
    if layer is None or len(x.outputs) != 2 or layer.bias is None or layer.weight.values.size != layer.groups:
        return None
    clip = program.sole_reader(layer.output, "Clip")
    product = program.sole_reader(clip.outputs[0], "Mul") if clip is not None and is_gate(clip.outputs[0]) else None
    is_plain = math.prod(layer.node.attrs.get("strides", ())) == 1 and not layer.sees_padding
    rises = is_plain and bool((layer.weight.values > 0).all() and (layer.bias.values > 0).all())
    return layer if rises and product is not None and any(each is x for each in product.inputs) else None


def ramps(program: Program) -> list[Layer]:
    return [layer for layer in layers(program) if layer == ramp_of(program, layer.input)]


def shut_under(ramp: Layer) -> Array:
    """For each channel, the input under which the gate is zero."""
    assert ramp.bias is not None
    return np.asarray(-ramp.bias.values / ramp.weight.values.ravel())

"""The layers that are fitted, and what their statistics and grids imply."""

from __future__ import annotations

import numpy as np

from qcompiler.ir.gates import ramps
from qcompiler.ir.layers import Layer, layers, slot_seen
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.job.context import Context
from qcompiler.runtime.session import is_random
from qcompiler.runtime.statistics import Moments


def weighted_layers(program: Program) -> list[tuple[Layer, Slot]]:
    """The layers whose weights are ours to quantize, each with the slot of its weight."""
    found = ((layer, program.plan.slots.get(layer.weight.name)) for layer in layers(program))
    return [(layer, slot) for layer, slot in found if slot is not None and not slot.fixed and slot.seen_by(layer.name)]


def refitted_layers(program: Program, context: Context) -> list[tuple[Layer, Slot]]:
    """If any grid is coarse, the layers of the main graph that have their weight to themselves.

    So too where a tensor gates itself: the flat floor of a HardSwish rounds one way all over, and those errors add up.
    And in a decoder with dynamic inputs, whose weights have only a scale for each channel.
    """
    gating = {layer.name for layer in ramps(program)}
    coarse = any(slot.format.bits < 7 for slot in program.plan.of("weight", "activation"))
    coarse |= context.streams and any(slot.dynamic for slot in program.plan.of("activation"))
    if not (coarse or gating) or context.config.effort == "fast" or context.is_blind or is_random(context.source):
        return []
    found = [(layer, slot) for layer, slot in weighted_layers(program) if layer.name not in gating]
    return [pair for pair in found if pair[0].node.owner is program.graph and len(pair[0].weight.outputs) == 1]


def moments_of(layer: Layer, context: Context) -> Moments | None:
    moments = context.moments.get((layer.name, layer.input.name))
    return moments if moments is not None and moments.usable else None


def input_power(layer: Layer, moments: Moments) -> Array:
    """Of each column, as (groups, patch), over their mean."""
    power = moments.variance if layer.bias is not None else moments.variance + moments.mean**2
    return np.asarray(power / max(float(power.mean()), 1e-30) + np.float32(0.02))


def bias_input_scale(program: Program, layer: Layer, weight: Slot, context: Context) -> float | None:
    """The scale of the layer's input, if its bias is to be an int32."""
    treatment, source = context.matcher.treatment(layer.node), slot_seen(program, layer.node, layer.input)
    if treatment is None or treatment.bias != "int32" or layer.bias is None or weight.format.granularity == "block":
        return None
    if source is None or source.quantizer is None or source.quantizer.axis is not None:
        return None
    return float(source.quantizer.scale)


def as_matrices(layer: Layer, quantizer: Quantizer) -> tuple[Array, Array]:
    """The scale and the zero point of each weight, laid out like the layer's matrix."""
    shape = layer.weight.values.shape
    spread = (quantizer.spread(each, shape) for each in (quantizer.scale, quantizer.zero_point))
    scale, zero_point = (layer.to_matrix(np.broadcast_to(each, shape)) for each in spread)
    return scale, zero_point


def error_metric(layer: Layer, moments: Moments, index: int) -> Array:
    """The covariance; or, with no bias to take up the mean error, the plain second moment."""
    mean = moments.mean[:, moments.blocks[index]]
    return moments.covariance(index) + (0 if layer.bias is not None else mean[:, :, None] * mean[:, None, :])


def quantize_bias(program: Program, layer: Layer, context: Context) -> None:
    weight = program.plan.slots.get(layer.weight.name)
    if weight is None or weight.quantizer is None or layer.bias is None or not weight.seen_by(layer.name):
        return
    input_scale = bias_input_scale(program, layer, weight, context)
    if input_scale is None or layer.bias.name in program.plan.adopted:
        return
    scale = np.float32(input_scale) * weight.quantizer.scale
    if per_channel := scale.ndim == 1:
        scale = np.tile(scale, layer.channels // len(scale))  # a grouped ConvTranspose shares its scales
    format = Format(32, granularity="channel" if per_channel else "tensor", storage_bits=32)
    if np.any(np.abs(layer.bias.values) > scale * 2.0**31):  # only beside a weight that came quantized
        context.log.declined(layer.name, "its bias does not fit an int32")
        return
    zeros, axis = np.zeros(scale.shape, np.int32), 0 if per_channel else None
    quantizer = Quantizer(np.asarray(scale), zeros, *format.levels(True), True, axis)
    program.plan.slots[layer.bias.name] = Slot(layer.bias.name, "bias", format, axis=axis, quantizer=quantizer)

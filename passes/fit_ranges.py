"""Choosing each slot's scale and zero point."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.layers import bias_input_scale, input_power, moments_of, weighted_layers
from qcompiler.fitting.ranges import constant_importance, fit_tied
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.quantizers.weights import fit_constant

_BIAS_LEVELS = 2**29  # of an int32; the rest is room for corrections and for the sum of products


@dataclass(frozen=True)
class FitRanges(Pass):
    """Search activations' ranges over their histograms, then weights' over their values."""

    runs_as = "fit"
    needed_as = "foundation"

    def run(self, program: Program, context: Context) -> None:
        tensors = program.tensors()
        for tied in program.plan.ties("activation", "constant").values():
            known = next((slot.quantizer for slot in tied if slot.fixed), None)
            if not tied[0].dynamic and any(slot.quantizer is None for slot in tied):
                quantizer = known or fit_tied(tied, tensors, context)
                for slot in tied:
                    slot.quantizer = slot.quantizer if slot.fixed else quantizer
        users: dict[str, list[Layer]] = defaultdict(list)
        for layer, slot in weighted_layers(program):
            users[slot.tensor].append(layer)
        for slot in (slot for slot in program.plan.of("weight") if not slot.fixed):
            own = users[slot.tensor]
            least = np.max([_least_scale(program, layer, slot, context) for layer in own], 0) if own else 0.0
            if slot.quantizer is None or np.any(slot.quantizer.scale < least * 0.99):
                importance = constant_importance(slot, context)
                importance = _importance(own[0], context) if own and importance is None else importance
                slot.quantizer = fit_constant(
                    tensors[slot.tensor].values, slot.format, slot.axis, slot.search, importance, least
                )
                slot.integers = None


def _importance(layer: Layer, context: Context) -> Array | None:
    """A weight's error counts as much as its input varies."""
    moments = moments_of(layer, context)
    if moments is None:
        return None
    return layer.from_matrix(np.broadcast_to(input_power(layer, moments)[:, None, :], layer.matrix.shape))


def _least_scale(program: Program, layer: Layer, slot: Slot, context: Context) -> Array:
    """The smallest weight scales at which the bias fits an int32."""
    channels = 1 if slot.axis is None or slot.format.granularity == "block" else layer.weight.shape[slot.axis]
    scale = bias_input_scale(program, layer, slot, context)
    if scale is None or layer.bias is None:
        return np.zeros(channels)
    return np.asarray(
        np.abs(layer.bias.values.astype(np.float64)).reshape(-1, channels).max(0) / (scale * _BIAS_LEVELS)
    )

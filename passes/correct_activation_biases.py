"""Rounding an activation is not neutral: small values fall to zero, large ones are clipped, and the mean moves."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from qcompiler.fitting.layers import moments_of, weighted_layers
from qcompiler.ir.layers import Layer, slot_seen
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Quantizer
from qcompiler.job.context import Context, Pass
from qcompiler.runtime.observe import Collector
from qcompiler.runtime.statistics import Moments


@dataclass(frozen=True)
class CorrectActivationBiases(Pass):
    """Add w · mean(patch − quantized patch) to each bias."""

    runs_as = "finish"
    optional = True

    samples: int = 256

    def run(self, program: Program, context: Context) -> None:
        plan, data = program.plan, context.data.sample(self.samples)
        activations = {slot.tensor for slot in plan.of("activation")}
        plan.corrections = {key: each for key, each in plan.corrections.items() if each.cause not in activations}
        found: list[tuple[Layer, str, str, _RoundingError]] = []
        wanted: list[tuple[str, Collector]] = []
        for layer, _ in weighted_layers(program):
            slot = slot_seen(program, layer.node, layer.input)
            if slot is None or slot.quantizer is None or layer.bias is None or moments_of(layer, context) is None:
                continue
            key = (self.name, layer.name, layer.input.name, *_grid(slot.quantizer))
            if key not in context.cache:
                context.cache[key] = _RoundingError(slot.quantizer, Moments(layer, len(data)))
                wanted.append((layer.input.name, context.cache[key]))
            found.append((layer, layer.bias.name, slot.tensor, context.cache[key]))
        context.observe(program, wanted, data)
        for layer, bias, cause, error in found:
            if error.moments.usable:
                plan.correct(bias, cause, (layer.matrix @ error.moments.mean[:, :, None]).ravel())


def _grid(quantizer: Quantizer) -> tuple[Hashable, ...]:
    arrays = (quantizer.scale, quantizer.zero_point, quantizer.table)
    return quantizer.low, quantizer.high, *(array.tobytes() for array in arrays if array is not None)


@dataclass
class _RoundingError:
    quantizer: Quantizer
    moments: Moments

    def update(self, x: Array, first: int) -> None:
        self.moments.update(x - self.quantizer.fake(x), first)

    def merge(self, other: _RoundingError) -> None:
        self.moments.merge(other.moments)

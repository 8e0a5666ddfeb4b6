"""A BatchNormalization gives each channel a set variance. Rounding the weights that it was folded into changes that."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from qcompiler.fitting.layers import moments_of, weighted_layers
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.runtime.statistics import Moments

_LEAST, _MOST = 1e-3, 0.5  # a smaller change is rounding noise; a larger one is a channel that rounding has wiped out


@dataclass(frozen=True)
class CorrectSecondMoments(Pass):
    """Measure the normalization's statistics again with rounded weights, and put the difference into their scales."""

    runs_as = "finish"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        for layer, slot in weighted_layers(program):
            quantizer, moments = slot.quantizer, moments_of(layer, context)
            if layer.name not in program.plan.normalized or quantizer is None or moments is None:
                continue
            if slot.format.power_of_two or quantizer.scale.shape != (layer.channels,) or len(layer.weight.outputs) > 1:
                context.log.declined(layer.name, "its channels have no free scales of their own")
                continue
            integers = quantizer.quantize(layer.weight.values) if slot.integers is None else slot.integers
            wanted = _variance(layer.matrix, moments)
            found = _variance(layer.to_matrix(quantizer.dequantize(integers)), moments)
            gain = np.sqrt(np.divide(wanted, found, out=np.ones_like(found), where=(found > 0) & (wanted > 0)))
            gain = np.where((abs(gain - 1) > _LEAST) & (abs(gain - 1) < _MOST), gain, 1)
            if (gain != 1).any():
                slot.quantizer = replace(quantizer, scale=(quantizer.scale * gain).astype(np.float32))
                slot.integers = integers
                context.log.changed(layer.name, f"its scales change by up to {abs(gain - 1).max():.1%}")


def _variance(matrix: Array, moments: Moments) -> Array:
    """Of each output channel. Where no covariance was gathered, the inputs count as independent."""
    if not moments.blocks:
        return np.asarray(matrix**2 @ moments.variance[..., None]).ravel()
    parts = ((matrix[..., block], moments.covariance(index)) for index, block in enumerate(moments.blocks))
    return np.asarray(sum(((rows @ covariance) * rows).sum(-1) for rows, covariance in parts)).ravel()

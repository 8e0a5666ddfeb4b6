"""Bias correction (Nagel et al., 2019): rounding weights shifts each output's mean, and the bias shifts it back."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.fitting.layers import moments_of, weighted_layers
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.qdq.emit import stored_values


@dataclass(frozen=True)
class CorrectBiases(Pass):
    """Add (w − quantized w) · mean patch to each bias."""

    runs_as = "fit"

    def run(self, program: Program, context: Context) -> None:
        for layer, slot in weighted_layers(program):
            if layer.bias is not None and (moments := moments_of(layer, context)) is not None:
                error = layer.to_matrix(layer.weight.values - stored_values(slot, layer.weight.values))
                program.plan.correct(layer.bias.name, slot.tensor, (error @ moments.mean[:, :, None]).ravel())

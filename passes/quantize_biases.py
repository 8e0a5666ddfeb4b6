"""Biases as int32, at the scale of the sums that integer kernels add them to."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.fitting.layers import quantize_bias
from qcompiler.ir.layers import layers
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class QuantizeBiases(Pass):
    """Give a slot, of scale input × weight, to each bias that the target wants as an integer."""

    runs_as = "fit"
    needed_as = "required"

    def run(self, program: Program, context: Context) -> None:
        for layer in layers(program):
            quantize_bias(program, layer, context)

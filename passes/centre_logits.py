"""Some decoders give their output layer nearly the same vector for every token. Rounding errors grow with all of it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.layers import Layer
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.runtime.slices import Slicer


@dataclass(frozen=True)
class CentreLogits(Pass):
    """Take the mean out of the input of a decoder's output layer, if that is most of it, and add it as a float bias."""

    runs_as = "rewrite"

    least: float = 0.9  # of the input's power

    def run(self, program: Program, context: Context) -> None:
        if context.decoder is None or not context.streams or context.config.weight_bits == "float":
            return
        if (layer := Layer.making(program, program.tensors()[context.decoder.logits])) is None:
            return
        x = layer.input
        rows = Slicer(program).slice([x.name], lean=True)(next(context.data.batches(1)).feeds)[x.name]
        mean = rows.reshape(-1, layer.in_channels).mean(0)
        if np.square(mean).mean() > self.least * np.square(rows).mean():
            centre = program.constant(f"{x.name}_mean", mean)
            layer.node.inputs[0] = program.add("Sub", [x, centre], f"{x.name}_centred", layer.node)
            layer.add_to_bias(layer.matrix[0] @ mean)
            layer.node.outputs[0].dtype = x.dtype
            context.log.changed(layer.name, "its input is centred")

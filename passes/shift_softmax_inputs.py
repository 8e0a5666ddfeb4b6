"""Softmax ignores a constant added to its input, so that input may as well sit in the middle of a symmetric grid."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.placement import placed
from qcompiler.ir.layers import Layer
from qcompiler.ir.program import Node, Program
from qcompiler.job.context import Context, Pass
from qcompiler.quantizers.histogram import Histogram


@dataclass(frozen=True)
class ShiftSoftmaxInputs(Pass):
    """Centre the logits on zero through the bias of the layer that makes them."""

    runs_as = "rewrite"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        nodes = list(program.nodes("Softmax", "LogSoftmax"))
        slots = placed(program, context).plan.slots if nodes else {}
        wanted: list[tuple[Node, Layer, Histogram]] = []
        for node in nodes:
            logits = node.inputs[0]
            layer, slot = Layer.making(program, logits), slots.get(logits.name)
            if layer is None or program.sole_reader(logits) is None:
                context.log.declined(node.name, "its input is not a layer's output for it alone")
            elif slot is None or not slot.format.symmetric or slot.format.signed is False or slot.bounds:
                context.log.declined(node.name, "its input has no symmetric grid to fit")
            else:
                wanted.append((node, layer, Histogram()))
        context.observe(program, [(node.inputs[0].name, seen) for node, _, seen in wanted])
        for node, layer, seen in wanted:
            if seen.finite and not seen.empty:
                middle = (seen.low + seen.high) / 2
                layer.add_to_bias(np.full(layer.channels, -middle))
                context.log.changed(node.name, f"its input is shifted by {-middle:.4g}")

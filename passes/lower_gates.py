"""HardSwish and squeeze-and-excite blocks, written with the ops that have integer kernels."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.placement import placed
from qcompiler.ir import ops
from qcompiler.ir.layers import Layer
from qcompiler.ir.program import Node, Program, Tensor, kind, rewrite
from qcompiler.job.context import Context, Pass
from qcompiler.runtime.statistics import Channels


@dataclass(frozen=True)
class LowerGates(Pass):
    """After a Conv, HardSigmoid becomes a Clip, and HardSwish x × Clip(x / 6 + 1 / 2) with a depthwise Conv inside.

    That Conv can undo a gain for each channel, so balancing reaches through what was a HardSwish.
    """

    runs_as = "rewrite"
    optional = True

    samples: int = 32
    least_spread: float = 4.0  # the widest channel over the median one, from which a target's own kernel is given up

    def run(self, program: Program, context: Context) -> None:
        nodes = list(program.nodes("HardSwish", "HardSigmoid"))
        if not nodes or any(program.nodes(*ops.QUANTIZERS)):
            return
        if context.config.races_float:
            context.log.declined(
                self.name, "regions may yet run in float, where the runtime fuses these ops as they are"
            )
            return
        slots = placed(program, context).plan.slots
        found: list[tuple[Node, Layer]] = []
        for node in nodes:
            x = node.inputs[0]
            layer = Layer.making(program, x)
            if layer is None or kind(layer.node) != "Conv" or layer.shares_weight or not program.sole_reader(x):
                context.log.declined(node.name, "its input is not a Conv's output for it alone")
            elif x.name not in slots or slots[x.name].bounds or node.name in program.plan.choices:
                context.log.declined(node.name, "its input is in float, or a rule names it")
            elif kind(node) == "HardSigmoid":
                _fold(program, node, layer)
                context.log.changed(node.name, f"its slope is now in '{layer.name}'")
            else:
                found.append((node, layer))
        whole = {node.name: (node, Channels(layer.axis)) for node, layer in found if context.matcher.treatment(node)}
        if whole:
            wanted = [(node.outputs[0].name, seen) for node, seen in whole.values()]
            context.observe(program, wanted, context.data.sample(self.samples))
        for node, layer in found:
            if node.name in whole and not self._are_uneven(whole[node.name][1]):
                context.log.declined(node.name, "the target has a kernel for it, and its channels are alike")
            else:
                _split(program, node, layer)
                context.log.changed(node.name, "it is now its input times a gate")
        program.tidy()

    def _are_uneven(self, seen: Channels) -> bool:
        spans = seen.high - seen.low if seen.usable else np.zeros(1)
        return bool(spans.any() and spans.max() > self.least_spread * np.median(spans[spans > 0]))


def _fold(program: Program, node: Node, layer: Layer) -> None:
    slope, offset = node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)
    layer.transform_output(np.full(layer.channels, slope), np.full(layer.channels, offset))
    rewrite(node, "Clip", [layer.output, *_unit_bounds(program, node)])


def _split(program: Program, node: Node, layer: Layer) -> None:
    x, stem, ones = layer.output, node.outputs[0].name, [1] * len(layer.kernel)
    slopes = program.constant(f"{stem}_slopes", np.full((layer.channels, 1, *ones), 1 / 6, np.float32))
    offsets = program.constant(f"{stem}_offsets", np.full(layer.channels, 0.5, np.float32))
    ramp = program.variable(f"{stem}_ramp", x)
    program.add("Conv", [x, slopes, offsets], ramp, node, group=layer.channels, kernel_shape=ones)
    rewrite(node, "Mul", [x, program.add("Clip", [ramp, *_unit_bounds(program, node)], f"{stem}_gate", node)])


def _unit_bounds(program: Program, node: Node) -> list[Tensor]:
    return [program.constant(f"{node.outputs[0].name}_bound", np.array(end, np.float32)) for end in (0, 1)]

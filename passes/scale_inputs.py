"""An input's range is what it is, and may fill little more than half of a power-of-two grid."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.placement import placed
from qcompiler.ir import ops
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, Tensor
from qcompiler.job.context import Context, Pass
from qcompiler.quantizers.activations import fit_activation, noise_share
from qcompiler.quantizers.histogram import Histogram

_GAINS = np.exp2(np.arange(16) / 16).astype(np.float32)


@dataclass(frozen=True)
class ScaleInputs(Pass):
    """Stretch each input over its grid with a Mul, and undo that in the first layers. Callers see no change."""

    runs_as = "rewrite"
    optional = True

    least_gain_db: float = 1.0

    def run(self, program: Program, context: Context) -> None:
        slots, wanted = placed(program, context).plan.slots, []
        for x in (x for x in program.graph.inputs if x.name in slots):
            slot, layers = slots[x.name], _first_layers(program, x)
            if not slot.format.power_of_two or slot.bounds or slot.tie or slot.dynamic:
                context.log.declined(x.name, "its grid is given, or fits any range")
            elif not layers:
                context.log.declined(x.name, "it reaches something other than layers, which could not undo a gain")
            elif any(layer.shares_weight for layer in layers):
                context.log.declined(x.name, "other layers read the weights that would undo a gain")
            elif not any("input_gain" in each.when for each in context.target.sets.values()):
                context.log.declined(x.name, "the target has no set for an input gain")
            else:
                wanted.append((x, layers, [_Scaled(gain) for gain in _GAINS]))
        context.observe(program, [(x.name, each) for x, _, tries in wanted for each in tries], context.data.sample(32))
        for x, layers, tries in wanted:
            slot, seen = slots[x.name], [each.histogram for each in tries]
            if seen[0].empty or not seen[0].finite:
                continue
            noise = np.array([noise_share(each, fit_activation(each, slot.format, slot.search)) for each in seen])
            best = int(noise.argmin())
            if tries[0].whole or noise[0] <= noise[best] * 10 ** (self.least_gain_db / 10):
                context.log.declined(x.name, "it already suits its grid")
                continue
            _scale(program, x, layers, float(_GAINS[best]))
            context.log.changed(x.name, f"scaled by {_GAINS[best]:.3g} inside the model")


class _Scaled:
    def __init__(self, gain: float) -> None:
        self.gain, self.histogram = gain, Histogram()
        self.whole = True  # raw pixels lie on the grid as they are, which a histogram cannot see

    def update(self, x: Array, first: int) -> None:
        self.histogram.update(x * self.gain, first)
        self.whole = self.whole and bool((x == np.rint(x)).all()) and float(np.abs(x).max()) < 256

    def merge(self, other: _Scaled) -> None:
        self.histogram.merge(other.histogram)
        self.whole &= other.whole


def _first_layers(program: Program, tensor: Tensor) -> list[Layer]:
    """The layers that `tensor` reaches through ops that only move values. Empty if it reaches anything else."""
    found: list[Layer] = []
    for node in tensor.outputs:
        if layer := Layer.of(program, node):
            found.append(layer)
        elif ops.op(node).keeps_grid and len(ops.data_inputs(node)) == 1 and node.inputs[0] is tensor:
            after = [_first_layers(program, output) for output in node.outputs]
            if not all(after) or (node.op == "Pad" and not ops.pads_with_zero(node)):
                return []
            found += [layer for layers in after for layer in layers]
        else:
            return []
    return [] if program.is_output(tensor) else found


def _scale(program: Program, x: Tensor, layers: list[Layer], gain: float) -> None:
    readers = list(x.outputs)
    factor = program.constant(f"{x.name}_gain", np.array(gain, np.float32))
    near = next((node for node in readers if node.owner is program.graph), program.graph.nodes[0])
    scaled = program.add("Mul", [x, factor], f"{x.name}_scaled", near)
    program.redirect(x, scaled, readers)
    for layer in layers:
        layer.transform_input(np.full(layer.in_channels, 1 / gain))

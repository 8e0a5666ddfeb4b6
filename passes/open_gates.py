"""A squeeze-and-excite gate that stays near zero has few levels, and what it scales is faint beside its input."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.fitting.placement import placed
from qcompiler.ir.channels import ChannelGroup
from qcompiler.ir.gates import is_gate, ramp_of
from qcompiler.ir.layers import Layer
from qcompiler.ir.program import Node, Program
from qcompiler.job.context import Context, Pass
from qcompiler.runtime.statistics import Channels

_FEWEST_SAMPLES = 16  # that say how far a gate opens
_MARGIN = 1.1


@dataclass(frozen=True)
class OpenGates(Pass):
    """Raise each channel of a gate towards 1, through the layer that makes it. The layers after it take that out."""

    runs_as = "rewrite"
    optional = True

    samples: int = 128
    most_gain: float = 32.0

    def run(self, program: Program, context: Context) -> None:
        groups = [(clip, group) for clip in program.nodes("Clip") if (group := _around(program, clip)) is not None]
        if not groups or len(context.data) < _FEWEST_SAMPLES:
            return
        slots = placed(program, context).plan.slots
        quantized = [(clip.outputs[0].name, group) for clip, group in groups if clip.outputs[0].name in slots]
        wanted = [(name, Channels(group.sinks[0].axis)) for name, group in quantized]
        context.observe(program, wanted, context.data.sample(self.samples))
        for (name, group), (_, seen) in zip(quantized, wanted, strict=True):
            if not seen.usable:
                continue
            ceiling = _MARGIN * seen.high + (seen.high - seen.low)  # in use, it may go as far again as it has varied
            gain = 1 / ceiling.clip(1 / self.most_gain, 1)
            if (gain > 1).any():
                group.transform(gain)
                program.approximate = True  # a gate that opens further than that now stops short
                context.log.changed(name, f"its channels open up to {gain.max():.1f} times as far")


def _around(program: Program, clip: Node) -> ChannelGroup | None:
    """The layer that makes a gate, and those that read what it has scaled, if nothing else would see a gain."""
    gate, source = clip.outputs[0], Layer.making(program, clip.inputs[0])
    product = program.sole_reader(gate, "Mul") if is_gate(gate) else None
    if product is None or source is None or not program.sole_reader(source.output):
        return None
    scaled = product.outputs[0]
    readers = (Layer.of(program, node) for node in scaled.outputs)
    sinks = [each for each in readers if each and (each.axis, each.in_channels) == (source.axis, source.channels)]
    if not sinks or len(sinks) < len(scaled.outputs) or program.is_output(scaled) or ramp_of(program, source.input):
        return None
    nodes = (source.node, clip, product, *scaled.outputs)
    if any(each.shares_weight for each in (source, *sinks)) or program.plan.has_range(node.name for node in nodes):
        return None
    return ChannelGroup(sources=[source], sinks=sinks)

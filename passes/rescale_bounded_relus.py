"""A Relu6 leaves a quarter of a power-of-two grid unused. Scaled to end at 8, it uses all of it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.channels import trace
from qcompiler.ir.layers import Layer
from qcompiler.ir.program import Node, Program
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class RescaleBoundedRelus(Pass):
    """Scale the layers around each Clip(0, bound) so that its bound is a power of two."""

    runs_as = "rewrite"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        done: set[str] = set()
        for clip in program.nodes("Clip"):
            low, bound = ops.bounds(clip)
            if clip.name in done or low != 0 or not 0 < bound < math.inf or math.log2(bound).is_integer():
                continue
            gain = 2 ** math.ceil(math.log2(bound)) / bound
            if reason := _rescale(program, context, clip, gain, done):
                context.log.declined(clip.name, reason)
            else:
                context.log.changed(clip.name, f"its bound of {bound:g} is now {bound * gain:g}")


def _rescale(program: Program, context: Context, clip: Node, gain: float, done: set[str]) -> str | None:
    """Returns why not, if it cannot be done."""
    near = [Layer.making(program, clip.inputs[0]), *(Layer.of(program, node) for node in clip.outputs[0].outputs)]
    layer = next(filter(None, near), None)
    if layer is None or not (group := trace(program, clip.outputs[0], layer.axis)).closed:
        return "the layers around it cannot take a gain"
    done.update(each.name for each in group.clips)
    tensors = program.tensors()
    around = [node for name in group.tensors for node in (*tensors[name].inputs, *tensors[name].outputs)]
    if program.plan.has_range(node.name for node in around):
        return "a rule gives its range"
    bounded = [(each, high) for each in group.clips if (high := ops.bounds(each)[1]) < math.inf]
    sets = [context.matcher.sets_of(each) for each, _ in bounded]
    for each, high in bounded:
        program.set_input(each, 2, np.array(high * gain, np.float32))
    if sets != [context.matcher.sets_of(each) for each, _ in bounded]:
        for each, high in bounded:
            program.set_input(each, 2, np.array(high, np.float32))
        return "the target treats another bound differently"
    group.transform(np.full(group.sinks[0].in_channels, gain))
    return None

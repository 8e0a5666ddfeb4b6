"""The values of a tensor that matter to its readers. A grid need not spend levels on the rest.

A Sigmoid cannot tell 20 from 50, and one side of a residual Add may be as negative as it likes once the Relu after the
Add gives zero.
"""

from __future__ import annotations

import math

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.gates import ramp_of, shut_under
from qcompiler.ir.layers import along
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, is_constant, kind, producer

# Outside these, the output changes by less than 1e-4.
_FLAT_OUTSIDE = {
    "Relu": (0, math.inf),
    "Sigmoid": (-10, 10),
    "Tanh": (-5, 5),
    "HardSwish": (-3, math.inf),
    "Gelu": (-4.5, math.inf),
    "Swish": (-12, math.inf),
}


def live_values(program: Program, tensor: Tensor, slot: Slot) -> Tensor:
    """`tensor`, or a new output of `program` with each value as near to zero as its readers would not notice."""
    readers = [node for node in tensor.outputs if slot.seen_by(node.name) and kind(node) != "Shape"]
    if not readers or any(node.owner is not program.graph for node in readers) or program.is_output(tensor):
        return tensor
    if slot.tie or slot.search.method in ("minmax", "percentile"):
        return tensor
    if (live := _narrowed(program, tensor, readers)) is not tensor:
        program.graph.outputs.append(live)
    return live


def _narrowed(program: Program, tensor: Tensor, readers: list[Node]) -> Tensor:
    near = readers[0]
    if len(readers) == 1 and (other := _other_summand(program, near, tensor)) is not None:
        floor = program.add("Neg", [program.add("Relu", [other], "live", near)], "live", near)
        return program.add("Max", [tensor, floor], "live", near)
    if (ramp := ramp_of(program, tensor)) is not None:
        return program.add("Max", [tensor, program.constant("live", along(shut_under(ramp), ramp.axis))], "live", near)
    lows, highs = zip(*(_noticed(node, tensor) for node in readers), strict=True)
    if min(lows) == -math.inf and max(highs) == math.inf:
        return tensor
    ends = np.clip([min(0, *lows), max(0, *highs)], -3e38, 3e38).astype(np.float32)
    return program.add("Clip", [tensor, *(program.constant("live", end) for end in ends)], "live", near)


def _other_summand(program: Program, node: Node, tensor: Tensor) -> Tensor | None:
    """What `tensor` is added to, if the sum is then cut off at zero."""
    after = program.sole_reader(node.outputs[0], "Relu", "Clip") if kind(node) == "Add" else None
    if after is None or after.inputs[0] is not node.outputs[0] or ops.bounds(after)[0] != 0:
        return None
    other = node.inputs[node.inputs[0] is tensor]
    return None if is_constant(other) else other


def _noticed(node: Node, tensor: Tensor) -> tuple[float, float]:
    if kind(node) == "Mul":  # Swish, in its two halves
        gate = producer(node.inputs[node.inputs[0] is tensor], "Sigmoid")
        return _FLAT_OUTSIDE["Swish"] if gate is not None and gate.inputs[0] is tensor else (-math.inf, math.inf)
    if kind(node) == "Clip" and node.inputs[0] is tensor and ops.has_constant_bounds(node):
        return ops.bounds(node)
    if kind(node) == "HardSigmoid" and (slope := node.attrs.get("alpha", 0.2)) > 0:
        return -node.attrs.get("beta", 0.5) / slope, (1 - node.attrs.get("beta", 0.5)) / slope
    unscaled = kind(node) != "Swish" or node.attrs.get("alpha", 1) == 1
    return _FLAT_OUTSIDE.get(kind(node) if unscaled else "", (-math.inf, math.inf))

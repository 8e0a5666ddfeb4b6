"""Swish and its like dip a little under zero, which costs a symmetric grid its sign bit (Habi et al., 2021)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.placement import placed
from qcompiler.ir import ops, serialize
from qcompiler.ir.layers import Layer
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, kind
from qcompiler.job.context import Context, Pass
from qcompiler.quantizers import grids
from qcompiler.quantizers.histogram import Histogram

_SIDES = {"SAME_UPPER": np.floor, "SAME_LOWER": np.ceil}


@dataclass(frozen=True)
class ShiftNegativeActivations(Pass):
    """Add a constant in the activation's kernel so that its output is unsigned, and take it out of the next biases."""

    runs_as = "rewrite"
    optional = True

    deepest: float = 0.5  # the dip, as a share of the peak, beyond which too little is gained

    def run(self, program: Program, context: Context) -> None:
        slots = _unsigned_slots(program, context)
        histograms = {name: Histogram() for name in slots}
        nodes = {node.name: node for node in program.nodes() if node.name in slots}
        context.observe(program, [(nodes[name].outputs[0].name, each) for name, each in histograms.items()])
        for name, seen in histograms.items():
            if seen.empty or not seen.finite or not 0 < -seen.low <= self.deepest * seen.high:
                context.log.declined(name, "it is never negative, or too much so")
                continue
            # A whole number of steps, so that zero, which padding stands for, stays on the grid.
            step = float(grids.covering(slots[name].format, 0.0, seen.high - seen.low).scale)
            shift = math.ceil(-seen.low / step) * step
            _shift(program, nodes[name], shift)
            context.log.changed(name, f"shifted by {shift:.4g}, to be unsigned")


def _unsigned_slots(program: Program, context: Context) -> dict[str, Slot]:
    """By activation, the slot that its shifted output would have, where the shift would save the sign."""
    trial, shifted = serialize.copy(program), {}
    for node in trial.nodes(*ops.DIPPING):
        if reason := _why_not(trial, node):
            context.log.declined(node.name, reason)
        else:
            shifted[node.name] = node.outputs[0].name, _shift(trial, node, 1.0)
    trial.tidy()
    slots, found = placed(trial, context).plan.slots if shifted else {}, {}
    for name, (plain, output) in shifted.items():
        slot, pads = slots.get(output.name), [node.outputs[0].name for node in output.outputs if kind(node) == "Pad"]
        if slot is None or slot.format.signed or not slot.format.symmetric or slot.tie:
            context.log.declined(name, "its grid has no sign bit to save")
        elif plain in slots:
            context.log.declined(name, "the target would quantize it before the shift")
        elif pads and (not slot.format.power_of_two or any(pad in slots for pad in pads)):
            context.log.declined(name, "the target cannot pad with the shift")
        else:
            found[name] = slot
    return found


def _why_not(program: Program, node: Node) -> str | None:
    output = node.outputs[0]
    readers = [Layer.of(program, reader) for reader in output.outputs]
    layers = [each for each in readers if each and kind(each.node) != "ConvTranspose" and each.node.owner is node.owner]
    if program.is_output(output) or len(layers) < len(readers):
        return "it is read by something that has no bias to take the shift out"
    if any(_pads(layer) is None for layer in layers):
        return "the padding after it depends on the input's size"
    source = Layer.making(program, node.inputs[0])
    if program.plan.has_range(each.name for each in (node, *layers, *node.inputs[0].inputs, *filter(None, [source]))):
        return "a rule gives its range"
    return None


def _pads(layer: Layer) -> list[int] | None:
    """The layer's padding, as ONNX lists it, if it is known."""
    attributes, ones = layer.node.attrs, [1] * len(layer.kernel)
    if (side := _SIDES.get(attributes.get("auto_pad", ""))) is None:
        return list(attributes.get("pads", []))
    strides = np.array(attributes.get("strides", ones))
    sizes = (layer.input.shape or [None] * (2 + len(ones)))[2:]
    if any(stride > 1 and not isinstance(size, int) for size, stride in zip(sizes, strides, strict=True)):
        return None
    last = (np.array([size if isinstance(size, int) else 1 for size in sizes]) - 1) % strides
    total = np.maximum((np.array(layer.kernel) - 1) * attributes.get("dilations", ones) - last, 0)
    before = side(total / 2).astype(int)
    return [*before.tolist(), *(total - before).tolist()]


def _shift(program: Program, node: Node, shift: float) -> Tensor:
    x = node.outputs[0]
    readers, amount = list(x.outputs), program.constant(f"{x.name}_shift", np.array(shift, np.float32))
    shifted = program.add("Add", [x, amount], f"{x.name}_shifted", node)
    for layer in (Layer(program, reader) for reader in readers):
        pads, source = _pads(layer) or [], shifted
        if any(pads):  # what was a zero is now the shift
            half = len(pads) // 2
            sizes = program.constant(f"{layer.name}.pads", np.array([0, 0, *pads[:half], 0, 0, *pads[half:]], np.int64))
            source = program.add("Pad", [shifted, sizes, amount], f"{x.name}_padded", layer.node)
            source.dtype = shifted.dtype
            layer.node.attrs = {key: item for key, item in layer.node.attrs.items() if key not in ("pads", "auto_pad")}
        layer.node.inputs[0] = source
        layer.transform_input(np.ones(layer.in_channels), np.full(layer.in_channels, -shift))
    return shifted

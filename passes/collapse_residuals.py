"""x + layer(x) is the layer with ones added to its weights, as in RepVGG (Ding et al., 2021)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.program import Program, kind
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class CollapseResiduals(Pass):
    """Move an Add of a layer's own input into its weights."""

    runs_as = "rewrite"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        for layer in layers(program):
            add = program.sole_reader(layer.output, "Add")
            if add is None or not any(operand is layer.input for operand in add.inputs):
                continue
            if program.plan.choices.get(add.name) not in (None, program.plan.choices.get(layer.name)):
                context.log.declined(add.name, "a rule treats it unlike its layer")
            elif layer.shares_weight:
                context.log.declined(add.name, "other layers read its layer's weight")
            elif (tap := _own_tap(layer)) is None:
                context.log.declined(add.name, "its layer changes the shape")
            else:
                matrix, rows = layer.matrix.copy(), np.arange(layer.channels // layer.groups)
                matrix.reshape(layer.groups, len(rows), len(rows), -1)[:, rows, rows, tap] += 1
                program.set_input(layer.node, 1, layer.from_matrix(matrix))
                program.absorb(layer.last, add)
                program.plan.inherit(layer.name, add.name)
                context.log.changed(add.name, f"collapsed into '{layer.name}'")


def _own_tap(layer: Layer) -> int | None:
    """The place in the flattened kernel that reads the output's own position, if the layer keeps the shape."""
    attributes, dims = layer.node.attrs, len(layer.kernel)
    strided = any(stride != 1 for stride in attributes.get("strides", ()))
    if kind(layer.node) == "ConvTranspose" or layer.channels != layer.in_channels or strided:
        return None
    pads, tap = attributes.get("pads", [0] * 2 * dims), 0
    for axis, (size, dilation) in enumerate(zip(layer.kernel, attributes.get("dilations", [1] * dims), strict=True)):
        total = (size - 1) * dilation
        same = {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}.get(attributes.get("auto_pad", ""))
        before = pads[axis] if same is None else same
        if before % dilation or (same is None and before + pads[axis + dims] != total):
            return None
        tap = tap * size + before // dilation
    return tap

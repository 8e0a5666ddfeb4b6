"""Merging a Pad of zeros into the convolutions that read it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, given, producer, rank, value
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class FoldPads(Pass):
    """Let each Conv do its own zero padding."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        for conv in program.nodes("Conv"):
            pad = producer(conv.inputs[0], "Pad")
            if pad is None or not ops.pads_with_zero(pad) or conv.attrs.get("auto_pad", "").startswith("SAME"):
                continue
            amounts = _amounts(pad, rank(conv.inputs[1]))
            if amounts is None or amounts[:, :2].any() or (amounts < 0).any():
                continue
            conv.attrs.pop("auto_pad", None)
            conv.attrs["pads"] = (amounts[:, 2:].ravel() + conv.attrs.get("pads", 0)).tolist()
            conv.inputs[0] = pad.inputs[0]
            context.log.changed(pad.name, f"folded into '{conv.name}'")


def _amounts(pad: Node, dims: int | None) -> Array | None:
    """Before and after, for each axis."""
    pads, axes = value(pad, 1), value(pad, 3)
    if pads is None or given(pad, 3) is None:
        return None if pads is None else pads.reshape(2, -1)
    if axes is None or dims is None:
        return None
    amounts = np.zeros((2, dims), np.int64)
    amounts[:, axes] = pads.reshape(2, -1)
    return amounts

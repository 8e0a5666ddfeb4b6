"""The tensors whose rows a selection has chosen or ordered, as behind a router, a top k or a threshold.

The least error before such a selection changes which row is where, so two networks cannot be compared row by row there.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.program import Node, Program, kind, within

_SELECTING = {"TopK", "ArgMax", "ArgMin", "Hardmax", "NonZero", "Compress", "Unique", "NonMaxSuppression"}
_LOGIC = {"Where", "Cast", "Not", "And", "Or", "Xor", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}


def routed(program: Program, disturbed: Collection[str]) -> set[str]:
    """Those of the main graph, for errors in the `disturbed` tensors.

    An index that is computed from values selects. So does a comparison, unless it only masks values where they lie.
    """
    signals, masks, found = set(disturbed), set[str](), set[str]()
    for node in program.graph.nodes:
        inner = within(node)
        read = {tensor.name for each in inner for tensor in each.inputs if tensor.name}
        if kind(node) in ("Shape", "Size") or not (read & signals or read & masks or read & found):
            continue
        selects = any(kind(each) in _SELECTING for each in inner) or not _stay_in_place(node, read & masks)
        for tensor in node.outputs:
            type = "f" if tensor.dtype is None else np.dtype(tensor.dtype).kind
            if selects or read & found or (type in "iu" and read & signals):
                found.add(tensor.name)
            else:
                (signals if type != "b" and read & signals else masks).add(tensor.name)
    return found


def _stay_in_place(node: Node, masks: set[str]) -> bool:
    if not masks or ops.op(node).elementwise or kind(node) in _LOGIC:
        return True
    return ops.op(node).keeps_grid and masks <= {tensor.name for tensor in ops.data_inputs(node)}

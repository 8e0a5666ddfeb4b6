"""A GatherND with constant indices is a plain Gather from the flattened tensor, which more accelerators have.

Exports of transformers index their attention mask that way, and the one op would cut an NPU's graph in two.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from qcompiler.ir.program import Program, rewrite, value
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class FlattenGathers(Pass):
    """Turn each GatherND with constant indices into a Reshape and, unless it takes everything in order, a Gather."""

    runs_as = "rewrite"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        for node in program.nodes("GatherND"):
            x, indices = node.inputs[0], value(node, 1)
            is_static = x.shape is not None and all(isinstance(size, int) and size > 0 for size in x.shape)
            if indices is None or not indices.size or not is_static or node.attrs.get("batch_dims", 0):
                context.log.declined(node.name, "its indices are not constants into a tensor of fixed shape")
                continue
            indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
            rows = np.asarray(np.ravel_multi_index(tuple(np.moveaxis(indices, -1, 0)), indexed, mode="wrap"), np.int64)
            in_order = np.array_equal(rows.ravel(), np.arange(math.prod(indexed)))
            sizes = [*(rows.shape if in_order else [math.prod(indexed)]), *rest]
            shape = program.constant(f"{node.name}.shape", np.array(sizes, np.int64))
            if in_order:
                rewrite(node, "Reshape", [x, shape])
            else:
                flat = program.add("Reshape", [x, shape], f"{x.name}_flat", node)
                flat.dtype, flat.shape = x.dtype, sizes
                rewrite(node, "Gather", [flat, program.constant(f"{node.name}.rows", rows)])
            context.log.changed(node.name, f"is now a {node.op}")

"""Counting what a program costs, at the shapes of one run, and holding the written model to its budgets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from qcompiler.errors import RequirementError
from qcompiler.ir.model import Array, Model
from qcompiler.ir.program import Program
from qcompiler.job.context import Context
from qcompiler.qdq.lift import lift
from qcompiler.resources.ledger import Formats, Ledger
from qcompiler.resources.limits import Limit
from qcompiler.resources.scheduling import best_order
from qcompiler.runtime.sizes import sizes
from qcompiler.targets.schema import Target


def rechecked(model: Model, target: Target, limits: Sequence[Limit], feeds: Mapping[str, Array]) -> list[Limit]:
    """The limits, with what the model uses of each: counted from its own nodes, as `inspect` does."""
    program = lift(model)
    usage = Ledger(program, target, sizes(program, feeds)).count()
    found = [limit if limit.key == "latency" else replace(limit, used=limit.of(usage)) for limit in limits]
    for limit in found:
        if (used := limit.used or 0) > limit.limit:
            raise RequirementError(
                f"the result misses the budget {limit.key}={limit.asked}: it takes {limit.text(used)}, where "
                f"{limit.text(limit.limit)} are allowed. Raise it or, if the config holds saved widths, remove those."
            )
    return found


def ledger_of(program: Program, context: Context) -> Ledger:
    context.cache["sizes"] = sizes(program, context.example, context.cache.get("sizes", {}))
    return Ledger(program, context.target, context.cache["sizes"])


def reordered(program: Program, context: Context, ledger: Ledger, formats: Formats | None = None) -> Ledger:
    """Give the program the best order for `formats`, with the nodes of each step together. Returns its new ledger."""
    buffers = ledger.buffers(formats)
    order = best_order(ledger.flow, buffers)
    nodes = {node.name: node for node in program.graph.nodes}
    program.graph.nodes = [nodes[name] for index in order for name in ledger.flow.steps[index].nodes]
    if order == sorted(order):
        return ledger
    before, after = (max(ledger.flow.cuts(buffers, each)) for each in (None, order))
    context.log.changed(program.graph.name, f"reordered: activations peak at {after} bytes, not {before}")
    return ledger_of(program, context)

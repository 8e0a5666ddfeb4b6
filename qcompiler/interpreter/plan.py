"""The steps that compute some tensors from others, and when each tensor can be let go."""

from __future__ import annotations

from collections.abc import Collection, Container, Sequence
from typing import NamedTuple

from qcompiler.errors import DataError
from qcompiler.interpreter.graph import Graph, Node


class Step(NamedTuple):
    """Fetch the constants in `loads`, run the node, store its results as `writes` ('' to drop one), free `frees`."""

    node: Node
    loads: tuple[str, ...]
    writes: tuple[str, ...]
    frees: tuple[str, ...]
    subplans: dict[str, Plan]


class Plan(NamedTuple):
    """`loads` are the constants among the outputs that no step has fetched."""

    steps: tuple[Step, ...]
    loads: tuple[str, ...]


def plan(graph: Graph, given: Collection[str], outputs: Sequence[str], constants: Container[str]) -> Plan:
    """The shortest run of `graph`'s nodes from the `given` tensors and the constants to `outputs`."""
    needed, backwards = set(outputs), []
    for node in reversed(graph.nodes):
        writes = tuple(name if name in needed and name not in given else "" for name in node.outputs)
        if any(writes):
            backwards.append((node, writes, tuple(name for name in node.reads if name not in needed)))
            needed.update(node.reads)
    if missing := [name for name in graph.inputs if name in needed and name not in given]:
        raise DataError(f"Computing {list(outputs)} needs the model's inputs {missing}, which were not given.")
    present, steps = set(given), []
    for node, writes, frees in reversed(backwards):
        loads = tuple(name for name in node.reads if name in constants and name not in present)
        present.update(loads)
        subplans = {name: plan(sub, set(sub.inputs), sub.outputs, ()) for name, sub in node.subgraphs.items()}
        steps.append(Step(node, loads, writes, frees, subplans))
    return Plan(
        tuple(steps), tuple(name for name in dict.fromkeys(outputs) if name in constants and name not in present)
    )

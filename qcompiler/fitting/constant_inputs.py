"""Inputs that calibration shows at one value only, such as a state that starts at zero. In use they have others."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from qcompiler.data import Dataset
from qcompiler.data.spec import is_float
from qcompiler.fitting.choices import leave_in_float
from qcompiler.ir import ops
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, is_constant, kind, subgraphs
from qcompiler.job.context import Context
from qcompiler.log import listing


def spare_constant_inputs(program: Program, context: Context) -> bool:
    """Keep out of the plan the tensors whose range only such inputs decide. Returns whether there were any."""
    origins = unvaried(program, context)
    slots = [s for s in program.plan.of("activation") if s.tensor in origins and not (s.fixed or s.dynamic or s.bounds)]
    before, has_floats = dict(program.plan.choices), context.target.runtime.float_fallback
    for slot in slots if has_floats else ():
        leave_in_float(program, slot, "an input never varied in calibration")
    # A blank state makes all later ranges too narrow, even if no grid lies on it. A table or a setting does not.
    blank = {name for name, values in _constants(program, context).items() if _is_blank(values)}
    named = context.cache.setdefault("constant_inputs_named", set())
    if names := sorted(blank.union(*(origins[slot.tensor] for slot in slots)) - named):
        named.update(names)
        outcome = "no grid is fitted to it" if has_floats else "others may be clipped, as the target has no floats"
        context.log.warn(
            f"Every sample has the same value for {listing(names)}, which says nothing of its range in use, so "
            f"{outcome}. Give samples with the values that occur in use: for a state, those of later steps."
        )
    return program.plan.choices != before


def unvaried(program: Program, context: Context) -> dict[str, set[str]]:
    """The tensors whose statistics are not to be trusted, each with the inputs that are the cause.

    Such a tensor is computed from those alone, or is a product with their zeros, or holds their values among others.
    """
    constants = _constants(program, context)
    found, zeros = {name: {name} for name in constants}, {name for name, x in constants.items() if _is_blank(x)}
    mixed: dict[str, set[str]] = defaultdict(set)
    sizes: set[str] = set()  # what is computed from shapes and constants
    for node in program.nodes() if constants else ():
        read = [t.name for t in node.inputs if t.name and not is_constant(t) and t.name not in sizes]
        made, data = [t.name for t in node.outputs if t.name], [t.name for t in ops.data_inputs(node)]
        moves, multiplies = ops.op(node).keeps_grid, kind(node) in ("Mul", "MatMul")
        if is_zero := (moves and zeros.issuperset(data)) or (multiplies and not zeros.isdisjoint(data)):
            zeros.update(made)
        if subgraphs(node) or kind(node) in ops.RANDOM:
            continue
        if not read or kind(node) in ("Shape", "Size"):
            sizes.update(made)
        elif is_zero or all(name in found for name in read):
            found.update(dict.fromkeys(made, set().union(*(found.get(name, ()) for name in read))))
        elif moves:
            mixed.update(dict.fromkeys(made, set().union(*(found.get(name) or mixed[name] for name in data))))
    return {name: origins for name, origins in {**mixed, **found}.items() if origins}


def _constants(program: Program, context: Context) -> dict[str, Array]:
    if "constant_inputs" not in context.cache:
        context.cache["constant_inputs"] = _unchanging(context.data) if len(program.graph.inputs) > 1 else {}
    found: dict[str, Array] = context.cache["constant_inputs"]
    return found


def _unchanging(data: Dataset) -> dict[str, Array]:
    """None, if all are: the samples are then alike, which has a warning of its own."""
    batches = data.batches(1)
    same = first = next(batches).feeds
    for batch in batches:
        if not (same := {name: values for name, values in same.items() if _same(values, batch.feeds[name])}):
            break
    return same if len(same) < len(first) else {}


def _same(a: Array, b: Array) -> bool:
    """Arrays of two sizes are if one number fills both."""
    return np.array_equal(a, b) if a.shape == b.shape else len(np.union1d(a, b)) <= 1


def _is_blank(values: Array) -> bool:
    return is_float(values.dtype) and values.size > 1 and not values.any()

"""The quantizer of a tie, from its histograms and, where Hessians were estimated, how much each value matters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Tensor, kind, producer
from qcompiler.ir.quantizer import Quantizer
from qcompiler.job.context import Context
from qcompiler.quantizers import grids
from qcompiler.quantizers.activations import Weigh, fit_activation
from qcompiler.quantizers.histogram import Histogram
from qcompiler.quantizers.weights import fit_constant

if TYPE_CHECKING:
    pass
HESSIAN_SAMPLES = 32
_FLOOR = 0.01  # of the mean: what no sample happened to need may still matter
_TRUSTED = 8  # elements; with fewer, a range of values is taken to matter about as much as the others


def searches_by_hessian(slot: Slot) -> bool:
    return slot.search.method == "hessian" and not (slot.fixed or slot.dynamic or slot.bounds)


def constant_importance(slot: Slot, context: Context) -> Array | None:
    """Of each element, if the slot's search asks for it and any matters."""
    diagonal = context.cache.get("importance", {}).get(slot.tensor) if searches_by_hessian(slot) else None
    if diagonal is None or not diagonal.any():
        return None
    return np.asarray(diagonal / diagonal.mean() + np.float32(_FLOOR))


def histogram_importance(slots: Sequence[Slot], context: Context) -> Weigh | None:
    """The whole data's histogram says how often a value occurs, and the Hessian's few samples how much it matters."""
    known = context.cache.get("importance", {})
    sums = sum(
        known[slot.tensor].astype(np.float64) for slot in slots if searches_by_hessian(slot) and slot.tensor in known
    )
    if not np.any(sums):
        return None
    from qcompiler.interpreter.hessian import value_bins

    def weigh(values: Array, counts: Array) -> Array:
        bins, shares = value_bins(values), np.asarray(sums) / np.sum(sums)
        prior = _TRUSTED * max(len(context.data) / HESSIAN_SAMPLES, 1) / counts.sum()
        occurs = np.bincount(bins, counts / counts.sum())[bins]
        return np.asarray(counts * ((shares[bins] + prior) / (occurs + prior) + _FLOOR))

    return weigh


def fit_tied(tied: list[Slot], tensors: dict[str, Tensor], context: Context) -> Quantizer:
    first = tied[0]
    if first.bounds is not None:
        return grids.covering(first.format, *first.bounds)
    if len(tied) == 1 and first.role == "constant":
        importance = constant_importance(first, context)
        return fit_constant(tensors[first.tensor].values, first.format, None, first.search, importance)
    names = {slot.tensor for slot in tied}
    sources = [slot for slot in tied if not repeats(tensors[slot.tensor], names)]
    merged = Histogram()
    for slot in sources:
        if slot.role == "constant":
            merged.update(tensors[slot.tensor].values.reshape(1, -1))
        else:
            merged.merge(context.histograms[slot.tensor])
    quantizer = fit_activation(merged, first.format, first.search, histogram_importance(sources, context))
    makers = [producer(tensors[slot.tensor]) for slot in sources]
    if not first.format.symmetric and all(node is not None and kind(node) == "Clip" for node in makers):
        lows, highs = zip(*map(ops.bounds, makers), strict=True)
        return grids.within(quantizer, min(lows), max(highs)) if min(lows) <= 0 < max(highs) else quantizer
    return quantizer


def repeats(tensor: Tensor, tied: set[str]) -> bool:
    """Whether it only rearranges tensors of the same tie, and so has nothing to add to their histogram."""
    node = producer(tensor)
    moves = node is not None and ops.op(node).keeps_grid and "Max" not in kind(node)
    moves = moves and (kind(node) != "Pad" or ops.pads_with_zero(node))
    return moves and all(operand.name in tied for operand in ops.data_inputs(node))

"""How many units each group keeps: the least summed loss within every budget.

A layer costs its inputs times its outputs, which an integer program cannot hold as it is. Around a point that fits,
2·δa·δb ≤ δa²·b/a + δb²·a/b bounds each product by a sum over the groups. So the best point under that bound fits too,
and is the next one to start from.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.pruning.costs import Cost
from qcompiler.search.highs import BUDGET, one_of_each

Budgets = Sequence[tuple[Cost, int]]

_MOST_OPTIONS = 32
_MOST_ROUNDS = 16
_SECONDS, _GAP = 20.0, 2e-3


def kernel_group(channels: int) -> int:
    """The multiple that keeps a layer on the blocked kernels of CPUs, and still leaves it several widths."""
    return next((group for least, group in ((128, 16), (64, 8), (16, 4)) if channels >= least), 1)


def options(units: int, step: int) -> Array:
    """The counts that a group may keep, rising: multiples of `step`, and all."""
    stride = step * math.ceil(units / step / _MOST_OPTIONS)
    return np.unique([min(step, units), *range(stride, units, stride), units])


def allocate(offered: list[Array], losses: list[Array], budgets: Budgets) -> Array:
    """One of the `offered` counts for each group, each with its loss. The smallest ones must fit."""
    owners = np.repeat(np.arange(len(offered)), list(map(len, offered)))
    counts, loss = np.concatenate(offered), np.concatenate(losses)
    pick = np.searchsorted(owners, np.arange(len(offered)))
    for _ in range(_MOST_ROUNDS):
        before = loss[pick].sum()
        found = _best_near(pick, owners, counts, loss, budgets) if before > 0 else None
        if found is None or not _fits(counts[found], budgets) or loss[found].sum() >= before:
            break
        pick = found
    return np.asarray(counts[_spend(pick, owners, counts, loss, budgets)])


def _fits(counts: Array, budgets: Budgets) -> bool:
    return all(cost.of(counts) <= limit for cost, limit in budgets)


def _best_near(pick: Array, owners: Array, counts: Array, loss: Array, budgets: Budgets) -> Array | None:
    now, total = counts[pick], loss[pick].sum()
    columns = np.flatnonzero(loss <= total)  # any other is in no better solution, and would spoil the scale
    own = owners[columns]
    moves = counts[columns] - now[own]

    def within(cost: Cost, limit: int, x: Any) -> Any:
        bends = cost.matrix[1:, 1:] @ now / now
        more, scale = cost.slopes(now)[own] * moves + bends[own] * moves**2, BUDGET / max(limit, 1)
        return scale * more @ x <= scale * (limit - cost.of(now))

    shares = one_of_each(owners, loss / total, columns, lambda x: [within(*b, x) for b in budgets], _SECONDS, _GAP)
    return None if shares is None else np.flatnonzero(shares > 0.5)


def _spend(pick: Array, owners: Array, counts: Array, loss: Array, budgets: Budgets) -> Array:
    """Use up the room that is left, a step at a time, where it gains most for its cost."""
    pick, lasts = pick.copy(), np.searchsorted(owners, np.arange(len(pick)), "right") - 1
    while True:
        now, after = counts[pick], np.minimum(pick + 1, lasts)
        moves, fits, price = counts[after] - now, after > pick, np.full(len(pick), 1e-12)
        for cost, limit in budgets:
            more = cost.slopes(now) * moves + cost.matrix.diagonal()[1:] * moves**2
            fits &= np.rint(more) <= limit - cost.of(now)
            price += more / max(limit, 1)
        if not fits.any():
            return pick
        pick[np.where(fits, (loss[pick] - loss[after]) / price, -np.inf).argmax()] += 1

"""The integer program: the options with the least summed cost that keep every budget."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.resources.limits import Limit
from qcompiler.search.choices import Choices, Pick
from qcompiler.search.highs import BUDGET, one_of_each

_SMALL, _MEDIUM = 100, 1000  # options in all
_GAP = 1e-2  # far under the error of the costs themselves


def solve(
    choices: Choices, costs: Array, limits: Sequence[Limit], narrowest: Pick | None = None, seconds: float = 10.0
) -> Pick | None:
    """None if nothing fits. No quantizer gets less than it has in `narrowest`."""
    lowest = [own[0] for own in choices.ranges.values()] if narrowest is None else narrowest
    offered = np.arange(choices.size) >= np.array(lowest, np.int64)[choices.owners]
    costs, widest = choices.ordered(costs), choices.widest
    if choices.fits(widest, limits) or not widest:
        return widest if choices.fits(widest, limits) else None
    costs = costs - costs[list(widest)][choices.owners]
    starts = [tuple(lowest), *(() if narrowest else map(choices.least, limits)), *choices.uniforms(limits)]
    known = [pick for pick in starts if offered[list(pick)].all() and choices.fits(pick, limits)]
    best = min(known, key=lambda pick: costs[list(pick)].sum(), default=None)
    while True:
        # An option that costs more than a whole solution is in no better one, and would only spoil the scale.
        bound = costs[offered].max() if best is None else costs[list(best)].sum()
        found = _program(choices, costs / (bound or 1), offered & (costs <= bound), limits, seconds)
        if found is not None and (best is None or costs[list(found)].sum() < bound):
            best = found
        if best is None:
            return None
        if not 0 < costs[list(best)].sum() < 1e-3 * bound:
            return choices.spend(best, costs, limits)


def _program(choices: Choices, costs: Array, offered: Array, limits: Sequence[Limit], seconds: float) -> Pick | None:
    """A large problem is first solved in fractions. Most come out whole, and only the options near them stay."""
    knapsack = all(limit.key in ("weights", "latency") for limit in limits)
    exact, rounded = choices.size <= (_MEDIUM if knapsack else _SMALL), None
    if not exact and (shares := _shares(choices, costs, offered, limits, 6 * seconds, gap=None)) is not None:
        near = shares > 1e-6
        rounded = tuple(own[int(near[own].argmax())] for own in choices.ranges.values())
        if choices.size <= _MEDIUM:
            near = np.convolve(near, [1, 1, 1], "same") > 0
        offered = offered & near
    for margin in (0.0, 1e-4, 1e-1):  # the answer is checked in integers, and tolerances may have let it slip
        shares = _shares(choices, costs, offered, limits, seconds, 1e-7 if exact else _GAP, margin)
        if shares is None:
            break
        if choices.fits(pick := tuple(np.flatnonzero(shares > 0.5).tolist()), limits):
            return pick
    return rounded if rounded is not None and choices.fits(rounded, limits) else None


def _shares(
    choices: Choices,
    costs: Array,
    offered: Array,
    limits: Sequence[Limit],
    seconds: float,
    gap: float | None,
    margin: float = 0.0,
) -> Array | None:
    """How much of each option is taken, with `margin` left under each limit."""
    columns = np.flatnonzero(offered)

    def constrain(x: Any) -> list[Any]:
        constraints: list[Any] = []
        for limit in limits:
            used = _used(choices, limit, x, columns, BUDGET / (choices.allowed(limit) + 0.5), constraints)
            constraints.append(used <= BUDGET - margin)
        return constraints

    return one_of_each(choices.owners, costs, columns, constrain, seconds, gap)


def _used(choices: Choices, limit: Limit, x: Any, columns: Array, scale: float, constraints: list[Any]) -> Any:
    """An expression for what is used of the budget, times `scale`. What defines it is added to `constraints`."""
    import cvxpy as cp

    if limit.key == "bops":
        return _bops(choices, x, columns, scale, constraints)
    used: Any = 0
    if limit.key != "activations":
        figures = choices.sums[limit.unit] * scale
        used = figures[columns] @ x + figures[-1]
    if limit.key in ("activations", "total"):
        peak, cuts = cp.Variable(), choices.cuts * scale
        constraints.append(cuts[:, columns] @ x + cuts[:, [-1]].toarray().ravel() <= peak)
        used = used + peak
    return used


def _bops(choices: Choices, x: Any, columns: Array, scale: float, constraints: list[Any]) -> Any:
    """Where both operands are searched, a variable for each pair of options, whose sums are the operands' own."""
    import cvxpy as cp
    from scipy import sparse

    owned = np.split(np.arange(len(columns)), np.flatnonzero(np.diff(choices.owners[columns])) + 1)
    bits, linear, constant = choices.bits[columns], np.zeros(len(columns)), 0.0
    joint: dict[tuple[int, int], float] = {}
    for macs, (a, b), settled in zip(choices.macs * scale, choices.operands.tolist(), choices.settled, strict=True):
        if min(a, b) >= 0:
            joint[a, b] = joint.get((a, b), 0.0) + macs
        elif max(a, b) >= 0:
            linear[owned[max(a, b)]] += macs * bits[owned[max(a, b)]] * settled[int(a >= 0)]
        else:
            constant += macs * settled.prod()
    if not joint:
        return linear @ x + constant
    figures, rows, sums = [], [], list[int]()
    for (a, b), macs in joint.items():
        first, second = (grid.ravel() for grid in np.indices((len(owned[a]), len(owned[b]))))
        figures.append(macs * bits[owned[a][first]] * bits[owned[b][second]])
        rows.append(np.stack([first, len(owned[a]) + second]) + len(sums))
        sums += [*owned[a], *owned[b]]
    row = np.concatenate(rows, 1)
    pairs = cp.Variable(row.shape[1], nonneg=True)
    summing = sparse.csr_array((np.ones(row.size), (row.ravel(), np.tile(np.arange(row.shape[1]), 2))))
    constraints.append(summing @ pairs == x[np.array(sums)])
    return linear @ x + constant + np.concatenate(figures) @ pairs

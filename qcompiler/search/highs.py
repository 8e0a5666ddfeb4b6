"""Taking one option from each group at the least cost, with HiGHS."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from qcompiler.ir.model import Array

# HiGHS has absolute tolerances: on raw costs of 1e-8 it calls anything optimal. A limit is scaled to BUDGET.
_OBJECTIVE, BUDGET = 1e6, 1e4
_FRACTIONS = {"highs_options": {"solver": "ipm", "run_crossover": "off"}}  # simplex takes minutes with many BOPS pairs


def one_of_each(
    owners: Array,
    costs: Array,
    columns: Array,
    constrain: Callable[[Any], list[Any]],
    seconds: float,
    gap: float | None,
) -> Array | None:
    """How much of each option is taken: all or nothing, within `gap` of the optimum; with no gap, any fraction.

    Each option has the number of its group in `owners`, and a cost in units of a whole solution's. Only those in
    `columns` are on offer, and `constrain` gives the constraints on a cvxpy vector of them. None is no solution.
    """
    import cvxpy as cp
    from scipy import sparse

    size = len(columns)
    x = cp.Variable(size, nonneg=True) if gap is None else cp.Variable(size, boolean=True)
    groups = sparse.csr_array((np.ones(size), (owners[columns], np.arange(size))), (owners.max() + 1, size))
    problem: Any = cp.Problem(cp.Minimize(_OBJECTIVE * costs[columns] @ x), [groups @ x == 1, *constrain(x)])
    settings = _FRACTIONS if gap is None else {"mip_rel_gap": gap, "mip_feasibility_tolerance": 1e-9}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of reaching the time limit
            problem.solve(cp.HIGHS, time_limit=seconds, **settings)
    except cp.SolverError:
        return None
    if x.value is None or not np.allclose(groups @ x.value, 1):
        return None
    shares = np.zeros(len(owners))
    shares[columns] = x.value
    return shares

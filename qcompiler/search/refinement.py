"""Correcting estimated costs by measurement.

A sum of sensitivities misses how errors meet: very narrow weights all shrink their outputs, and that adds up faster
than noise. So each cost gets an unknown factor, shared in part with the other options of its width and of its
quantizer. Every model that is measured tells something of the factors, and the program is solved again with them.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.resources.limits import Limit
from qcompiler.search.choices import Choices, Pick
from qcompiler.search.solver import solve

# How far the logarithm of a factor is expected from zero: for all, by width, by quantizer, and for one option.
_SPREADS = (3.0, 0.7, 0.4, 0.3)
_NOISE = 0.03  # in the logarithm of a measurement
_TINY = 1e-15


class Refiner:
    def __init__(
        self,
        choices: Choices,
        costs: Array,
        measure: Callable[[Pick], float],
        seed: int,
        stops: Callable[[], bool] = bool,
    ) -> None:
        """Once `stops` says so, no more is tried than is needed for an answer."""
        self.choices, self.costs, self._measure, self._stops = choices, costs, measure, stops
        self.errors: dict[Pick, float] = {}
        self._random = np.random.default_rng(seed)
        # The unknowns that each option's factor is made of. One more cost stands for all that is not searched.
        kinds = np.unique(2 * choices.bits + choices.is_weight, return_inverse=True)[1]
        parts = [np.zeros(choices.size, np.int64), kinds, choices.owners, np.arange(choices.size)]
        starts = np.cumsum([0, *(part.max(initial=0) + 1 for part in parts)])
        self._unknowns = np.stack(parts, 1) + starts[:-1]
        self._count = int(starts[-1]) + 1

    def error(self, pick: Pick) -> float:
        if pick not in self.errors:
            self.errors[pick] = self._measure(pick)
        return self.errors[pick]

    def best_within(self, limits: Sequence[Limit], first: Pick, trials: int, trust: float = 0.0) -> Pick:
        """The best measured, of `first`, the uniform widths that fit, and up to `trials` more.

        `trust` is the part, in decibels, of the gap between a measurement and its estimate that later passes close.
        """
        uniforms = sorted(self.choices.uniforms(limits), key=lambda pick: self.costs[list(pick)].sum())
        if first == self.choices.widest or self._stops():
            return first
        # With nothing under the uniform width, the estimates are at their most reliable.
        above = (solve(self.choices, self.costs, limits, pick) for pick in uniforms[:1])
        picks = list(dict.fromkeys([first, *uniforms, *filter(None, above)]))
        for pick in picks:
            self.error(pick)
        for _ in range(trials):
            if self._stops():
                break
            proposals = (solve(self.choices, self.corrected(daring), limits) for daring in (False, True, True))
            if (new := next((pick for pick in proposals if pick is not None and pick not in picks), None)) is None:
                break
            picks.append(new)
            self.error(new)
        return min(picks, key=lambda pick: self.error(pick) ** (1 - trust) * self.costs[list(pick)].sum() ** trust)

    def smallest(self, size: Limit, holds: Callable[[Pick], bool], steps: int) -> Pick:
        """By bisection, first over uniform widths and then on `size`. The widest if nothing `holds`."""
        choices = self.choices

        @functools.cache
        def passes(pick: Pick) -> bool:
            self.error(pick)
            return holds(pick)

        ladder = list(dict.fromkeys(choices.uniform(bits, bits) for bits in sorted(set(choices.bits.tolist()))))
        if (rung := bisect.bisect_left(ladder, True, key=passes)) == len(ladder):
            return choices.widest
        best, least = ladder[rung], choices.least(size)
        low, high = choices.figure(size, least), choices.figure(size, best)
        if low >= high or passes(least):
            return min(best, least, key=lambda pick: choices.used(size, pick))
        for _ in range(steps):
            if self._stops():
                break
            middle = math.sqrt(low * high)
            pick = solve(choices, self.corrected(), [replace(size, limit=middle)])
            if pick is not None and passes(pick):
                best, high = pick, choices.figure(size, pick)
                low = min(low, high)
            else:
                low = middle
        return best

    def corrected(self, daring: bool = False) -> Array:
        """The costs that best explain the measurements; if `daring`, random ones that explain them as well."""
        picks = np.array(list(self.errors), np.int64)
        measured = np.log(np.maximum(list(self.errors.values()), _TINY))
        costs = self.costs + _TINY * max(float(self.costs.max()), _TINY)
        sums = costs[picks].sum(1)
        measured -= np.mean(measured - np.log(sums))
        prior = self._random.normal(size=self._count) * daring
        unknowns = prior
        for _ in range(12):  # Gauss-Newton, in the space of the measurements, which are few
            parts = (costs * np.exp(unknowns[self._unknowns] @ _SPREADS))[picks]
            rest = 0.1 * sums.min() * math.exp(_SPREADS[0] * unknowns[0] + 2 * unknowns[-1])
            totals = parts.sum(1) + rest
            slopes = np.zeros((len(picks), self._count))
            shares = (parts / totals[:, None])[..., None] * _SPREADS
            np.add.at(slopes, (np.arange(len(picks))[:, None, None], self._unknowns[picks]), shares)
            slopes[:, 0], slopes[:, -1] = _SPREADS[0], 2 * rest / totals
            gaps = measured - np.log(totals) + slopes @ (unknowns - prior)
            step = slopes.T @ np.linalg.solve(slopes @ slopes.T + _NOISE**2 * np.eye(len(picks)), gaps)
            unknowns = (unknowns + np.clip(prior + step, -6, 6)) / 2
        return np.asarray(costs * np.exp(unknowns[self._unknowns] @ _SPREADS))

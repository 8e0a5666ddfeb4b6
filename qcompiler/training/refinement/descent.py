"""Moving integers one at a time, and only where the gradients of many steps prove that the move pays.

The closed form leaves rounding errors that cancel one another. A straight-through run lets every weight drift by itself
and undoes that faster than it learns. A whole step changes the loss by its slope plus half its curvature, so here a
weight moves only if its mean slope, less what chance explains, beats that half. Like Bop (Helwegen et al., 2019), it
needs no float weight.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from qcompiler.training.refinement.integers import LearnedIntegers

_FORGETTING = 0.02  # of the mean slope, in a step
_PROOF = 0.3  # standard errors by which a move must seem to pay
_STILL_TRUE = 0.3  # of the other slopes in a row, once a weight in it has moved


class Descent(torch.optim.Optimizer):
    """`curvatures` are the second derivatives of the loss by the levels."""

    def __init__(self, curvatures: Mapping[LearnedIntegers, Tensor]) -> None:
        super().__init__([weight.levels for weight in curvatures], {"lr": 0.0})
        self._curvatures = curvatures

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight, curvature in self._curvatures.items():
            if weight.levels.requires_grad and weight.levels.grad is not None:
                self._move(weight, weight.by_row(weight.levels.grad), curvature)

    def _move(self, weight: LearnedIntegers, slope: Tensor, curvature: Tensor) -> None:
        """At most one weight of each row, since those that read like inputs would all mend the same error."""
        if not (state := self.state[weight.levels]):
            state.update(count=0, mean=torch.zeros_like(slope), power=torch.zeros_like(slope))
        count = state["count"] = state["count"] + 1
        mean, power, kept = state["mean"], state["power"], (1 - _FORGETTING) ** count
        mean.lerp_(slope, _FORGETTING)
        power.mul_(1 - _FORGETTING).addcmul_(slope, slope, value=_FORGETTING)
        errors = power.sqrt().mul_(math.sqrt(_FORGETTING / (2 - _FORGETTING) * (1 + kept))).add_(1e-30)  # of the means
        scores = mean.abs().div_(errors)
        # Chance alone gives scores of mean square 1. Only the share above that is believed (James and Stein, 1961).
        real = 1 - 1 / max(float(scores.square().sum() / (power > 0).sum().clamp(min=1)), 1.0)
        best, columns = scores.mul_(real).addcdiv_(curvature, errors, value=(kept - 1) / 2).max(1)
        rows = (best > _PROOF * math.sqrt(real)).nonzero()[:, 0]
        moved = weight.move(rows, columns[rows], -mean[rows, columns[rows]].sign())
        mean[rows, columns[rows]] = 0
        mean[rows[moved]] *= _STILL_TRUE


def curvatures(weights: Iterable[LearnedIntegers], probes: Iterable[None]) -> dict[LearnedIntegers, Tensor]:
    """By row and column. Each of the `probes` leaves gradients whose squares estimate it (Hutchinson's method).

    They are too few for each weight by itself, so the estimate is a row's mean times a column's.
    """
    squares, count = {weight: torch.zeros_like(weight.by_row(weight.levels)) for weight in weights}, 0
    for _ in probes:
        count += 1
        for weight, total in squares.items():
            if weight.levels.grad is not None:
                total += weight.by_row(weight.levels.grad).nan_to_num(0, 0, 0).square()
    return {weight: _smoothed(weight, total / count) for weight, total in squares.items()}


@torch.no_grad()
def _smoothed(weight: LearnedIntegers, estimate: Tensor) -> Tensor:
    """What no probe has reached, such as a rare token's row of a table, must not seem free to move."""
    steps = weight.by_row(weight.spread(weight.scale(), weight.levels).expand_as(weight.levels))
    steps = (steps / steps.abs().amax(1, keepdim=True)).square()  # they differ along a row that has blocks
    rows = (estimate := estimate / steps).mean(1, keepdim=True)
    smooth = rows * (estimate / rows).nanmean(0) * steps
    return smooth.where(smooth > 0, math.inf)

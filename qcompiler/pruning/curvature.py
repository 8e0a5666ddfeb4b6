"""What given changes of the weights cost in the outputs, to first order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from qcompiler.data import Dataset
from qcompiler.data.spec import Batch
from qcompiler.interpreter.ends import End
from qcompiler.interpreter.slopes import Slopes
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program
from qcompiler.job.job import Job

_WARMTH = 1.3  # in deviations of the logits. Colder, a few doubtful samples would decide alone


@dataclass(frozen=True)
class Changes:
    """What each of several trials does to one layer."""

    layer: Layer
    trials: Array  # their numbers
    weights: Array  # (trials, elements of the weight)
    offsets: Array  # (trials, output channels)


class Curvature(Slopes):
    """A classifier's logits count by their chance of being chosen: this is the Fisher matrix of a warm Softmax."""

    def __init__(self, program: Program, data: Dataset, job: Job, batch_size: int) -> None:
        super().__init__(program, data, job.config.seed, "cpu", batch_size, 0, 2)
        self._class_axes = {each.name: each.axis for each in job.reference.readings if each.kind == "classes"}

    def _signals(self, batch: Batch, ends: Sequence[End]) -> list[Tensor]:
        axes = (self._class_axes.get(end.tensor, end.softmax_axis) for end in ends)
        pairs = zip(super()._signals(batch, ends), axes, strict=True)
        return [y if axis is None or not y.numel() else _contested(y, axis) for y, axis in pairs]

    def along(self, changes: Sequence[Changes], trials: int, projections: int, advance: Callable[[int], None]) -> Array:
        """For each trial, the outputs' noise over their signal, plus the standard error of that.

        A channel that few inputs need does its harm in rare samples. The mean alone is then too low more often than
        not, and a search would pick the very trials where it is.
        """
        totals = np.zeros((len(self.data.chunks(1)), trials))
        for projection in self.projections(
            list({each.layer.name: each.layer for each in changes}.values()), projections
        ):
            slopes = np.zeros(trials)
            for each in changes:
                slopes[each.trials] += each.weights @ projection.weights[each.layer.weight.name].reshape(-1)
                slopes[each.trials] += each.offsets @ projection.offsets[each.layer.name]
            totals[projection.batch] += np.square(np.nan_to_num(slopes, posinf=0, neginf=0))
            advance(projection.batch + 1)
        return np.asarray(totals.sum(0) + totals.std(0) * np.sqrt(len(totals)))


def _contested(logits: Tensor, axis: int) -> Tensor:
    fixed = logits.detach()
    chances = (fixed / (_WARMTH * fixed.std(axis, keepdim=True, correction=0)).clamp(min=1e-30)).softmax(axis)
    return chances.sqrt() * (logits - (chances * logits).sum(axis, keepdim=True))

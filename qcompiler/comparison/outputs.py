"""Two models' outputs, side by side over all of the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from qcompiler.comparison.tally import Metrics, Tally, by_channel, plain_parts, power
from qcompiler.data import Dataset
from qcompiler.ir.model import Array
from qcompiler.measure.quality import aligned, as_array, decibels, top1
from qcompiler.report.comparison import OutputComparison
from qcompiler.runtime.session import Session

Groups = list[tuple[int, Array]]  # of channels that are each held to their own signal: (axis, channels)
Scores = tuple[float, float] | tuple[None, None]  # top-1 of the float model, and of the other


def compare_outputs(
    sessions: tuple[Session, Session],
    data: Dataset,
    groups: Sequence[Groups],
    metrics: Metrics,
    advance: Callable[[int], None],
) -> tuple[tuple[OutputComparison, ...], Scores]:
    """`sessions` run the float model and the quantized one."""
    outputs = [_Output(name, each, metrics) for name, each in zip(sessions[0].outputs, groups, strict=True)]
    right, done, scorable = np.zeros(2), 0, data.has_labels
    single: list[
        tuple[Array, Array, Array]
    ] = []  # one number a sample: only all of them tell logits from probabilities
    for batch in data.batches(1):
        wanted, got = ([as_array(each) for each in session.run(batch.feeds)] for session in sessions)
        for output, want, have in zip(outputs, wanted, got, strict=True):
            output.update(*aligned(want, have))
        if batch.labels is not None and wanted[0].size == got[0].size == batch.labels.size == batch.size:
            single.append((wanted[0].ravel(), got[0].ravel(), batch.labels.ravel()))
        elif batch.labels is not None:
            scores = [top1(each[0], batch.labels) for each in (wanted, got)]
            scorable &= None not in scores
            right += [batch.size * (score or 0) for score in scores]
        advance(done := done + batch.size)
    if single:
        *both, labels = map(np.concatenate, zip(*single, strict=True))
        scores = [top1(each, labels) for each in both]
        scorable &= None not in scores
        right += [len(labels) * (score or 0) for score in scores]
    found: Scores = (float(right[0] / done), float(right[1] / done)) if scorable else (None, None)
    return tuple(output.result() for output in outputs), found


class _Output:
    def __init__(self, name: str, groups: Groups, metrics: Metrics) -> None:
        self.name, self.groups, self.tally = name, groups, Tally(metrics)
        self.sums = np.zeros((len(groups), 2))
        self.is_float, self.equal, self.predictions = True, 0, 0

    def update(self, want: Array, got: Array) -> None:
        self.is_float = want.dtype.kind == "f"
        if not want.size:
            return
        if not self.is_float:
            self._count(want == got)
            return
        if want.ndim == 2 and want.shape[1] > 1 and not self.groups:
            self._count(want.argmax(1) == got.argmax(1))
        self.tally.apply_metrics(self.name, want, got)
        want, got = plain_parts(want.astype(np.float64), got.astype(np.float64))
        self.tally.update(*(by_channel(each, 1 if want.ndim > 3 else -1) for each in (want, got)))
        for row, (axis, channels) in zip(self.sums, self.groups, strict=True):
            if want.ndim > axis and want.shape[axis] > channels.max():
                row += [power(each.take(channels, axis)) for each in (got - want, want)]

    def _count(self, equal: Array) -> None:
        self.equal, self.predictions = self.equal + int(np.sum(equal)), self.predictions + np.size(equal)

    def result(self) -> OutputComparison:
        agreement = 100 * self.equal / self.predictions if self.predictions else None if self.is_float else 100.0
        if not self.is_float:
            return OutputComparison(name=self.name, similarity=None, worst_channels_db=None, agreement=agreement)
        whole = self.tally.result()
        worst = min([whole.sqnr_db, *(decibels(noise / max(signal, 1e-200)) for noise, signal in self.sums)])
        return OutputComparison(name=self.name, similarity=whole, worst_channels_db=worst, agreement=agreement)

"""Top-1 against the data's labels, and whether those can be the model's classes at all."""

from __future__ import annotations

import math

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.measure.readings import Reading

_MISPLACED = 0.25  # of the samples, that renumbering the labels would put right
_EACH = 4  # samples a label, to tell which class it goes with
_HOW = (
    "Labels count from 0, in the order of the model's classes. Sub-folders give theirs by their names if all are "
    "numbers, and else by their order as text, where 'class_10' comes before 'class_2'."
)


class Answers:
    """The labels, beside what the float model and the other one predict."""

    def __init__(self, reading: Reading) -> None:
        self.reading, self.classes = reading, 2 if reading.threshold is not None else None
        self._rows: list[Array] | None = [] if reading.kind in ("classes", "probability", "map", "integers") else None

    def update(self, want: Array, got: Array, labels: Array | None) -> None:
        reading = self.reading
        if self._rows is not None and labels is not None and labels.dtype.kind in "fiub":
            if reading.axis is not None and want.ndim > 1:
                self.classes = want.shape[reading.axis]
                labels = labels.argmax(reading.axis) if labels.shape == want.shape else labels  # one-hot
            columns = [np.ravel(each) for each in (labels, reading.decisions(want), reading.decisions(got))]
            if len({len(each) for each in columns}) == 1 and all(each.dtype.kind in "fiub" for each in columns):
                rows = np.stack(columns, 1)
                if np.array_equal(rows, np.rint(rows.astype(np.float64))):
                    self._rows.append(rows.astype(np.int32))
                    return
        self._rows = None

    def scores(self) -> tuple[float, float] | tuple[None, None]:
        """In percent, of the float model and of the other."""
        if not self._rows:
            return None, None
        labels, want, got = np.concatenate(self._rows).T
        return 100 * float(np.mean(want == labels)), 100 * float(np.mean(got == labels))

    def reach(self) -> float:
        """By how many points chance may have moved the difference of the scores: only changed answers do."""
        labels, want, got = np.concatenate(self._rows or [np.zeros((0, 3))]).T
        return 196 * math.sqrt(np.sum((want == labels) != (got == labels)) + 1) / len(labels) if len(labels) else 0.0

    def fault(self) -> str | None:
        """Why the labels cannot be right. A drop against such labels is small, however bad the model."""
        if not self._rows:
            return None
        labels, want, _ = np.concatenate(self._rows).T
        classes = self.classes or max(len(np.union1d(labels, want)), 2)
        # Positions that are not to be scored have a label such as −100 or 255.
        if self.classes and self.reading.kind != "map" and labels.max() >= classes:
            return f"The data has the label {labels.max()}, and the model only classes 0 to {classes - 1}. {_HOW}"
        labels, want = labels[known := (labels >= 0) & (labels < (self.classes or np.inf))], want[known]
        right, chance = float(np.mean(want == labels)) if len(labels) else 0.0, 1 / classes
        scores = f"The float model scores {right:.0%} on the labels"
        if right < chance + min(
            max(0.1 * (1 - chance), 2 * math.sqrt(chance * (1 - chance) / max(len(labels), 1))), 0.25
        ):
            return f"{scores}, which is no better than chance. {_HOW}"
        pairs, counts = np.unique(np.stack([labels, want], 1), axis=0, return_counts=True)
        firsts = np.flatnonzero(np.diff(pairs[:, 0], prepend=-1))
        best = np.maximum.reduceat(counts, firsts).sum() / len(labels)
        if len(labels) >= _EACH * len(firsts) and best > right + _MISPLACED:
            return f"{scores}, and would score {best:.0%} if they were numbered otherwise. {_HOW}"
        return None

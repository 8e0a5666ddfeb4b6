"""What `compare` says of two tensors besides their SQNR. Memory does not grow with the sample count."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from qcompiler.errors import users_code
from qcompiler.ir.model import Array
from qcompiler.measure.errors import decibels, divergence, finite, power, share
from qcompiler.report.comparison import Similarity

Metrics = Mapping[str, Callable[[Array, Array], float]]  # each of (the float values, the quantized ones)

_KL_VALUES = 1 << 14  # of a sample


class Likeness:
    def __init__(self, metrics: Metrics) -> None:
        self.metrics, self.custom = metrics, dict.fromkeys(metrics, 0.0)
        self.count = self.runs = self.positions = 0
        self.signal = self.noise = self.power = self.absolute = self.divergence = 0.0

    def update(self, want: Array, got: Array) -> None:
        """Both are (positions, channels), and have been through `unmasked`."""
        error = got - want
        self.signal += power(want)
        self.power += power(got)
        self.noise += power(error)
        total = float(np.abs(error, out=error).sum())
        self.absolute += total if math.isfinite(total) else float(finite(error).sum())
        self.count += want.size
        if want.shape[1] > 1:
            some = slice(None, None, want.size // _KL_VALUES | 1)
            self.divergence += divergence(want[some], got[some], 1) * len(want[some])
            self.positions += len(want[some])

    def apply_metrics(self, name: str, want: Array, got: Array) -> None:
        self.runs += 1
        advice = "It must take (float values, quantized values) and return one number."
        for key, metric in self.metrics.items():
            with users_code(f"the metric '{key}' failed on '{name}'", advice):
                self.custom[key] += float(metric(np.broadcast_to(want, want.shape), np.broadcast_to(got, got.shape)))

    def decibels(self, noise: float) -> float:
        return decibels(share(noise, self.signal))

    def result(self) -> Similarity:
        """A user's metric that is not finite on this tensor is left out."""
        norms, count = 2 * math.sqrt(self.signal) * math.sqrt(self.power), max(self.count, 1)
        cosine = (self.signal + self.power - self.noise) / norms if norms else float(not self.noise)
        return Similarity(
            sqnr_db=self.decibels(self.noise),
            cosine=min(max(cosine, -1), 1),
            mse=self.noise / count,
            mae=self.absolute / count,
            kl=max(self.divergence / self.positions, 0) if self.positions else None,
            custom={key: total / self.runs for key, total in self.custom.items() if self.runs and math.isfinite(total)},
        )

"""Running sums that say how alike two tensors are. Memory does not grow with the sample count."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from qcompiler.errors import users_code
from qcompiler.ir.model import Array
from qcompiler.measure.quality import decibels
from qcompiler.report.comparison import Similarity

Metrics = Mapping[str, Callable[[Array, Array], float]]  # each of (the float values, the quantized ones)

_MASK = 1e30
_KL_VALUES = 1 << 14  # of a sample


def by_channel(values: Array, axis: int) -> Array:
    """As (positions, channels), which is the same for every layout."""
    if values.ndim < 2 or not values.size or values.ndim < -axis:
        return values.reshape(-1, 1)
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def unmasked(values: Array) -> Array:
    """An attention mask's value is not signal, and neither is NaN."""
    return np.where(np.abs(values) < _MASK, values, 0)


def power(values: Array) -> float:
    flat = values.ravel("K")
    total = float(np.dot(flat, flat))
    if math.isfinite(total):
        return total
    flat = np.nan_to_num(flat.astype(np.float64), nan=_MASK).clip(-_MASK, _MASK)
    return float(np.dot(flat, flat))


def plain_parts(want: Array, *others: Array) -> list[Array]:
    """With zeros where the float model has a mask's value or NaN, and the other does too."""
    if max(-want.min(), want.max()) < _MASK:
        return [want, *others]
    masked = ~(np.abs(want) < _MASK)
    return [np.where(masked & ~(np.abs(each) < _MASK), 0, each) for each in (want, *others)]


class Tally:
    def __init__(self, metrics: Metrics) -> None:
        self.metrics, self.custom = metrics, dict.fromkeys(metrics, 0.0)
        self.count = self.runs = self.positions = 0
        self.signal = self.noise = self.power = self.absolute = self.divergence = 0.0

    def update(self, want: Array, got: Array) -> None:
        """Both are (positions, channels), and have been through `plain_parts`."""
        error = got - want
        self.signal += power(want)
        self.power += power(got)
        self.noise += power(error)
        total = float(np.abs(error, out=error).sum())
        self.absolute += total if math.isfinite(total) else float(np.fmin(error, _MASK).sum(dtype=np.float64))
        self.count += want.size
        if want.shape[1] > 1:
            some = slice(None, None, want.size // _KL_VALUES | 1)
            self.divergence += _divergence(want[some], got[some])
            self.positions += len(want[some])

    def apply_metrics(self, name: str, want: Array, got: Array) -> None:
        self.runs += 1
        advice = "It must take (float values, quantized values) and return one number."
        for key, metric in self.metrics.items():
            with users_code(f"the metric '{key}' failed on '{name}'", advice):
                self.custom[key] += float(metric(np.broadcast_to(want, want.shape), np.broadcast_to(got, got.shape)))

    def decibels(self, noise: float) -> float:
        return decibels(min(noise / max(self.signal, 1e-200), 1e300))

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


def _divergence(want: Array, got: Array) -> float:
    """Summed over the positions. Values that are probabilities already are taken as such."""
    first, second = (np.nan_to_num(each.astype(np.float64)).clip(-_MASK, _MASK) for each in (want, got))
    if first.min() >= 0 and np.allclose(first.sum(1), 1, atol=1e-3):
        first, second = np.log(first.clip(1e-12)), np.log(second.clip(1e-12))
    first, second = (each - each.max(1, keepdims=True) for each in (first, second))
    first, second = (each - np.log(np.exp(each).sum(1, keepdims=True)) for each in (first, second))
    return float(np.vdot(np.exp(first), first - second))

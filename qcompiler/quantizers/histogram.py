"""A histogram that needs no range: it counts floats by their top 16 bits.

That is sign, exponent and 7 bits of mantissa, so each bin is under 0.8% of its value wide. It takes one pass, and two
of them merge exactly.
"""

from __future__ import annotations

import math

import numpy as np

from qcompiler.ir.model import Array

_VALUES, _FEWEST_EACH, _MOST_EACH = 1 << 20, 1 << 12, 1 << 14  # that are counted in all, and of each sample
_WAITING = 1 << 15
_FEW = 1024
_PEAKS = 4


class Histogram:
    """Also keeps the exact extremes, which a sample of a large tensor would miss.

    While it has seen few distinct values, as of pixels, it keeps those too: a grid may hit them all, or miss them all.
    """

    def __init__(self, samples: int = 1) -> None:
        """The more `samples` there will be, the fewer values of each are counted."""
        self._each = min(max(_VALUES // samples, _FEWEST_EACH), _MOST_EACH)
        self._bins, self._counts = np.zeros(0, np.uint16), np.zeros(0, np.int64)
        self._waiting: list[Array] = []  # bins yet to be counted, each for `_weight` values
        self._weight = 1
        self.low, self.high = math.inf, -math.inf
        self.finite = True
        self._peaks: Array = np.zeros(0, np.float32)  # the largest magnitudes of the few most extreme samples
        self.distinct: tuple[Array, Array] | None = np.zeros(0, np.float32), np.zeros(0)

    def update(self, x: Array, first: int = 0) -> None:
        """Count a batch, whose first axis counts samples from number `first`."""
        rows = np.ascontiguousarray(x, np.float32).reshape(len(x) if x.ndim > 1 else 1, -1)
        lows, highs = rows.min(1), rows.max(1)
        low, high = float(lows.min()), float(highs.max())
        if not (math.isfinite(low) and math.isfinite(high)):
            self.finite, x = False, x[np.isfinite(x)]
            return self.update(x, first) if x.size else None
        self.low, self.high = min(self.low, low), max(self.high, high)
        self._add_peaks(np.maximum(-lows, highs))
        samples = rows.view(np.uint32)
        stride = max(1, samples.shape[1] // self._each)
        while math.gcd(stride, samples.shape[1]) != 1:  # so that no channel or column is always skipped
            stride += 1
        if stride > 1:
            samples = np.concatenate([row[(first + index) % stride :: stride] for index, row in enumerate(samples)])
        if stride != self._weight:
            self._count()
        self._weight = stride
        self._waiting.append(samples.ravel() >> 16)
        if len(self._waiting) * max(samples.size, _FEWEST_EACH) >= _WAITING:
            self._count()
        if self.distinct is not None:
            values, counts = np.unique(samples.view(np.float32), return_counts=True)
            self._add_distinct((values, counts * stride))
        return None

    def merge(self, other: Histogram) -> None:
        self._add(other.bins, other.counts)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)
        self.finite &= other.finite
        self._add_distinct(other.distinct)
        self._add_peaks(other._peaks)

    def like(self, values: Array, extremes: Array) -> Histogram:
        """That of the same tensor after a change, from some of its new `values` and the `extremes` that those miss."""
        new, weight = Histogram(), max(1, round(self.counts.sum() / len(values)))
        for part, count in ((values, weight), (extremes, round(math.sqrt(weight)))):  # a peak has neighbours
            new._waiting, new._weight = [part.astype(np.float32).ravel().view(np.uint32) >> 16], count
            new._count()
        new.low, new.high, new._peaks, new.distinct = float(extremes.min()), float(extremes.max()), self._peaks, None
        return new

    def extrapolate(self) -> None:
        """Count once, at each end, the value that the samples not read would likely have reached.

        That moves the range of a small tensor, such as pooled features, where one clipped value is a large error.
        """
        if self.finite and not self.discrete and 1 < self.growth < math.inf:
            self.low, self.high = min(self.low, self.low * self.growth), max(self.high, self.high * self.growth)
            self._count()
            self._waiting, self._weight = [np.array([self.low, self.high], np.float32).view(np.uint32) >> 16], 1

    def _add_peaks(self, peaks: Array) -> None:
        self._peaks = np.sort(np.concatenate([self._peaks, peaks]))[-_PEAKS:]

    @property
    def growth(self) -> float:
        """By what factor the range grew over its few most extreme samples, and so may over a few times as many."""
        return float(self._peaks[-1] / self._peaks[0]) if len(self._peaks) and self._peaks[0] else math.inf

    def _add_distinct(self, more: tuple[Array, Array] | None) -> None:
        if self.distinct is None or more is None:
            self.distinct = None
            return
        values, index = np.unique(np.r_[self.distinct[0], more[0]], return_inverse=True)
        self.distinct = (values, np.bincount(index, np.r_[self.distinct[1], more[1]])) if len(values) <= _FEW else None

    @property
    def discrete(self) -> bool:
        """Whether the same few values keep coming, and so will come again."""
        return self.distinct is not None and self.distinct[1].sum() > 16 * len(self.distinct[0])

    @property
    def bins(self) -> Array:
        self._count()
        return self._bins

    @property
    def counts(self) -> Array:
        self._count()
        return self._counts

    def _count(self) -> None:
        """Sorting beats `bincount`, which clears and scans every bin for the few thousand that are in use."""
        if not self._waiting:
            return
        keys, self._waiting = np.concatenate(self._waiting), []
        keys.sort()
        ends = np.flatnonzero(np.concatenate([keys[1:] != keys[:-1], [True]]))
        self._add(keys[ends].astype(np.uint16), np.diff(ends, prepend=-1) * self._weight)

    def _add(self, bins: Array, counts: Array) -> None:
        places = self._bins.searchsorted(bins)
        new = self._bins.take(places, mode="clip") != bins if len(self._bins) else np.ones(len(bins), bool)
        self._counts[places[~new]] += counts[~new]
        if new.any():
            self._bins = np.insert(self._bins, places[new], bins[new])
            self._counts = np.insert(self._counts, places[new], counts[new])

    @property
    def empty(self) -> bool:
        return not len(self.bins)

    @property
    def resolution(self) -> float:
        """The width that each of the `points` stands for, over its value."""
        return 0.0 if self.discrete else 2.0**-7.5

    def points(self) -> tuple[Array, Array]:
        """The middle of each bin that is in use, in order, and its count. Zero stays zero."""
        if self.distinct is not None and self.discrete:
            return self.distinct[0].astype(np.float64), self.distinct[1]
        middles = (self.bins.astype(np.uint32) << 16 | 0x8000).view(np.float32).astype(np.float64)
        values = np.clip(np.where(self.bins & 0x7FFF, middles, 0.0), self.low, self.high)
        order = np.argsort(values, kind="stable")
        return values[order], self.counts[order].astype(np.float64)

"""The one accumulator of an output's error. It keeps a few numbers a sample, which also say how sure a figure is."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.measure.errors import aligned, by_channel, cosine_gaps, decibels, finite, power, share, unmasked
from qcompiler.measure.readings import OutputKind, Reading

Interval = tuple[float, float]  # that holds the figure on endless data of this kind, 19 times in 20

_FEWEST_VARIED = 8  # rows, to tell how a channel varies


@dataclass(frozen=True)
class OutputQuality:
    name: str
    sqnr_db: float | None  # None for an integer output
    worst_channels_db: float | None
    agreement: float | None  # percent of equal predictions, or of an integer output's elements
    kind: OutputKind | None = None
    overlap: float | None = None  # percent: intersection over union of the yeses, or of all but the background
    cosine: float | None = None  # the mean, of an embedding
    varied_db: float | None = None  # the SQNR of what varies between samples, without each channel's mean
    sqnr_interval: Interval | None = None
    interval: Interval | None = None  # of the overlap if there is one, else of the agreement
    perplexity: float | None = None  # of a decoder
    float_perplexity: float | None = None
    rise_interval: Interval | None = None

    @property
    def rise(self) -> float | None:
        """Of the perplexity, in percent."""
        return self.perplexity and self.float_perplexity and 100 * (self.perplexity / self.float_perplexity - 1)

    @property
    def headline(self) -> str:
        """The figure that the output's user cares about."""
        return self.figures[0]

    @property
    def figures(self) -> list[str]:
        """As text, the headline first."""
        found = []
        if self.sqnr_db is not None:
            found.append(f"SQNR {self.sqnr_db:.1f} dB{_span(self.sqnr_interval, '.1f')}")
            if self.worst_channels_db is not None and self.worst_channels_db < self.sqnr_db - 1:
                found.append(f"{self.worst_channels_db:.1f} dB in its worst channels")
        if self.overlap is not None:
            return [f"overlap {self.overlap:.1f}%{_span(self.interval, '.0f')}", *found]
        if self.cosine is not None:
            return [f"cosine {self.cosine:.4f}", *found]
        if self.agreement is None:
            return found
        agreement = f"agreement {self.agreement:.1f}%{_span(self.interval, '.0f')}"
        if self.rise is not None:
            rise = f"{self.rise:+.1f}%{_span(self.rise_interval, '+.1f')}"
            return [f"perplexity {self.float_perplexity:.2f} → {self.perplexity:.2f}, {rise}", agreement, *found]
        return [*found, f"{agreement} if these are class scores"] if self.kind == "values" else [agreement, *found]


def _span(interval: Interval | None, style: str) -> str:
    return "" if interval is None else f" ({interval[0]:{style}} to {interval[1]:{style}})"


class Tally:
    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self._powers: list[Array] = []  # for each sample: noise and signal
        self._votes: list[Array] = []  # for each sample: decisions that are equal and count, that count, equal, all
        self._gaps: list[Array] = []
        self._groups = np.zeros((len(reading.groups), 2))
        self._channels: Array | None = np.zeros(0)  # the sum of each, unless their number varies
        self._rows = 0

    def update(self, want: Array, got: Array, samples: int) -> None:
        want, got = aligned(want, got)
        if not want.size:
            return
        rows = samples if want.ndim and len(want) == samples else 1
        if self.reading.decides:
            self._vote(*(self.reading.decisions(each).reshape(rows, -1) for each in (want, got)))
        if self.reading.kind == "integers":
            return
        want, got = map(finite, unmasked(want, got))
        noise = got - want
        flat = (each.reshape(rows, -1) for each in (noise, want))
        self._powers.append(np.stack([np.einsum("nv,nv->n", each, each) for each in flat], 1))
        for sums, (axis, channels) in zip(self._groups, self.reading.groups, strict=True):
            if want.ndim > axis and want.shape[axis] > channels.max():
                sums += [power(each.take(channels, axis)) for each in (noise, want)]
        if self.reading.kind == "embedding":
            self._gaps.append(cosine_gaps(by_channel(want, -1), by_channel(got, -1)))
        table = by_channel(want, 1 if want.ndim > 3 and want.shape[1] <= want.shape[-1] else -1)
        if self._channels is not None and (not self._rows or len(self._channels) == table.shape[1]):
            self._channels = table.sum(0) + (self._channels if self._rows else 0)
            self._rows += len(table)
        else:
            self._channels = None

    def _vote(self, want: Array, got: Array) -> None:
        equal, background = want == got, self.reading.background
        counts = np.ones_like(equal) if background is None else (want != background) | (got != background)
        self._votes.append(np.stack([each.sum(1) for each in (equal & counts, counts, equal, np.ones_like(equal))], 1))

    def result(self) -> tuple[OutputQuality, float]:
        """And the noise over signal, summed over the groups of channels: independent causes add up in it."""
        found = self._decided(OutputQuality(self.reading.name, None, None, None, self.reading.kind))
        if self.reading.kind == "integers":
            found = found if self._votes else replace(found, agreement=100.0)
            return found, (1 - (found.agreement or 0) / 100) ** 2
        noises, signals = np.concatenate([np.zeros((0, 2)), *self._powers]).T
        whole, parts = share(noises.sum(), signals.sum()), [share(*sums) for sums in self._groups]
        found = replace(found, sqnr_db=decibels(whole), worst_channels_db=decibels(max([whole, *parts])))
        if len(noises) > 1 and noises.sum() > 0 and signals.sum() > 0:
            reach = 10 / math.log(10) * half_width(noises / noises.sum() - signals / signals.sum())
            found = replace(found, sqnr_interval=(decibels(whole) - reach, decibels(whole) + reach))
        if self._channels is not None and self._rows >= _FEWEST_VARIED:
            varied = signals.sum() - power(self._channels) / self._rows
            if varied > 1e-11 * signals.sum():
                found = replace(found, varied_db=decibels(share(noises.sum(), varied)))
        if self._gaps:
            found = replace(found, cosine=1 - float(np.concatenate(self._gaps).mean()))
        return found, sum(parts) if parts else whole

    def _decided(self, found: OutputQuality) -> OutputQuality:
        if not self._votes:
            return found
        kept, counted, equal, total = np.concatenate(self._votes).T.astype(np.float64)
        if self.reading.background is None:
            return replace(found, agreement=float(100 * equal.sum() / total.sum()), interval=_wilson(equal, total))
        if not counted.any():
            return found
        return replace(found, overlap=float(100 * kept.sum() / counted.sum()), interval=_wilson(kept, counted))


def half_width(influences: Array) -> float:
    """Half the width of an interval, from how much each sample pulls on the figure. Few samples widen it."""
    count = len(influences)
    return (1.96 + 2.5 / (count - 1)) * math.sqrt(power(influences) * count / (count - 1))


def _wilson(hits: Array, trials: Array) -> Interval:
    """In percent. The positions of one sample go wrong together, so they count as fewer."""
    rate, count = hits.sum() / trials.sum(), trials.sum()
    if (variance := power((hits - rate * trials) / count)) > 0:
        count = min(count, max(rate * (1 - rate) / variance, np.count_nonzero(trials)))
    middle = (rate + 1.92 / count) / (1 + 3.84 / count)
    reach = 1.96 * math.sqrt(rate * (1 - rate) / count + 0.96 / count**2) / (1 + 3.84 / count)
    return max(0.0, float(100 * (middle - reach))), min(100.0, float(100 * (middle + reach)))

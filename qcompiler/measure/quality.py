"""How close a model's outputs are to the float model's.

One figure for a whole tensor hides small channels beside large ones (scores beside boxes). So channels are grouped by
magnitude, and each group is held to its own signal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcompiler.data import Dataset
from qcompiler.errors import ConfigError, VerificationError
from qcompiler.ir.model import Array
from qcompiler.runtime.session import Session

BEST_DB = 150.0  # stands for no error at all, which JSON cannot write
_GAP = 100.0  # in power, between two groups of channels
_MOST_BYTES = 256 << 20  # of float outputs that are kept

Metric = Callable[[dict[str, Array], Array | None], float]


@dataclass(frozen=True)
class OutputQuality:
    name: str
    sqnr_db: float | None  # None for an integer output
    worst_channels_db: float | None
    agreement: float | None  # percent of equal predictions, or of an integer output's elements


@dataclass(frozen=True)
class Quality:
    samples: int
    outputs: tuple[OutputQuality, ...]
    error: float  # noise over signal, summed over the groups of every output: independent causes add up in it
    score: float | None = None  # top-1 in percent, or the user's metric
    float_score: float | None = None

    @property
    def worst_db(self) -> float | None:
        return min((o.worst_channels_db for o in self.outputs if o.worst_channels_db is not None), default=None)

    @property
    def level_db(self) -> float:
        """One figure for any model. Integer outputs that agree on 90% count as 20 dB, and on 99% as 40."""
        integer = (o.agreement for o in self.outputs if o.sqnr_db is None and o.agreement is not None)
        levels = [decibels((1 - agreement / 100) ** 2) for agreement in integer]
        return min([*levels, BEST_DB if self.worst_db is None else self.worst_db])

    @property
    def drop(self) -> float | None:
        return None if self.score is None or self.float_score is None else self.float_score - self.score


def decibels(noise_share: float) -> float:
    return float(np.clip(-10 * math.log10(max(noise_share, 1e-300)), -BEST_DB, BEST_DB))


class Reference:
    """The float model's outputs on some samples, to hold other models against."""

    def __init__(self, session: Session, data: Dataset, batch_size: int, metric: Metric | None = None) -> None:
        self.data, self.batch_size, self.metric, self.names = data, batch_size, metric, session.outputs
        self.wanted: list[list[Array]] = []
        labels, self.samples, kept = [], 0, 0
        for batch in data.batches(batch_size):
            self.wanted.append([as_array(output) for output in session.run(batch.feeds)])
            labels.append(batch.labels)
            self.samples += batch.size
            if (kept := kept + sum(output.nbytes for output in self.wanted[-1])) > _MOST_BYTES:
                break
        self.labels = _joined([each for each in labels if each is not None]) if data.has_labels else None
        self.groups = [_channel_groups(list(column)) for column in zip(*self.wanted, strict=True)]
        self.score = self._score(self.wanted)

    def compare(self, session: Session) -> Quality:
        return self.judge(self.outputs_of(session))

    def outputs_of(self, session: Session) -> list[list[Array]]:
        if session.outputs != self.names:
            raise VerificationError(f"the result has outputs {session.outputs}, and the float model {self.names}.")
        batches = zip(self.wanted, self.data.batches(self.batch_size), strict=False)
        return [[as_array(output) for output in session.run(batch.feeds)] for _, batch in batches]

    def judge(self, got: list[list[Array]]) -> Quality:
        outputs, error = [], 0.0
        for index, name in enumerate(self.names):
            pairs = [(want[index], have[index]) for want, have in zip(self.wanted, got, strict=True)]
            if pairs[0][0].dtype != pairs[0][1].dtype:
                raise VerificationError(f"output '{name}' has type {pairs[0][1].dtype}, not {pairs[0][0].dtype}.")
            output, share = _compare(name, [aligned(*pair) for pair in pairs], self.groups[index])
            outputs.append(output)
            error += share
        return Quality(self.samples, tuple(outputs), error, self._score(got), self.score)

    def _score(self, batches: list[list[Array]]) -> float | None:
        if self.metric is None and self.labels is None:
            return None
        outputs = {
            name: _joined(list(column)) for name, column in zip(self.names, zip(*batches, strict=True), strict=True)
        }
        if self.metric is None:
            return None if self.labels is None else top1(outputs[self.names[0]], self.labels)
        if not math.isfinite(score := float(self.metric(outputs, self.labels))):
            raise ConfigError(f"the metric returned {score}. It must give a finite number, higher for better.")
        return score


def top1(output: Array, labels: Array) -> float | None:
    """The percentage of right predictions, if `output` holds class scores or classes for these `labels`."""
    if output.dtype == object or labels.dtype.kind not in "fiub":
        return None
    if output.dtype.kind == "f":
        if labels.shape == output.shape and labels.size > len(labels):  # one-hot
            labels = labels.argmax(-1)
        if output.size == labels.size:  # one probability or logit a sample
            output = output > (0.5 if output.min() >= 0 and output.max() <= 1 else 0)
        elif output.ndim > 1:
            output = output.argmax(-1 if output.size == labels.size * output.shape[-1] else 1)
    if output.size != labels.size or np.any(labels != np.rint(labels.astype(np.float64))):
        return None
    return float(100 * np.mean(output.ravel() == labels.ravel()))


def as_array(output: Any) -> Array:
    """Sequences and maps, flattened."""
    if isinstance(output, np.ndarray):
        return output
    items = list(output.values()) if isinstance(output, dict) else output
    if not isinstance(items, list):
        return np.zeros(0) if items is None else np.asarray(items)
    return np.concatenate([as_array(item).ravel() for item in items]) if items else np.zeros(0)


def _joined(parts: list[Array]) -> Array:
    """Batches as one array, or as an array of batches where their shapes differ."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate([np.atleast_1d(part) for part in parts])
    return np.fromiter(parts, object, len(parts))


def aligned(want: Array, got: Array) -> tuple[Array, Array]:
    """Outputs whose size depends on the data, such as detections, filled with zeros to one shape."""
    if want.shape == got.shape:
        return want, got
    if want.ndim != got.ndim:
        want, got = want.ravel(), got.ravel()
    shape = np.maximum(want.shape, got.shape)
    first, second = (np.pad(a, [(0, n - m) for n, m in zip(shape, a.shape, strict=True)]) for a in (want, got))
    return first, second


def _by_channel(values: Array, axis: int) -> Array:
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)


def _channel_groups(batches: list[Array]) -> list[tuple[int, Array]]:
    """(axis, channels) for each group of channels that a wide gap in magnitude sets apart."""
    first = batches[0]
    if first.dtype.kind != "f" or first.ndim < 2 or any(b.ndim != first.ndim or not b.size for b in batches):
        return []
    axes = [axis for axis in {1, first.ndim - 1} if len({batch.shape[axis] for batch in batches}) == 1]
    return [(axis, channels) for axis in sorted(axes) for channels in _split(batches, axis)]


def _split(batches: list[Array], axis: int) -> Iterator[Array]:
    values = np.nan_to_num(np.concatenate([_by_channel(batch, axis) for batch in batches], 1), posinf=0, neginf=0)
    if values.shape[1] < 8 or np.allclose(values.sum(0, np.float64), 1, atol=1e-2):  # probabilities have one scale
        return
    power = np.einsum("cn,cn->c", values, values, dtype=np.float64)
    active = np.flatnonzero(np.count_nonzero(values, axis=1) > 0.1 * values.shape[1])
    order = active[np.argsort(power[active])]
    gaps = np.flatnonzero(power[order][1:] > _GAP * power[order][:-1]) + 1
    if len(gaps):
        yield from np.split(order, gaps)


def _compare(
    name: str, pairs: list[tuple[Array, Array]], groups: list[tuple[int, Array]]
) -> tuple[OutputQuality, float]:
    if pairs[0][0].dtype.kind != "f":
        equal = np.concatenate([(want == got).ravel() for want, got in pairs])
        share = float(equal.mean()) if equal.size else 1.0
        return OutputQuality(name, None, None, 100 * share), (1 - share) ** 2
    sums = np.zeros((1 + len(groups), 2))
    for want, got in pairs:
        with np.errstate(invalid="ignore"):
            same = (want == got) | (np.isnan(want) & np.isnan(got))
            noise = np.nan_to_num(np.where(same, 0, got.astype(np.float64) - want), nan=1e30, posinf=1e30, neginf=1e30)
        signal = np.where(np.abs(want.astype(np.float64)) < 1e30, want, 0)  # a mask's value is not signal
        powers = np.square(noise), np.square(signal, dtype=np.float64)
        sums[0] += [power.sum() for power in powers]
        for row, (axis, channels) in zip(sums[1:], groups, strict=True):
            row += [power.take(channels, axis).sum() for power in powers]
    shares = np.minimum(sums[:, 0] / np.maximum(sums[:, 1], 1e-200), 1e15)
    agreement = None
    if all(want.ndim == 2 and want.shape[1] > 1 for want, _ in pairs) and not groups:
        agreement = 100 * float(np.concatenate([want.argmax(1) == got.argmax(1) for want, got in pairs]).mean())
    quality = OutputQuality(name, decibels(shares[0]), decibels(shares.max()), agreement)
    return quality, float(shares[1:].sum() if groups else shares[0])

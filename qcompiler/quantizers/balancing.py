"""Choosing per-channel gains and shifts for a tensor by the error that they leave in the layers that read it.

The candidates cover channel equalization (Nagel et al., 2019), SmoothQuant (Xiao et al., 2023) and the shifts of
Outlier Suppression+ (Wei et al., 2023). What activations gain, weights lose, and the best trade differs by layer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.ir.quantizer import Format
from qcompiler.quantizers import grids
from qcompiler.threads import in_threads

_AMPLE = 256  # samples
_STEADY = 1.5  # the most growth of a channel that is active in every sample
_OUTPUTS = 96  # of a layer, that stand for all
_STRENGTHS = (0.3, 0.5, 0.7, 0.85, 1.0)
_WEIGHT_STRENGTHS = (0.35, 0.5, 0.65, 0.8)


@dataclass(frozen=True)
class Extent:
    """The range of each channel of a tensor."""

    low: Array
    high: Array
    growth: Array  # how much wider it may prove in use
    samples: int = _AMPLE  # that will set the tensor's range, once it is balanced

    def above(self, floor: Array) -> Extent:
        return replace(self, low=np.maximum(self.low, floor), high=np.maximum(self.high, floor))

    def moved(self, gain: Array, centre: Array | None) -> tuple[float, float]:
        shift = 0 if centre is None else centre
        return float(((self.low - shift) * gain).min()), float(((self.high - shift) * gain).max())

    @property
    def peak(self) -> Array:
        return np.asarray(np.maximum(np.abs(self.low), np.abs(self.high)))

    def reach(self, centre: Array | None) -> Array:
        """How far each channel may extend, as a share of the furthest.

        One that calibration saw little of is taken to be as large as the larger ones, or it would clip in use. The
        fewer the samples, the more so, since the range will not have met such values either.
        """
        shift = 0 if centre is None else centre
        reach = np.maximum(np.abs(self.low - shift), np.abs(self.high - shift))
        doubt = min(max(math.log(_AMPLE / self.samples, 8), 0), 1)
        ceiling = np.maximum(reach, np.percentile(reach, 90) ** (1 - doubt) * reach.max() ** doubt)
        growth = self.growth.clip(1, 1e6)
        grown = reach * growth * (growth / _STEADY).clip(1) ** (2 * doubt)
        reach = np.where(np.isfinite(self.growth), np.minimum(grown, ceiling), ceiling)
        return np.asarray(reach / max(float(reach.max()), 1e-30))


@dataclass
class Reader:
    """A layer that reads the tensor, on a sample of its patches."""

    patches: Array  # (groups, sample, patch)
    weights: Array  # (groups, output, patch)
    extent: Extent
    input_format: Format | None
    weight_format: Format | None
    feedback: float  # the share of rounding's error that error feedback leaves

    def __post_init__(self) -> None:
        self.largest = np.abs(self.weights).max(1).reshape(len(self.extent.low), -1).max(1)  # for each input channel
        self.weights = np.ascontiguousarray(self.weights[:, :: max(1, self.weights.shape[1] // _OUTPUTS)])
        self.varying = self.patches - self.patches.mean(1, keepdims=True)
        self.power = max(float(np.square(self.varying @ self.weights.swapaxes(1, 2), dtype=np.float64).sum()), 1e-60)

    def per_tap(self, vector: Array) -> Array:
        groups, _, size = self.weights.shape
        return np.repeat(vector.astype(np.float32), groups * size // len(vector)).reshape(groups, 1, size)

    def inherited(self, gain: Array, earlier: list[Extent]) -> Array:
        """The variance in each scaled channel from rounding `earlier` tensors, as much of it as gates let through."""
        noise = np.zeros_like(gain)
        for extent in earlier:
            if extent is not self.extent and self.input_format is not None:
                step = float(grids.covering(self.input_format, *extent.moved(gain, None)).scale)
                noise += step**2 / 12 * (self.extent.peak / extent.peak.clip(1e-30)).clip(0, 1) ** 2
        return noise

    def error(self, gain: Array, centre: Array | None, noise: Array | None) -> float:
        """Noise over signal at the layer's output. `noise` is a variance that each scaled channel comes with."""
        spread, total = self.per_tap(gain), 0.0
        weights = self.weights / spread
        if self.input_format is not None:
            grid = grids.covering(self.input_format, *self.extent.moved(gain, centre))
            x = (self.patches if centre is None else self.patches - self.per_tap(centre)) * spread
            error = grids.fake(x, grid.scale, grid.zero_point, (grid.low, grid.high)) - x
            total += float(np.square(error @ weights.swapaxes(1, 2), dtype=np.float64).sum())
        if (format := self.weight_format) is not None:
            if format.granularity == "tensor":
                high = np.array((self.largest / gain).max())
                low = -high
            else:
                low, high = weights.min(2, keepdims=True), weights.max(2, keepdims=True)
            error = grids.fake(weights, *grids.grid(format, True, low, high), format.levels(True)) - weights
            total += self.feedback * float(
                np.square(self.varying @ (error * spread).swapaxes(1, 2), dtype=np.float64).sum()
            )
        if noise is not None:
            total += self.patches.shape[1] * float((weights**2 * self.per_tap(noise)).sum())
        return total / self.power


@dataclass(frozen=True)
class Maker:
    """A layer that makes the tensor, and whose one weight scale is set by its largest channel."""

    largest: Array  # weight, of each output channel
    input_power: Array  # the summed variance of the patch of each
    levels: int

    def noise(self, gain: Array) -> Array:
        return np.asarray(((self.largest * gain).max() / self.levels) ** 2 / 12 * self.input_power)


@dataclass(frozen=True)
class Balance:
    gain: Array
    centre: Array | None
    description: str
    improvement: float  # the error before over the error after


def best_balance(
    extents: list[Extent],
    readers: list[Reader],
    makers: list[Maker],
    can_shift: bool,
    most: Array | None,
    gated: bool = False,
) -> Balance:
    """`extents` are of every quantized tensor that the gain would reach. With `most`, gains lie between 1 and it.

    Tensors that a gate lies between differ in their ranges, so the readers' own inputs cannot stand for them all.
    """

    def error(gain: Array, centre: Array | None) -> float:
        total = 0.0
        for reader in readers:
            noises = [maker.noise(gain) for maker in makers] + ([reader.inherited(gain, extents)] if gated else [])
            total += reader.error(gain, centre, np.sum(noises, 0) if noises else None)
        return total

    ones = np.ones(len(extents[0].low), np.float32)
    tries = [Balance(ones, None, "", 1.0)]
    for centre, reach in _gated_reaches(extents, readers) if gated else _reaches(extents, can_shift):
        for gain, description in _candidates(reach, readers, makers):
            gain = gain / (reach * gain).max()
            gain = (gain if most is None else np.clip(gain, 1, most)).astype(np.float32)
            if centre is not None or not np.array_equal(gain, ones):
                tries.append(Balance(gain, centre, description + ("" if centre is None else ", with shifts"), 1.0))
    elements = len(tries) * sum(reader.patches.size for reader in readers)
    errors = np.array(list(in_threads(lambda each: error(each.gain, each.centre), tries, elements)))
    improvements = np.nan_to_num(np.r_[1, errors[0] / errors[1:].clip(1e-30)])
    return replace(tries[int(improvements.argmax())], improvement=float(improvements.max()))


def _reaches(extents: list[Extent], can_shift: bool) -> Iterator[tuple[Array | None, Array]]:
    for centre in [None, (extents[0].low + extents[0].high) / 2] if can_shift else [None]:
        yield centre, _floored(np.max([extent.reach(centre) for extent in extents], 0))


def _gated_reaches(extents: list[Extent], readers: list[Reader]) -> Iterator[tuple[Array | None, Array]]:
    """That of the widest tensor, which is one before the gates, and one halfway to what the readers see."""
    before, after = (
        _floored(np.max([extent.reach(None) * extent.peak.max() for extent in some], 0))
        for some in (extents, [reader.extent for reader in readers])
    )
    for reach in (before, np.sqrt(before * after)):
        yield None, reach / reach.max()


def _floored(sizes: Array) -> Array:
    """Next to nothing is no reason for a boundless gain."""
    alive = sizes[sizes > 0]
    return np.asarray(np.maximum(sizes, 0.1 * np.median(alive))) if len(alive) else np.ones_like(sizes)


def _candidates(reach: Array, readers: list[Reader], makers: list[Maker]) -> Iterator[tuple[Array, str]]:
    yield np.ones_like(reach), "no gain"
    for strength in _STRENGTHS:
        yield reach**-strength, f"strength {strength}"
    weights = _floored(np.max([reader.largest / max(reader.largest.max(), 1e-30) for reader in readers], 0))
    for strength in _WEIGHT_STRENGTHS:
        yield weights ** (1 - strength) * reach**-strength, f"strength {strength} against the weights"
    if makers:
        own = _floored(np.max([maker.largest / max(maker.largest.max(), 1e-30) for maker in makers], 0))
        for strength in _WEIGHT_STRENGTHS:
            yield weights ** (1 - strength) * own**-strength, f"strength {strength} between the weights"
            yield weights ** (1 - strength) * (own * reach) ** (-strength / 2), f"strength {strength} between all three"

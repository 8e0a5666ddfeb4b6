"""Collectors of per-channel statistics, and of the patches that a layer multiplies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import numpy as np

from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.patches import Window, spread


class Channels:
    """The exact minimum, maximum and mean of each channel, along an axis counted from the end."""

    _KEPT = 8  # samples with the most extreme values, in each channel

    def __init__(self, axis: int) -> None:
        self.axis, self.count, self.samples = axis, 0, 0
        self.total: Array = np.zeros(())
        self._extremes: list[Array] = []  # of shape (sample, 2, channel): minus the minimum, and the maximum
        self._of_even: list[Array] = []  # the same, of every other sample

    def update(self, x: Array, first: int = 0) -> None:
        x = x.reshape((1,) * max(0, 1 - self.axis - x.ndim) + x.shape)
        x = x.reshape(len(x), math.prod(x.shape[1 : self.axis]), x.shape[self.axis], -1)
        ends = (x[..., 0].min(1), x[..., 0].max(1)) if x.shape[3] == 1 else (x.min(3).min(1), x.max(3).max(1))
        self._extremes.append(np.stack([-ends[0], ends[1]], 1))
        self._of_even.append(self._extremes[-1][first % 2 :: 2])
        if len(self._extremes) > 2 * self._KEPT:
            self._extremes, self._of_even = [self._ranked()], [self.halved()._ranked()]
        self.total = self.total + np.einsum("nacp->nc", x).sum(0, np.float64)
        self.count += x.size // x.shape[2]
        self.samples += len(x)

    def merge(self, other: Channels) -> None:
        self._extremes += other._extremes
        self._of_even += other._of_even
        self.total = self.total + other.total
        self.count, self.samples = self.count + other.count, self.samples + other.samples

    def halved(self) -> Channels:
        """The extremes of every other sample."""
        half = Channels(self.axis)
        half._extremes, half.samples = self._of_even, math.ceil(self.samples / 2)
        return half

    def _ranked(self) -> Array:
        return np.sort(np.concatenate(self._extremes), 0)[-self._KEPT :]

    @property
    def low(self) -> Array:
        return np.asarray(-self._ranked()[-1, 0])

    @property
    def high(self) -> Array:
        return np.asarray(self._ranked()[-1, 1])

    @property
    def extremes(self) -> Array:
        """The lowest and highest value of the most extreme samples, as rows of channels."""
        ranked = self._ranked()
        return np.concatenate([-ranked[:, 0], ranked[:, 1]])

    @property
    def mean(self) -> Array:
        return np.asarray(self.total / self.count, np.float32)

    @property
    def growth(self) -> Array:
        """How much wider each channel may prove in use than it was here; without limit for one that is rarely active.

        If its range grew by some factor from the 8th most extreme sample to the 1st, then with a power-law tail it
        will do so again over 8 times as many samples.
        """
        spans = self._ranked()[-max(2, min(self._KEPT, self.samples // 4)) :].sum(1)
        return np.asarray(np.divide(spans[-1], spans[0], out=np.full(spans.shape[1], np.inf), where=spans[0] > 0))

    @property
    def usable(self) -> bool:
        return bool(self.count and np.isfinite(self._ranked()).all())


class ChannelValues:
    """Some values of a tensor, each with its channel, so that its histogram can follow a gain for each channel."""

    _VALUES = 1 << 17

    def __init__(self, axis: int, samples: int) -> None:
        self.axis, self.each = axis, math.ceil(self._VALUES / samples)
        self.parts: list[tuple[Array, Array]] = []

    def update(self, x: Array, first: int = 0) -> None:
        rows = x.reshape(len(x) if x.ndim > 1 else 1, -1)
        if sum(len(values) for values, _ in self.parts) < 2 * self._VALUES:
            chosen = spread(rows.shape[1], self.each, first, len(rows)) + np.arange(0, x.size, rows.shape[1])[:, None]
            channels = chosen.ravel() // math.prod(x.shape[x.ndim + self.axis + 1 :]) % x.shape[self.axis]
            self.parts.append((rows.take(chosen.ravel()), channels.astype(np.min_scalar_type(x.shape[self.axis]))))

    def merge(self, other: ChannelValues) -> None:
        self.parts += other.parts

    def moved(self, gain: Array, centre: Array) -> Array:
        values, channels = map(np.concatenate, zip(*self.parts, strict=True))
        return np.asarray((values - centre[channels]) * gain[channels], np.float32)


class Patches:
    """About `count` of a layer's patches, spread over `samples` samples."""

    def __init__(self, layer: Layer, count: int, samples: int) -> None:
        self.window, self.each, self.room = Window.of(layer), math.ceil(count / samples), 2 * count
        self.parts: list[Array] = []

    def update(self, x: Array, first: int = 0) -> None:
        if self.room > 0:
            self.parts.append(self.window.patches(x, self.each, first)[: self.room].copy())
            self.room -= len(self.parts[-1])

    def merge(self, other: Patches) -> None:
        for part in other.parts:
            if self.room > 0:
                self.parts.append(part[: self.room])
                self.room -= len(self.parts[-1])

    @property
    def rows(self) -> Array:
        return np.concatenate(self.parts)


def column_blocks(layer: Layer, widest: int) -> list[slice]:
    """A patch cut into even parts of whole input channels, each about `widest` columns at most."""
    channels, taps = layer.in_channels // layer.groups, math.prod(layer.kernel)
    width = math.ceil(channels / math.ceil(channels * taps / widest)) * taps
    return [slice(start, start + width) for start in range(0, channels * taps, width)]


class Moments:
    """The mean and variance of a layer's patches and, with a `block` size, their covariance.

    Only blocks along the diagonal of the covariance are kept, which bounds both the time and the memory.
    """

    _WAITING = 1 << 18  # elements gathered before a product is worth its overhead
    _GATHERED = 1 << 21  # elements, beyond which a layer makes do with fewer rows
    _STRIP = 128  # rows of a block that are multiplied at a time, from the diagonal on: the rest mirrors them

    def __init__(self, layer: Layer, samples: int, block: int = 0, rows_per_column: int = 6) -> None:
        self.blocks = column_blocks(layer, block) if block else []
        width = self.blocks[0].stop if block else 0
        fewest = min(4096, max(1024, self._GATHERED // (layer.in_channels * math.prod(layer.kernel))))
        self.window, self.each = Window.of(layer), math.ceil(max(fewest, rows_per_column * width) / samples)
        self.rows = 0
        self._shape = layer.groups, layer.in_channels // layer.groups * math.prod(layer.kernel)
        self._origin: Array | None = None  # near the mean: float32 sums around it lose nothing to cancellation
        self._sum, self._squares = np.zeros(self._shape), np.zeros(self._shape)
        self._products: list[list[Array]] = []  # by block and strip
        self._waiting: list[Array] = []

    def update(self, x: Array, first: int = 0) -> None:
        self._waiting.append(self.window.patches(x, self.each, first))
        if len(self._waiting) * self._waiting[-1].size >= self._WAITING:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        rows, self._waiting = np.concatenate(self._waiting).reshape(-1, *self._shape), []
        if self._origin is None:
            self._origin = rows.mean(0)
        rows -= self._origin
        self.rows += len(rows)
        self._sum += rows.sum(0)
        self._squares += np.einsum("ngd,ngd->gd", rows, rows)
        for index, block in enumerate(self.blocks):
            part = rows[:, :, block].swapaxes(0, 1)
            part = part if len(part) == 1 else np.ascontiguousarray(part)
            starts = range(0, part.shape[2], self._STRIP)
            self._add(index, (part[:, :, at : at + self._STRIP].swapaxes(1, 2) @ part[:, :, at:] for at in starts))

    def _add(self, index: int, strips: Iterable[Array]) -> None:
        if index == len(self._products):
            self._products.append(list(strips))
        else:
            for total, strip in zip(self._products[index], strips, strict=True):
                total += strip

    def merge(self, other: Moments) -> None:
        """The other's sums are first moved to this origin: with y = x + d, Σyyᵀ = Σxxᵀ + (Σy)dᵀ + d(Σx)ᵀ."""
        self.flush()
        other.flush()
        if other._origin is None:
            return
        self._origin = other._origin if self._origin is None else self._origin
        step = other._origin.astype(np.float64) - self._origin
        moved = other._sum + other.rows * step
        self.rows += other.rows
        self._sum += moved
        self._squares += other._squares + (moved + other._sum) * step
        pairs = np.stack([moved, step], 2).astype(np.float32), np.stack([step, other._sum], 1).astype(np.float32)
        for index, block in enumerate(self.blocks):
            left, right = pairs[0][:, block], pairs[1][:, :, block]
            strips = zip(itertools.count(0, self._STRIP), other._products[index])
            self._add(index, (strip + left[:, at : at + self._STRIP] @ right[:, :, at:] for at, strip in strips))

    def move(self, gain: Array, centre: Array | float) -> None:
        """Become the moments of gain × (patch − centre)."""
        if not self.usable or self._origin is None:
            return
        gain = gain.reshape(self._shape).astype(np.float32)
        self._origin = (self._origin - np.broadcast_to(centre, gain.size).reshape(self._shape)).astype(
            np.float32
        ) * gain
        self._sum, self._squares = self._sum * gain, self._squares * gain**2
        for block, strips in zip(self.blocks, self._products, strict=True):
            for at, strip in zip(itertools.count(0, self._STRIP), strips):
                strip *= gain[:, block][:, at : at + self._STRIP, None] * gain[:, block][:, None, at:]

    @property
    def usable(self) -> bool:
        with np.errstate(all="ignore"):  # infinities are what this asks about
            self.flush()
        return self.rows > 0 and bool(np.isfinite(self._squares).all())

    @property
    def mean(self) -> Array:
        """Of shape (groups, patch), like `variance`."""
        return np.asarray(self._sum / self.rows + (0 if self._origin is None else self._origin), np.float32)

    @property
    def variance(self) -> Array:
        return np.asarray((self._squares / self.rows - (self._sum / self.rows) ** 2).clip(0), np.float32)

    def covariance(self, index: int) -> Array:
        """Of the columns `blocks[index]`, for each group."""
        offset = (self._sum[:, self.blocks[index]] / self.rows).astype(np.float32)
        whole = np.empty((*offset.shape, offset.shape[1]), np.float32)
        for at, strip in zip(itertools.count(0, self._STRIP), self._products[index]):
            rows = slice(at, at + self._STRIP)
            whole[:, rows, at:] = strip / np.float32(self.rows) - offset[:, rows, None] * offset[:, None, at:]
            whole[:, rows.stop :, rows] = whole[:, rows, rows.stop :].swapaxes(1, 2)
        return whole

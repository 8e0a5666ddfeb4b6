"""Finding each layer's output among the float model's tensors, by its values.

Tools rename tensors, fold nodes away, change layouts, and give channels gains and shifts. None of that changes how a
channel varies over positions and samples, so tensors are matched by correlation, and a name only breaks ties.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qcompiler.comparison.stages import Stage
from qcompiler.data import Dataset
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, is_float
from qcompiler.measure.errors import by_channel, unmasked
from qcompiler.runtime.slices import Slice, Slicer

_SAMPLES, _CHANNELS, _POSITIONS = 8, 48, 48  # that tensors are told apart by
_FITTED_POSITIONS = 512  # of a sample
_ALIKE = 0.8

View = tuple[str, int]  # a tensor, and the axis of its channels


@dataclass(frozen=True)
class Match:
    """The twin's tensor is gain × the float model's + offset, in each channel."""

    axis: int
    float_tensor: str
    float_axis: int
    misfit: float  # what that leaves unexplained, as noise over signal
    gain: Array | None = None  # None where the two are equal
    offset: Array | None = None
    known: Array | None = None  # the channels that varied enough to tell

    def in_float_units(self, rows: Array) -> Array:
        return rows if self.gain is None else np.asarray((self.comparable(rows) - self.offset) / self.gain)

    def comparable(self, rows: Array) -> Array:
        return rows if self.known is None or self.known.all() else rows[:, self.known]


def exactly(program: Program, names: Sequence[str]) -> Slice:
    return Slicer(program).slice(names, mode="exact", lean=True)


def match(twin: Program, stages: Sequence[Stage], source: Program, data: Dataset) -> dict[str, Match]:
    """By the twin's tensor, for those that have a counterpart."""
    tensors = (*source.graph.inputs, *(each for node in source.graph.nodes for each in node.outputs))
    names = [tensor.name for tensor in tensors if tensor.name and is_float(tensor)]
    ours, theirs, few = exactly(twin, [stage.tensor for stage in stages]), exactly(source, names), data.sample(_SAMPLES)
    own = _prints(ours, [(stage.tensor, axis) for stage in stages for axis in stage.axes], few)
    by_shape: dict[object, list[tuple[View, _Print]]] = defaultdict(list)
    for view, other in _prints(theirs, [(name, axis) for name in names for axis in (1, -1)], few).items():
        by_shape[other.shapes].append((view, other))
    pairs = {}
    for stage in stages:
        scored = [
            (own[stage.tensor, axis].likeness(other) - 1e-6 * place, axis, view)
            for place, axis in enumerate(stage.axes)
            if (stage.tensor, axis) in own
            for view, other in reversed(by_shape[own[stage.tensor, axis].shapes])  # of equals, the last
        ]
        if (chosen := _chosen(stage.tensor, scored, stage.tensor in twin.outputs)) is not None:
            pairs[stage.tensor] = _Fit(*chosen)
    for batch in data.batches(1):
        got, wanted = ours(batch.feeds), theirs(batch.feeds)
        for name, fit in pairs.items():
            fit.update(got[name], wanted[fit.view[0]])
    return {name: fit.result(may_rescale=name not in twin.outputs) for name, fit in pairs.items() if fit.count}


def _chosen(name: str, scored: list[tuple[float, int, View]], is_output: bool) -> tuple[int, View] | None:
    """The tensor of the same name, unless another is far more alike."""
    best = max(scored, key=lambda each: each[0], default=None)
    named = max((each for each in scored if each[2][0] == name), key=lambda each: each[0], default=None)
    if named and best and (is_output or best[0] < 0.95 or 1 - named[0] < 10 * (1 - best[0]) + 0.02):
        return named[1:]
    return best[1:] if best and best[0] >= _ALIKE else None


class _Print:
    """Some values of a tensor. Which, depends only on its shape."""

    def __init__(self, shapes: Sequence[tuple[int, ...]], parts: Sequence[Array]) -> None:
        self.shapes, self.values = tuple(shapes), np.concatenate(parts).astype(np.float64)
        centred = self.values - self.values.mean(0)
        spread = np.sqrt(np.square(centred).sum(0))
        self.varies = spread > 1e-6 * np.sqrt(np.square(self.values).sum(0))
        self.standard = centred / np.where(self.varies, spread, np.inf)

    def likeness(self, other: _Print) -> float:
        """The mean correlation of the channels, at most 1; a little less if the values themselves differ."""
        power = np.vdot(self.values, self.values) + np.vdot(other.values, other.values)
        nearness = 2 * np.vdot(self.values, other.values) / power if power else 1.0
        if not (count := np.count_nonzero(self.varies | other.varies)):
            return float(nearness)
        correlation = np.abs(np.einsum("pc,pc->c", self.standard, other.standard)).sum() / count
        return float(correlation - 1e-4 * (nearness < 0.999))


@functools.lru_cache(256)
def _some(total: int, most: int) -> Array:
    return np.sort(np.random.default_rng(total).choice(total, min(total, most), replace=False))


def _prints(taps: Slice, views: Sequence[View], data: Dataset) -> dict[View, _Print]:
    shapes: dict[View, list[tuple[int, ...]]] = defaultdict(list)
    parts: dict[View, list[Array]] = defaultdict(list)
    for batch in data.batches(1):
        values = taps(batch.feeds)
        for view in (view for view in views if values[view[0]].size):
            rows = by_channel(values[view[0]], view[1])
            shapes[view].append(rows.shape)
            parts[view].append(unmasked(rows[np.ix_(_some(len(rows), _POSITIONS), _some(rows.shape[1], _CHANNELS))])[0])
    return {view: _Print(shapes[view], list(_of_one_width(each))) for view, each in parts.items()}


def _of_one_width(parts: list[Array]) -> Iterator[Array]:
    """Where the axis grows with the sample it holds no channels, and all values count as one."""
    even = len({part.shape[1] for part in parts}) == 1
    return (part if even else part.reshape(-1, 1) for part in parts)


class _Fit:
    """Least squares of the twin's values on the float model's, in each channel."""

    def __init__(self, axis: int, view: View) -> None:
        self.axis, self.view, self.count, self.even = axis, view, 0, True
        self.sums = np.zeros((5, 1))  # of x, y, x², xy and y²

    def update(self, got: Array, wanted: Array) -> None:
        y, x = by_channel(got, self.axis), by_channel(wanted, self.view[1])
        if x.shape != y.shape or not x.size:
            return
        x, y = (unmasked(each[_some(len(each), _FITTED_POSITIONS)])[0].astype(np.float64) for each in (x, y))
        sums = np.stack([each.sum(0) for each in (x, y, x * x, x * y, y * y)])
        self.even &= not self.count or sums.shape == self.sums.shape
        self.sums = self.sums + sums if self.even else self.sums.sum(1, keepdims=True) + sums.sum(1, keepdims=True)
        self.count += len(x)

    def result(self, may_rescale: bool) -> Match:
        x, y, xx, xy, yy = self.sums / self.count
        plain = max(float((yy - 2 * xy + xx).sum()), 0) / max(float(xx.sum()), 1e-300)
        equal = Match(self.axis, *self.view, min(plain, 1e15))
        spread, shared = xx - x * x, xy - x * y
        known = (spread > 1e-9 * xx) & (np.abs(shared) > 1e-9 * np.sqrt(xx * yy))
        if plain < 1e-6 or not (may_rescale and self.even and known.any()) or self.count < 4:
            return equal
        gain = shared[known] / spread[known]
        left = ((yy - y * y)[known] / gain**2 - spread[known]).clip(0).sum() / xx[known].sum()
        if plain < 4 * left * self.count / (self.count - 2):
            return equal
        offset = y[known] - gain * x[known]
        return Match(self.axis, *self.view, float(left), gain.astype(np.float32), offset.astype(np.float32), known)

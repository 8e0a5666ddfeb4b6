"""The rows that a layer is refitted on: its input in a changed network, and its output in the original.

A layer so makes up for its own error, and for what the layers before it could not. One that ends a residual branch is
fitted to the sum, and so for the shortcut's error too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.routing import routed
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.patches import Window, spread
from qcompiler.ir.program import Program
from qcompiler.ir.sequel import Sequel, sequel_of
from qcompiler.job.job import Job
from qcompiler.runtime import padding
from qcompiler.runtime.session import Mode
from qcompiler.runtime.sizes import sizes
from qcompiler.runtime.slices import Slicer, Stepper

_INPUT_BYTES = 300 << 20
_KEPT_BYTES = 450 << 20  # of the original's rows, from one run
_SPARE = 2  # times the rows that were asked for, where the first axis counts tokens or windows and gives more


@dataclass(frozen=True)
class Sampling:
    samples: int
    fewest: int  # rows
    rows_per_column: int
    widest: int  # columns that count for that
    layer_bytes: int  # of one layer's patches or outputs
    float_runs: int  # of the original. Layers get fewer rows if these cannot hold them all


@dataclass(frozen=True)
class Rows:
    """The same positions of a layer in both networks. Behind a selection, they are all the original's."""

    x: Array
    y: Array
    shortcuts: Sequence[Array] = ()  # the original's and the changed network's

    def targets(self, sequel: Sequel, most_absorbed: float | None = None) -> tuple[Array, Array | None]:
        """The output that would put the sequel right, and the output at which a Relu after it opens.

        `most_absorbed` bounds the shortcut's error, over the size of the layer's own output.
        """
        power = np.square(sequel.gain)
        undo = sequel.gain / np.maximum(power, np.float32(1e-4) * power.mean() + np.float32(1e-30))
        wanted, old = self.y, self.shortcuts[0] if self.shortcuts else 0
        if self.shortcuts:
            error = (old - self.shortcuts[1]) * undo
            if most_absorbed is not None:
                size = np.maximum(error.std(0) + abs(error.mean(0)), 1e-30)
                error *= np.minimum(1, most_absorbed * self.y.std(0) / size)
            wanted = self.y + error
        if not sequel.rectified or (sequel.shortcut is not None and not self.shortcuts):
            return wanted, None
        return wanted, wanted - (self.y * sequel.gain + sequel.offset + old) * undo


@dataclass
class _Request:
    layer: Layer
    original: list[tuple[str, Window]]  # the tensors to take rows from, in each network
    changed: list[tuple[str, Window]]
    rows: int
    kept_bytes: int


class Sampler:
    """Runs the original ahead for many layers at once, and the changed network as far as the layer in hand."""

    def __init__(self, original: Program, changed: Program, job: Job, mode: Mode, sampling: Sampling) -> None:
        sample_bytes = sum(array.nbytes for array in next(job.data.batches(1)).feeds.values())
        self.data = job.affordable(job.data.sample(min(sampling.samples, max(8, _INPUT_BYTES // max(sample_bytes, 1)))))
        self.batch_size, self.sampling, self.original = min(job.batch_size, 4), sampling, Slicer(original)
        batches = list(self.data.batches(self.batch_size))
        self.stepper = Stepper(Slicer(changed), (batch.feeds for batch in batches), changed.plan, mode)
        self.shapes, self.firsts = sizes(original, batches[0].feeds), np.cumsum([0, *(b.size for b in batches)])
        self.real: list[Array | None] = [None] * len(batches)

    def rows(self, layers: Sequence[Layer], disturbed: Collection[str]) -> Iterator[Rows | None]:
        """For each layer in turn, once those before it are refitted. None where they cannot be paired.

        The two networks begin to differ at the `disturbed` tensors.
        """
        selected = routed(self.original.program, disturbed)
        requests = [self._request(layer, selected) for layer in layers]
        starts = np.cumsum([0, *(request.kept_bytes for request in requests)])
        runs = min(self.sampling.float_runs, math.ceil(starts[-1] / _KEPT_BYTES))
        share = min(1.0, runs * _KEPT_BYTES / max(starts[-1], 1))
        for request in requests:
            request.rows = round(request.rows * share)
        for _, numbers in itertools.groupby(range(len(requests)), lambda number: starts[number] * runs // starts[-1]):
            part = [requests[number] for number in numbers]
            kept = self._original_rows(part)
            for request in part:
                yield self._paired(request, kept.pop(0))

    def _request(self, layer: Layer, selected: set[str]) -> _Request:
        source = Layer(self.original.program, self.original.nodes[self.original.place[layer.name]])
        x, y = (source.input.name, Window.of(layer)), (source.output.name, Window.point(layer))
        patch, sampling = layer.in_channels * math.prod(layer.kernel), self.sampling
        rows = max(sampling.fewest, sampling.rows_per_column * min(patch // layer.groups, sampling.widest))
        rows = max(1, min(rows, sampling.layer_bytes // (4 * max(patch, layer.channels))))
        if source.input.name in selected:
            return _Request(layer, [y, x], [], rows, 4 * rows * (source.channels + source.matrix[:, 0].size))
        shortcut = [(name, y[1]) for name in self._shortcut(source) if name not in selected]
        return _Request(layer, [y, *shortcut], [x, *shortcut], rows, 4 * rows * source.channels * (1 + len(shortcut)))

    def _shortcut(self, layer: Layer) -> list[str]:
        """The name of what is added to the layer's output, if it is there by now and has the same positions."""
        if (shortcut := sequel_of(layer).shortcut) is None:
            return []
        changed = self.stepper.slicer
        ready = changed.maker.get(shortcut.name, -1) < changed.place[layer.name]
        return [shortcut.name] if ready and self.shapes[shortcut.name] == self.shapes[layer.output.name] else []

    def _original_rows(self, requests: list[_Request]) -> list[list[list[Array]]]:
        """By request, batch and tensor."""
        attention = padding.attention_tensor(self.original.program)
        names = [name for request in requests for name, _ in request.original]
        run, kept = self.original.slice([*names, *filter(None, [attention])]), [list[list[Array]]() for _ in requests]
        for index, batch in enumerate(self.data.batches(self.batch_size)):
            values = run(batch.feeds)
            if attention is not None:
                self.real[index] = padding.real_positions(values[attention], batch.size)
            for request, own in zip(requests, kept, strict=True):
                own.append(self._taken(request, request.original, values, index))
        return kept

    def _paired(self, request: _Request, batches: list[list[Array]]) -> Rows | None:
        if request.changed:
            values = self.stepper.values_at(request.layer.node, [name for name, _ in request.changed])
            for index, each in enumerate(values):
                x, *shortcut = self._taken(request, request.changed, each, index)
                batches[index][1:] = [x, *batches[index][1:], *shortcut]
        if any(len(set(map(len, batch))) > 1 for batch in batches):
            return None
        y, x, *shortcuts = map(np.concatenate, zip(*batches, strict=True))
        return Rows(x, y, shortcuts if _finite(*shortcuts) else ()) if len(x) > 1 and _finite(x, y) else None

    def _taken(
        self, request: _Request, tensors: list[tuple[str, Window]], values: Mapping[str, Array], index: int
    ) -> list[Array]:
        """Which positions are taken depends only on the batch's number and on how many there are."""
        layer, (first, last), found = request.layer, self.firsts[index : index + 2].tolist(), []
        count = max(1, round(request.rows / len(self.data)))
        for name, window in tensors:
            parts = padding.without_padding(values[name], None if layer.kernel else self.real[index])
            empty = np.zeros((0, values[name].shape[layer.axis] * math.prod(window.kernel)), np.float32)
            with np.errstate(invalid="ignore"):  # an infinity meets the padding
                taken = [window.patches(part, count, first + offset) if part.size else empty for offset, part in parts]
            rows, most = taken[0] if len(taken) == 1 else np.concatenate(taken), _SPARE * count * (last - first)
            found.append(rows if len(rows) <= most else rows[spread(len(rows), most, index, 1)[0]])
        return found


def _finite(*rows: Array) -> bool:
    """Whether they are small enough to square: a mask is not."""
    return all(np.isfinite(np.einsum("rc,rc->", each, each)) for each in rows)

"""Refitting each layer in turn, from the input that the pruned network gives it to the output of the original.

A layer so makes up for its own lost columns, and for what the layers before it could not. One that ends a residual
branch is fitted to the sum, and so for the shortcut's error too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qcompiler.data import Batch
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.patches import Window
from qcompiler.ir.program import Program, subgraphs, walk
from qcompiler.ir.sequel import Sequel, add_offset, sequel_of, takes_offset
from qcompiler.job.job import Job
from qcompiler.pruning.regression import WIDEST, Ridge
from qcompiler.pruning.structure import Structure
from qcompiler.pruning.tracing import PROTECTED
from qcompiler.runtime import padding
from qcompiler.runtime.session import Session
from qcompiler.runtime.sizes import sizes as sizes_of
from qcompiler.runtime.statistics import column_blocks
from qcompiler.runtime.stepping import Stepper
from qcompiler.runtime.taps import tapped

_INPUT_BYTES = 300 << 20
_STATE_BYTES = 700 << 20  # of each network's tensors at a cut
_PATCH_BYTES = 400 << 20
_FEWEST_ROWS, _ROWS_PER_COLUMN = 8192, 12
_RECTIFIED_ROUNDS = 3


@dataclass(frozen=True)
class _Rows:
    """The same positions of a layer in both networks."""

    x: Array  # the pruned network's patches
    wanted: Array  # the original's output, in the channels that stay
    shortcuts: tuple[Array, Array] | None  # the original's and the pruned network's


def repair(original: Program, pruned: Program, structure: Structure, kept: Array, job: Job) -> None:
    """Change the weights and offsets of `pruned`, but no shape."""
    sample_bytes = sum(array.nbytes for array in next(job.data.batches(1)).feeds.values())
    data = job.data.sample(max(8, _INPUT_BYTES // max(sample_bytes, 1)))
    pair = _Pair(original, pruned, list(data.batches(min(job.batch_size, 4))))
    found = list(_disturbed(pruned, structure, kept))
    for done, layer in enumerate(found):
        job.progress(job.log.stage, done, len(found))
        with np.errstate(all="ignore"):
            rows = pair.rows(layer, kept[structure.made[layer.name]])
            usable = rows is not None and all(
                np.isfinite(np.einsum("rc,rc->c", each, each)).all()
                for each in (rows.x, rows.wanted, *(rows.shortcuts or ()))
            )
        if rows is not None and usable:
            _refit(layer, rows)
        else:
            job.log.warn(f"'{layer.name}' was not repaired: its inputs are too few, not finite, or vary in shape.")


def _disturbed(program: Program, structure: Structure, kept: Array) -> Iterator[Layer]:
    """The layers that have lost inputs, or come after one that has, and whose weights are theirs to change."""
    changed: set[str] = set()
    for node in program.graph.nodes:
        readers = [node, *(inner for graph in subgraphs(node) for inner in walk(graph))]
        lost = node.name in structure.mixed and not kept[structure.mixed[node.name]].all()
        if lost or any(tensor.name in changed for reader in readers for tensor in reader.inputs):
            changed.update(tensor.name for tensor in node.outputs if tensor.name)
            layer = Layer.of(program, node) if node.name in structure.made else None
            if layer and len(layer.weight.outputs) == 1 and structure.reasons.get(node.name) != PROTECTED:
                yield layer


class _Pair:
    """Both networks, run side by side as far as the layer in hand."""

    def __init__(self, original: Program, pruned: Program, batches: list[Batch]) -> None:
        feeds, sizes = [batch.feeds for batch in batches], [batch.size for batch in batches]
        self.original, self.sizes, self.shapes = original, sizes, sizes_of(original, feeds[0])
        self.nodes = {node.name: node for node in original.graph.nodes}
        self.old, self.new = (Stepper(each, list(feeds), "default", _STATE_BYTES) for each in (original, pruned))
        self.real: list[Array | None] = [None] * len(feeds)
        if (attention := padding.attention_tensor(original)) is not None:
            session = Session(tapped(original, [attention])[0])
            self.real = [padding.real_positions(session.run(f)[0], n) for f, n in zip(feeds, sizes, strict=True)]

    def rows(self, layer: Layer, outputs: Array) -> _Rows | None:
        source, windows = Layer(self.original, self.nodes[layer.name]), [Window.of(layer), Window.point(layer)]
        patch = layer.in_channels * math.prod(layer.kernel)
        most = _PATCH_BYTES // (4 * (patch + 4 * layer.channels))
        wanted = min(max(_FEWEST_ROWS, _ROWS_PER_COLUMN * min(patch // layer.groups, WIDEST)), most)
        count, first = max(1, wanted // sum(self.sizes)), 0
        names = [layer.input.name, *self._shortcut(source)]
        old, new = self.old.values_at(source.node, names), self.new.values_at(layer.node, names)
        parts: list[list[Array]] = []
        matrix = np.ascontiguousarray(source.matrix.swapaxes(1, 2))
        for size, real, before, after in zip(self.sizes, self.real, old, new, strict=True):
            if after[0].size and sum(len(part[0]) for part in parts) < most:
                unpadded = None if layer.kernel else real
                taken = [
                    [
                        _patches(window, values, unpadded, count, first)
                        for window, values in zip(windows, side, strict=False)
                    ]
                    for side in (before, after)
                ]
                y = taken[0][0].reshape(-1, source.groups, matrix.shape[1]).swapaxes(0, 1) @ matrix
                shortcuts = [*taken[0][1:], *taken[1][1:]]
                parts.append([taken[1][0], y.swapaxes(0, 1).reshape(-1, source.channels), *shortcuts])
            first += size
        if sum(len(part[0]) for part in parts) < 5 or any(len(set(map(len, part))) > 1 for part in parts):
            return None
        x, y, *shortcuts = (np.concatenate(column) for column in zip(*parts, strict=True))
        y = (y if source.bias is None else y + source.bias.values)[:, outputs]
        return _Rows(x, y, (shortcuts[0][:, outputs], shortcuts[1]) if shortcuts else None)

    def _shortcut(self, layer: Layer) -> list[str]:
        """The name of what is added to the layer's output, if it is there by now and has the same positions."""
        if (shortcut := sequel_of(layer).shortcut) is None or "output_shape" in layer.node.attrs:
            return []
        ready = all(each.comes_before(shortcut, layer.node) for each in (self.old, self.new))
        return [shortcut.name] if ready and self.shapes[shortcut.name] == self.shapes[layer.output.name] else []


def _patches(window: Window, values: Array, real: Array | None, count: int, first: int) -> Array:
    parts = padding.without_padding(values, real)
    return np.concatenate([window.patches(part, count, first + offset) for offset, part in parts])


def _refit(layer: Layer, rows: _Rows) -> None:
    sequel, matrix, centred = sequel_of(layer), layer.matrix.copy(), takes_offset(layer)
    x = np.ascontiguousarray(layer.by_group(rows.x))
    got = x @ matrix.swapaxes(1, 2) + (0 if layer.bias is None else layer.by_group(layer.bias.values[None]))
    target, opening = _targets(rows, sequel)
    wanted, zero = layer.by_group(target), None if opening is None else layer.by_group(opening)
    signs, weights = layer.by_group(np.sign(sequel.gain)[None]), np.square(sequel.gain).reshape(layer.groups, -1)
    mean = x.mean(1, keepdims=True) * centred
    x -= mean
    shift, ridges, added = np.zeros_like(got[:, :1]), dict[int, Ridge](), dict[int, Array]()
    blocks = column_blocks(layer, WIDEST)
    for turn in range(1 + (_RECTIFIED_ROUNDS if zero is not None else len(blocks) > 1)):
        aim = wanted
        if turn and zero is not None:  # where both are shut out by the Relu, there is no error
            aim = np.where(signs * (wanted - zero) > 0, wanted, np.where(signs * (got - zero) > 0, zero, got))
        step = (aim - got).mean(1, keepdims=True) * centred
        shift, got = shift + step, got + step
        for index, block in enumerate(blocks):
            part = x[..., block]
            got -= added.get(index, 0)
            if index not in ridges:
                ridges[index] = Ridge.tuned(part, aim - got, weights)
            change = ridges[index].fit(aim - got)
            matrix[..., block] = layer.matrix[..., block] + change.swapaxes(1, 2)
            added[index] = part @ change
            got += added[index]
    if centred:
        add_offset(layer, (shift - mean @ (matrix - layer.matrix).swapaxes(1, 2)).ravel())
    layer.program.set_input(layer.node, 1, layer.from_matrix(matrix))


def _targets(rows: _Rows, sequel: Sequel) -> tuple[Array, Array | None]:
    """The layer's output that would put its sequel right, and the output at which a Relu after it opens."""
    power = np.square(sequel.gain)
    undo = sequel.gain / (power + np.float32(1e-4) * power.mean() + np.float32(1e-30))
    old, new = rows.shortcuts or (0, 0)
    wanted = rows.wanted + (old - new) * undo
    if not sequel.rectified or (sequel.shortcut is not None and rows.shortcuts is None):
        return wanted, None
    return wanted, wanted - (rows.wanted * sequel.gain + sequel.offset + old) * undo

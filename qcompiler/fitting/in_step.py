"""What a decoder's layers are refitted on: its float and its quantized form, run side by side, a layer at a time.

Every token is a row, and only the products of the rows are kept, so memory follows one layer's width.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcompiler.data.decoders import TOKENS
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, Tensor, is_constant, kind
from qcompiler.ir.streams import is_per_token
from qcompiler.job.job import Job
from qcompiler.runtime.slices import Slicer, Stepper, Values
from qcompiler.threads import cores, in_threads

_LIVE_BYTES = 300 << 20  # of each network's tensors at a cut
_ROWS_PER_WORD = 5  # as in some pages of prose
_ROWS = 1024  # that are multiplied at a time


@dataclass
class Products:
    """Sums over the rows. `x` is a layer's input in the quantized network."""

    rows: int
    gram: Array  # xᵀ · x
    lost: Array  # xᵀ · (the float network's input − x)
    drift: Array | None  # xᵀ · (the float network's shortcut − this one's)
    noise: float  # the power that one 8-bit scale for each run would add to each channel of x


@dataclass(frozen=True)
class _Ends:
    """The tensors around a layer that adds to the residual stream."""

    shortcut: str
    total: str
    factor: str | None  # of each token's output


class InStep:
    def __init__(self, program: Program, job: Job, layers: Sequence[Layer], tokens: int) -> None:
        widest, length = max(layer.in_channels for layer in layers), next(job.data.batches(1)).feeds[TOKENS].size
        data = job.affordable(job.data.sample(max(1, min(tokens, _LIVE_BYTES // (6 * widest)) // length)))
        job.original.make_room()
        self.slicer, feeds = Slicer(program), [batch.feeds for batch in data.batches(1)]
        self._networks = (
            Stepper(self.slicer, feeds, None, "default"),
            Stepper(self.slicer, feeds, program.plan, job.mode),
        )
        ids = np.concatenate([each[TOKENS] for each in feeds], axis=None)
        self.evidence = min(len(ids), _ROWS_PER_WORD * len(np.unique(ids)))  # the rows that say something new
        self._windows = max(1, _ROWS // length)

    def products(self, layers: Sequence[Layer]) -> Products:
        """For layers that share their input, once all before them are refitted.

        A row of one that adds to the stream counts as its error will after the next norm.
        """
        first, ends = layers[0], self._ends(layers[0]) if len(layers) == 1 else None
        names = [first.input.name, *filter(None, (ends.shortcut, ends.factor) if ends else ())]
        floats, changed = self._networks
        pairs = zip(
            floats.values_at(first.node, [*names, *([ends.total] if ends else [])]),
            changed.values_at(first.node, names),
            strict=True,
        )
        parts = iter(lambda: list(itertools.islice(pairs, self._windows)), [])
        multiply, found = functools.partial(_products, first.input.name, ends), None
        while some := list(itertools.islice(parts, cores())):
            for each in in_threads(multiply, some, len(some) * _ROWS * first.in_channels):
                found = each if found is None else Products(*map(_sum, vars(found).values(), vars(each).values()))
        assert found is not None
        return found

    def _ends(self, layer: Layer) -> _Ends | None:
        y, factor = layer.output, None
        while len(readers := [node for node in y.outputs if kind(node) != "Shape"]) == 1:
            op, other = kind(node := readers[0]), next((each for each in node.inputs[:2] if each is not y), y)
            if op == "Add" and self._is_ready(other, layer):
                return _Ends(other.name, node.outputs[0].name, factor)
            if op == "Mul" and factor is None and self._is_ready(other, layer) and is_per_token(other):
                factor = other.name
            elif op != "Reshape" and not (op == "Add" and is_constant(other)):
                break
            y = node.outputs[0]
        return None

    def _is_ready(self, tensor: Tensor, layer: Layer) -> bool:
        return self.slicer.maker.get(tensor.name, len(self.slicer.nodes)) < self.slicer.place[layer.name]


def _sum(a: Any, b: Any) -> Any:
    return None if a is None else a + b


def _products(name: str, ends: _Ends | None, pairs: list[tuple[Values, Values]]) -> Products:
    x, lost, drift, noise = zip(*(_rows(name, ends, *pair) for pair in pairs), strict=True)
    rows = np.concatenate(x)
    shortcut = None if ends is None else rows.T @ np.concatenate(drift)
    return Products(len(rows), rows.T @ rows, rows.T @ np.concatenate(lost), shortcut, sum(noise))


def _rows(name: str, ends: _Ends | None, floats: Values, own: Values) -> tuple[Array, Array, Array | None, float]:
    def table(values: Values, name: str) -> Array:
        return np.asarray(values[name].reshape(-1, values[name].shape[-1]))

    x, wanted, step = table(own, name), table(floats, name), float(np.ptp(own[name])) / 255
    if ends is None:
        return x, wanted - x, None, len(x) * step**2 / 12
    total = table(floats, ends.total)
    weight = 1 / np.sqrt(np.einsum("rc,rc->r", total, total)[:, None] / total.shape[1] + np.float32(1e-12))
    gain, wanted_gain = (weight * (table(each, ends.factor) if ends.factor else 1) for each in (own, floats))
    x = x * gain
    drift = (table(floats, ends.shortcut) - table(own, ends.shortcut)) * weight
    return x, wanted * wanted_gain - x, drift, float(np.square(gain).sum()) * step**2 / 12


def groups(layers: Sequence[Layer]) -> Iterator[list[Layer]]:
    """By their input, in the order of the graph."""
    by_input: dict[str, list[Layer]] = {}
    for layer in layers:
        by_input.setdefault(layer.input.name, []).append(layer)
    yield from by_input.values()

"""What rounding a layer's weights to each width adds to the noise of the outputs, on samples that it has not seen.

Some rows are rounded as they would be in the end, and what a refit takes back is taken out: their mean error and their
gain. The rest is held against the outputs' slopes. A covariance would not do for that. Error feedback hides errors in
the directions that its own samples left quiet, and those that are alike at all positions pass through a pool whole.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

from qcompiler.data import Dataset
from qcompiler.distributed.ranks import Ranks
from qcompiler.fitting.layers import error_metric, input_power
from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.job.context import Context
from qcompiler.job.job import Job
from qcompiler.quantizers.rounding import regularized, round_with_feedback
from qcompiler.quantizers.weights import fit_constant
from qcompiler.runtime.statistics import Moments

if TYPE_CHECKING:
    from qcompiler.interpreter.slopes import Projection

Users = Sequence[tuple[Layer, Moments]]  # of one weight

_ROWS = 48  # of a layer, which are rounded to stand for all
_SMALL_WEIGHTS = 1 << 20  # for which more projections cost little


def rounding_costs(
    program: Program,
    context: Context,
    users: Mapping[str, Users],
    options: Mapping[str, Sequence[Format]],
    samples: int,
) -> dict[str, list[float]]:
    if not users:
        return {}
    rows = {key: _Rows(own, program.plan.slots[key], options[key]) for key, own in users.items()}
    sums = context.crew.merged(context, _share, _added, program, context.reference.data.sample(samples), rows)
    return {key: each.costs(sums[key]).tolist() for key, each in rows.items()}


def _share(job: Job, ranks: Ranks, program: Program, data: Dataset, rows: Mapping[str, _Rows]) -> dict[str, _Sums]:
    from qcompiler.interpreter.slopes import Slopes

    named = {layer.name: layer for layer in layers(program)}
    found = [named[name] for each in rows.values() for name in each.layers]
    weights = sum(layer.weight.values.size for layer in found)
    slopes = Slopes(program, data, job.config.seed, job.config.device, min(job.batch_size, 4))
    sums = {key: each.nothing() for key, each in rows.items()}
    for projection in slopes.projections(found, 8 if weights < _SMALL_WEIGHTS else 1, ranks.rank, ranks.size):
        job.progress(job.log.stage, projection.batch, len(data.chunks(slopes.batch_size)))
        sums = _added(sums, {key: each.along(projection, named[each.layers[0]]) for key, each in rows.items()})
    return sums


def _added(first: Mapping[str, _Sums], second: Mapping[str, _Sums]) -> dict[str, _Sums]:
    return {key: _Sums(*map(np.add, own, second[key])) for key, own in first.items()}


class _Sums(NamedTuple):
    """Over projections."""

    squares: Array  # by format, of what the rounded rows do to the outputs
    steepness: Array  # by group and row, the squared slopes


class _Rows:
    """Some rows of a weight at each width. It holds no part of the graph, so it can be sent to other processes."""

    def __init__(self, users: Users, slot: Slot, formats: Sequence[Format]) -> None:
        first, moments = users[0]
        matrix, power = first.matrix, input_power(first, moments)
        self.layers, alike = [layer.name for layer, _ in users], [first, *first.siblings()]
        self._means = {each.name: own.mean[:, None] for each, own in users if each.bias is not None and each in alike}
        count = min(matrix.shape[1], max(1, _ROWS // first.groups))
        self._chosen = np.s_[:, np.arange(count) * matrix.shape[1] // count]
        rows = np.ascontiguousarray(matrix[self._chosen])
        stack = _Stack([_fitted(matrix, rows, power, format, slot) for format in formats], count)
        self._errors = stack.errors(rows, first, moments)
        free = [each.granularity == "channel" and not each.power_of_two for each in formats]
        self._errors[:, free] = _without_gain(self._errors[:, free], rows, first, moments)
        # A row's error goes nearly with its own size, which carries the cost of the rows that are rounded over to all.
        self._sizes = np.einsum("grd,grd,gd->gr", matrix, matrix, power)

    def nothing(self) -> _Sums:
        return _Sums(np.zeros(self._errors.shape[1]), np.zeros(self._sizes.shape))

    def along(self, projection: Projection, layer: Layer) -> _Sums:
        """`layer` is the first of `layers`."""
        slopes = layer.to_matrix(projection.weights[layer.weight.name])
        for name, mean in self._means.items():
            slopes = slopes - projection.offsets[name].reshape(*slopes.shape[:2], 1) * mean
        products = np.einsum("gfrd,grd->gfr", self._errors, slopes[self._chosen])
        squares = np.square(np.nan_to_num(products, posinf=0, neginf=0), dtype=np.float64).sum((0, 2))
        return _Sums(squares, np.nan_to_num(np.einsum("grd,grd->gr", slopes, slopes), posinf=0))

    def costs(self, sums: _Sums) -> Array:
        shares = self._sizes * sums.steepness
        return np.asarray(sums.squares * shares.sum() / max(shares[self._chosen].sum(), 1e-300))


def _without_gain(errors: Array, rows: Array, layer: Layer, moments: Moments) -> Array:
    """The errors once each rounded row is rescaled to have the size of the float one in its own direction."""
    pulled = rows * input_power(layer, moments)[:, None]
    for index, block in enumerate(moments.blocks):
        pulled[..., block] = rows[..., block] @ error_metric(layer, moments, index)
    sizes = np.einsum("grd,grd->gr", rows, pulled).clip(1e-30)[:, None]
    gains = (1 + np.einsum("gfrd,grd->gfr", errors, pulled) / sizes).clip(0.8, 1.25)
    return np.asarray((rows[:, None] + errors) / gains[..., None] - rows[:, None])


def _fitted(matrix: Array, rows: Array, power: Array, format: Format, slot: Slot) -> Quantizer:
    """The quantizer of `rows`, as one matrix. A scale for the whole tensor has to see all of it."""
    values = matrix if format.granularity == "tensor" else rows
    importance = np.broadcast_to(power[:, None, :], values.shape).reshape(-1, values.shape[2])
    axis = int(format.granularity == "block")
    return fit_constant(values.reshape(importance.shape), format, axis, slot.search, importance)


@dataclass(frozen=True)
class _Stack:
    """The same rows under several quantizers, one after the other, so that a covariance is factored once for all."""

    quantizers: list[Quantizer]
    count: int
    dtype = np.dtype(np.int32)

    def snap(self, steps: Array, zero_point: Array) -> Array:
        parts = (np.s_[:, index * self.count : (index + 1) * self.count] for index in range(len(self.quantizers)))
        return np.concatenate([q.snap(steps[p], zero_point[p]) for q, p in zip(self.quantizers, parts, strict=True)], 1)

    def errors(self, rows: Array, layer: Layer, moments: Moments) -> Array:
        """What rounding adds to the weights, as (groups, quantizer, row, column)."""
        shape = rows.shape[0] * rows.shape[1], rows.shape[2]

        def spread(name: str) -> Array:
            own = (np.broadcast_to(each.spread(getattr(each, name), shape), shape) for each in self.quantizers)
            return np.concatenate([each.reshape(rows.shape) for each in own], 1)

        weights, scale = np.tile(rows, (1, len(self.quantizers), 1)), spread("scale")
        zero_point = spread("zero_point").astype(np.float32)
        integers = self.snap(weights / scale, zero_point)
        for index, block in enumerate(moments.blocks):
            metric, own = regularized(error_metric(layer, moments, index), moments.rows), (..., block)
            integers[own] = round_with_feedback(
                weights[own], scale[own], zero_point[own], cast(Quantizer, self), metric
            )
        errors = (integers.astype(np.float32) - zero_point) * scale - weights
        return np.asarray(errors.reshape(len(rows), len(self.quantizers), self.count, -1))

"""What each width adds to the noise of the outputs, from gradients and covariances, with no run for any of them.

A weight costs Σ g · Δw C Δwᵀ over its output channels: Δw is a row's error after rounding, C the covariance of the
layer's input, and g the channel's mean squared gradient. An activation's errors are weighed by the same gradients.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np

from qcompiler.distributed.ranks import Ranks
from qcompiler.fitting.layers import error_metric, input_power, moments_of, weighted_layers
from qcompiler.fitting.ranges import fit_tied, repeats
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.job.context import Context
from qcompiler.job.job import Job
from qcompiler.quantizers.activations import squared_errors
from qcompiler.quantizers.histogram import Histogram
from qcompiler.quantizers.rounding import regularized, round_with_feedback
from qcompiler.quantizers.weights import fit_constant
from qcompiler.runtime.statistics import Moments

if TYPE_CHECKING:
    from qcompiler.interpreter.hessian import Hessians, Request, Share

_ROWS = 48  # of a layer, which are rounded to stand for all
_TABLE_ROWS = 1024


def hessians(program: Program, context: Job, samples: int) -> Hessians:
    from qcompiler.interpreter.hessian import Hessians

    config, batch = context.config, min(context.batch_size, 4)
    return Hessians(program, context.data.sample(samples), config.seed, config.device, batch, max_iterations=2)


def _share(context: Job, ranks: Ranks, program: Program, samples: int, asked: list[Request]) -> Share | None:
    return hessians(program, context, samples).share(asked, ranks.rank, ranks.size)


def _added(first: Share | None, second: Share | None) -> Share | None:
    return first + second if first and second else first or second


def estimated_costs(
    program: Program, context: Context, options: Mapping[str, Sequence[Format]], samples: int
) -> dict[str, list[float]]:
    from qcompiler.interpreter.hessian import Request

    tensors, ties = program.tensors(), program.plan.ties("weight", "activation", "constant")
    users: dict[str, list[tuple[Layer, Moments]]] = defaultdict(list)
    for layer, slot in weighted_layers(program):
        if slot.tensor in options and (moments := moments_of(layer, context)) is not None:
            users[slot.tensor].append((layer, moments))
    requests = {
        layer.name: Request(layer.output.name, "channel", layer.axis) for own in users.values() for layer, _ in own
    }
    slots = (slot for key in options if key not in users for slot in ties[key] if slot.role != "constant")
    by_tensor = {slot.tensor: Request(slot.tensor, "tensor" if slot.role == "weight" else "value") for slot in slots}
    asked = list(dict.fromkeys([*requests.values(), *by_tensor.values()]))
    total = context.crew.merged(context, _share, _added, program, samples, asked) if asked else None
    estimates = {} if total is None else total.estimates()
    costs = {}
    for done, (key, formats) in enumerate(options.items()):
        context.progress(context.log.stage, done, len(options))
        first = ties[key][0]
        if key in users:
            own = [_layer_costs(*pair, first, formats, estimates[requests[pair[0].name]]) for pair in users[key]]
        elif first.role == "weight":
            own = [estimates[by_tensor[key]] * _table_errors(tensors[key].values, first, formats)]
        else:
            quantizers = [fit_tied([replace(s, format=f) for s in ties[key]], tensors, context) for f in formats]
            names = [slot.tensor for slot in ties[key] if slot.role == "activation"]
            sources = [name for name in names if not repeats(tensors[name], set(names))]
            own = [_activation_costs(context.histograms[n], quantizers, estimates[by_tensor[n]]) for n in sources]
        costs[key] = np.sum(own, 0).tolist()
    return costs


def _activation_costs(histogram: Histogram, quantizers: list[Quantizer], by_value: Array) -> Array:
    """Each value's error counts as much as the gradient does where the tensor has such values."""
    from qcompiler.interpreter.hessian import value_bins

    values, counts = histogram.points()
    bins = value_bins(values)
    weights = by_value[bins] * counts / np.bincount(bins, counts)[bins]
    return np.array([squared_errors(histogram, quantizer) @ weights for quantizer in quantizers])


def _table_errors(values: Array, slot: Slot, formats: Sequence[Format]) -> Array:
    """The mean squared error of rounding to nearest, for weights that no covariance is gathered for."""
    values = values[:: max(1, len(values) // _TABLE_ROWS)]
    quantizers = (fit_constant(values, format, slot.axis, slot.search) for format in formats)
    return np.array([np.square(each.fake(values) - values).mean(dtype=np.float64) for each in quantizers])


def _layer_costs(layer: Layer, moments: Moments, slot: Slot, formats: Sequence[Format], gradients: Array) -> Array:
    matrix, power = layer.matrix, input_power(layer, moments)
    gradients = gradients.reshape(matrix.shape[:2]).astype(np.float64)
    # A row's error goes nearly with its own size, which carries the cost of the rows that are rounded over to all.
    shares = gradients * np.einsum("grd,grd,gd->gr", matrix, matrix, power)
    count = min(matrix.shape[1], max(1, _ROWS // layer.groups))
    chosen = np.s_[:, np.arange(count) * matrix.shape[1] // count]
    rows = np.ascontiguousarray(matrix[chosen])
    stack = _Stack([_fitted(matrix, rows, power, format, slot) for format in formats], count)
    errors = stack.output_errors(rows, layer, moments) * gradients[chosen][:, None]
    return np.asarray(errors.sum((0, 2)) * shares.sum() / max(shares[chosen].sum(), 1e-300))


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

    def output_errors(self, rows: Array, layer: Layer, moments: Moments) -> Array:
        """The mean square that rounding adds to each row's output, as (groups, quantizer, row)."""
        shape = rows.shape[0] * rows.shape[1], rows.shape[2]

        def spread(name: str) -> Array:
            own = (np.broadcast_to(each.spread(getattr(each, name), shape), shape) for each in self.quantizers)
            return np.concatenate([each.reshape(rows.shape) for each in own], 1)

        weights, scale = np.tile(rows, (1, len(self.quantizers), 1)), spread("scale")
        zero_point, total = spread("zero_point").astype(np.float32), np.zeros(weights.shape[:2])
        if not moments.blocks:
            error = (self.snap(weights / scale, zero_point) - zero_point) * scale - weights
            total += np.einsum(
                "grd,grd,gd->gr", error, error, moments.variance + (layer.bias is None) * moments.mean**2
            )
        for index, block in enumerate(moments.blocks):
            covariance, own = error_metric(layer, moments, index), (..., block)
            # The regularized form also judges the result: the raw one would flatter a fit to few rows.
            metric = regularized(covariance, moments.rows)
            integers = round_with_feedback(weights[own], scale[own], zero_point[own], cast(Quantizer, self), metric)
            error = (integers.astype(np.float32) - zero_point[own]) * scale[own] - weights[own]
            size = np.einsum("gii->gi", covariance).clip(0).mean(1, keepdims=True)
            total += size * ((error @ metric) * error).sum(2)
        return total.reshape(len(rows), len(self.quantizers), self.count)

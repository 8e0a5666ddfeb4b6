"""What each width adds to the noise of the outputs, from gradients and covariances, with no run for any of them.

An activation's or a table's errors are weighed by its mean squared gradient. Layers have `rounding_costs.py`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from qcompiler.distributed.ranks import Ranks
from qcompiler.fitting.layers import moments_of, weighted_layers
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
from qcompiler.quantizers.weights import fit_constant
from qcompiler.runtime.statistics import Moments
from qcompiler.search.rounding_costs import rounding_costs

if TYPE_CHECKING:
    from qcompiler.interpreter.hessian import Hessians, Request, Share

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
    slots = (slot for key in options if key not in users for slot in ties[key] if slot.role != "constant")
    by_tensor = {slot.tensor: Request(slot.tensor, "tensor" if slot.role == "weight" else "value") for slot in slots}
    asked = list(by_tensor.values())
    total = context.crew.merged(context, _share, _added, program, samples, asked) if asked else None
    estimates = {} if total is None else total.estimates()
    costs = rounding_costs(program, context, users, options, samples)
    for done, (key, formats) in enumerate(options.items()):
        context.progress(context.log.stage, done, len(options))
        first = ties[key][0]
        if key in users:
            continue
        if first.role == "weight":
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

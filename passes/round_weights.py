"""Rounding weights so that the layer's output changes least, rather than each weight."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.layers import as_matrices, error_metric, moments_of, weighted_layers
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Quantizer
from qcompiler.job.context import Context, Pass
from qcompiler.quantizers.rounding import regularized, round_with_feedback
from qcompiler.runtime.statistics import Moments
from qcompiler.threads import in_threads


@dataclass(frozen=True)
class RoundWeights(Pass):
    """Round with error feedback wherever `calibrate` gathered a covariance. A shared weight serves all its layers."""

    runs_as = "fit"

    def run(self, program: Program, context: Context) -> None:
        users: dict[str, list[tuple[Layer, Moments]]] = defaultdict(list)
        for layer, slot in weighted_layers(program):
            if slot.integers is None and (moments := moments_of(layer, context)) is not None and moments.blocks:
                users[slot.tensor].append((layer, moments))
        sizes = {name: own[0][0].weight.values.size for name, own in users.items()}

        def round_one(name: str) -> None:
            slot, own = program.plan.slots[name], users[name]
            layer, moments = own[0]
            alike = [(each, m) for each, m in own if m.mean.shape == moments.mean.shape and m.blocks == moments.blocks]
            if slot.quantizer is not None and not context.is_out_of_time():
                slot.integers = _round(layer, slot.quantizer, alike)

        largest_first = sorted(users, key=lambda name: -sizes[name])
        for done, _ in enumerate(in_threads(round_one, largest_first, sum(sizes.values())), 1):
            context.progress(context.log.stage, done, len(users))


def _round(layer: Layer, quantizer: Quantizer, users: list[tuple[Layer, Moments]]) -> Array:
    weights, (scale, zero_point) = layer.matrix, as_matrices(layer, quantizer)
    integers = np.empty(weights.shape, quantizer.dtype)
    for index, block in enumerate(users[0][1].blocks):
        covariance = sum(error_metric(each, moments, index) for each, moments in users)
        metric = regularized(np.asarray(covariance), sum(moments.rows for _, moments in users))
        columns = (..., block)
        integers[columns] = round_with_feedback(
            weights[columns], scale[columns], zero_point[columns], quantizer, metric
        )
    return layer.from_matrix(integers)

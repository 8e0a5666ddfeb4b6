"""Range search over a histogram."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.ir.plan import Search
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.quantizers import grids
from qcompiler.quantizers.codebook import best_table
from qcompiler.quantizers.distributions import Divergence, inliers, percentiles
from qcompiler.quantizers.histogram import Histogram

_SHRINKS = np.r_[1, 0.995, 0.99, 0.98, np.geomspace(0.96, 1 / 64, 80)]
# Rounding errors cancel in the next layer's sums, while clipping errors all point one way and hit the strongest
# signals. So on a fine grid, where room is cheap, they count more.
_CLIP_WEIGHT = 4.0
_TAIL, _LIGHT = 800, 3.8  # the fewest values that tell a tail's exponent, and the exponent from which it is harmless

Cost = Callable[[Array, Array], Array]  # of each candidate's scale and zero point
Weigh = Callable[[Array, Array], Array]  # (values, how often each occurs) → how much each counts


def exponent(search: Search) -> float:
    return {"mae": 1.0, "lp": search.p}.get(search.method, 2.0) if isinstance(search.method, str) else 2.0


def fit_activation(histogram: Histogram, format: Format, search: Search, weigh: Weigh | None = None) -> Quantizer:
    if histogram.empty or histogram.low == histogram.high == 0:
        return grids.covering(format, 0.0, 1.0)
    values, counts = histogram.points()
    low, high = histogram.low, histogram.high
    if search.z_threshold is not None:
        kept = inliers(values, counts, search.z_threshold)
        low, high = low if kept[0] else values[kept][0], high if kept[-1] else values[kept][-1]
        values, counts = values[kept], counts[kept]
    counts = counts if weigh is None else weigh(values, counts)
    signed = grids.is_signed(format, low)
    if search.method == "percentile":
        low, high = percentiles(values, counts, search.percentile)
    elif search.method != "minmax":
        low, high = _search(
            _cost(values, counts, histogram.resolution, format.levels(signed), search), format, signed, low, high
        )
    quantizer = grids.covering(replace(format, signed=signed), low, high)
    if format.table_bits:
        table = best_table(quantizer.quantize(values), counts, 2**format.bits)
        return replace(quantizer, table=table)
    return quantizer


def _search(cost: Cost, format: Format, signed: bool, low: float, high: float) -> tuple[float, float]:
    def best(lows: Array, highs: Array) -> tuple[float, float]:
        lows, highs = np.broadcast_arrays(lows, highs)
        index = int(np.argmin(cost(*grids.grid(format, signed, lows, highs))))
        return float(lows[index]), float(highs[index])

    if format.symmetric or low >= 0 or high <= 0:
        return best(low * _SHRINKS, high * _SHRINKS)
    found = low, high
    for _ in range(2):  # one end at a time
        found = best(np.array(found[0]), high * _SHRINKS)
        found = best(low * _SHRINKS, np.array(found[1]))
    return found


def _cost(values: Array, counts: Array, resolution: float, levels: tuple[int, int], search: Search) -> Cost:
    widths, method = np.abs(values) * resolution, search.method
    if method == "kl":
        divergence = Divergence(values, counts, widths)
        return lambda scales, zeros: np.array([divergence(s, z, levels) for s, z in zip(scales, zeros, strict=True)])
    if callable(method):
        return lambda scales, zeros: np.array(
            [method(values, row, counts) for row in grids.fake(values, scales[:, None], zeros[:, None], levels)]
        )
    p, clip_weight = exponent(search), _CLIP_WEIGHT if levels[1] - levels[0] > 64 else 1.0

    def cost(scales: Array, zeros: Array) -> Array:
        rounded, clipped = _errors(values, widths, scales[:, None], zeros[:, None], levels, p)
        return np.asarray((rounded + clip_weight * clipped) @ counts)

    return cost


def _errors(
    values: Array, widths: Array, scale: Array, zero_point: Array, levels: tuple[int, int], p: float
) -> tuple[Array, Array]:
    """|error|ᵖ of rounding and of clipping. A bin nearly as wide as a step has the error of evenly spread values."""
    error = np.abs(grids.fake(values, scale, zero_point, levels) - values)
    clipped, power = error > scale * 0.501, error**p
    rounded = np.where(widths > scale / 8, (scale / 2).astype(np.float64) ** p / (p + 1), power)
    return np.where(clipped, 0, rounded), np.where(clipped, power, 0)


def noise_share(histogram: Histogram, quantizer: Quantizer) -> float:
    """The power of the quantizer's error over that of the tensor."""
    values, counts = histogram.points()
    return float(squared_errors(histogram, quantizer) @ counts / max(values**2 @ counts, 1e-300))


def unseen_noise(histogram: Histogram) -> float:
    """What clipping at the largest value seen will cost on new data, as noise over signal, if the tail is a power law.

    Hill's estimate a of its exponent comes from the largest values. One value in as many as were seen will pass the
    largest, R, and by a mean square of 2R² / (a − 1)(a − 2).
    """
    values, counts = histogram.points()
    order = np.argsort(-np.abs(values))
    sizes, counts = np.abs(values[order]), counts[order]
    top = int(np.searchsorted(np.cumsum(counts), min(counts.sum() / 32, max(counts.sum() / 100, 100)))) + 1
    if histogram.discrete or counts.sum() < _TAIL or top >= len(sizes) or not sizes[top]:
        return 0.0
    exponent = max(1 / max(np.average(np.log(sizes[:top] / sizes[top]), weights=counts[:top]), 1e-9), 2.1)
    return (
        0.0 if exponent > _LIGHT else float(2 * sizes[0] ** 2 / (exponent - 1) / (exponent - 2) / (sizes**2 @ counts))
    )


def squared_errors(histogram: Histogram, quantizer: Quantizer) -> Array:
    """For each of the histogram's points."""
    values = histogram.points()[0]
    if quantizer.table is not None:
        return np.asarray((quantizer.fake(values) - values) ** 2)
    widths, levels = np.abs(values) * histogram.resolution, (quantizer.low, quantizer.high)
    return np.asarray(np.add(*_errors(values, widths, quantizer.scale, quantizer.zero_point, levels, 2)))

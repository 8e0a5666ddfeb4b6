"""Fitting a layer's integers to its float output, from the input that it will really get.

What earlier quantizers did to that input is partly predictable from the input itself, and so can be taken back. The
columns are solved a block at a time against what the other blocks leave unexplained, so the work stays linear in width.
An error that a Relu shuts out does not count.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.ridge import Ridge, gram
from qcompiler.ir.model import Array
from qcompiler.ir.quantizer import Quantizer
from qcompiler.quantizers.rounding import regularized, round_with_feedback

_RESCALES = (1.0, 0.92, 1.08, 0.84, 1.16, 0.96, 1.04, 1.26, 0.76, 0.88, 1.12, 1.4)
_TRIAL_WEIGHTS = 1 << 19  # how many weights may be rounded in trying out scales
_WIDEST = 1.2  # times the searched scale, for layers too large for that
_CHANCE = 4.0  # the ridge's strength, for each column per sample
_DOUBT = 32  # samples' worth of belief that a row's gain and bias are right as they are
_SHUT = np.float32(0.02)  # the weight of an output that a Relu shuts out, which keeps a step short where few are open


@dataclass(frozen=True)
class Fit:
    integers: Array  # (groups, rows, d)
    rescale: Array  # (groups, rows): what each row's scale is to be multiplied by
    bias: Array  # (groups, rows)


def refit(
    x: Array,
    y: Array,
    opening: Array | None,
    weights: Array,
    scale: Array,
    zero_point: Array,
    quantizer: Quantizer,
    blocks: list[slice],
    has_bias: bool,
    free_scales: bool,
) -> Fit:
    """Integers near the float `weights` that take patches `x` to outputs `y`. Both of those are used up.

    `x` is (groups, samples, d), and `y` (groups, samples, rows). Where a Relu follows, `opening` is like `y`, and is
    the output at which that opens. The rest is (groups, rows, d).
    """
    room = None if opening is None else np.minimum(y - opening, 0)
    x_mean, y_mean = (each.mean(1, keepdims=True) * has_bias for each in (x, y))
    x -= x_mean
    y -= y_mean
    samples, size = x.shape[1:]
    left = y - x @ weights.swapaxes(1, 2)
    trials = _RESCALES[: _TRIAL_WEIGHTS // weights.size] if free_scales and len(blocks) == 1 else ()
    integers, rescale = np.empty(weights.shape, quantizer.dtype), np.ones(weights.shape[:2], np.float32)
    if free_scales and not trials[1:] and quantizer.table is None:
        rescale = _widening(weights, scale, zero_point, quantizer)
    for block in blocks:
        part, old, step, zero = x[..., block], weights[..., block], scale[..., block], zero_point[..., block]
        covariance = gram(part) / np.float32(samples)
        cross = part.swapaxes(1, 2) @ _felt(left, room) / np.float32(samples)
        wanted = old + Ridge(covariance, 0.01 + _CHANCE * size / samples).solve(cross).swapaxes(1, 2)
        metric = regularized(covariance, samples)
        if trials[1:]:
            integers[...], rescale = _best_scales(wanted, step, zero, quantizer, metric, np.array(trials, np.float32))
        else:
            wider = step * rescale[..., None]
            integers[..., block] = round_with_feedback(wanted, wider, zero, quantizer, metric, sweeps=1)
        left -= part @ (_real(integers[..., block], step, zero) * rescale[..., None] - old).swapaxes(1, 2)
    gain, shift = _gain_and_shift(np.subtract(y, left, out=y), left, room, free_scales, has_bias)
    rescale = rescale * gain
    mean = (_real(integers, scale, zero_point) @ x_mean.swapaxes(1, 2))[..., 0] * rescale
    return Fit(integers, rescale.astype(np.float32), y_mean[:, 0] - mean + shift)


def _real(integers: Array, scale: Array, zero_point: Array) -> Array:
    return np.asarray(np.subtract(integers, zero_point, dtype=np.float32) * scale)


def _widening(weights: Array, scale: Array, zero_point: Array, quantizer: Quantizer) -> Array:
    """Feedback makes rounding cheaper than the range search took it to be, so less clipping pays."""
    step, zero = scale[..., 0], zero_point[..., 0].astype(np.float32)
    above, below = np.maximum(quantizer.high - zero, 1), np.maximum(zero - quantizer.low, 1)
    unclipped = np.maximum(weights.max(2) / above, -weights.min(2) / below) / step
    return np.asarray(unclipped.clip(1, _WIDEST), np.float32)


def _felt(left: Array, room: Array | None) -> Array:
    """The part of an error that passes the Relu. `room` is 0 where that is open, and else negative by the margin."""
    return left if room is None else np.where(room < 0, np.minimum(left - room, 0), left)


def _gain_and_shift(got: Array, left: Array, room: Array | None, scales: bool, bias: bool) -> tuple[Array, Array]:
    """For each row, by least squares on the errors that are felt; drawn toward no change where the samples are few."""
    felt = _felt(left, room)
    counts = np.ones_like(got) if room is None else np.where((room == 0) | (felt < 0), np.float32(1), _SHUT)
    total = counts.sum(1, dtype=np.float64) + _DOUBT * (room is not None)
    centre, error = np.einsum("gnr,gnr->gr", counts, got) / total * bias, felt.sum(1) / total * bias
    power = np.einsum("gnr,gnr->gr", got, got, dtype=np.float64) * (_DOUBT / got.shape[1]) + 1e-60
    got -= centre[:, None]
    power += np.einsum("gnr,gnr->gr", counts * got, got, dtype=np.float64)
    gain = (1 + scales * np.einsum("gnr,gnr->gr", felt, got) / power).clip(0.8, 1.25)
    return gain, error - (gain - 1) * centre


def _best_scales(
    weights: Array, scale: Array, zero_point: Array, quantizer: Quantizer, metric: Array, trials: Array
) -> tuple[Array, Array]:
    """Round at several scales, and keep each row's best. With few weights in a row, luck in that matters a lot."""
    groups, rows, size = weights.shape
    tiled, steps, zeros = (np.tile(each, (1, len(trials), 1)) for each in (weights, scale, zero_point))
    steps = steps * np.repeat(trials, rows)[:, None]
    integers = round_with_feedback(tiled, steps, zeros, quantizer, metric, sweeps=1)
    error = _real(integers, steps, zeros) - tiled
    best = np.einsum("grd,grd->gr", error @ metric, error).reshape(groups, len(trials), rows).argmin(1)
    chosen = np.take_along_axis(integers.reshape(groups, len(trials), rows, size), best[:, None, :, None], 1)
    return chosen[:, 0], trials[best]

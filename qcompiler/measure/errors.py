"""The one measure of error: the power of the noise over that of the signal, with masks left out."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qcompiler.ir.masks import BOUNDLESS, masked
from qcompiler.ir.model import Array

BEST_DB = 150.0  # stands for no error at all, which JSON cannot write


def decibels(noise_share: float) -> float:
    return float(np.clip(-10 * math.log10(max(noise_share, 1e-300)), -BEST_DB, BEST_DB))


def share(noise: float, signal: float) -> float:
    return min(float(noise) / max(float(signal), 1e-200), 10 ** (BEST_DB / 10))


def power(values: Array) -> float:
    flat = values.ravel("K")
    total = float(np.dot(flat, flat))
    return total if math.isfinite(total) else power(finite(flat))


def finite(values: Array) -> Array:
    """In double precision, and small enough to square. NaN counts as huge."""
    return np.asarray(np.nan_to_num(values.astype(np.float64), nan=BOUNDLESS).clip(-BOUNDLESS, BOUNDLESS))


def unmasked(want: Array, *others: Array) -> list[Array]:
    """With zeros where the float model has a mask's value. One of the others that lacks it there is far off."""
    if not (mask := masked(want)).any():
        return [want, *others]
    return [np.where(mask, np.where(masked(each) | (each < want / 2), 0, BOUNDLESS), each) for each in (want, *others)]


def noise_share(want: Array, got: Array) -> float:
    want, got = map(finite, unmasked(want, got))
    return share(power(got - want), power(want))


def divergence(want: Array, got: Array, axis: int) -> float:
    """The mean KL between softmaxes along the axis. Values that are probabilities already are taken as such."""
    first, second = finite(want), finite(got)
    if are_probabilities(first, axis):
        first, second = np.log(first.clip(1e-12)), np.log(second.clip(1e-12))
    first, second = (each - each.max(axis, keepdims=True) for each in (first, second))
    first, second = (each - np.log(np.exp(each).sum(axis, keepdims=True)) for each in (first, second))
    return max(float((np.exp(first) * (first - second)).sum(axis).mean()), 0.0)


def are_probabilities(values: Array, axis: int) -> bool:
    return bool(values.min() >= 0 and np.allclose(values.sum(axis, np.float64), 1, atol=1e-2))


def cosine_gaps(want: Array, got: Array) -> Array:
    """1 − cos for each pair of rows, without its cancellation."""
    a, b = (each / np.linalg.norm(each, axis=1, keepdims=True).clip(1e-30) for each in (want, got))
    return np.asarray(np.square(a - b).sum(1) / 2)


def as_array(output: Any) -> Array:
    """Sequences and maps, flattened."""
    if isinstance(output, np.ndarray):
        return output
    items = list(output.values()) if isinstance(output, dict) else output
    if not isinstance(items, list):
        return np.zeros(0) if items is None else np.asarray(items)
    return np.concatenate([as_array(item).ravel() for item in items]) if items else np.zeros(0)


def aligned(want: Array, got: Array) -> tuple[Array, Array]:
    """Outputs whose size depends on the data, such as detections, filled with zeros to one shape."""
    if want.shape == got.shape:
        return want, got
    if want.ndim != got.ndim:
        want, got = want.ravel(), got.ravel()
    shape = np.maximum(want.shape, got.shape)
    first, second = (np.pad(a, [(0, n - m) for n, m in zip(shape, a.shape, strict=True)]) for a in (want, got))
    return first, second


def by_channel(values: Array, axis: int) -> Array:
    """As (positions, channels), which is the same for every layout."""
    if values.ndim < 2 or not values.size or values.ndim < -axis:
        return values.reshape(-1, 1)
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])

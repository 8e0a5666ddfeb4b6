"""How far a tensor has moved from its float values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qcompiler.errors import ConfigError, users_code
from qcompiler.ir.model import Array

_TINY = 1e-30


def _mse(want: Array, got: Array) -> float:
    """Over the signal, so that tensors of any size and scale can be added up."""
    return float(np.square(got - want).sum() / max(np.square(want).sum(), _TINY))


def _cosine(want: Array, got: Array) -> float:
    a, b = (each.reshape(len(each) if each.ndim > 1 else 1, -1) for each in (want, got))
    a, b = (each / np.linalg.norm(each, axis=1, keepdims=True).clip(_TINY) for each in (a, b))
    return float(np.square(a - b).sum(1).mean() / 2)  # 1 − cos, without its cancellation


def _kl(want: Array, got: Array, axis: int) -> float:
    p, q = (each.clip(1e-12) for each in (want, got))
    return float((p * np.log(p / q) - p + q).sum(axis).mean())


def _kl_of_logits(want: Array, got: Array) -> float:
    p, q = (np.exp(each - each.max(-1, keepdims=True)) for each in (want, got))
    return _kl(p / p.sum(-1, keepdims=True), q / q.sum(-1, keepdims=True), -1)


def distance(name: str, want: Any, got: Any, softmax_axis: int | None = None) -> float:
    """`softmax_axis` is given for the output of a Softmax. Integers count by the share that differs."""
    if not isinstance(want, np.ndarray) or not want.size:
        return 0.0
    if want.shape != got.shape:
        return 1.0
    if want.dtype.kind != "f":
        return float(np.mean(want != got)) ** 2
    signal = np.abs(np.atleast_1d(want).astype(np.float64)) < 1e30  # a mask's value is not signal
    want, got = (np.where(signal, np.nan_to_num(each).astype(np.float64), 0) for each in (want, got))
    if softmax_axis is not None and name in ("auto", "kl"):
        return _kl(want, got, softmax_axis)
    return {"cosine": _cosine, "kl": _kl_of_logits}.get(name, _mse)(want, got)


def users_distance(function: Callable[..., Any], want: Mapping[str, Any], got: Mapping[str, Any]) -> float:
    shown = {name: each.copy() for name, each in want.items()}  # they are used again
    advice = "It must take the float outputs and the quantized ones, as two dicts by name, and return one number."
    with users_code("the sensitivity function failed", advice):
        value = float(function(shown, dict(got)))
    if not math.isfinite(value) or value < -1e-6:
        raise ConfigError(f"the sensitivity function returned {value}. It must give a distance: finite, and 0 or more.")
    return max(value, 0.0)

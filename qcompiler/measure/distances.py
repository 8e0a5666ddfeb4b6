"""How far a tensor has moved from its float values."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from qcompiler.errors import ConfigError, users_code
from qcompiler.measure.errors import cosine_gaps, divergence, finite, noise_share, unmasked


def distance(name: str, want: Any, got: Any, softmax_axis: int | None = None) -> float:
    """`softmax_axis` is given for the output of a Softmax. Integers count by the share that differs."""
    if not isinstance(want, np.ndarray) or not want.size:
        return 0.0
    if want.shape != got.shape:
        return 1.0
    if want.dtype.kind != "f":
        return float(np.mean(want != got)) ** 2
    if name == "kl" or (name == "auto" and softmax_axis is not None):
        return divergence(np.atleast_1d(want), np.atleast_1d(got), -1 if softmax_axis is None else softmax_axis)
    if name == "cosine":
        rows = (finite(each).reshape(len(each) if each.ndim > 1 else 1, -1) for each in unmasked(want, got))
        return float(cosine_gaps(*rows).mean())
    return noise_share(want, got)


def users_distance(function: Callable[..., Any], want: Mapping[str, Any], got: Mapping[str, Any]) -> float:
    shown = {name: each.copy() for name, each in want.items()}  # they are used again
    advice = "It must take the float outputs and the quantized ones, as two dicts by name, and return one number."
    with users_code("the sensitivity function failed", advice):
        value = float(function(shown, dict(got)))
    if not math.isfinite(value) or value < -1e-6:
        raise ConfigError(f"the sensitivity function returned {value}. It must give a distance: finite, and 0 or more.")
    return max(value, 0.0)

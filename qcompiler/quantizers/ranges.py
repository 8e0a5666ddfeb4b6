"""What a quantizer's range does to values."""

from __future__ import annotations

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.ir.quantizer import Quantizer

_LARGEST = float(np.finfo(np.float32).max)


def real_range(quantizer: Quantizer, inset: float = 0.0) -> tuple[float, float]:
    """The lowest and highest value of any channel, `inset` steps from the ends."""
    scale, zero_point = quantizer.scale.astype(np.float64), quantizer.zero_point.astype(np.float64)
    ends = np.nan_to_num([scale * (end - zero_point) for end in (quantizer.low + inset, quantizer.high - inset)])
    return max(float(ends.min()), -_LARGEST), min(float(ends.max()), _LARGEST)


def clipped(quantizer: Quantizer, values: Array) -> Array:
    """Which values lie more than half a step beyond the range."""
    scale, zero_point = (quantizer.spread(each, values.shape) for each in (quantizer.scale, quantizer.zero_point))
    low, high = (scale * (end - zero_point).astype(np.float32) for end in (quantizer.low - 0.51, quantizer.high + 0.51))
    return np.asarray((values < low) | (values > high))


def dynamically_quantized(values: Array) -> Array:
    """As DynamicQuantizeLinear and DequantizeLinear leave them."""
    low, high = min(float(values.min()), 0.0), max(float(values.max()), 0.0)
    scale = (high - low) / 255 or 1.0
    return Quantizer(np.array(scale, np.float32), np.array(np.rint(-low / scale)), 0, 255, False).fake(values)

"""ONNX's quantizers as LiteRT has them: on all of int8, or on all of int16 with no zero point."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qcompiler.exporters.litert.graph import Tensor, Unwritable, constant
from qcompiler.ir.model import Array
from qcompiler.ir.quantizer import Quantizer

_REQUANTIZE = "Quantize the float model with --target litert"


def grid(scale: float | Array, zero_point: int | Array = 0, bits: int = 8, axis: int | None = None) -> Quantizer:
    half = 2 ** (bits - 1)
    return Quantizer(np.asarray(scale, np.float32), np.asarray(zero_point, np.int32), -half, half - 1, True, axis)


def bits(quantizer: Quantizer) -> int:
    return (quantizer.high - quantizer.low).bit_length()


def span(quantizer: Quantizer) -> tuple[float, float]:
    low, high = quantizer.dequantize(np.array([quantizer.low, quantizer.high])).tolist()
    return low, high


def same(a: Quantizer | None, b: Quantizer | None) -> bool:
    return a is not None and b is not None and a.axis == b.axis and a.same_grid(b)


def of_activation(quantizer: Quantizer) -> Quantizer:
    """The grid that holds all of the quantizer's values. Unsigned integers move down by half their range."""
    if quantizer.axis is not None or quantizer.table is not None:
        what = "a scale for each channel" if quantizer.table is None else "a codebook"
        raise Unwritable(f"LiteRT has no activations with {what}. {_REQUANTIZE}")
    width = 8 * quantizer.dtype.itemsize
    zero_point = quantizer.zero_point - (0 if quantizer.signed else 2 ** (width - 1))
    if width > 16 or (width == 16 and zero_point):
        raise Unwritable(f"LiteRT's widest activations have 16 bits and no zero point. {_REQUANTIZE}")
    return grid(quantizer.scale, zero_point, width)


def quantized(name: str, quantizer: Quantizer, integers: Array, is_weight: bool = False) -> Tensor:
    """A constant with the same reals and scales. Kernels want weights with no zero point, so those lose theirs."""
    if quantizer.block_size:
        raise Unwritable(f"'{name}' has scales for blocks, which LiteRT's kernels do not read. {_REQUANTIZE}")
    width = 8 * quantizer.dtype.itemsize
    shift = np.full_like(quantizer.zero_point, 0 if quantizer.signed or width == 32 else 2 ** (width - 1))
    if quantizer.zero_point.any() and (is_weight or width > 8):
        centred = integers.astype(np.int64) - quantizer.spread(quantizer.zero_point, integers.shape)
        if np.abs(centred).max() < 2 ** (width - 1):
            shift = quantizer.zero_point
    if shift.any():
        integers = integers.astype(np.int64) - quantizer.spread(shift, integers.shape)
    axis = None if quantizer.axis is None else quantizer.axis % integers.ndim
    own = grid(quantizer.scale, quantizer.zero_point - shift, width, axis)
    integers = np.asarray(integers, own.dtype)
    is_narrow = is_weight and bits(quantizer) <= 4 and not own.zero_point.any()
    if is_narrow and integers.min() >= -8 and integers.max() <= 7:
        own = replace(own, low=-8, high=7)
    return constant(name, integers, own)

"""ONNX's quantization operators, with its exact integers. Rounding passes no gradient here."""

from __future__ import annotations

from typing import Literal

import torch
from onnx import TensorProto
from torch import Tensor

from qcompiler.interpreter.ops.convolution import AutoPad, Ints, conv
from qcompiler.interpreter.ops.dtypes import DTYPES, INTEGER_RANGES, FloatType
from qcompiler.interpreter.ops.registry import register_op

QuantizedType = Literal[0, 2, 3, 4, 5, 21, 22, 25, 26]  # unset, then 8, 16, 4 and 2 bits
_BYTE_TYPES = {torch.uint8: TensorProto.UINT8, torch.int8: TensorProto.INT8}


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or zero point, in a shape that broadcasts against `x`."""
    if parameter.numel() == 1:
        return parameter.reshape(())
    if block_size:
        return parameter.repeat_interleave(block_size, axis).narrow(axis, 0, x.shape[axis])
    return parameter.reshape([-1] + [1] * (x.ndim - 1 - axis % x.ndim))


@register_op("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: QuantizedType = 0,
    precision: Literal[0] | FloatType = 0,
    saturate: int = 1,
) -> Tensor:
    """`output_dtype` is filled in from the graph, since a torch type does not tell 4 bits from 8."""
    if not output_dtype and zero_point is not None and zero_point.dtype not in _BYTE_TYPES:
        raise ValueError("the zero point's type is unknown: set output_dtype")
    element_type = output_dtype or _BYTE_TYPES[torch.uint8 if zero_point is None else zero_point.dtype]
    exact = DTYPES[precision] if precision else torch.float32
    steps = (x.detach().to(exact) / spread(scale.detach(), x, axis, block_size).to(exact)).float().round_()
    if zero_point is not None:
        steps += spread(zero_point, x, axis, block_size)
    return steps.clamp_(*INTEGER_RANGES[element_type]).to(DTYPES[element_type])


@register_op("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: Literal[0] | FloatType = 0,
) -> Tensor:
    steps = x.float() if zero_point is None else x.float() - spread(zero_point, x, axis, block_size)
    return (steps * spread(scale, x, axis, block_size)).to(DTYPES[output_dtype] if output_dtype else scale.dtype)


def dynamic_parameters(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point of the uint8 grid that covers `x`."""
    low, high = x.detach().float().aminmax()
    low, high = low.clamp(max=0), high.clamp(min=0)
    scale = torch.where(high == low, 1.0, (high - low) / 255)
    return scale, (-low / scale).round().clamp(0, 255).to(torch.uint8)


@register_op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scale, zero_point = dynamic_parameters(x)
    return quantize(x, scale, zero_point), scale, zero_point


def _centred(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    """In float64, which holds every int32 sum exactly and has kernels on every device."""
    if zero_point is None:
        return x.double()
    return x.double() - (zero_point if zero_point.ndim > 1 else spread(zero_point, x, axis))


@register_op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).int()


@register_op("ConvInteger")
def conv_integer(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    x, weight = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    y = conv(x, weight, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides)
    return y.round().int()

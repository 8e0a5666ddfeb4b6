"""Arithmetic, comparisons, activations, casts and random numbers."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import DTYPES, INTEGER_RANGES, ElementType, FloatType, ints, number_or_tensor
from qcompiler.interpreter.ops.registry import register_op

_FORMULAS: dict[str, Callable[..., Any]] = {
    "Abs": torch.abs,
    "Acos": torch.acos,
    "Acosh": torch.acosh,
    "Add": torch.add,
    "And": torch.logical_and,
    "Asin": torch.asin,
    "Asinh": torch.asinh,
    "Atan": torch.atan,
    "Atanh": torch.atanh,
    "BitwiseAnd": torch.bitwise_and,
    "BitwiseOr": torch.bitwise_or,
    "BitwiseXor": torch.bitwise_xor,
    "Ceil": torch.ceil,
    "Celu": lambda x, *, alpha=1.0: F.celu(x, alpha),
    "Cos": torch.cos,
    "Cosh": torch.cosh,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Elu": lambda x, *, alpha=1.0: F.elu(x, alpha),
    "Equal": torch.eq,
    "Erf": torch.erf,
    "Exp": torch.exp,
    "Expm1": torch.expm1,
    "Floor": torch.floor,
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "HardSwish": lambda x: F.hardswish(x),
    "Identity": lambda x: x,
    "IsNaN": torch.isnan,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "Log": torch.log,
    "Log1p": torch.log1p,
    "LogSoftmax": lambda x, *, axis=-1: torch.log_softmax(x, axis),
    "Max": lambda *terms: reduce(torch.maximum, terms),
    "Mean": lambda *terms: reduce(torch.add, terms) / len(terms),
    "Min": lambda *terms: reduce(torch.minimum, terms),
    "Mish": lambda x: F.mish(x),
    "Mod": lambda a, b, *, fmod=0: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "Not": torch.logical_not,
    "Or": torch.logical_or,
    "Reciprocal": torch.reciprocal,
    "Relu": torch.relu,
    "Round": torch.round,
    "Selu": lambda x, *, alpha=1.6732631921768188, gamma=1.0507010221481323: gamma * F.elu(x, alpha),
    "Shrink": lambda x, *, bias=0.0, lambd=0.5: torch.where(x.abs() > lambd, x - bias * x.sign(), 0).to(x.dtype),
    "Sigmoid": torch.sigmoid,
    "Sign": torch.sign,
    "Sin": torch.sin,
    "Sinh": torch.sinh,
    "Softmax": lambda x, *, axis=-1: torch.softmax(x, axis),
    "Softplus": F.softplus,
    "Softsign": F.softsign,
    "Sqrt": torch.sqrt,
    "Sub": torch.sub,
    "Sum": lambda *terms: reduce(torch.add, terms),
    "Swish": lambda x, *, alpha=1.0: F.silu(x) if alpha == 1 else x * torch.sigmoid(alpha * x),
    "Tan": torch.tan,
    "Tanh": torch.tanh,
    "ThresholdedRelu": lambda x, *, alpha=1.0: F.threshold(x, alpha, 0.0),
    "Where": torch.where,
    "Xor": torch.logical_xor,
}
for _op_type, _formula in _FORMULAS.items():
    register_op(_op_type)(_formula)


@register_op("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@register_op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if abs(alpha - 1 / 6) < 1e-7 and beta == 0.5:
        return F.hardsigmoid(x)
    return F.hardtanh(alpha * x + beta, 0.0, 1.0)


@register_op("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    per_channel = x.ndim > 1 and slope.ndim >= x.ndim - 1 and slope.shape[1 - x.ndim] == slope.numel()
    if x.is_floating_point() and (per_channel or slope.numel() == 1):
        return F.prelu(x, slope.reshape(-1).to(x.device, x.dtype))
    return torch.where(x < 0, x * slope, x)


@register_op("Clip")
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    lowest, highest = (None if bound is None else number_or_tensor(bound) for bound in (low, high))
    if isinstance(lowest, float) and isinstance(highest, float) and lowest < highest and x.element_size() >= 4:
        return F.hardtanh(x, lowest, highest)  # its backward pass is one kernel, where clamp's is four
    if lowest is not None:
        x = x.clamp(min=_within_type(lowest, x))
    return x if highest is None else x.clamp(max=_within_type(highest, x))


def _within_type(bound: Any, x: Tensor) -> Any:
    """torch refuses a bound that overflows the tensor's type, as the largest float32 does in half precision."""
    if isinstance(bound, Tensor):
        return bound.to(x.device)
    if x.is_floating_point() and abs(bound) > torch.finfo(x.dtype).max:
        return bound * float("inf")
    return bound


@register_op("Pow")
def power(x: Tensor, exponent: Tensor) -> Tensor:
    value = number_or_tensor(exponent) if exponent.ndim <= x.ndim and x.is_floating_point() else exponent
    return torch.pow(x, value.to(x.device) if isinstance(value, Tensor) else value).to(x.dtype)


@register_op("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@register_op("Hardmax")
def hardmax(x: Tensor, *, axis: int = -1) -> Tensor:
    return torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


@register_op("Cast")
def cast(x: Tensor, *, to: ElementType, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`saturate` and `round_mode` concern only 8-bit floats, which `to` cannot be."""
    if to not in INTEGER_RANGES:
        return x.to(DTYPES[to])
    low, high = INTEGER_RANGES[to]
    if high == torch.iinfo(DTYPES[to]).max:
        return x.to(DTYPES[to])
    if x.is_floating_point():  # out of range is undefined, and ONNX's reference gives 0
        return torch.where((x.trunc() >= low) & (x.trunc() <= high), x, 0).to(DTYPES[to])
    return ((x.long() - low) % (high - low + 1) + low).to(DTYPES[to])  # wrap, as the narrow type would


@register_op("CastLike")
def cast_like(
    x: Tensor, like: Tensor, *, to: ElementType | None = None, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    """`to` is filled in from the graph where `like` is an integer that a wider torch type holds."""
    return x.to(like.dtype) if to is None else cast(x, to=to)


@register_op("Dropout")
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, seed: int = 0, output_count: int
) -> Tensor | tuple[Tensor, Tensor]:
    """The graph says whether to drop, not the module's mode. Here and below, torch's generator replaces `seed`."""
    if training is None or not training.item():
        return x if output_count == 1 else (x, torch.ones_like(x, dtype=torch.bool))
    rate = 0.5 if ratio is None else float(ratio)
    kept = torch.rand_like(x) >= rate
    return x * kept / (1 - rate), kept


@register_op("RandomNormalLike")
def normal_like(
    x: Tensor, *, dtype: FloatType | None = None, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Tensor:
    return torch.empty_like(x, dtype=DTYPES[dtype] if dtype else None).normal_(mean, scale)


@register_op("RandomUniformLike")
def uniform_like(
    x: Tensor, *, dtype: FloatType | None = None, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Tensor:
    return torch.empty_like(x, dtype=DTYPES[dtype] if dtype else None).uniform_(low, high)


@register_op("RandomNormal")
def normal(
    *, shape: list[int], dtype: FloatType = 1, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Tensor:
    return torch.empty(shape, dtype=DTYPES[dtype]).normal_(mean, scale)


@register_op("RandomUniform")
def uniform(
    *, shape: list[int], dtype: FloatType = 1, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Tensor:
    return torch.empty(shape, dtype=DTYPES[dtype]).uniform_(low, high)


@register_op("CumSum")
def cumulative_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    (dim,) = ints(axis)
    sums = (x.flip(dim) if reverse else x).cumsum(dim).to(x.dtype)
    if exclusive and x.shape[dim]:
        sums = torch.cat([torch.zeros_like(sums.narrow(dim, 0, 1)), sums.narrow(dim, 0, x.shape[dim] - 1)], dim)
    return sums.flip(dim) if reverse else sums

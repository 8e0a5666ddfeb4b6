"""Normalization layers."""

from __future__ import annotations

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import FloatType, at_least_float32
from qcompiler.interpreter.ops.registry import register_op


def _fitting(x: Tensor, *operands: Tensor) -> list[Tensor]:
    """torch's kernels take operands of the input's type, or all in float32 beside a half-precision input."""
    if all(operand.dtype is x.dtype for operand in operands):
        return list(operands)
    return [operand.to(torch.promote_types(x.dtype, torch.float32)) for operand in operands]


@register_op("BatchNormalization")
def batch_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: Literal[0] = 0,
) -> Tensor:
    """Always with the stored statistics, as the deployed model will run."""
    gain, bias, mean, variance = _fitting(x, gain, bias, mean, variance)
    if mean.requires_grad or variance.requires_grad:  # the kernel has no gradient for its statistics
        shape = [-1] + [1] * (x.ndim - 2)
        return (x - mean.view(shape)) * (gain * (variance + epsilon).rsqrt()).view(shape) + bias.view(shape)
    return torch.batch_norm(x, gain, bias, mean, variance, False, 0.0, epsilon, torch.backends.cudnn.enabled)


@register_op("InstanceNormalization")
def instance_norm(x: Tensor, gain: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return group_norm(x, gain, bias, num_groups=x.shape[1], epsilon=epsilon)


@register_op("GroupNormalization")
def group_norm(
    x: Tensor, gain: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: FloatType = 1
) -> Tensor:
    if len(gain) != x.shape[1]:  # one for each group, before opset 21
        gain, bias = (operand.repeat_interleave(x.shape[1] // num_groups) for operand in (gain, bias))
    gain, bias = _fitting(x, gain, bias)
    return torch.group_norm(x.contiguous(), num_groups, gain, bias, epsilon)


@register_op("LayerNormalization")
def layer_norm(
    x: Tensor,
    gain: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: FloatType = 1,
    output_count: int,
) -> Tensor | tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if gain.shape == shape and (bias is None or bias.shape == shape):
        y = F.layer_norm(x, shape, gain, bias, epsilon)
    else:
        y = F.layer_norm(x, shape, eps=epsilon) * gain + (0 if bias is None else bias)
    if output_count == 1:
        return y
    variance, mean = torch.var_mean(x.float(), list(range(-len(shape), 0)), correction=0, keepdim=True)
    return y, mean, (variance + epsilon).rsqrt()


@register_op("RMSNormalization")
def rms_norm(x: Tensor, gain: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: FloatType = 1) -> Tensor:
    return F.rms_norm(x, list(x.shape[axis:]), eps=epsilon) * gain


@register_op("LpNormalization")
def lp_norm(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, p, axis, keepdim=True)
    return x / norm.masked_fill(norm == 0, 1)


@register_op("MeanVarianceNormalization")
def mean_variance_norm(x: Tensor, *, axes: list[int] | None = None, epsilon: float = 1e-9) -> Tensor:
    dims = [0, 2, 3] if axes is None else axes or list(range(x.ndim))
    deviation, mean = torch.std_mean(at_least_float32(x), dims, correction=0, keepdim=True)
    return ((x - mean) / (deviation + epsilon)).to(x.dtype)


@register_op("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    """Not torch's own, which centres a window of even size on the other side."""
    squares = F.pad(at_least_float32(x).square().movedim(1, -1), ((size - 1) // 2, size // 2))
    return (x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)).pow(beta)).to(x.dtype)

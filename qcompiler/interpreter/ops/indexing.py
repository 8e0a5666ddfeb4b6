"""Operators that gather, scatter, sort or select by index."""

from __future__ import annotations

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.registry import register_op

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    """Negative indices count from the end. One that is out of range stays so, and torch refuses it."""
    indices = indices.long()
    return torch.where(indices < 0, indices + size, indices)


@register_op("Gather")
def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    axis %= x.ndim
    if indices.ndim == 0 and indices.is_cpu:
        return x.select(axis, int(indices))
    indices = _from_start(indices.to(x.device), x.shape[axis])
    if axis == 0 and x.ndim == 2 and x.is_floating_point():
        return F.embedding(indices, x)
    return x.index_select(axis, indices.reshape(-1)).reshape(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])


@register_op("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return x.gather(axis, _from_start(indices, x.shape[axis]))


@register_op("GatherND")
def gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(size, device=x.device).reshape([size] + [1] * (indices.ndim - axis - 2))
        for axis, size in enumerate(x.shape[:batch_dims])
    ]
    return x[(*batches, *indices.long().unbind(-1))]


@register_op("ScatterElements")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    indices, updates = _from_start(indices, x.shape[axis]), updates.to(x.dtype)
    if reduction == "none":
        return x.scatter(axis, indices, updates)
    return x.scatter_reduce(axis, indices, updates, _REDUCTIONS[reduction])


@register_op("ScatterND")
def scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    depth = indices.shape[-1]
    rows = indices.new_zeros(indices.shape[:-1])
    for axis in range(depth):
        rows = rows * x.shape[axis] + _from_start(indices[..., axis], x.shape[axis])
    table = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    updates = updates.reshape(rows.numel(), table.shape[1])
    return scatter_elements(table, rows.reshape(-1, 1).expand_as(updates), updates, reduction=reduction).reshape_as(x)


@register_op("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return x.nonzero().T


@register_op("Compress")
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return (x.reshape(-1) if axis is None else x).index_select(axis or 0, condition.nonzero()[:, 0])


@register_op("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    size = int(depth)
    hot = _from_start(indices, size).unsqueeze(-1) == torch.arange(size, device=indices.device)
    return torch.where(hot.movedim(-1, axis), values[1], values[0])


@register_op("TopK")
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    """ONNX gives ties to the lower index, which `torch.topk` does not. A sorted result serves `sorted=0` too."""
    indices = x.argsort(dim=axis, descending=bool(largest), stable=True).narrow(axis, 0, int(k))
    return x.gather(axis, indices), indices


@register_op("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    x = x.movedim((time_axis, batch_axis), (0, 1))
    times = torch.arange(len(x), device=x.device)[:, None]
    sources = torch.where(times < lengths, lengths - 1 - times, times)
    return x[sources, torch.arange(x.shape[1], device=x.device)].movedim((0, 1), (time_axis, batch_axis))

"""Reductions over axes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import at_least_float32, ints
from qcompiler.interpreter.ops.registry import register_op

Reducer = Callable[[Tensor, list[int]], Tensor]


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _product(x: Tensor, dims: list[int]) -> Tensor:
    for dim in dims:
        x = x.prod(dim, keepdim=True)
    return x


def _extreme(largest: bool) -> Reducer:
    def reducer(x: Tensor, dims: list[int]) -> Tensor:
        if x.numel():
            return x.amax(dims, keepdim=True) if largest else x.amin(dims, keepdim=True)
        low, high = _bounds(x)
        return torch.full_like(x.sum(dims, keepdim=True), low if largest else high, dtype=x.dtype)

    return reducer


def _bounds(x: Tensor) -> tuple[float, float]:
    if x.is_floating_point():
        return -torch.inf, torch.inf
    return (False, True) if x.dtype is torch.bool else (torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)


_REDUCERS: dict[str, Reducer] = {
    "ReduceL1": lambda x, dims: x.abs().sum(dims, keepdim=True),
    "ReduceL2": lambda x, dims: torch.linalg.vector_norm(_real(x), 2, dims, keepdim=True),
    "ReduceLogSum": lambda x, dims: x.sum(dims, keepdim=True).log(),
    "ReduceLogSumExp": lambda x, dims: at_least_float32(x).logsumexp(dims, keepdim=True).to(x.dtype),
    "ReduceMax": _extreme(largest=True),
    "ReduceMean": lambda x, dims: _real(x).mean(dims, keepdim=True),
    "ReduceMin": _extreme(largest=False),
    "ReduceProd": _product,
    "ReduceSum": lambda x, dims: x.sum(dims, keepdim=True),
    "ReduceSumSquare": lambda x, dims: x.square().sum(dims, keepdim=True),
}


def _reduction(reducer: Reducer) -> Callable[..., Tensor]:
    def op(
        x: Tensor,
        operand: Tensor | None = None,
        *,
        axes: list[int] | None = None,  # an attribute before opset 18, and an operand since
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        dims = axes or ints(operand)
        if x.ndim == 0 or (noop_with_empty_axes and not dims):
            return reducer(x.unsqueeze(0), [0])[0].to(x.dtype)
        dims = dims or list(range(x.ndim))
        result = reducer(x, dims)
        result = result if x.is_floating_point() else result.to(x.dtype)
        return result if keepdims else result.squeeze(dims)

    return op


def _position(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def op(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, keepdim=bool(keepdims))
        return find(x, axis, keepdim=bool(keepdims))

    return op


for _op_type, _reducer in _REDUCERS.items():
    register_op(_op_type)(_reduction(_reducer))
register_op("ArgMax")(_position(torch.argmax))
register_op("ArgMin")(_position(torch.argmin))

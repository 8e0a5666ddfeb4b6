"""Quantizing and dequantizing in one differentiable step, with the integers of `Quantizer.quantize`.

Rounding passes the gradient straight through, and clipping stops it. With y = scale × n, the scale's gradient is
n − x / scale inside the range and n outside it (LSQ, Esser et al., 2020). Summed, that is (g·y − gx·x) / scale, where
gx is the input's gradient: two dot products, and no tensor to keep but x and y, which their other users keep anyway.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import at_least_float32


class Grid(NamedTuple):
    low: int
    high: int
    table: Tensor | None = None  # sorted; the only integers in use
    clipping_only: bool = False  # the scale's gradient leaves out the rounding error


def fake_quantize(x: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Grid) -> Tensor:
    """`x` on the grid. The parameters broadcast against it, and the zero point holds whole numbers."""
    wide = at_least_float32(x)
    zero_point = None if zero_point is None else zero_point.to(wide.dtype)
    y: Tensor = _FakeQuantize.apply(wide, scale.to(wide.dtype), zero_point, grid)  # type: ignore[no-untyped-call]
    return y.to(x.dtype)


def round_through(x: Tensor) -> Tensor:
    """Exactly `x.round()`, with the gradient of `x`."""
    rounded: Tensor = _RoundThrough.apply(x)  # type: ignore[no-untyped-call]
    return rounded


class _RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


class _FakeQuantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, zero_point: Tensor | None, grid: Grid) -> Tensor:
        steps = (x / scale).round_()
        if zero_point is None and grid.table is None:
            steps.clamp_(grid.low, grid.high)
        elif _is_scalar(scale) and grid.table is None:
            steps.clamp_(grid.low - _number(zero_point), grid.high - _number(zero_point))
        else:
            offset = 0 if zero_point is None else zero_point
            steps.add_(offset).clamp_(grid.low, grid.high)
            if grid.table is not None:
                table = grid.table.to(steps.dtype)
                steps = table[torch.bucketize(steps.contiguous(), (table[1:] + table[:-1]) / 2)]
            steps.sub_(offset)
        y = steps.mul_(scale)
        ctx.save_for_backward(x, y if ctx.needs_input_grad[1] else None, scale, zero_point)
        ctx.grid = grid
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        (g,), (x, y, scale, zero_point), grid = gradients, ctx.saved_tensors, ctx.grid
        low, high = grid.low - 0.5, grid.high + 0.5
        if _is_scalar(scale):
            ends = [(end - _number(zero_point)) * _number(scale) for end in (low, high)]
            gx = torch.ops.aten.hardtanh_backward(g, x, *ends)
        else:
            steps = x / scale if zero_point is None else torch.addcdiv(zero_point, x, scale)
            gx = torch.ops.aten.hardtanh_backward(g, steps, low, high)
        g_scale = g_zero = None
        if ctx.needs_input_grad[1]:
            difference = _difference(g, y, gx, y if grid.clipping_only else x, scale.shape)
            g_scale = (difference / scale).nan_to_num(0, 0, 0)  # an attention mask gives 0 × inf
        if ctx.needs_input_grad[2]:
            g_zero = (gx.sum_to_size(scale.shape) - g.sum_to_size(scale.shape)) * scale
        return gx, g_scale, g_zero, None


def _is_scalar(parameter: Tensor) -> bool:
    """Kernels that take Python numbers are the fastest, but reading one from a GPU would wait for it."""
    return parameter.ndim == 0 and parameter.is_cpu


def _number(parameter: Tensor | None) -> float:
    return 0.0 if parameter is None else float(parameter.detach())


def _difference(a: Tensor, b: Tensor, c: Tensor, d: Tensor, shape: torch.Size) -> Tensor:
    """a × b − c × d, summed to `shape`."""
    if not shape:
        order = sorted(range(a.ndim), key=a.stride, reverse=True)
        views = [each.permute(order) for each in (a, b, c, d)]
        if all(view.is_contiguous() for view in views):
            a, b, c, d = (view.view(-1) for view in views)
            return a.dot(b) - c.dot(d)
    return (a * b).sub_(c * d).sum_to_size(shape)  # not fused: equal products must cancel, or Adam amplifies the rest

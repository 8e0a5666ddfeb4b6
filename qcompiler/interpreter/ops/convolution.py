"""Operators that slide a window: convolutions and pools."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.registry import register_op
from qcompiler.interpreter.ops.shapes import pad_last_axes

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
Ints = list[int] | None

_CONV: dict[int, Callable[..., Tensor]] = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_TRANSPOSED: dict[int, Callable[..., Tensor]] = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}
_MAX_POOL: dict[int, Callable[..., Any]] = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}
_AVERAGE_POOL: dict[int, Callable[..., Tensor]] = {3: F.avg_pool1d, 4: F.avg_pool2d, 5: F.avg_pool3d}


class Window(NamedTuple):
    """A window's geometry on one input, with `auto_pad` resolved."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    begins: list[int]
    ends: list[int]

    @classmethod
    def on(cls, x: Tensor, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> Window:
        rank = len(kernel)
        pads = pads if pads and auto_pad == "NOTSET" else [0] * 2 * rank
        window = cls(list(kernel), strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:])
        if not auto_pad.startswith("SAME"):
            return window
        axes = zip(x.shape[2:], window.strides, window.spans, strict=True)
        return window.padded([max((-(-n // s) - 1) * s + span - n, 0) for n, s, span in axes], auto_pad)

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(self.kernel, self.dilations, strict=True)]

    @property
    def suits_torch_pools(self) -> bool:
        return self.begins == self.ends and all(2 * p <= k for p, k in zip(self.begins, self.kernel, strict=True))

    def padded(self, totals: list[int], auto_pad: str) -> Window:
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        begins, ends = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        return self._replace(begins=begins, ends=ends)

    def overhang(self, x: Tensor, ceil_mode: int) -> list[int]:
        """How far the last window reaches beyond the padding. It must start before the padding at the end."""
        amounts = []
        for n, stride, span, begin, end in zip(
            x.shape[2:], self.strides, self.spans, self.begins, self.ends, strict=True
        ):
            extra = -(n + begin + end - span) % stride if ceil_mode else 0
            amounts.append(extra if end + extra < span else 0)
        return amounts


@register_op("Conv")
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = Window.on(x, kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    only_scales = weight.numel() == group and not any((*window.begins, *window.ends)) and set(window.strides) == {1}
    if only_scales and not torch.onnx.is_in_onnx_export():  # on a few samples, torch would convolve channel by channel
        shape = (-1, *weight.shape[2:])
        return (
            x * weight.reshape(shape) if bias is None else torch.addcmul(bias.reshape(shape), x, weight.reshape(shape))
        )
    if window.begins == window.ends:
        return _CONV[weight.ndim](x, weight, bias, window.strides, window.begins, window.dilations, group)
    x = pad_last_axes(x, window.begins, window.ends)
    return _CONV[weight.ndim](x, weight, bias, window.strides, 0, window.dilations, group)


@register_op("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    rank, kernel = weight.ndim - 2, _TRANSPOSED[weight.ndim]
    window = Window.on(x, kernel_shape or weight.shape[2:], strides, dilations, pads, auto_pad)
    extras = output_padding or [0] * rank
    if output_shape or auto_pad.startswith("SAME"):
        axes = list(zip(x.shape[2:], window.strides, window.spans, extras, strict=True))
        full = [(n - 1) * stride + span + extra for n, stride, span, extra in axes]
        wanted = output_shape[-rank:] if output_shape else [n * stride for n, stride, _, _ in axes]
        window = window.padded([max(has - wants, 0) for has, wants in zip(full, wanted, strict=True)], auto_pad)
        if output_shape:
            extras = [extra + max(wants - has, 0) for extra, has, wants in zip(extras, full, wanted, strict=True)]
    if window.begins == window.ends and all(e < s for e, s in zip(extras, window.strides, strict=True)):
        return kernel(x, weight, bias, window.strides, window.begins, extras, group, window.dilations)
    y = kernel(x, weight, None, window.strides, 0, 0, group, window.dilations)
    y = pad_last_axes(y, [-n for n in window.begins], [e - n for e, n in zip(extras, window.ends, strict=True)])
    return y if bias is None else y + bias.reshape([-1] + [1] * rank).to(y.dtype)


@register_op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    output_count: int,
) -> Tensor | tuple[Tensor, Tensor]:
    window, pool = Window.on(x, kernel_shape, strides, dilations, pads, auto_pad), _MAX_POOL[x.ndim]
    if output_count == 1 and window.suits_torch_pools and x.is_floating_point():
        pooled: Tensor = pool(x, window.kernel, window.strides, window.begins, window.dilations, bool(ceil_mode))
        return pooled
    ends = [end + extra for end, extra in zip(window.ends, window.overhang(x, ceil_mode), strict=True)]
    padded = pad_last_axes(x if x.is_floating_point() else x.float(), window.begins, ends, -math.inf)
    found: tuple[Tensor, Tensor] = pool(padded, window.kernel, window.strides, 0, window.dilations, return_indices=True)
    y, places = found
    if output_count == 1:
        return y.to(x.dtype)
    numbers = torch.arange(x.numel(), device=x.device)
    if storage_order:
        numbers = numbers.view(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *range(x.ndim - 1, 1, -1))
    numbers = pad_last_axes(numbers.reshape(x.shape), window.begins, ends)
    return y.to(x.dtype), numbers.flatten(2).gather(2, places.flatten(2)).view_as(places)


def _window_sums(padded: Tensor, window: Window) -> Tensor:
    channels = padded.shape[1]
    ones = padded.new_ones(channels, 1, *window.kernel)
    return _CONV[padded.ndim](padded, ones, None, window.strides, 0, window.dilations, channels)


@register_op("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = Window.on(x, kernel_shape, strides, dilations, pads, auto_pad)
    if window.suits_torch_pools and max(window.dilations) == 1 and x.ndim < 5:  # avg_pool3d refuses small inputs
        options = bool(ceil_mode), bool(count_include_pad)
        return _AVERAGE_POOL[x.ndim](x, window.kernel, window.strides, window.begins, *options)
    counted = pad_last_axes(x.new_ones(1, 1, *x.shape[2:]), window.begins, window.ends, count_include_pad)
    overhang = [0] * len(kernel_shape), window.overhang(x, ceil_mode)
    sums = _window_sums(pad_last_axes(pad_last_axes(x, window.begins, window.ends), *overhang), window)
    return sums / _window_sums(pad_last_axes(counted, *overhang), window).clamp(min=1)


@register_op("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Tensor:
    window = Window.on(x, kernel_shape, strides, dilations, pads, auto_pad)
    ends = [end + extra for end, extra in zip(window.ends, window.overhang(x, ceil_mode), strict=True)]
    sums = _window_sums(pad_last_axes(x.abs().pow(p), window.begins, ends), window)
    return sums.masked_fill(sums == 0, 1).pow(1 / p).masked_fill(sums == 0, 0)  # the root has no slope at 0


@register_op("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, p, list(range(2, x.ndim)), keepdim=True)
    return norms


_GLOBAL_POOLS: dict[str, Callable[..., Tensor]] = {
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True) if x.ndim > 2 else x,
}
for _op_type, _pool in _GLOBAL_POOLS.items():
    register_op(_op_type)(_pool)

"""Operators that read, make or rearrange shapes."""

from __future__ import annotations

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import DTYPES, ElementType, ints
from qcompiler.interpreter.ops.registry import register_op


@register_op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu")


@register_op("Size")
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device="cpu")


@register_op("Reshape")
def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


@register_op("Flatten")
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@register_op("Squeeze")
def squeeze(x: Tensor, axes: Tensor | None = None) -> Tensor:
    dims = ints(axes)
    return x.squeeze(dims) if dims else x.squeeze()


@register_op("Unsqueeze")
def unsqueeze(x: Tensor, axes: Tensor) -> Tensor:
    rank = x.ndim + axes.numel()
    for axis in sorted(axis % rank for axis in ints(axes)):
        x = x.unsqueeze(axis)
    return x


@register_op("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.permute(perm or list(reversed(range(x.ndim))))


@register_op("Expand")
def expand(x: Tensor, shape: Tensor) -> Tensor:
    sizes = ints(shape)
    x = x.reshape([1] * (len(sizes) - x.ndim) + list(x.shape))
    sizes = [1] * (x.ndim - len(sizes)) + sizes
    return x.expand([own if size == 1 else size for own, size in zip(x.shape, sizes, strict=True)])


@register_op("Tile")
def tile(x: Tensor, repeats: Tensor) -> Tensor:
    return x.repeat(ints(repeats))


@register_op("Concat")
def concat(*parts: Tensor, axis: int) -> Tensor:
    return torch.cat([part for part in parts if part.numel()] or parts, axis)


@register_op("Split")
def split(
    x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, num_outputs: int = 0, output_count: int
) -> tuple[Tensor, ...]:
    count, length = num_outputs or output_count, x.shape[axis]
    step = -(-length // count)
    return x.split_with_sizes(ints(sizes) or [max(0, min(step, length - i * step)) for i in range(count)], axis)


@register_op("Slice")
def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    count = starts.numel()
    for start, end, axis, step in zip(
        ints(starts), ints(ends), ints(axes) or range(count), ints(steps) or [1] * count, strict=True
    ):
        size = x.shape[axis]
        start, end = (index + size if index < 0 else index for index in (start, end))
        if step < 0:
            x, start, end = x.flip(axis), size - 1 - max(start, 0), size - 1 - end
        start, end = (min(max(index, 0), size) for index in (start, end))
        x = x[(slice(None),) * (axis % x.ndim) + (slice(start, end, min(abs(step), size + 1)),)]
    return x


@register_op("Pad")
def pad(
    x: Tensor,
    pads: Tensor,
    value: Tensor | None = None,
    axes: Tensor | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    amounts, begins, ends = ints(pads), [0] * x.ndim, [0] * x.ndim
    for index, axis in enumerate(ints(axes) or range(x.ndim)):
        begins[axis], ends[axis] = amounts[index], amounts[index + len(amounts) // 2]
    crops = [min(n, 0) for n in begins], [min(n, 0) for n in ends]
    if mode == "constant":
        fill = value.item() if value is not None and value.numel() else 0
        return pad_last_axes(pad_last_axes(x, [max(n, 0) for n in begins], [max(n, 0) for n in ends], fill), *crops)
    x = pad_last_axes(x, *crops)
    for axis, (begin, end) in enumerate(zip(begins, ends, strict=True)):
        if begin > 0 or end > 0:
            positions = torch.arange(-max(begin, 0), x.shape[axis] + max(end, 0), device=x.device)
            x = x.index_select(axis, _fold(positions, x.shape[axis], mode))
    return x


def _fold(positions: Tensor, size: int, mode: str) -> Tensor:
    """Where each position, inside the axis or beyond it, reads from."""
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    if mode == "wrap":
        return positions % size
    return size - 1 - (positions % (2 * size - 2) - size + 1).abs()


def pad_last_axes(x: Tensor, begins: list[int], ends: list[int], value: float = 0) -> Tensor:
    if not any(begins) and not any(ends):
        return x
    return F.pad(x, [n for pair in zip(begins[::-1], ends[::-1], strict=True) for n in pair], value=value)


@register_op("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Tensor | None = None) -> Tensor:
    if value is None:
        return torch.zeros(ints(shape), dtype=torch.float32)
    return torch.full(ints(shape), value.item(), dtype=value.dtype)


@register_op("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: Literal[1] = 1) -> Tensor:
    first, last, step = start.item(), limit.item(), delta.item()
    count = max(math.ceil((last - first) / step), 0)
    steps = torch.arange(count, dtype=torch.float64 if start.is_floating_point() else torch.int64)
    return (first + step * steps).to(start.dtype)


@register_op("EyeLike")
def eye_like(x: Tensor, *, dtype: ElementType | None = None, k: int = 0) -> Tensor:
    return torch.ones_like(x, dtype=DTYPES[dtype] if dtype else None).triu(k).tril(k)


@register_op("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else int(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)


@register_op("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    if mode == "DCR":
        x = torch.unflatten(x, 1, (blocksize**2, -1)).transpose(1, 2).flatten(1, 2)
    return F.pixel_shuffle(x, blocksize)


@register_op("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    x = F.pixel_unshuffle(x, blocksize)
    return torch.unflatten(x, 1, (-1, blocksize**2)).transpose(1, 2).flatten(1, 2) if mode == "DCR" else x

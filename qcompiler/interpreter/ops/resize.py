"""Resize and GridSample."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import ints
from qcompiler.interpreter.ops.registry import register_op

Coordinates = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"
]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]

_ROUND: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_LINEAR_MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


class Axis(NamedTuple):
    """How one axis is resized. `start` and `end` are the region of interest, as shares of the axis."""

    size: int
    new_size: int
    scale: float
    start: float = 0.0
    end: float = 1.0

    @property
    def unchanged(self) -> bool:
        return self == Axis(self.size, self.size, 1.0)


class Filter(NamedTuple):
    mode: str
    coordinates: str
    rounding: str
    cubic_coefficient: float
    antialias: int
    exclude_outside: int


@register_op("Resize")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: Coordinates = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    how = Filter(mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, antialias, exclude_outside)
    dims = axes or list(range(x.ndim))
    chosen = _axes([x.shape[dim] for dim in dims], scales, sizes, keep_aspect_ratio_policy)
    region = roi.tolist() if roi is not None and roi.numel() and how.coordinates == "tf_crop_and_resize" else None
    plan = [Axis(size, size, 1.0) for size in x.shape]
    for index, (dim, axis) in enumerate(zip(dims, chosen, strict=True)):
        plan[dim] = axis._replace(start=region[index], end=region[index + len(dims)]) if region else axis
    if x.is_floating_point() and (options := _torch_options(plan, how)):
        y: Tensor = F.interpolate(x, [axis.new_size for axis in plan[2:]], **options)
        return y
    y = x if x.is_floating_point() or mode == "nearest" else x.double()
    for dim, axis in enumerate(plan):
        if not axis.unchanged:
            y = _resample(y, dim, axis, how, extrapolation_value)
    if y.is_floating_point() and not x.is_floating_point():
        y = y.round().clamp(torch.iinfo(x.dtype).min, torch.iinfo(x.dtype).max)
    return y.to(x.dtype)


def _axes(old: list[int], scales: Tensor | None, sizes: Tensor | None, policy: str) -> list[Axis]:
    if new := ints(sizes):
        ratios = [after / before for before, after in zip(old, new, strict=True)]
        if policy == "stretch":
            return [Axis(*axis) for axis in zip(old, new, ratios, strict=True)]
        ratio = min(ratios) if policy == "not_larger" else max(ratios)
        return [Axis(size, math.floor(size * ratio + 0.5), ratio) for size in old]
    if scales is None:
        raise ValueError("Resize needs scales or sizes")
    return [Axis(n, int(np.float32(n) * np.float32(s)), s) for n, s in zip(old, scales.tolist(), strict=True)]


def _torch_options(plan: list[Axis], how: Filter) -> dict[str, Any] | None:
    """The options with which torch's kernel gives the same result, if it can."""
    if len(plan) not in _LINEAR_MODES or how.antialias or not (plan[0].unchanged and plan[1].unchanged):
        return None
    if any(axis.new_size < 2 or not math.isclose(axis.size * axis.scale, axis.new_size) for axis in plan[2:]):
        return None
    if (how.mode, how.coordinates, how.rounding) == ("nearest", "asymmetric", "floor"):
        return {"mode": "nearest"} if all(axis.scale in (1, 2, 4, 8, 16) for axis in plan) else None
    if how.mode == "linear" and how.coordinates not in ("asymmetric", "tf_crop_and_resize"):
        return {"mode": _LINEAR_MODES[len(plan)], "align_corners": how.coordinates == "align_corners"}
    return None


def _resample(x: Tensor, dim: int, axis: Axis, how: Filter, outside_value: float) -> Tensor:
    indices, weights, outside = (torch.from_numpy(array).to(x.device) for array in _taps(axis, how))
    shape = [-1] + [1] * (x.ndim - 1 - dim)
    y = x.index_select(dim, indices[0])
    if how.mode != "nearest":
        weights = weights.to(x.dtype)
        y = y * weights[0].view(shape)
        for index, weight in zip(indices[1:], weights[1:], strict=True):
            y = torch.addcmul(y, x.index_select(dim, index), weight.view(shape))
    return y.masked_fill(outside.view(shape), outside_value) if how.coordinates == "tf_crop_and_resize" else y


@lru_cache(maxsize=256)
def _taps(axis: Axis, how: Filter) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """For each tap and output position, the input index and its weight; and the positions outside the input."""
    centres = _source_positions(axis, how.coordinates)
    outside = (centres < 0) | (centres > axis.size - 1)
    if how.mode == "nearest":
        indices = _ROUND[how.rounding](centres)[None]
        weights = np.ones_like(indices)
    else:
        shrink = min(axis.scale, 1.0) if how.antialias else 1.0
        reach = math.ceil((1 if how.mode == "linear" else 2) / shrink)
        indices = np.floor(centres) + np.arange(1 - reach, reach + 1)[:, None]
        distances = np.abs(indices - centres) * shrink
        weights = np.maximum(1 - distances, 0) if how.mode == "linear" else _cubic(distances, how.cubic_coefficient)
        if how.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < axis.size))
        totals = weights.sum(0)
        weights = weights / np.where(totals == 0, 1, totals)
    return indices.clip(0, axis.size - 1).astype(np.int64), weights, outside


def _cubic(d: NDArray[Any], a: float) -> NDArray[Any]:
    """Keys' kernel at distances `d`."""
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


def _source_positions(axis: Axis, coordinates: str) -> NDArray[Any]:
    """In float32, as runtimes compute them: the nearest pixel can turn on the last bit."""
    positions, scale = np.arange(axis.new_size, dtype=np.float32), np.float32(axis.scale)
    last, new_last = axis.size - 1, axis.new_size - 1
    if coordinates == "asymmetric":
        return positions / scale
    if coordinates == "tf_crop_and_resize":
        if not new_last:
            return positions + (axis.start + axis.end) * last / 2
        return axis.start * last + positions * (axis.end - axis.start) * last / new_last
    if coordinates == "align_corners" or (coordinates == "pytorch_half_pixel" and not new_last):
        return positions * last / max(new_last, 1)
    centres = (positions + 0.5) / scale - 0.5
    if coordinates == "half_pixel_symmetric":
        centres += axis.size / 2 * (1 - axis.new_size / (scale * axis.size))
    return centres


@register_op("GridSample")
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return F.grid_sample(x, grid.to(x.dtype), name, padding_mode, bool(align_corners))

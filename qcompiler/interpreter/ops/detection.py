"""The operators of detection heads."""

from __future__ import annotations

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.registry import register_op


@register_op("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    max_overlap: Tensor | None = None,
    min_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    first, second = boxes.detach().float().cpu().chunk(2, -1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    lows, highs, values = torch.minimum(first, second), torch.maximum(first, second), scores.detach().float().cpu()
    limit, overlap = 0 if most is None else int(most), 0.0 if max_overlap is None else float(max_overlap)
    eligible = values > (-math.inf if min_score is None else float(min_score))
    chosen = []
    for batch, label in eligible.any(-1).nonzero().tolist():
        order = values[batch, label].argsort(descending=True, stable=True)
        order = order[eligible[batch, label, order]]
        chosen += [[batch, label, box] for box in _suppress(lows[batch], highs[batch], order, limit, overlap)]
    return torch.tensor(chosen, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


def _suppress(lows: Tensor, highs: Tensor, order: Tensor, limit: int, max_overlap: float) -> list[int]:
    areas = (highs - lows).prod(-1)
    kept: list[int] = []
    while len(order) and len(kept) < limit:
        best, order = int(order[0]), order[1:]
        kept.append(best)
        sides = torch.minimum(highs[order], highs[best]) - torch.maximum(lows[order], lows[best])
        shared = sides.clamp(min=0).prod(-1)
        order = order[~(shared / (areas[order] + areas[best] - shared) > max_overlap)]
    return kept


@register_op("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    batches: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    centred = coordinate_transformation_mode == "half_pixel" if coordinate_transformation_mode else opset >= 16
    corners = (regions.detach().float() * spatial_scale - 0.5 * centred).tolist()
    least = -math.inf if centred else 1.0
    crops = [x.new_zeros(0, x.shape[1], output_height, output_width)]
    for (left, top, right, bottom), batch in zip(corners, batches.tolist(), strict=True):
        rows = _bin_weights(top, max(bottom - top, least), output_height, sampling_ratio, x.shape[2])
        columns = _bin_weights(left, max(right - left, least), output_width, sampling_ratio, x.shape[3])
        crops.append((rows.to(x) @ x[batch] @ columns.to(x).T)[None])
    return torch.cat(crops)


def _bin_weights(start: float, extent: float, bins: int, sampling_ratio: int, size: int) -> Tensor:
    """The weight of each pixel in each bin along one axis: the mean of its samples' linear weights."""
    samples = sampling_ratio or math.ceil(extent / bins)
    if samples <= 0:
        return torch.zeros(bins, size)
    points = (start + (torch.arange(bins * samples) + 0.5) * extent / (bins * samples))[:, None]
    weights = F.relu(1 - (points.clamp(0, size - 1) - torch.arange(size)).abs()) * ((points >= -1) & (points <= size))
    return weights.view(bins, samples, size).mean(1)

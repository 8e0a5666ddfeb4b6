"""Attention and rotary position embeddings."""

from __future__ import annotations

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import DTYPES, FloatType
from qcompiler.interpreter.ops.registry import register_op


def _by_head(x: Tensor, heads: int) -> Tensor:
    return torch.unflatten(x, 2, (heads, -1)).transpose(1, 2) if x.ndim == 3 else x


@register_op("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int = 0,
    left_window_size: int = -1,
    q_num_heads: int = 0,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: FloatType | None = None,
    output_count: int,
) -> tuple[Tensor, ...]:
    q, key, value = _by_head(query, q_num_heads), _by_head(key, kv_num_heads), _by_head(value, kv_num_heads)
    offset: Tensor | int = 0 if lengths is None else lengths.view(-1, 1, 1, 1) - q.shape[2]
    if past_key is not None and past_value is not None:
        key, value, offset = torch.cat([past_key, key], 2), torch.cat([past_value, value], 2), past_key.shape[2]
    bias = _bias(q, key.shape[2], mask, lengths, offset, left_window_size, 0 if is_causal else right_window_size)
    repeats = q.shape[1] // key.shape[1]
    k, v = (x.repeat_interleave(repeats, 1) if repeats > 1 else x for x in (key, value))
    stages = []
    if output_count < 4 and not softcap:
        y = F.scaled_dot_product_attention(q, k, v.to(q.dtype), bias, scale=scale)
    else:
        scores = q @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
        capped = softcap * torch.tanh(scores / softcap) if softcap else scores
        biased = capped if bias is None else capped + bias
        blind = biased.isneginf().all(-1, keepdim=True)  # a query that may see no key gives zeros
        shares = biased.masked_fill(blind, 0).softmax(-1, DTYPES[softmax_precision] if softmax_precision else None)
        shares = shares.masked_fill(blind, 0).to(q.dtype)
        y, stages = shares @ v.to(q.dtype), [(scores, capped, biased, shares)[qk_matmul_output_mode]]
    return y.transpose(1, 2).flatten(2) if query.ndim == 3 else y, key, value, *stages


def _bias(
    q: Tensor, keys: int, mask: Tensor | None, lengths: Tensor | None, offset: Tensor | int, left: int, right: int
) -> Tensor | None:
    """What is added to the scores: the mask, and -inf for keys outside the window or beyond the length."""
    if mask is None and lengths is None and left < 0 and right < 0:
        return None
    bias = q.new_zeros(q.shape[2], keys)
    if mask is not None:
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype is torch.bool else mask
        bias = bias + F.pad(mask.to(q.dtype), (0, keys - mask.shape[-1]), value=-math.inf)
    positions = torch.arange(keys, device=q.device)
    ahead = positions - torch.arange(q.shape[2], device=q.device)[:, None] - offset
    if left >= 0:
        bias = torch.where(ahead < -left, -math.inf, bias)
    if right >= 0:
        bias = torch.where(ahead > right, -math.inf, bias)
    return bias if lengths is None else torch.where(positions >= lengths.view(-1, 1, 1, 1), -math.inf, bias)


@register_op("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    heads = _by_head(x, num_heads)
    size = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((table if positions is None else table[positions])[:, None, :, : size // 2] for table in (cos, sin))
    a, b = (heads[..., 0:size:2], heads[..., 1:size:2]) if interleaved else heads[..., :size].chunk(2, -1)
    turned = torch.stack([cos * a - sin * b, sin * a + cos * b], -1 if interleaved else -2).flatten(-2)
    y = torch.cat([turned, heads[..., size:]], -1)
    return y.transpose(1, 2).flatten(2) if x.ndim == 3 else y

"""Tracing a causal model with its cache as plain tensors, and checking the result along a short loop."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from transformers import DynamicCache

from qcompiler.errors import ModelError
from qcompiler.frontends import dynamo
from qcompiler.frontends.equivalence import Runner, difference
from qcompiler.frontends.naming import name_graph
from qcompiler.frontends.torch_module import borrowed

_TOKENS = ("input_ids", "attention_mask", "position_ids")
_BATCH, _NEW, _SEEN = 2, 5, 7  # apart, and over one, so that the tracer takes none for a constant


class _Flat(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(zip(tensors[3::2], tensors[4::2], strict=True)):
            cache.update(keys, values, layer)
        made = self.model(**dict(zip(_TOKENS, tensors, strict=False)), past_key_values=cache, use_cache=True)
        return made.logits, *(each for layer in made.past_key_values.layers for each in (layer.keys, layer.values))


def export(model: Any) -> onnx.ModelProto:
    name = type(model).__name__
    if model.config.is_encoder_decoder:
        raise ModelError(f"{name} has an encoder too. Export its parts to ONNX, and give each its own samples.")
    flat, ids = _Flat(model), torch.arange(_BATCH * (_SEEN + _NEW)).reshape(_BATCH, -1) % model.config.vocab_size
    with borrowed(model), _eager(model.eval()), torch.no_grad():
        try:
            wanted, cache = flat(*_step(ids, 0))[0].numpy(), flat(*_step(ids[:, :_SEEN], 0))[1:]
            axes = [(0, 1)] * len(_TOKENS) + [(0, 2)] * len(cache)
            proto = dynamo.translate(
                dynamo.capture(flat, [*_step(ids, _SEEN), *map(torch.clone, cache)], axes), "model"
            )
        except Exception as error:
            raise ModelError(
                f"torch cannot export {name} with a cache: {dynamo.reason(error)}. Export it with Optimum instead."
            ) from error
    parts = [f"{layer}.{kind}" for layer in range(len(cache) // 2) for kind in ("key", "value")]
    past, present = ([f"{stem}.{part}" for part in parts] for stem in ("past_key_values", "present"))
    name_graph(proto.graph, [*_TOKENS, *past], ["logits", *present])
    _name_axes(proto.graph)
    run, states, got = Runner(proto), [each[:, :, :0].numpy() for each in cache], []
    for start, end in ((0, _SEEN), (_SEEN, _SEEN + 1), (_SEEN + 1, _SEEN + _NEW)):
        given = [*(each.numpy() for each in _step(ids[:, :end], start)), *states]
        logits, *states = run(dict(zip([*_TOKENS, *past], given, strict=True))).values()
        got.append(logits)
    if how := difference(wanted, np.concatenate(got, 1)):
        raise ModelError(f"the export of {name} is wrong: 'logits' {how}. Export it with Optimum instead.")
    return proto


def _step(ids: torch.Tensor, seen: int) -> list[torch.Tensor]:
    positions = torch.arange(seen, ids.shape[1]).repeat(len(ids), 1)
    return [ids[:, seen:].clone(), torch.ones_like(ids), positions]


@contextmanager
def _eager(model: Any) -> Iterator[None]:
    """The other forms of attention choose their path by the sizes that they are traced at."""
    before = model.config._attn_implementation
    model.config._attn_implementation = "eager"
    try:
        yield
    finally:
        model.config._attn_implementation = before


def _name_axes(graph: onnx.GraphProto) -> None:
    del graph.value_info[:]
    lengths = {"attention_mask": "total_", "present": "total_", "past_key_values": "past_"}
    for value in (*graph.input, *graph.output):
        dims = value.type.tensor_type.shape.dim
        dims[0].dim_param = "batch_size"
        dims[1 + (len(dims) == 4)].dim_param = f"{lengths.get(value.name.partition('.')[0], '')}sequence_length"

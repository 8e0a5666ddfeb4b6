"""The interface of a language model that reads tokens and a cache, and gives the next token's logits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from qcompiler.data.spec import Array, InputSpec, fixed, shape_text
from qcompiler.errors import ModelError

TOKENS, MASK = "input_ids", "attention_mask"
_FILLED = (TOKENS, MASK, "position_ids", "cache_position", "token_type_ids", "use_cache_branch")
_PAST = re.compile(r"past(?:_key_values)?([._].+)")


@dataclass(frozen=True)
class Decoder:
    inputs: Mapping[str, InputSpec]
    logits: str
    states: Mapping[str, str]  # by output, the input that it becomes

    @classmethod
    def of(cls, specs: Sequence[InputSpec], outputs: Sequence[str], states: Mapping[str, str]) -> Decoder:
        """`states` add to those with the usual names. The error says what keeps the model from being one."""
        inputs = {spec.name: spec for spec in specs}
        usual = ((f"present{found[1]}", name) for name in inputs if (found := _PAST.fullmatch(name)))
        states = {output: name for output, name in usual if output in outputs and name not in states.values()} | {
            **states
        }
        tokens, results = inputs.get(TOKENS), [name for name in outputs if name not in states]
        if tokens is None or tokens.dtype.kind not in "iu" or len(tokens.shape or ()) != 2 or not results:
            raise ModelError(f"it has no input '{TOKENS}' of integers, with the shape (batch, tokens)")
        if any(fixed(size) not in sizes for size, sizes in zip(tokens.shape or (), ((None, 1), (None,)), strict=True)):
            raise ModelError(f"'{TOKENS}' has the fixed shape {shape_text(tokens.shape)}. Export it with free sizes")
        for name in (name for name in inputs if name not in (*_FILLED, *states.values())):
            raise ModelError(f"text gives no value for its input '{name}'. If that is a cache, name it in --state")
        decoder = cls(inputs, "logits" if "logits" in results else results[0], states)
        decoder.empty_cache()
        return decoder

    def empty_cache(self, batch: int = 1, tokens: int = 0) -> dict[str, Array]:
        """Of a state's free axes, the last counts tokens, and one before it is the batch."""
        cache = {}
        for spec in map(self.inputs.__getitem__, self.states.values()):
            sizes = [fixed(size) for size in spec.shape or ()]
            free = [axis for axis, size in enumerate(sizes) if size is None]
            if not sizes or len(free) > 2:
                raise ModelError(
                    f"its cache '{spec.name}' has {shape_text(spec.shape)}. Fix all sizes but the batch and the tokens"
                )
            grows = free[-1] if free and free[-1] else None
            shape = [size or (tokens if axis == grows else batch) for axis, size in enumerate(sizes)]
            cache[spec.name] = np.zeros(shape, spec.dtype)
        return cache

    def feeds(self, tokens: Array, seen: int = 0, cache: Mapping[str, Array] | None = None) -> dict[str, Array]:
        """For one run on `tokens`, which follow the `seen` ones that the `cache` holds."""
        rows, positions = np.atleast_2d(tokens), np.arange(seen, seen + tokens.shape[-1])
        values = rows, np.ones((len(rows), positions[-1] + 1)), 0 * rows + positions, positions, 0 * rows, [seen]
        filled = {
            name: np.asarray(each).astype(self.inputs[name].dtype)
            for name, each in zip(_FILLED, values, strict=True)
            if name in self.inputs
        }
        return filled | dict(self.empty_cache() if cache is None else cache)

    def probe(self) -> dict[str, Array]:
        """Feeds in which the batch, the tokens and the cache have sizes that are not mistaken for each other."""
        batch, seen = fixed((self.inputs[TOKENS].shape or [1])[0]) or 2, 6 * bool(self.states)
        return self.feeds(np.zeros((batch, 5), np.int64), seen, self.empty_cache(batch, seen))

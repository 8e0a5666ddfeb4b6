"""Holding a decoder to the float one, on its own cache. Of each token's logits, only a few numbers are kept."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.data import Dataset
from qcompiler.data.decoders import TOKENS, Decoder
from qcompiler.errors import VerificationError
from qcompiler.ir.model import Array
from qcompiler.measure.quality import Quality, Reference
from qcompiler.measure.readings import Reading
from qcompiler.measure.tally import Tally, half_width
from qcompiler.runtime.session import Runner

_COLUMNS = 512  # of the vocabulary, evenly spread, that stand for all in the SQNR
_MOST_LOSS = 100.0  # of a token; NaN counts as this
_CHANCE = 0.7  # a trained model's perplexity is far under this power of its vocabulary


def pieces(
    runner: Runner, decoder: Decoder, tokens: Array, ends: list[int]
) -> Iterator[tuple[Array, dict[str, Array]]]:
    """The logits of the tokens up to each of the `ends`, and the cache after them."""
    cache = decoder.empty_cache()
    for start, end in zip([0, *ends], ends, strict=False):
        made = dict(zip(runner.outputs, runner.run(decoder.feeds(tokens[start:end], start, cache)), strict=True))
        cache = {name: made[output] for output, name in decoder.states.items()}
        yield made[decoder.logits][0], cache


@dataclass
class _Digests:
    """Runs a window as users would: a prompt, more on top of it, and then single tokens."""

    runner: Runner
    decoder: Decoder
    vocabulary: int = 0

    def __post_init__(self) -> None:
        self.outputs = ["logits", "choices", "losses"]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        window, parts, done = feeds[TOKENS][0], [], 0
        last = len(window) - 1
        ends = [last // 2, last - 2, last - 1, last] if self.decoder.states else [last]
        for made, _ in pieces(self.runner, self.decoder, window, ends):
            logits, self.vocabulary = np.asarray(made, np.float32), made.shape[1]
            following, done = window[done + 1 : done + 1 + len(logits)], done + len(logits)
            with np.errstate(all="ignore"):
                shifted = logits - logits.max(1, keepdims=True)
                chosen = shifted[np.arange(len(logits)), following]
                losses = np.fmin(np.log(np.exp(shifted, out=shifted).sum(1)) - chosen, _MOST_LOSS)
            parts.append((logits[:, :: -(-self.vocabulary // _COLUMNS)].copy(), logits.argmax(1), losses))
        return [np.concatenate(each)[None] for each in zip(*parts, strict=True)]


class TextReference(Reference):
    """The samples are windows of tokens."""

    def __init__(self, session: Runner, data: Dataset, decoder: Decoder) -> None:
        self.decoder, self._interface = decoder, session.outputs
        super().__init__(digests := _Digests(session, decoder), data, 1)
        self.perplexity = math.exp(np.mean([losses for *_, losses in self.wanted]))
        self.is_guessing = self.perplexity > digests.vocabulary**_CHANCE

    def outputs_of(self, session: Runner) -> list[list[Array]]:
        if session.outputs != self._interface:
            raise VerificationError(f"the result has outputs {session.outputs}, and the float model {self._interface}.")
        return super().outputs_of(_Digests(session, self.decoder))

    def judge(self, got: list[list[Array]]) -> Quality:
        values, votes = Tally(Reading(self.decoder.logits)), Tally(Reading(self.decoder.logits, "integers"))
        for wanted, own in zip(self.wanted, got, strict=True):
            values.update(wanted[0], own[0], 1)
            votes.update(wanted[1], own[1], 1)
        (found, error), agreed = values.result(), votes.result()[0]
        gaps = np.array([own[2].mean() - wanted[2].mean() for wanted, own in zip(self.wanted, got, strict=True)])
        gap, interval = float(gaps.mean()), None
        if len(gaps) > 1:
            reach = half_width((gaps - gap) / len(gaps))
            interval = 100 * math.expm1(gap - reach), 100 * math.expm1(min(gap + reach, _MOST_LOSS))
        output = replace(found, kind="tokens", agreement=agreed.agreement, interval=agreed.interval, varied_db=None)
        output = replace(output, perplexity=self.perplexity * math.exp(gap), float_perplexity=self.perplexity)
        return Quality(self.samples, (replace(output, rise_interval=interval),), error)

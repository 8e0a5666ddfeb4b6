"""How close a model's outputs are to the float model's."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from qcompiler.data import Dataset
from qcompiler.errors import ConfigError, VerificationError
from qcompiler.ir.model import Array, Model
from qcompiler.measure.errors import BEST_DB, as_array, decibels
from qcompiler.measure.labels import Answers
from qcompiler.measure.readings import Reading, reading_of
from qcompiler.measure.tally import OutputQuality, Tally
from qcompiler.runtime.session import Mode, Runner, Session

_MOST_BYTES = 256 << 20  # of float outputs that are kept

Metric = Callable[[dict[str, Array], Array | None], float]


@dataclass(frozen=True)
class Quality:
    samples: int
    outputs: tuple[OutputQuality, ...]
    error: float  # noise over signal, summed over the groups of every output: independent causes add up in it
    score: float | None = None  # top-1 in percent, or the user's metric
    float_score: float | None = None
    label_fault: str | None = None  # why the labels cannot be right
    drop_reach: float = 0.0  # by how much the drop in top-1 may differ on other samples

    @property
    def worst_db(self) -> float | None:
        return min((o.worst_channels_db for o in self.outputs if o.worst_channels_db is not None), default=None)

    @property
    def level_db(self) -> float:
        """One figure for any model. Integer outputs that agree on 90% count as 20 dB, and on 99% as 40."""
        integer = (o.agreement for o in self.outputs if o.sqnr_db is None and o.agreement is not None)
        levels = [decibels((1 - agreement / 100) ** 2) for agreement in integer]
        return min([*levels, BEST_DB if self.worst_db is None else self.worst_db])

    @property
    def drop(self) -> float | None:
        return None if self.score is None or self.float_score is None else self.float_score - self.score


class Scorecard:
    """Takes in both models' outputs, a batch at a time. Labels are of the first output."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        self._tallies, self._answers, self._samples = list(map(Tally, readings)), Answers(readings[0]), 0

    def update(self, wanted: Sequence[Array], got: Sequence[Array], samples: int, labels: Array | None) -> None:
        for tally, want, have in zip(self._tallies, wanted, got, strict=True):
            tally.update(want, have, samples)
        self._answers.update(wanted[0], got[0], labels)
        self._samples += samples

    def result(self) -> Quality:
        outputs, errors = zip(*(tally.result() for tally in self._tallies), strict=True)
        answers = self._answers
        float_score, score = answers.scores()
        return Quality(self._samples, outputs, sum(errors), score, float_score, answers.fault(), answers.reach())


class Reference:
    """The float model's outputs on some samples, to hold other models against."""

    def __init__(self, session: Runner, data: Dataset, batch_size: int, metric: Metric | None = None) -> None:
        batch_size = 1 if data.states else batch_size
        self.data, self.batch_size, self.metric, self.names = data, batch_size, metric, session.outputs
        self.wanted: list[list[Array]] = []
        self._batches: list[tuple[int, Array | None]] = []  # the size and the labels of each
        self._last: tuple[object, list[list[Array]]] | None = None
        kept = 0
        for batch in data.batches(batch_size):
            self.wanted.append([as_array(output) for output in session.run(batch.feeds)])
            self._batches.append((batch.size, batch.labels))
            if (kept := kept + sum(output.nbytes for output in self.wanted[-1])) > _MOST_BYTES:
                break
        self.samples = sum(size for size, _ in self._batches)
        self.labels = _joined([each for _, each in self._batches if each is not None]) if data.has_labels else None
        columns = enumerate(zip(self.names, zip(*self.wanted, strict=True), strict=True))
        self.readings = [reading_of(name, list(own), None if at else self.labels) for at, (name, own) in columns]
        self._float_score = metric and self._scored(metric, self.wanted)

    def compare(self, session: Runner) -> Quality:
        return self.judge(self.outputs_of(session))

    def outputs_of(self, session: Runner) -> list[list[Array]]:
        """Along the steps of a sequence, the model is fed its own states, and not the float model's."""
        if session.outputs != self.names:
            raise VerificationError(f"the result has outputs {session.outputs}, and the float model {self.names}.")
        got: list[list[Array]] = []
        for _, batch, follows in zip(
            self.wanted, self.data.batches(self.batch_size), self.data.follows(), strict=False
        ):
            own = {name: got[-1][self.names.index(output)] for output, name in self.data.states.items() if follows}
            got.append([as_array(output) for output in session.run(batch.feeds | own)])
        return got

    def outputs_once(self, model: Model, mode: Mode, session: Session | None = None) -> list[list[Array]]:
        """Of a result. If the last one had the same nodes and constants, in whatever order, it is not run again."""
        graph = model.proto.graph
        parts = frozenset(hash(each.SerializeToString()) for each in (*graph.node, *graph.initializer))
        key = mode, parts, {name: zlib.crc32(np.ascontiguousarray(x).data) for name, x in model.weights.items()}
        if self._last is None or self._last[0] != key:
            self._last = key, self.outputs_of(session or Session(model, mode))
        return self._last[1]

    def judge(self, got: list[list[Array]]) -> Quality:
        for name, want, have in zip(self.names, self.wanted[0], got[0], strict=True):
            if want.dtype != have.dtype:
                raise VerificationError(f"output '{name}' has type {have.dtype}, not {want.dtype}.")
        card = Scorecard(self.readings)
        for wanted, batch, about in zip(self.wanted, got, self._batches, strict=True):
            card.update(wanted, batch, *about)
        quality = card.result()
        if shown := tuple(each for each in quality.outputs if each.name not in self.data.states):
            quality = replace(quality, outputs=shown)  # a state matters by what it does to the other outputs
        if self.metric is None:
            return quality
        scores: dict[str, Any] = {"score": self._scored(self.metric, got), "float_score": self._float_score}
        return replace(quality, **scores, label_fault=None, drop_reach=0.0)

    def _scored(self, metric: Metric, batches: list[list[Array]]) -> float:
        columns = zip(self.names, zip(*batches, strict=True), strict=True)
        if not math.isfinite(score := float(metric({name: _joined(list(own)) for name, own in columns}, self.labels))):
            raise ConfigError(f"the metric returned {score}. It must give a finite number, higher for better.")
        return score


def _joined(parts: list[Array]) -> Array:
    """Batches as one array, or as an array of batches where their shapes differ."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate([np.atleast_1d(part) for part in parts])
    return np.fromiter(parts, object, len(parts))

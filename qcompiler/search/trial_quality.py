"""How good a choice of widths is, on the samples that the result will be verified on."""

from __future__ import annotations

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.job.context import Context
from qcompiler.measure.distances import users_distance
from qcompiler.measure.floors import shortfall
from qcompiler.measure.quality import Quality, decibels
from qcompiler.runtime.session import Session
from qcompiler.search.choices import Choices, Pick
from qcompiler.search.trials import Trials

Outputs = list[list[Array]]  # by batch

_LEAST_ROWS = 16  # to tell an output's offset from its noise


class TrialQuality:
    def __init__(self, choices: Choices, context: Context, trials: Trials) -> None:
        self.choices, self.context, self.trials = choices, context, trials
        self.quick: dict[Pick, Quality] = {}

    def error(self, pick: Pick) -> float:
        """Of the quick trial. Where the layers will be refitted, less the part that refitting is sure to undo."""
        context, reference = self.context, self.context.reference
        context.progress(f"{context.log.stage}: measuring", len(self.quick), 0)
        got = self._outputs(pick, finished=False)
        self.quick[pick] = reference.judge(got)
        error = self._error(_aligned(reference.wanted, got) if self.trials.refits else got)
        mean = self.choices.ledger.count(self.choices.chosen(pick)).mean_weight_bits
        context.log.changed("trial", f"weights of {mean:.2f} bits on average gave {decibels(error):.2f} dB")
        return error

    def final_error(self, pick: Pick) -> float:
        """Of the model as it would be handed over."""
        return self._error(self._outputs(pick, finished=True))

    def holds(self, pick: Pick) -> bool:
        """Whether it meets the floor, finished or not: the better is handed over. Its `error` must be known."""
        config = self.context.config
        if shortfall(self.quick[pick], config) <= 0:
            return True
        finished = self.trials.refits and self.context.reference.judge(self._outputs(pick, finished=True))
        return bool(finished and shortfall(finished, config) <= 0)

    def _outputs(self, pick: Pick, finished: bool) -> Outputs:
        model = self.trials.model(self.choices.widths(pick), finished)
        return self.context.reference.outputs_of(Session(model, self.context.mode))

    def _error(self, got: Outputs) -> float:
        reference = self.context.reference
        if not callable(function := self.context.config.sensitivity.method):
            return reference.judge(got).error
        named = ([dict(zip(reference.names, each, strict=True)) for each in side] for side in (reference.wanted, got))
        return float(np.mean([users_distance(function, *pair) for pair in zip(*named, strict=True)]))


def _aligned(wanted: Outputs, got: Outputs) -> Outputs:
    """Each output with the one gain, and the offsets, that bring it nearest to float.

    Very narrow weights shrink what they compute, and errors in the mean pile up from layer to layer. Left in, those
    would decide the ranking, and they are the first that a refit removes.
    """
    aligned = [list(batch) for batch in got]
    for index in range(len(wanted[0])):
        sides = [[batch[index] for batch in side] for side in (wanted, got)]
        alike = all(a.shape == b.shape and a.shape[1:] == sides[0][0].shape[1:] for a, b in zip(*sides, strict=True))
        if not alike or sides[0][0].dtype != np.float32 or not sides[0][0].ndim:
            continue
        want, have = map(np.concatenate, sides)
        if len(want) >= _LEAST_ROWS and all(np.abs(each).max(initial=0) < 1e15 for each in (want, have)):
            have -= have.mean(0)
            gain = float((have * want).sum(dtype=np.float64) / max(np.square(have).sum(dtype=np.float64), 1e-300))
            parts = np.split(have * np.float32(gain) + want.mean(0), np.cumsum(list(map(len, sides[0])))[:-1])
            for batch, part in zip(aligned, parts, strict=True):
                batch[index] = part
    return aligned

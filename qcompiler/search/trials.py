"""Programs at other widths, and how good they are. Each tensor is fitted and rounded once at each width."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from qcompiler.fitting.fitter import Fitter
from qcompiler.ir import serialize
from qcompiler.ir.masks import masked
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Bits, Choice, Slot
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Quantizer
from qcompiler.job.context import Context
from qcompiler.measure.distances import users_distance
from qcompiler.measure.errors import decibels
from qcompiler.measure.floors import shortfall
from qcompiler.measure.quality import Quality
from qcompiler.qdq.emit import emit
from qcompiler.runtime.session import Session
from qcompiler.runtime.store import digest
from qcompiler.search.choices import Choices, Pick

Widths = Mapping[str, Bits]  # by tensor, which stands for its whole tie
Outputs = list[list[Array]]  # by batch

_LEAST_ROWS = 16  # to tell an output's offset from its noise


class Trials:
    def __init__(self, program: Program, fitter: Fitter) -> None:
        self.program, self.fitter, self.context = program, fitter, (context := fitter.aside)
        self.refits = context.config.effort != "fast" and fitter.finishes
        self.fits: dict[str, tuple[Quantizer, Array | None]] = context.cache.setdefault("fits", {})
        # A user's function cannot be told from another, so what depends on one is not kept.
        functions = [context.config.sensitivity.method, *(slot.search.method for slot in program.plan.slots.values())]
        self._store = None if any(map(callable, functions)) else context.store

    @cached_property
    def _settings(self) -> str:
        """All that a fit or a cost depends on, but for its own format."""
        config, slots = self.context.config, self.program.plan.slots.values()
        plan = [(slot.tensor, slot.tie, slot.search, slot.bounds, slot.dynamic) for slot in slots]
        settings = (
            plan,
            self.context.target,
            self.fitter.earlier,
            self.fitter.later,
            config.effort == "fast",
            config.seed,
        )
        return digest(serialize.write(self.program), self.context.data) + repr(settings)

    def recall(self, name: str) -> Any:
        """What an earlier run kept in the cache folder, or None."""
        return None if self._store is None else self._store.load(self._settings + name)

    def keep(self, name: str, item: object) -> None:
        if self._store is not None:
            self._store.save(self._settings + name, item)

    def apply(self, program: Program, widths: Widths) -> None:
        """Place `program` again with these widths, and hand its slots what earlier trials fitted."""
        plan, tensors, ties = program.plan, program.tensors(), program.plan.ties("weight", "activation")
        for name, bits in widths.items():
            for slot in ties[plan.slots[name].tie or name]:
                if bits == "float":
                    for node in (node for node in tensors[name].outputs if slot.seen_by(node.name)):
                        plan.choices[node.name] = plan.choices.get(node.name, Choice()).then(Choice(bits, bits))
                else:
                    plan.repairs[slot.tensor] = plan.repairs.get(slot.tensor, Choice()).then(Choice(bits, bits))
        self.fitter.catch_up(program, on_record=False)
        for key, tied in _fittable(program):
            if key not in self.fits and (kept := self.recall(key)) is not None:
                self.fits[key] = Quantizer(**kept[0]), kept[1]
            for slot in tied if key in self.fits else ():
                slot.quantizer, slot.integers = self.fits[key]

    def fitted(self, widths: Widths) -> Program:
        trial = serialize.copy(self.program)
        self.apply(trial, widths)
        self.fitter.sketch(trial)
        for key, (slot, *_) in _fittable(trial):
            if slot.quantizer is not None and key not in self.fits:
                self.fits[key] = slot.quantizer, slot.integers
                self.keep(key, (vars(slot.quantizer), slot.integers))
        return trial

    def model(self, widths: Widths, finished: bool = False) -> Model:
        """Weights that the file would pack and widen again are left wide: the sums are the same."""
        trial = self.fitter.finished(self.fitted(widths)) if finished else self.fitted(widths)
        for slot in trial.plan.of("weight"):
            if slot.format.cast and slot.format.storage_bits < 8 and not slot.format.table_bits:
                slot.format = replace(slot.format, storage_bits=8)
        return emit(trial, self.context.target)


def _fittable(program: Program) -> Iterator[tuple[str, list[Slot]]]:
    """Each tie, under a name for all that its quantizer depends on."""
    for tied in program.plan.ties("weight", "activation", "constant").values():
        if not any(slot.fixed or slot.dynamic for slot in tied):
            first = tied[0]
            yield repr(([slot.tensor for slot in tied], first.format, first.search, first.bounds)), tied


class TrialQuality:
    """How good a choice of widths is, on the samples that choices are judged on."""

    def __init__(self, choices: Choices, context: Context, trials: Trials) -> None:
        self.choices, self.context, self.trials = choices, context, trials
        self.quick: dict[Pick, Quality] = {}

    def error(self, pick: Pick) -> float:
        """Of the quick trial. Where the layers will be refitted, less the part that refitting is sure to undo."""
        context, reference = self.context, self.context.reference
        context.progress(f"{context.log.stage}: measuring", len(self.quick), 0)
        got = self._outputs(pick, finished=False)
        self.quick[pick] = reference.judge(got)
        return self._logged("trial", pick, self._error(_aligned(reference.wanted, got) if self.trials.refits else got))

    def final_error(self, pick: Pick) -> float:
        """Of the model as it would be handed over."""
        return self._logged("finalist", pick, self._error(self._outputs(pick, finished=True)))

    def _logged(self, kind: str, pick: Pick, error: float) -> float:
        mean = self.choices.ledger.count(self.choices.chosen(pick)).mean_weight_bits
        self.context.log.changed(kind, f"weights of {mean:.2f} bits on average gave {decibels(error):.2f} dB")
        return error

    def holds(self, pick: Pick) -> bool:
        """Whether it meets the floor, finished or not: the better is handed over. Its `error` must be known."""
        config = self.context.config
        if shortfall(self.quick[pick], config, margin=1) <= 0:
            return True
        finished = self.trials.refits and self.context.reference.judge(self._outputs(pick, finished=True))
        return bool(finished and shortfall(finished, config, margin=1) <= 0)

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
        if len(want) >= _LEAST_ROWS and not (masked(want).any() or masked(have).any()):
            have -= have.mean(0)
            gain = float((have * want).sum(dtype=np.float64) / max(np.square(have).sum(dtype=np.float64), 1e-300))
            parts = np.split(have * np.float32(gain) + want.mean(0), np.cumsum(list(map(len, sides[0])))[:-1])
            for batch, part in zip(aligned, parts, strict=True):
                batch[index] = part
    return aligned

"""Programs at other widths, for a search to measure. Each tensor is fitted and rounded once at each width."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from qcompiler.fitting.fitter import Fitter
from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Bits, Choice, Slot
from qcompiler.ir.program import Program
from qcompiler.ir.quantizer import Quantizer
from qcompiler.qdq.emit import emit
from qcompiler.runtime.store import digest

Widths = Mapping[str, Bits]  # by tensor, which stands for its whole tie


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

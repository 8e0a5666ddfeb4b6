"""What repairs gave up on the way to a floor, and taking back those that later ones made needless."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from qcompiler.ir.plan import Choice, Plan

Entry = tuple[Literal["repairs", "choices"], str]  # of a plan

_TRIALS = 8


def entries(plan: Plan) -> dict[Entry, Choice]:
    by_tensor: dict[Entry, Choice] = {("repairs", name): choice for name, choice in plan.repairs.items()}
    return by_tensor | {("choices", name): choice for name, choice in plan.choices.items()}


def written_since(before: dict[Entry, Choice], plan: Plan) -> dict[Entry, Choice | None]:
    """What the entries were that have been set since, even to an equal value."""
    return {entry: before.get(entry) for entry, choice in entries(plan).items() if choice is not before.get(entry)}


@dataclass
class Concessions:
    """The entries that each tensor's repairs set. Those of a repair that `stands` are never taken back."""

    by_tensor: dict[str, set[Entry]] = field(default_factory=dict)
    _first: dict[Entry, Choice | None] = field(default_factory=dict)  # what each was before any concession

    def record(self, tensor: str, written: dict[Entry, Choice | None], stands: bool) -> None:
        if stands:
            self.by_tensor = {name: own for name, own in self.by_tensor.items() if own.isdisjoint(written)}
            self._first = {entry: was for entry, was in self._first.items() if entry not in written}
        else:
            self.by_tensor.setdefault(tensor, set()).update(written)
            self._first = written | self._first

    def take_back(self, plan: Plan, tensors: Collection[str]) -> None:
        """An entry that another tensor's repair needs too stays."""
        kept = {entry for name, own in self.by_tensor.items() if name not in tensors for entry in own}
        for table, name in {entry for tensor in tensors for entry in self.by_tensor[tensor]} - kept:
            if (was := self._first[table, name]) is None:
                getattr(plan, table).pop(name, None)
            else:
                getattr(plan, table)[name] = was


def drop_in_turn(least_first: Sequence[str], holds_without: Callable[[list[str]], bool]) -> None:
    """Ask, a few times, about ever more of them: all at once, or else halves in turn."""
    dropped: list[str] = []
    pending = [list(least_first)] if least_first else []
    for _ in range(_TRIALS):
        if not pending:
            break
        part = pending.pop(0)
        if holds_without(dropped + part):
            dropped += part
        elif len(part) > 1:
            pending[:0] = part[: len(part) // 2], part[len(part) // 2 :]

"""The record that passes keep of what they changed and declined."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from qcompiler.ir.plan import Bits
from qcompiler.resources.ledger import Usage
from qcompiler.resources.limits import Limit

_LOGGER = logging.getLogger("qcompiler")

# What a warning is about. Advice goes by this, and never by the words.
Kind = Literal[
    "other",
    "far",  # a quantized model is, from float
    "untrained",  # likewise, where only training can help
    "undecided",  # the data cannot tell how good it is
    "labels",
    "slower",
    "slower_pruned",
    "no_gain",  # the model is too small for quantizing to pay
    "nothing_quantized",
    "sums_clip",
    "broken_rules",
    "overrun",
    "idle_refinement",
    "refinement_diverges",
    "training_diverges",
    "short_training",
]


@dataclass(frozen=True)
class Event:
    stage: str
    kind: Literal["changed", "declined"]
    subject: str  # a node or a tensor
    text: str


@dataclass(frozen=True)
class Repair:
    tensor: str
    share: float  # of the output error, before
    remedy: str


@dataclass(frozen=True)
class Suspect:
    """A quantizer, and its part in the error."""

    tensor: str
    node: str  # one that a rule can select to reach it
    sqnr_db: float  # of the tensor itself
    share: float | None = None  # of the output error, where that was measured


@dataclass(frozen=True)
class Curve:
    """A figure along the steps of a training run."""

    name: str
    steps: tuple[int, ...]
    values: tuple[float, ...]


@dataclass
class Log:
    stage: str = ""
    began: float = field(default_factory=lambda: time.monotonic())  # a time limit counts from here
    events: list[Event] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warnings: dict[str, Kind] = field(default_factory=dict)  # by their text
    doubts: list[str] = field(default_factory=list)  # why the figures may be too high; the verdict gives them
    cut_short: dict[str, None] = field(default_factory=dict)  # the stages that a time limit hurried, in order
    repairs: list[Repair] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    usage: Usage | None = None
    limits: list[Limit] = field(default_factory=list)
    widths: dict[str, Bits] | None = None  # that a search chose, by tensor
    float_nodes: tuple[str, ...] | None = None  # that the budget latency=float chose
    curves: tuple[Curve, ...] = ()
    watch: Callable[[tuple[Curve, ...]], None] | None = None  # is shown them as they grow

    def changed(self, subject: str, text: str) -> None:
        self._record(Event(self.stage, "changed", subject, text))

    def declined(self, subject: str, reason: str) -> None:
        self._record(Event(self.stage, "declined", subject, reason))

    def note(self, text: str) -> None:
        """Something for the summary to say."""
        if text not in self.notes:
            self.notes.append(text)

    def warn(self, text: str, kind: Kind = "other") -> None:
        """Something for the summary to say, that the user should act on."""
        self.warnings.setdefault(text, kind)

    def trained(self, curves: tuple[Curve, ...]) -> None:
        self.curves = curves
        if self.watch is not None:
            self.watch(curves)

    def _record(self, event: Event) -> None:
        _LOGGER.debug("%s %s %r: %s", event.stage, event.kind, event.subject, event.text)
        self.events.append(event)


def listing(names: list[str], most: int = 3) -> str:
    """'a', 'b', 'c' and 4 more."""
    shown = ", ".join(f"'{name}'" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"

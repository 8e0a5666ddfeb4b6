"""What a pass is, and what it may draw on besides the program."""

from __future__ import annotations

import abc
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal

from qcompiler.ir.program import Program
from qcompiler.job.job import Job
from qcompiler.quantizers.histogram import Histogram
from qcompiler.runtime.statistics import Moments

Role = Literal[
    "rewrite",  # edits the graph, in any order among its kind
    "place",  # makes the slots anew
    "fit",  # fills them in, and runs again for every variant that is tried
    "finish",  # likewise, but is slow: a variant gets it only when it may be handed over
    "once",  # keeps its place in the order, and never runs again
    "foreign",  # another package's: it is checked, and runs again whenever the slots are made anew
]
Need = Literal[
    "foundation",  # every later pass needs it
    "required",  # no compile can do without it
    "rules",  # likewise, nor can any part of one that places by rules
    "search",  # a compile that searches for widths cannot
    "speed",  # nor can one that is to be no slower than float
]


class Pass(abc.ABC):
    """One step of a compile. Subclasses are frozen dataclasses, whose fields are their options."""

    optional: ClassVar[bool] = False  # runs only where the target or the config lists it
    after: ClassVar[str] = "fold_batch_norm"  # where a pass registered by another package goes
    # All that the runner and the fitter know of a pass.
    runs_as: ClassVar[Role] = "foreign"
    needed_as: ClassVar[Need | None] = None

    @property
    def name(self) -> str:
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()

    @abc.abstractmethod
    def run(self, program: Program, context: Context) -> None:
        """Edit the program's graph or plan. A pass that edits the graph keeps the function that it computes."""


@dataclass(frozen=True)
class Context(Job):
    """What a pass may draw on besides the program: the target, the options, the data and the log."""

    pipeline: Sequence[Pass] = ()  # that is being run
    # What `calibrate` gathered. A later pass that changes what a tensor holds gives it a new name, or drops its entry.
    histograms: dict[str, Histogram] = field(default_factory=dict)  # by tensor
    moments: dict[tuple[str, str], Moments] = field(default_factory=dict)  # by layer and its input
    cache: dict[Hashable, Any] = field(default_factory=dict)  # what a pass keeps for when it is run again

    @classmethod
    def of(cls, job: Job, pipeline: Sequence[Pass] = ()) -> Context:
        """A job that is a context already keeps what its passes have gathered."""
        given: dict[str, Any] = {each.name: getattr(job, each.name) for each in fields(job)}
        given["pipeline"] = pipeline
        return cls(**given)

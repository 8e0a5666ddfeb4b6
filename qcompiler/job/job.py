"""What any command works with: the float model, the data, the target and options, and the record."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from qcompiler.config import Config
from qcompiler.data import Dataset
from qcompiler.data.decoders import Decoder
from qcompiler.distributed.crew import Crew
from qcompiler.distributed.ranks import Ranks
from qcompiler.errors import DataError, QCompilerError, brief
from qcompiler.files import Files
from qcompiler.frontends import input_specs
from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Program
from qcompiler.job.split import MOST_SAMPLES, Split
from qcompiler.log import Log
from qcompiler.measure.original import Original
from qcompiler.measure.quality import Reference
from qcompiler.progress import Progress, silent
from qcompiler.qdq.emit import emit
from qcompiler.runtime.observe import Collector, Mergeable, observe
from qcompiler.runtime.session import Mode, Session, sums_clip
from qcompiler.runtime.sizes import example
from qcompiler.runtime.store import Store
from qcompiler.targets.matching import Matcher
from qcompiler.targets.schema import Target

_CHECKED_SAMPLES = 64
_WORKING_SHARE = 0.85  # of a time limit: the rest is for verifying and writing
_OBSERVING_COST = 3.0  # of a run that feeds collectors, over a plain one
_FEWEST_OBSERVED = 16


@dataclass(frozen=True)
class Job:
    target: Target
    config: Config
    original: Original
    split: Split | None = None
    files: Files = field(default_factory=Files)
    progress: Progress = silent
    log: Log = field(default_factory=Log)
    remainder: Model | None = None  # the rest of a model that can be run only as far as the outputs of `source`
    crew: Crew = field(default_factory=Crew)  # the other processes, under torchrun

    @property
    def source(self) -> Model:
        """The float model as it came."""
        return self.original.model

    @property
    def inputs(self) -> list[Path]:
        """The files that nothing may overwrite."""
        return self.files.inputs

    @property
    def samples(self) -> Split:
        if self.split is None:
            raise DataError(f"the pass '{self.log.stage}' needs calibration data. Give some.")
        return self.split

    @property
    def is_blind(self) -> bool:
        """Whether the only sample is made up, so that nothing may be learnt from it."""
        return self.split is not None and self.split.made_up

    @property
    def decoder(self) -> Decoder | None:
        """The model's interface, if it runs on windows of tokens."""
        return None if self.split is None else self.split.fitting.decoder

    @property
    def streams(self) -> bool:
        """Whether it is a decoder with no grids for activations. Its layers are fitted in turn, on no statistics."""
        config = self.config
        has_grids = (
            config.activation_bits not in (None, "float") or config.activation_method or config.activation_search
        )
        return self.decoder is not None and not has_grids

    @property
    def choice(self) -> Choice:
        """What holds for the nodes that no rule or pass has chosen for."""
        return self.config.choice().then(Choice(activation_bits="float" if self.streams else None))

    @cached_property
    def data(self) -> Dataset:
        """What statistics are gathered on."""
        return self.samples.fitting.sample(MOST_SAMPLES)

    @cached_property
    def example(self) -> dict[str, Array]:
        """The feeds of the one run that memory, operations and time are counted for."""
        return example(input_specs(self.source), self.data if self.split else None, self.config.shape)

    @cached_property
    def store(self) -> Store | None:
        return None if self.config.cache is None else Store(self.config.cache)

    @cached_property
    def matcher(self) -> Matcher:
        return Matcher(self.target)

    @property
    def mode(self) -> Mode:
        """How a result is run so that it gives the target's answers."""
        if self.target.runtime.engine != "onnxruntime":
            return "exact"
        return "wide" if self.target.runtime.wide_sums and sums_clip() else "default"

    @property
    def batch_size(self) -> int:
        return self.original.batch_size(self.data)

    @property
    def reference(self) -> Reference:
        """What variants are judged against: the samples held out for that, or else some that are fitted."""
        return self._reference_on(self.samples.judging)

    @property
    def final_reference(self) -> Reference:
        """What the finished result is verified against."""
        return self._reference_on(self.samples.held_out)

    def _reference_on(self, data: Dataset | None) -> Reference:
        count = _CHECKED_SAMPLES // (2 if self.config.effort == "fast" else 1)
        chosen = self.data.sample(count) if data is None else data.sample(MOST_SAMPLES)
        return self.original.reference(chosen, self.config.metric)

    @property
    def seconds_left(self) -> float:
        limit = self.config.time_limit
        return math.inf if limit is None else self.log.began + _WORKING_SHARE * limit - time.monotonic()

    def is_out_of_time(self) -> bool:
        """For work that can stop where it is. If it is to, the summary will say so."""
        if is_out := self.seconds_left <= 0:
            self.log.cut_short[self.log.stage] = None
        return is_out

    def affordable(self, data: Dataset) -> Dataset:
        """As many of the samples as one run can observe in half of the time that is left."""
        if self.config.time_limit is None or self.original.is_small:
            return data
        each = _OBSERVING_COST * self.original.seconds_per_sample(data)
        if (count := max(_FEWEST_OBSERVED, int(self.seconds_left / 2 / each))) >= len(data):
            return data
        self.log.cut_short[self.log.stage] = None
        return data.sample(count)

    def session(self, program: Program) -> Session:
        """The file that the program gives, as the target would run it."""
        return Session(emit(program, self.target), self.mode)

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Announce and time a step. An error that is not one of ours says which step it came from."""
        self.log.stage, start = name, time.perf_counter()
        self.progress(name, 0, 0)
        try:
            yield
        except (QCompilerError, MemoryError):
            raise
        except Exception as error:
            raise QCompilerError(f"the pass '{name}' failed with {type(error).__name__}: {brief(error)}") from error
        self.log.seconds[name] = self.log.seconds.get(name, 0.0) + time.perf_counter() - start

    def observe(self, program: Program, wanted: Sequence[tuple[str, Collector]], data: Dataset | None = None) -> None:
        """Run the float program over the data once, and show each collector its tensor."""
        if not wanted:
            return
        data, done = self.affordable(self.data if data is None else data), 0

        def advance(samples: int) -> None:
            nonlocal done
            self.progress(self.log.stage, done := done + samples, len(data))

        def gather() -> None:
            size = self.batch_size
            self.original.make_room()
            if self.crew.ranks.size == 1 or not all(isinstance(collector, Mergeable) for _, collector in wanted):
                observe(program, data, wanted, size, advance, device=self.config.device)
            else:
                self.crew.merged(self, _observe_share, _merge_collectors, program, data, wanted, size)

        if self.store is not None:
            self.store.observed(serialize.write(program), data, wanted, gather)
        else:
            gather()


def _observe_share(
    job: Job, ranks: Ranks, program: Program, data: Dataset, wanted: list[tuple[str, Any]], batch_size: int
) -> list[Mergeable]:
    first, share = data.stretch(ranks.rank, ranks.size)
    if len(share):
        observe(program, share, wanted, batch_size, first=first, device=job.config.device)
    return list({id(collector): collector for _, collector in wanted}.values())


def _merge_collectors(earlier: list[Mergeable], later: list[Mergeable]) -> list[Mergeable]:
    with np.errstate(all="ignore"):
        for own, other in zip(earlier, later, strict=True):
            own.merge(other)
    return earlier

"""How good a plan is: the file that it gives, on held-out samples, in the session that its user would run."""

from __future__ import annotations

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from qcompiler.interpreter.ends import End, tail_of
from qcompiler.interpreter.ops.dtypes import as_tensor
from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Plan
from qcompiler.ir.program import Program
from qcompiler.job.job import Job
from qcompiler.measure.floors import shortfall
from qcompiler.measure.quality import Quality, Reference
from qcompiler.qdq.emit import emit
from qcompiler.runtime.session import Mode, Runner, Session
from qcompiler.training.augmentation import Augmentation
from qcompiler.training.refinement.lessons import augmentation_for

Cost = tuple[float, float]  # how far a floor is missed, and the outputs' noise over their signal


_MOST_VIEWS, _ENOUGH = 8, 256  # of an image; and of all together


class Judge:
    """The error is taken at the program's ends. Behind a Softmax, the few doubtful samples would decide alone.

    A few dozen images give a figure that is half a decibel off by chance, so they are also seen mirrored and shifted.
    """

    def __init__(self, program: Program, job: Job) -> None:
        self._program, self._job, reference = program, job, job.reference
        tail = tail_of(program)
        self._ends = {end.tensor: end for end in tail.ends} if tail.tensors else {}
        self._exposed = serialize.copy(program)
        tensors = self._exposed.tensors()
        self._exposed.graph.outputs += [tensors[name] for name in self._ends if name not in program.outputs]
        self._exposed.outputs |= set(self._ends)
        self._vary = augmentation_for(job.config.refinement.augment, job.example)
        views = min(_MOST_VIEWS, -(-_ENOUGH // reference.samples)) if self._vary.kinds else 1
        self._references = [] if self._ends else [reference]
        if views > len(self._references):
            session = _Signals(serialize.write(self._exposed), "default", self._ends)
            self._references += [
                Reference(_View(session, self._vary, view), reference.data, reference.batch_size)
                for view in range(len(self._references), views)
            ]

    def __call__(self, plan: Plan) -> Cost:
        job, missed = self._job, 0.0
        if job.config.has_floor or not self._ends:
            session: Runner = job.session(replace(self._program, plan=plan))
            missed = shortfall(job.reference.compare(session), job.config) if job.config.has_floor else 0.0
        if self._ends:
            session = _Signals(emit(replace(self._exposed, plan=plan), job.target), job.mode, self._ends)
        qualities = (each.compare(_View(session, self._vary, view)) for view, each in enumerate(self._references))
        return missed, statistics.fmean(map(self._error, qualities))

    def _error(self, quality: Quality) -> float:
        levels = [output.worst_channels_db for output in quality.outputs if output.name in self._ends]
        return sum(10 ** (-level / 10) for level in levels if level is not None) if self._ends else quality.error


class _View:
    """Shows a session all images in one way. Number 0 is as they are."""

    def __init__(self, session: Runner, augmentation: Augmentation, number: int) -> None:
        self.outputs, self._session, self._augmentation = session.outputs, session, augmentation
        self._draws = np.array([[*np.random.default_rng(number).random(2), (number + 1) % 2]]) if number else None

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Any]:
        if self._draws is not None:
            ((name, images),) = feeds.items()
            moved = self._augmentation({name: as_tensor(images)}, self._draws.repeat(len(images), 0))
            feeds = {name: moved[name].contiguous().numpy()}
        return self._session.run(feeds)


class _Signals(Session):
    """A session whose logits are centred, as they are in training."""

    def __init__(self, model: Model, mode: Mode, ends: Mapping[str, End]) -> None:
        super().__init__(model, mode)
        self._logits = {name: end for name, end in ends.items() if end.softmax_axis is not None}

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str] | None = None) -> list[Any]:
        pairs = zip(outputs or self.outputs, super().run(feeds, outputs), strict=True)
        return [self._logits[name].signal(torch.tensor(y)).numpy() if name in self._logits else y for name, y in pairs]

"""How good a plan is: the file that it gives, on held-out samples, in the session that its user would run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from qcompiler.interpreter.ends import End, tail_of
from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Plan
from qcompiler.ir.program import Program
from qcompiler.job.job import Job
from qcompiler.measure.floors import shortfall
from qcompiler.measure.quality import Reference
from qcompiler.qdq.emit import emit
from qcompiler.runtime.session import Mode, Session

Cost = tuple[float, float]  # how far a floor is missed, and the outputs' noise over their signal


class Judge:
    """The error is taken at the program's ends. Behind a Softmax, the few doubtful samples would decide alone."""

    def __init__(self, program: Program, job: Job) -> None:
        self._program, self._job, reference = program, job, job.reference
        tail = tail_of(program)
        self._ends = {end.tensor: end for end in tail.ends} if tail.tensors else {}
        if self._ends:
            self._exposed = serialize.copy(program)
            tensors = self._exposed.tensors()
            self._exposed.graph.outputs += [tensors[name] for name in self._ends if name not in program.outputs]
            self._exposed.outputs |= set(self._ends)
            session = _Signals(serialize.write(self._exposed), "default", self._ends)
            self._signals = Reference(session, reference.data, reference.batch_size)

    def __call__(self, plan: Plan) -> Cost:
        job, missed = self._job, 0.0
        if job.config.has_floor or not self._ends:
            quality = job.reference.compare(job.session(replace(self._program, plan=plan)))
            missed = shortfall(quality, job.config)
            if not self._ends:
                return missed, quality.error
        quality = self._signals.compare(
            _Signals(emit(replace(self._exposed, plan=plan), job.target), job.mode, self._ends)
        )
        levels = [output.worst_channels_db for output in quality.outputs if output.name in self._ends]
        return missed, sum(10 ** (-level / 10) for level in levels if level is not None)


class _Signals(Session):
    """A session whose logits are centred, as they are in training."""

    def __init__(self, model: Model, mode: Mode, ends: Mapping[str, End]) -> None:
        super().__init__(model, mode)
        self._logits = {name: end for name, end in ends.items() if end.softmax_axis is not None}

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str] | None = None) -> list[Any]:
        pairs = zip(outputs or self.outputs, super().run(feeds, outputs), strict=True)
        return [self._logits[name].signal(torch.tensor(y)).numpy() if name in self._logits else y for name, y in pairs]

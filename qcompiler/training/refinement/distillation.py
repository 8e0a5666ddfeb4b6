"""What refinement puts into the training loop: its optimizers, and the loss of each step."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from qcompiler.data import Dataset
from qcompiler.distributed.devices import World
from qcompiler.errors import ConfigError
from qcompiler.interpreter.batches import on_device
from qcompiler.interpreter.ends import tail_of
from qcompiler.interpreter.hessian import Hessians
from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.ir import serialize
from qcompiler.ir.layers import layers
from qcompiler.ir.program import Program
from qcompiler.training.checkpoint import job_of
from qcompiler.training.refinement.blocks import Cache, Run, cut, reached_by_weights
from qcompiler.training.refinement.course import Course, stages_for
from qcompiler.training.refinement.distance import Distance
from qcompiler.training.refinement.easing import Easing
from qcompiler.training.refinement.lessons import Lessons
from qcompiler.training.refinement.optimizers import optimizers_for
from qcompiler.training.refinement.student import Student
from qcompiler.training_options import Refinement

_CACHE_BYTES = 800 << 20
_CACHE_SHARE = 0.2  # of the time, for bringing the cache from block to block
_CACHED_EPOCHS = 8  # each varied in another way
_PROBES, _PROBE_SHARE = 24, 0.1  # steps for the curvature, at most; and of the time
_HESSIAN_SAMPLES = (16, 1024)  # at most: for their mean, and for a weight each
_HESSIAN_SHARE, _HESSIAN_COST = 0.15, 6.0  # of the time; and of one sample, in forward runs


class Distillation:
    def __init__(
        self,
        program: Program,
        data: Dataset,
        settings: Refinement,
        seed: int,
        world: World,
        most_at_once: int,
        descends: bool,
    ) -> None:
        """Where it `descends`, integers move one at a time. Otherwise they drift, each by its own gradient."""
        self.settings, self.world, self._descends = settings, world, descends
        self._data, self._seed, self._most_at_once = data, seed, most_at_once
        max_steps = 0 if settings.rounding == "fixed" else settings.max_steps
        self.student = Student(program, settings.scales, max_steps, world.device)
        self.teacher = Interpreter(serialize.write(program).to_proto()).requires_grad_(False).to(world.device)
        self._example = next(data.sample(8).batches(min(8, most_at_once)))
        self.lessons = Lessons(data, settings, seed, world, most_at_once, descends)
        self._easing = Easing(self.student.module, settings.activations, seed)
        self._ends = tail_of(program).ends
        names, self._reached = [end.tensor for end in self._ends], reached_by_weights(program)
        self._blocks = cut(program, names) if settings.scope == "blocks" else []
        inner = [*(layer.input.name for layer in layers(program)), *(n for each in self._blocks for n in each.compared)]
        self._inner = [name for name in dict.fromkeys(inner) if name in self._reached and name not in names]
        self._compared = [*(self._inner if settings.weighting != "outputs" else ()), *names]
        self._cache: Cache | None = None

    @property
    def can_learn(self) -> bool:
        return any(self.student.learned.groups().values()) and any(end.tensor in self._reached for end in self._ends)

    def prepare(self, seconds: float | None = None) -> None:
        """The work before the first step. With few `seconds` for the whole run, the Hessians get fewer samples."""
        module, feeds = self.student.module, on_device(self._example.feeds, self.world.device)
        if self.world.size > 1:  # another process's closed form may differ in its last bits
            module.load_state_dict(self.world.ask_leader(lambda: {k: v.cpu() for k, v in module.state_dict().items()}))
        began = time.monotonic()
        with torch.no_grad():
            wanted = self.teacher.run(feeds, [end.tensor for end in self._ends])
        self._distance = Distance(self._ends, wanted, self.world.device)
        each = _HESSIAN_COST * (time.monotonic() - began) / self._example.size
        affordable = math.inf if seconds is None else _PROBE_SHARE * seconds / max(each * self.lessons.size, 1e-6)
        self._probe_count = self.world.ask_leader(lambda: int(max(2, min(_PROBES, affordable))))
        if self.settings.loss is None and self.settings.weighting != "outputs":
            most = _HESSIAN_SAMPLES[self.settings.weighting == "sample"]
            count = most if seconds is None else min(most, max(4, int(_HESSIAN_SHARE * seconds / max(each, 1e-6))))
            data, batch_size = self._data.sample(self.world.ask_leader(lambda: count)), min(self._most_at_once, 4)
            hessians = Hessians(self.student.program, data, self._seed, self.world.device, batch_size, max_iterations=2)
            self._distance.weigh(hessians, self.student.program, self._inner, self.settings.weighting)

    def schedule(self, epochs: float, seconds: float | None) -> Course:
        stages = stages_for(bool(self.student.learned.integers), len(self._blocks), not self._descends)
        self.course = Course(stages, math.ceil(epochs * self.lessons.per_epoch), seconds)
        return self.course

    def optimizers(self) -> list[torch.optim.Optimizer]:
        feeds = on_device(self._example.feeds, self.world.device)
        probes = self._probes() if self._descends else None
        return optimizers_for(self.student, self.teacher, feeds, self.settings, lambda: self.course.progress, probes)

    def _probes(self) -> Iterator[None]:
        """Each leaves the gradients of a random projection of one step's samples, the same in all processes."""
        learned = self.student.learned
        parameters = [*learned.integers.values(), *learned.biases.values()]
        for step in range(self._probe_count):
            for parameter in parameters:
                parameter.requires_grad_().grad = torch.zeros_like(parameter)
            for index, run in enumerate(self.lessons.at(step)):
                got = self.student.module.run(run.feeds, self._compared)
                probe = self._distance.probe(got, run.numbers, [self._seed, step, self.world.rank, index])
                if probe.requires_grad:
                    (probe * math.sqrt(run.weight)).backward()  # type: ignore[no-untyped-call]
            self.world.add_up([each.grad for each in parameters if each.grad is not None])
            yield

    def losses(self, step: int, fraction: float) -> Iterator[Tensor]:
        if self.course.move_to(fraction):
            self._begin_stage()
        stage, terms = self.course.stage, []
        is_main = stage.integers or stage.block is not None or len(self.course.stages) == 1
        self._easing.start_step(step, self.course.progress if is_main else 1.0)
        names = self._compared if stage.block is None else self._blocks[stage.block].compared
        for run in self.lessons.at(step) if self._cache is None else self._cache.at(step):
            with torch.no_grad():
                wanted = self.teacher.run(run.teacher_feeds, names) if run.wanted is None else run.wanted
            loss = self._loss(self.student.module.run(run.feeds, names), wanted, run)
            terms.append(loss.detach())
            yield loss * run.weight
        if self.settings.callback is not None and self.world.leads:
            self.settings.callback(step, fraction, float(sum(terms)) / len(terms))

    def _loss(self, got: dict[str, Any], wanted: Mapping[str, Any], run: Run) -> Tensor:
        if self.settings.loss is None:
            return self._distance(got, wanted, run.numbers)
        loss = self.settings.loss(got, {name: wanted[name] for name in got})
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ConfigError("the refinement's loss must return a torch tensor that holds one number.")
        return loss.reshape(())

    def _begin_stage(self) -> None:
        stage, student = self.course.stage, self.student
        student.module.requires_grad_(False)
        for weight in student.weights.values():
            weight.soft = False
        if stage.block is None:
            self._cache = None
        else:
            self._cache = self._cache or self._new_cache(self.world.ask_leader(self._cached_steps))
            self._cache.advance(stage.block)
        groups = student.learned.groups(None if stage.block is None else self._blocks[stage.block].tensors)
        for kind, parameters in groups.items():
            for parameter in parameters:
                parameter.requires_grad_(stage.integers or kind != "integers")
        for weight in student.weights.values():
            weight.soft = self.settings.rounding == "soft" and weight.levels.requires_grad

    def _new_cache(self, steps: int) -> Cache:
        return Cache(self._blocks, self.student.module, self.teacher, self.lessons.at, steps)

    def _cached_steps(self) -> int:
        """As many as the memory and the time allow, going by one."""
        began, trial, largest = time.monotonic(), self._new_cache(1), 1
        for block in range(-1, len(self._blocks)):
            trial.advance(block)
            largest = max(largest, trial.nbytes)
        steps = min(_CACHE_BYTES // largest, self.lessons.per_epoch * (_CACHED_EPOCHS if self.lessons.vary else 1))
        if self.course.seconds is not None:
            steps = min(steps, int(_CACHE_SHARE * self.course.seconds / max(time.monotonic() - began, 1e-6)))
        return max(steps, 1)


def identity(program: Program, data: Dataset, settings: Refinement, seed: int, descends: bool) -> str:
    """Of a checkpoint. A run may go on with another length, but with nothing else changed."""
    left_out = ("epochs", "checkpoint", "data", "callback")
    own = {key: getattr(item, "__qualname__", type(item)) if callable(item) else item for key, item in settings}
    own |= {"descends": True} if descends else {}
    slots = [(s.tensor, s.format, s.bounds, s.fixed, s.tie) for s in program.plan.slots.values()]
    return job_of(own | dict.fromkeys(left_out) | {"seed": seed, "slots": slots}, [serialize.write(program)], data)

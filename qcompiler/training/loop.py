"""A training loop for any loss: it follows a schedule, keeps the best state, resumes, and spans processes."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from qcompiler.distributed.devices import World
from qcompiler.log import Curve
from qcompiler.training.checkpoint import Checkpoint
from qcompiler.training.schedule import Schedule

Cost = Sequence[float]  # lower is better, and a later entry settles a tie

_REPORTS = 20
_POINTS = 200  # of the curve of the loss
_SAVE_SECONDS, _SAVE_SHARE = 15.0, 0.03


@dataclass
class Standing:
    """How far a run has come."""

    best_cost: list[float]
    best_step: int = 0  # 0 stands for the state that the run started from
    step: int = 0
    seconds: float = 0.0
    fraction: float = 0.0
    loss: float | None = None  # a running mean
    judged: int = 0
    skipped: int = 0  # steps whose loss or gradient was not finite
    losses: list[list[float]] = field(default_factory=list)  # (last step, mean loss, steps) of each part of the run
    costs: list[list[float]] = field(default_factory=list)  # (step, *cost) of each judgement

    def curves(self, ended: bool, before: Cost, figures: Mapping[str, Callable[[Cost], float]]) -> tuple[Curve, ...]:
        """The training loss, and the `figures` that can be read off a cost. A point that may yet move is left out."""
        losses, costs = self.losses if ended else self.losses[:-1], [[0, *before], *self.costs]
        steps = tuple(int(row[0]) for row in costs)
        judged = (Curve(name, steps, tuple(read(row[1:]) for row in costs)) for name, read in figures.items())
        return Curve("training loss", tuple(int(row[0]) for row in losses), tuple(row[1] for row in losses)), *judged

    def trace(self, loss: float, anew: bool) -> None:
        if anew or not self.losses:
            self.losses.append([0, 0.0, 0])
        _, mean, count = self.losses[-1]
        self.losses[-1] = [self.step + 1, mean + (loss - mean) / (count + 1), count + 1]


@dataclass
class Loop:
    """Trains `module`, and leaves it in the best state that `judge` has seen, which may be the one that it came in.

    `losses(step, fraction)` yields this process's terms of the step's loss; they are summed, also over processes.
    `judge()` gives the cost of the module as it is, on held-out samples. It runs `rounds` times, the last at the end,
    and in the leading process only. Each optimizer's learning rates are the peaks of the schedule.
    `watch(standing, ended)` is shown how the run goes, in that process too.
    """

    module: nn.Module
    optimizers: Sequence[torch.optim.Optimizer]
    losses: Callable[[int, float], Iterable[Tensor]]
    judge: Callable[[], Cost]
    schedule: Schedule
    world: World
    checkpoint: Checkpoint | None = None
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None
    rounds: int = 4
    watch: Callable[[Standing, bool], None] = lambda standing, ended: None
    resumed_at: int = field(default=0, init=False)

    def run(self, initial_cost: Cost) -> Standing:
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._peaks = [float(group["lr"]) for group in self._groups]
        self._best, standing = self._snapshot(), Standing(list(initial_cost))
        if self.checkpoint is not None and (state := self.world.ask_leader(self.checkpoint.load)) is not None:
            standing = self._restore(state)
        origin = time.monotonic() - standing.seconds
        standing.fraction = self.world.ask_leader(lambda: self.schedule.fraction(standing.step, standing.seconds))
        self._save_at, reported, judged_step = time.monotonic() + _SAVE_SECONDS, -1, None
        self._part = -1
        self.module.train()
        while standing.fraction < 1:
            self._step(standing, origin)
            if (mark := int(standing.fraction * _REPORTS)) > reported and self.world.leads:
                reported, loss = mark, math.nan if standing.loss is None else standing.loss
                self.progress(f"train {standing.fraction:.0%}, loss {loss:.4g}", mark, _REPORTS)
                self.watch(standing, False)
            if due := int(standing.fraction * self.rounds) > standing.judged:
                self._judge(standing)
                judged_step = standing.step
            if due or time.monotonic() > self._save_at:
                self._save(standing)
        if standing.step not in (0, judged_step):
            self._judge(standing)
        if self.world.leads:
            self.watch(standing, True)
        self.module.load_state_dict(self._best)
        self.module.eval()
        return standing

    def _step(self, standing: Standing, origin: float) -> None:
        began, parameters = time.monotonic(), [p for group in self._groups for p in group["params"]]
        total = torch.zeros((), device=self.world.device)
        for parameter in parameters:
            parameter.grad = None
        for loss in self.losses(standing.step, standing.fraction):
            if loss.requires_grad:
                loss.backward()  # type: ignore[no-untyped-call]
            total += loss.detach()
        parameters = [parameter for parameter in parameters if parameter.requires_grad]  # `losses` may have frozen some
        for parameter in parameters:  # one that no run reached here may have been reached in another process
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        # All go by the leader's clock, and so take the same steps. It runs a step ahead, so that the last one fits.
        now = time.monotonic()
        clock = torch.tensor([now - origin, now - began], device=self.world.device) * self.world.leads
        self.world.add_up([*gradients, total, clock])
        if torch.stack([total, *(gradient.sum().float() for gradient in gradients)]).isfinite().all():
            rate = self.schedule.rate(standing.step, standing.fraction)
            for group, peak in zip(self._groups, self._peaks, strict=True):
                group["lr"] = peak * rate
            for optimizer in self.optimizers:
                optimizer.step()
            earlier = standing.loss or 0.0
            standing.loss = earlier + (float(total) - earlier) / min(standing.step - standing.skipped + 1, 50)
            last, self._part = self._part, int(standing.fraction * _POINTS)
            standing.trace(float(total), anew=self._part != last)
        else:
            standing.skipped += 1
        standing.step, (standing.seconds, lasted) = standing.step + 1, clock.tolist()
        standing.fraction = self.schedule.fraction(standing.step, standing.seconds + lasted)

    def _judge(self, standing: Standing) -> None:
        cost = list(self.world.ask_leader(self.judge))
        standing.judged = int(standing.fraction * self.rounds)
        standing.costs += [[standing.step, *cost]] * all(map(math.isfinite, cost))
        if all(map(math.isfinite, cost)) and cost < standing.best_cost:
            self._best, standing.best_cost, standing.best_step = self._snapshot(), cost, standing.step

    def _snapshot(self) -> dict[str, Tensor]:
        return {name: value.detach().to("cpu", copy=True) for name, value in self.module.state_dict().items()}

    def _save(self, standing: Standing) -> None:
        began = time.monotonic()
        if self.checkpoint is not None and self.world.leads:
            optimizers = [optimizer.state_dict() for optimizer in self.optimizers]
            state = {"module": self.module.state_dict(), "best": self._best, "optimizers": optimizers}
            self.checkpoint.save({**state, "standing": asdict(standing)})
        self._save_at = began + max(_SAVE_SECONDS, (time.monotonic() - began) / _SAVE_SHARE)

    def _restore(self, state: dict[str, Any]) -> Standing:
        self.module.load_state_dict(state["module"])
        for optimizer, own in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(own)
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        self._best, standing = state["best"], Standing(**state["standing"])
        self.resumed_at = standing.step
        return standing

"""The stages of a refinement, as one schedule: what learns when, and how fast."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from qcompiler.training.schedule import Schedule

_FIRST, _LAST = 0.25, 0.25  # the shares of the time in which scales and biases learn alone
_RISE = 0.03  # of a stage
_SHORT = 64  # steps; a stage of more has a lower rate, or noise alone would carry weights over to other integers


@dataclass(frozen=True)
class Stage:
    share: float  # of the time
    integers: bool = False  # they learn, besides scales and biases
    block: int | None = None  # None is the whole network


def stages_for(integers: bool, blocks: int, drifting: bool = True) -> list[Stage]:
    """Where integers drift, scales and biases first learn alone, and again at the end to suit the new integers."""
    if integers and not drifting:
        return [Stage(1.0, integers)]
    if not integers and not blocks:
        return [Stage(1.0)]
    main = 1 - _FIRST - _LAST
    middle = [Stage(main / blocks, integers, index) for index in range(blocks)] or [Stage(main, integers)]
    return [Stage(_FIRST), *middle, Stage(_LAST)]


class Course(Schedule):
    """Each stage has a rise and a fall of the learning rate to itself."""

    def __init__(self, stages: Sequence[Stage], steps: int, seconds: float | None) -> None:
        """`steps` are of the whole network. Blocks take turns, and so each gets all the steps of their common share."""
        blocks = sum(stage.block is not None for stage in stages)
        counts = [stage.share * (1 if stage.block is None else blocks) for stage in stages]
        super().__init__(round(steps * sum(counts)), seconds)
        shares = counts if seconds is None else [stage.share for stage in stages]
        self.stages, self._ends = stages, [end / sum(shares) for end in itertools.accumulate(shares)]
        self.index, self.progress = -1, 0.0  # of the present stage, and through it
        self._began, self._entering = 0.0, False

    def move_to(self, fraction: float) -> bool:
        """Returns whether that begins a stage."""
        if self._entering and self.seconds is not None:  # the loop expects this step to be as slow as the last one was
            self._entering = False
            return False
        index = min(bisect.bisect_right(self._ends, fraction), len(self.stages) - 1)
        self._entering, self.index = index > self.index, max(index, self.index)
        self._began = began = self._ends[self.index - 1] if self.index else 0.0
        self.progress = min(max((fraction - began) / (self._ends[self.index] - began), 0.0), 1.0)
        return self._entering

    @property
    def stage(self) -> Stage:
        return self.stages[self.index]

    def rate(self, step: int, fraction: float) -> float:
        steps = step / max(fraction, 1e-9) * (self._ends[self.index] - self._began)  # that this stage will have
        shape = min(1.0, 0.25 + self.progress / _RISE) * (1 - self.progress)
        return shape * math.sqrt(_SHORT / max(steps, _SHORT))

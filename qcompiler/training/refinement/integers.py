"""Learning a weight's integers, starting from the ones that it has.

AdaRound (Nagel et al., 2020) lets a weight choose between its floor and its ceiling. After error feedback the integer
is often neither, and it cancels the errors of others. So here the choice is among the integers around the present one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qcompiler.ir.model import Array
from qcompiler.training.quantizers import LearnedStep, Start
from qcompiler.training.rounding import round_through

_STRONGEST_PULL = 0.6  # of the step size: more than a noisy gradient has to hold a level away from its integer


class LearnedIntegers(LearnedStep):
    """A weight as scale × `levels`: its integers less the zero point, as floats. The float weight is not read."""

    origin: Tensor

    def __init__(self, start: Start, integers: Array, max_steps: int, axis: int = 0) -> None:
        """`axis` counts the output channels."""
        super().__init__(start)
        self.shift, self.max_steps, self._axis = None, max_steps, axis
        self.soft = False  # in training, the levels are used as they are, between integers
        offset = start.quantizer.spread(start.quantizer.zero_point, integers.shape)
        self.levels = nn.Parameter(torch.from_numpy(integers.astype(np.float32) - offset.astype(np.float32)))
        held = np.int16 if start.format.value_bits <= 8 else np.int32
        self.register_buffer("origin", torch.from_numpy(integers.astype(held)))
        self._limits: tuple[Tensor, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        levels = self.levels if self.soft and self.training else round_through(self.levels)
        return (levels * self.spread(self.scale(), x)).to(x.dtype)

    def integers(self) -> Array:
        integers = self.levels.detach().round() + self.spread(self.zero_point(), self.levels)
        return integers.cpu().numpy().astype(self.start.quantizer.dtype)

    def by_row(self, values: Tensor) -> Tensor:
        """What has the weight's shape, with a row for each output channel."""
        return values.movedim(self._axis, 0).reshape(values.shape[self._axis], -1)

    @torch.no_grad()
    def move(self, rows: Tensor, columns: Tensor, steps: Tensor) -> Tensor:
        """Returns which of those levels were free to take their steps."""
        levels, lowest, highest = (each.movedim(self._axis, 0) for each in (self.levels, *self._ends()))
        at = rows, *(torch.unravel_index(columns, levels.shape[1:]) if levels.ndim > 1 else ())
        before = levels[at]
        levels[at] = (before + steps).clamp(lowest[at], highest[at])
        return levels[at] != before

    @torch.no_grad()
    def confine(self) -> None:
        self.levels.clamp_(*self._ends())

    def _ends(self) -> tuple[Tensor, Tensor]:
        """The levels stay on the grid's range, and within `max_steps` of where they started."""
        if self._limits is None:
            grid, offset = self.start.quantizer, self.spread(self.zero_point(), self.levels)
            ends = (self.origin.float() + steps for steps in (-self.max_steps, self.max_steps))
            lowest, highest = (end.clamp_(grid.low, grid.high).sub_(offset) for end in ends)
            self._limits = lowest, highest
        return self._limits


class Regularizer(torch.optim.Optimizer):
    """After each step, confines the levels and draws soft ones towards their nearest integers.

    The penalty is the distance from that integer. It is applied apart from the gradient, like AdamW's weight decay, so
    its strength is a share of the step size and means the same for every layer and loss. `progress` runs from 0 to 1.
    """

    def __init__(self, weights: Sequence[LearnedIntegers], lr: float, progress: Callable[[], float]) -> None:
        super().__init__([weight.levels for weight in weights], {"lr": lr})
        self._weights, self._progress = weights, progress

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        pull = self.param_groups[0]["lr"] * _STRONGEST_PULL * self._progress() ** 3
        for weight in (each for each in self._weights if each.levels.requires_grad):
            if weight.soft:
                weight.levels.add_(weight.levels.round().sub_(weight.levels).clamp_(-pull, pull))
            weight.confine()

"""What moves the student's integers, scales and biases."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from qcompiler.errors import ConfigError
from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.ir.layers import layers
from qcompiler.training.optimizer import ScaledAdam
from qcompiler.training.refinement.centring import Centring
from qcompiler.training.refinement.descent import Descent, curvatures
from qcompiler.training.refinement.integers import Regularizer
from qcompiler.training.refinement.student import Student
from qcompiler.training_options import Refinement

# At the peak: in steps of the grid, in units of the layer's error (twice), and in octaves.
_RATES = {"integers": 0.045, "weight_scales": 0.04, "biases": 0.04, "activation_scales": 0.02}
_FEW_CHANNELS, _LEAST_RATE = 400, 1 / 16  # the most that learn at those rates; and the least share of them


def optimizers_for(
    student: Student,
    teacher: Interpreter,
    feeds: Mapping[str, Tensor],
    settings: Refinement,
    progress: Callable[[], float],
    probes: Iterator[None] | None,
) -> list[Optimizer]:
    """In the order in which they step. With `probes`, as `curvatures` takes them, integers move by `Descent`."""
    groups, rates = student.learned.groups(), _rates(student, settings.learning_rate)
    weights = [student.weights[name] for name in student.learned.integers]
    last: list[Optimizer] = [Regularizer(weights, rates["integers"], progress)] if weights else []
    if settings.optimizers is not None:
        return [*_checked(settings.optimizers(groups)), *last]
    units, centring = student.units(teacher, feeds), Centring(student, teacher, feeds)
    if weights and probes is not None:
        last = [Descent(curvatures(weights, centring.centred(probes)))]
        del groups["integers"]
    adams = (
        ScaledAdam({each: units.get(each, each.new_ones(())) for each in own}, rates[kind])
        for kind, own in groups.items()
        if own
    )
    centring.attach(made := [*adams, *last])
    return made


def _rates(student: Student, factor: float) -> dict[str, float]:
    """Adam shakes every parameter, and the shakes of all channels add up in the outputs: so more learn more slowly.

    Integers are slowed less, as they change nothing until they have gone half a step.
    """
    channels = sum(layer.channels for layer in layers(student.program))
    share = min(max(_FEW_CHANNELS / max(channels, 1), _LEAST_RATE), 1.0)
    return {kind: rate * factor * share ** (0.5 if kind == "integers" else 1) for kind, rate in _RATES.items()}


def _checked(made: object) -> list[Optimizer]:
    optimizers: list[Any] = list(made) if isinstance(made, Sequence) else [made]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise ConfigError("the refinement's `optimizers` must return a torch optimizer, or a list of them.")
    return optimizers

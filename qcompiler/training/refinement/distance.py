"""The loss: the error of inner tensors, weighted by the Hessian (EPTQ, Gordon et al., 2023), and that of the outputs.

Each term estimates the outputs' noise over their signal, so all are on one scale, whatever the model.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcompiler.interpreter.ends import End
from qcompiler.interpreter.hessian import Hessians, Request
from qcompiler.ir.layers import layers
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program

_INNER = 0.5  # the weight of all inner tensors together, beside an output's
_FLOOR = 0.1  # what happened not to matter to a few projections must not be left free to drift


class Distance:
    def __init__(self, ends: Sequence[End], wanted: Mapping[str, Any], device: torch.device) -> None:
        """`wanted` holds the teacher's ends on some samples, for their power."""
        self._device = device
        self._ends = {end.tensor: end for end in ends}
        powers = {name: float(end.signal(wanted[name]).square().mean()) for name, end in self._ends.items()}
        self._powers = {name: power if power > 0 else 1.0 for name, power in powers.items()}
        self._weights: dict[str, tuple[Request, Tensor]] = {}
        self._rows: dict[int, int] = {}

    def weigh(self, hessians: Hessians, program: Program, tensors: Sequence[str], per: str) -> None:
        """Estimate how much `tensors` count: `per` layer, channel, or sample and layer."""
        axes = {layer.input.name: layer.axis for layer in layers(program)} if per == "channel" else {}
        requests = {
            name: Request(name, "channel", axes[name]) if name in axes else Request(name, per_sample=per == "sample")
            for name in tensors
            if name not in self._ends
        }
        for name, estimate in hessians.estimate(requests).items():
            weights = (1 - _FLOOR) * estimate + _FLOOR * estimate.mean()
            weights = np.append(weights, weights.mean()) if per == "sample" else weights  # for samples with no row
            self._weights[name] = requests[name], torch.tensor(weights, device=self._device)
        self._rows = {int(number): row for row, number in enumerate(hessians.data.numbers)}

    def __call__(self, got: Mapping[str, Any], wanted: Mapping[str, Any], numbers: Array) -> Tensor:
        inner = [self._inner(name, got[name], wanted[name], numbers) for name in got if name not in self._ends]
        outer = [self._outer(name, got[name], wanted[name]) for name in got if name in self._ends]
        terms = [term * _INNER / len(inner) for term in inner if term is not None]
        terms += [term for term in outer if term is not None]
        return torch.stack(terms).sum() if terms else torch.zeros((), device=self._device)

    def probe(self, got: Mapping[str, Any], numbers: Array, seed: Sequence[int]) -> Tensor:
        """A random projection. The mean square of its gradient is the loss's curvature, as Gauss-Newton has it."""
        random, total = np.random.default_rng(seed), torch.zeros((), device=self._device)
        inner = sum(name not in self._ends for name in got)
        for name, y in got.items():
            if (end := self._ends.get(name)) is not None:
                y, weights = end.signal(y), total.new_tensor(1 / self._powers[name])
            elif _are_alike(y, y):
                weights = self._weights_for(name, y, numbers) * _INNER / inner
            else:
                continue
            direction = torch.from_numpy(random.standard_normal(y.shape, np.float32)).to(y)
            total = total + (y * direction.mul_((2 * weights / max(y.numel(), 1)).sqrt())).sum()
        return total

    def _outer(self, name: str, got: Any, wanted: Any) -> Tensor | None:
        if isinstance(got, Tensor) and (
            got.shape != wanted.shape or not got.numel()
        ):  # a size that depends on the data
            return None
        end = self._ends[name]
        return torch.nn.functional.mse_loss(end.signal(got, wanted), end.signal(wanted)) / self._powers[name]

    def _inner(self, name: str, got: Any, wanted: Any, numbers: Array) -> Tensor | None:
        if not _are_alike(got, wanted):
            return None
        weights = self._weights_for(name, got, numbers) / got.numel()
        loss: Tensor = _WeightedError.apply(got, wanted, weights)  # type: ignore[no-untyped-call]
        return loss

    def _weights_for(self, name: str, got: Tensor, numbers: Array) -> Tensor:
        request, weights = self._weights[name]
        if request.per == "channel":
            weights = weights.view(-1, *[1] * (-request.axis - 1)) * len(weights)
        elif request.per_sample:
            weights = weights[[self._rows.get(int(number), -1) for number in numbers]]
            is_first = got.ndim > 1 and len(got) == len(weights)
            weights = weights.view(-1, *[1] * (got.ndim - 1)) if is_first else weights.mean()
        return weights


def _are_alike(got: Any, wanted: Any) -> bool:
    return isinstance(got, Tensor) and got.shape == wanted.shape and bool(got.numel())


class _WeightedError(torch.autograd.Function):
    """Σ weights × (got − wanted)², in half the passes over memory that autograd takes. Masked values do not count."""

    @staticmethod
    def forward(ctx: Any, got: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
        error = (got - wanted).nan_to_num_(0, 0, 0)
        ctx.save_for_backward(weighted := error * weights)
        return error.mul_(weighted).sum()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * (2 * gradients[0]), None, None

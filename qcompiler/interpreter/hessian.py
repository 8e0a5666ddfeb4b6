"""How much each weight and activation matters to the outputs, with no labels (Gordon et al., EPTQ, 2023).

The loss is the noise of the outputs over their signal: Σ |Δy|² / mean |y|², summed over outputs and averaged over
samples. At the float model, half its Hessian is JᵀJ, with J the Jacobian of the outputs so scaled. For v of random
signs, the mean of (Jᵀv)² is the diagonal of that (Hutchinson), and one backward pass gives Jᵀv for every tensor.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from torch import Tensor

from qcompiler.data import Batch, Dataset
from qcompiler.distributed.devices import find_device
from qcompiler.errors import ConfigError, ModelError
from qcompiler.interpreter.batches import on_device
from qcompiler.interpreter.ends import End, tail_of
from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.ir import serialize
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program

Key = TypeVar("Key", bound=Hashable)

_VALUE_SHIFT = 21  # leaves a float's sign, its exponent and 2 bits: four bins to an octave
_VALUE_BINS = 1 << (32 - _VALUE_SHIFT)


@dataclass(frozen=True)
class Request:
    """One estimate: the diagonal, summed within the tensor or within each channel along `axis`, or left by element.

    So independent errors of mean square e[c] in the channels add `estimate @ e` to the outputs' noise over signal.
    By element, an activation's first axis is taken to count samples, and is left out.
    With "value", the sums are within the `value_bins` of the tensor's own values: a histogram weighted by the Hessian.
    """

    tensor: str
    per: Literal["tensor", "channel", "element", "value"] = "tensor"
    axis: int = 0
    per_sample: bool = False  # a new first axis, in place of the mean over the samples


@dataclass(frozen=True)
class Share:
    """Sums over some of the samples."""

    sums: dict[Request, Array]
    power: float  # of the signal, where the sums have yet to be divided by it

    def __add__(self, other: Share) -> Share:
        return Share({key: own + other.sums[key] for key, own in self.sums.items()}, self.power + other.power)

    def estimates(self) -> dict[Request, Array]:
        found = {key: np.asarray(own / np.float64(self.power or 1), np.float32) for key, own in self.sums.items()}
        for array in found.values():
            array.flags.writeable = False
        return found


def value_bins(values: Array) -> Array:
    return np.asarray(np.ascontiguousarray(values, np.float32).view(np.uint32) >> _VALUE_SHIFT)


class Hessians:
    """Estimates for the float program as it is now, on all of `data`; about 32 samples are enough. Each is made once.

    Projections are added until every estimate of a call has a relative standard error under `tolerance`, or there have
    been `max_iterations` for each sample. Outputs are measured at their `ends`. A tensor behind those is held against
    the outputs themselves. One in a loop counts at every turn, and one that no gradient reaches gets zeros.
    """

    def __init__(
        self,
        program: Program,
        data: Dataset,
        seed: int = 0,
        device: object = "cpu",
        batch_size: int = 4,
        tolerance: float = 0.25,
        max_iterations: int = 8,
    ) -> None:
        self.data, self.seed, self.batch_size = data, seed, batch_size
        self.tolerance, self.max_iterations = tolerance, max_iterations
        self.iterations = 0  # of the last call that had work to do
        self._device, self._tail = find_device(device), tail_of(program)
        self._module = Interpreter(serialize.write(program).to_proto()).requires_grad_(False).to(self._device)
        self._shapes = {name: tensor.shape for name, tensor in program.tensors().items()}
        for entry in self._tail.entries:
            self._module.attach(entry, lambda x: x.detach() if isinstance(x, Tensor) else x)
        self._known: dict[Request, Array] = {}
        self._known_gains: dict[End, float] = {}

    def per_tensor(self, tensors: Iterable[str]) -> dict[str, Array]:
        return self.estimate({name: Request(name) for name in tensors})

    def per_channel(self, axes: Mapping[str, int]) -> dict[str, Array]:
        return self.estimate({name: Request(name, "channel", axis) for name, axis in axes.items()})

    def estimate(self, requests: Mapping[Key, Request]) -> dict[Key, Array]:
        """Any mix of requests, which share their backward passes. The arrays are read-only."""
        if missing := [request for request in dict.fromkeys(requests.values()) if request not in self._known]:
            self._known |= self._sums(missing, 0, 1).estimates()
        return {key: self._known[request] for key, request in requests.items()}

    def share(self, requests: Sequence[Request], rank: int, ranks: int) -> Share | None:
        """What every `ranks`-th batch adds to the estimates, or None if there is none for this `rank`."""
        if sum(1 for _ in self.data.batches(self.batch_size)) <= rank:
            return None
        return self._sums(list(requests), rank, ranks)

    def _sums(self, requests: list[Request], rank: int, ranks: int) -> Share:
        sums = [_Sum(request, request.tensor in self._module.constant_names) for request in requests]
        behind = any(request.tensor in self._tail.tensors for request in requests)
        ends = (*self._tail.ends, *(self._tail.outputs if behind else ()))
        # Nothing says which axis of a tensor counts samples, and a weight has none: so they go one at a time.
        size = 1 if any(request.per_sample for request in requests) else self.batch_size
        gains, done, power = self._gains(ends) if len(ends) > 1 else [1.0] * len(ends), 0, 0.0
        with self._tapped(sums) as anchor, torch.inference_mode(False), torch.enable_grad():
            while done < self.max_iterations and not (done and all(each.error <= self.tolerance for each in sums)):
                count, power = min(max(done, 2), self.max_iterations - done), 0.0
                for index, batch in itertools.islice(enumerate(self.data.batches(size)), rank, None, ranks):
                    signals = [y * gain for y, gain in zip(self._signals(batch, ends), gains, strict=True)]
                    power += sum(map(_power, signals)) / len(self.data)
                    for number in range(done, done + count):
                        _project(signals, anchor, np.random.default_rng([self.seed, index, number]))
                        for each in sums:
                            each.close(index, batch.size, number)
                done += count
        self.iterations = done
        found = {each.request: each.result(done, len(self.data), self._shapes[each.request.tensor]) for each in sums}
        return Share(found, power if len(ends) == 1 else 0.0)  # one end needs no pass for its power

    def _signals(self, batch: Batch, ends: Sequence[End]) -> list[Tensor]:
        values = self._module.run(on_device(batch.feeds, self._device), [end.tensor for end in ends])
        return [end.signal(values[end.tensor]) for end in ends]

    @torch.no_grad()
    def _gains(self, ends: Sequence[End]) -> list[float]:
        if new := [end for end in ends if end not in self._known_gains]:
            batches = self.data.batches(self.batch_size)
            powers = np.sum([list(map(_power, self._signals(batch, new))) for batch in batches], 0) / len(self.data)
            self._known_gains |= {end: p**-0.5 if p > 0 else 1.0 for end, p in zip(new, powers.tolist(), strict=True)}
        return [self._known_gains[end] for end in ends]

    @contextlib.contextmanager
    def _tapped(self, sums: list[_Sum]) -> Iterator[Tensor]:
        """Yields a number that every requested tensor seems to depend on: its gradient takes in all of theirs."""
        with torch.inference_mode(False):
            anchor = torch.zeros((), device=self._device, requires_grad=True)
        readers: dict[str, list[_Sum]] = {}
        for each in sums:
            readers.setdefault(each.request.tensor, []).append(each)
        with contextlib.ExitStack() as stack:
            for name, own in readers.items():
                self._module.attach(name, partial(_tap, anchor=anchor, sums=own))
                stack.callback(self._module.remove_hook, name)
            yield anchor


def _power(signal: Tensor) -> float:
    return float(signal.detach().double().square().sum())


def _project(signals: list[Tensor], anchor: Tensor, random: np.random.Generator) -> None:
    signs = [
        torch.from_numpy(random.integers(0, 2, (y.numel(),), np.int8) * 2 - 1).to(y).view(y.shape) for y in signals
    ]
    if live := [(y, v) for y, v in zip(signals, signs, strict=True) if y.requires_grad]:
        outputs, directions = zip(*live, strict=True)
        torch.autograd.grad(outputs, anchor, directions, retain_graph=True, allow_unused=True)


def _tap(x: Any, anchor: Tensor, sums: list[_Sum]) -> Any:
    if not isinstance(x, Tensor) or not x.is_floating_point():
        raise ConfigError(f"'{sums[0].request.tensor}' is not a float tensor, so it has no Hessian.")
    for each in sums:
        each.shape = tuple(x.shape)
    values = x.detach() if any(each.request.per == "value" for each in sums) else None

    def take(gradient: Tensor) -> None:
        squares = gradient.float().square()
        for each in sums:
            each.add(squares, values)

    return _Tap.apply(x, anchor, take)  # type: ignore[no-untyped-call]


class _Tap(torch.autograd.Function):
    """Shows a gradient to a function as it passes, so that none has to be kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, take: Callable[[Tensor], None]) -> Tensor:
        ctx.take = take
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        ctx.take(gradients[0])
        return gradients[0], None, None


@dataclass
class _Sum:
    """One request's running totals. Two projections of a batch differ by noise alone, which gives the error."""

    request: Request
    is_constant: bool
    shape: tuple[int, ...] | None = None  # of the tensor, once a run has made it
    totals: dict[int, Tensor] = field(default_factory=dict)  # by batch, or all under 0
    sizes: dict[int, int] = field(default_factory=dict)
    noise: float = 0.0
    _open: Tensor | None = None
    _unpaired: Tensor | None = None

    def add(self, squares: Tensor, values: Tensor | None) -> None:
        self._open = self._plus(self._open, self._reduced(squares, values))

    def close(self, batch: int, size: int, projection: int) -> None:
        """End one projection of one batch."""
        found, self._open, self.sizes[batch] = self._open, None, size
        if found is not None:
            found, key = found.nan_to_num(0, 0, 0), batch if self.request.per_sample else 0
            self.totals[key] = self._plus(self.totals.get(key), found)
            if projection % 2 and self._unpaired is not None:
                self.noise += _power(found - self._unpaired)
        self._unpaired = None if projection % 2 else found

    @property
    def error(self) -> float:
        size = sum(map(_power, self.totals.values()))
        return math.sqrt(self.noise / size) if size else 0.0

    def result(self, divisor: float, samples: int, declared: Sequence[Any] | None) -> Array:
        zeros = torch.zeros_like(next(iter(self.totals.values()))) if self.totals else self._zeros(declared)
        if self.request.per_sample:  # the samples of a fixed batch cannot be told apart
            rows = [self.totals.get(batch, zeros) / size for batch, size in self.sizes.items() for _ in range(size)]
            if len({row.shape for row in rows}) > 1:
                raise self._varies()
            total = torch.stack(rows)
        else:
            total = self.totals.get(0, zeros) / samples
        return np.asarray((total / divisor).float().cpu().contiguous().numpy())

    def _zeros(self, declared: Sequence[Any] | None) -> Tensor:
        """For a tensor that no run made, a size that is not known is 1."""
        shape = self.shape or [size if isinstance(size, int) else 1 for size in declared or [1] * 8]
        zeros = torch.zeros(()).expand(tuple(shape))
        return self._reduced(zeros, zeros).clone()

    def _reduced(self, squares: Tensor, values: Tensor | None) -> Tensor:
        per, axis = self.request.per, self.request.axis
        if per == "element":
            return squares if self.is_constant or not squares.ndim else squares.sum(0)
        if per == "value" and values is not None:
            bins = (values.float().view(torch.int32).flatten() >> _VALUE_SHIFT) & (_VALUE_BINS - 1)
            return bins.bincount(squares.flatten(), _VALUE_BINS)
        if per == "channel":
            if not -squares.ndim <= axis < squares.ndim:
                raise ConfigError(f"'{self.request.tensor}' has {squares.ndim} axes, so there is no axis {axis}.")
            others = [each for each in range(squares.ndim) if each != axis % squares.ndim]
            return squares.sum(others) if others else squares
        return squares.sum()

    def _plus(self, total: Tensor | None, more: Tensor) -> Tensor:
        if total is not None and total.shape != more.shape:
            raise self._varies()
        return more if total is None else total + more

    def _varies(self) -> ModelError:
        return ModelError(
            f"the shape of '{self.request.tensor}' varies between runs, so it has no Hessian per {self.request.per}. "
            "Ask for a coarser one, or give samples of one shape."
        )

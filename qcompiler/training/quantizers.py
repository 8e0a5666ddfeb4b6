"""Trainable quantizers, and the registry that finds one by role, grid and training method."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from qcompiler.documents import word
from qcompiler.errors import ConfigError, suggestion
from qcompiler.interpreter.ops.dtypes import at_least_float32
from qcompiler.interpreter.ops.quantization import dynamic_parameters, spread
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.training.rounding import Grid, fake_quantize, round_through

ROLES = ("weights", "activations")
GRIDS = ("power_of_two", "symmetric", "uniform", "codebook")
_SMALLEST_SCALE = 2.0**-60  # the product of two is still a normal float32


@dataclass(frozen=True)
class Start:
    """What a trainable quantizer starts from, and must keep to."""

    role: str
    format: Format
    quantizer: Quantizer
    shape: tuple[int, ...] | None = None  # of a weight
    largest_scale: float = math.inf  # with more, a runtime could no longer drop the Clip in front

    @property
    def grid(self) -> str:
        if self.quantizer.table is not None:
            return "codebook"
        return "power_of_two" if self.format.power_of_two else "symmetric" if self.format.symmetric else "uniform"


class TrainableQuantizer(nn.Module):
    """Straight-through rounding on a fixed grid; and the base of every other quantizer.

    A subclass overrides `scale` and `zero_point` to train the grid, or `forward` to round another way. In eval mode
    its results must lie on the grid that those two give, and an activation must go to the nearest point of it.
    """

    clipping_only: ClassVar[bool] = False
    initial_scale: Tensor
    initial_zero_point: Tensor
    table: Tensor | None

    def __init__(self, start: Start) -> None:
        super().__init__()
        self.start, quantizer = start, start.quantizer
        self.register_buffer("initial_scale", torch.tensor(np.array(quantizer.scale, np.float32)))
        self.register_buffer("initial_zero_point", torch.tensor(np.array(quantizer.zero_point, np.int32)))
        table = None if quantizer.table is None else torch.tensor(quantizer.table.astype(np.int32))
        self.register_buffer("table", table)

    def scale(self) -> Tensor:
        """In ONNX's layout: a scalar, a vector along the axis, or an entry for each block."""
        return self.initial_scale

    def zero_point(self) -> Tensor:
        return self.initial_zero_point

    def forward(self, x: Tensor) -> Tensor:
        quantizer = self.start.quantizer
        zero_point = None if self.start.format.symmetric else self.spread(self.zero_point(), x)
        grid = Grid(quantizer.low, quantizer.high, self.table, self.clipping_only)
        return fake_quantize(x, self.spread(self.scale(), x), zero_point, grid)

    def spread(self, parameter: Tensor, x: Tensor) -> Tensor:
        """A scale or zero point, ready to broadcast against `x`."""
        return spread(parameter, x, self.start.quantizer.axis or 0, self.start.quantizer.block_size)

    def export(self) -> Quantizer:
        """The grid as it is now."""
        scale = self.scale().detach().float().cpu().numpy().copy()
        zero_point = self.zero_point().detach().cpu().numpy().astype(np.int32)
        table = None if self.table is None else self.table.cpu().numpy().astype(self.start.quantizer.dtype)
        return replace(self.start.quantizer, scale=scale, zero_point=zero_point, table=table)

    def extra_repr(self) -> str:
        return str(self.start.format)


class LearnedStep(TrainableQuantizer):
    """LSQ (Esser et al., 2020), with the zero point of a uniform grid learned too (LSQ+, Bhalgat et al., 2020).

    The parameters are the base-2 logarithm of the scale's change, and the zero point's change as a share of the range.
    So one learning rate suits every scale, none turns negative, and rounding the logarithm keeps a power of two.
    """

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        quantizer = start.quantizer
        self.log2_gain = nn.Parameter(torch.zeros(quantizer.scale.shape))
        # A zero point at an end of the range stands for a Relu, which the file or the runtime may have left out.
        inside = (quantizer.zero_point > quantizer.low) & (quantizer.zero_point < quantizer.high)
        moves = start.grid == "uniform" and bool(inside.any())
        self.shift = nn.Parameter(torch.zeros(quantizer.scale.shape)) if moves else None
        least = max(start.format.min_range / (quantizer.high - quantizer.low), _SMALLEST_SCALE)
        most = start.largest_scale
        if start.format.power_of_two:
            least, most = np.exp2(np.ceil(np.log2(least))), np.exp2(np.floor(np.log2(most)))
        self._bounds = min(float(least), float(np.abs(quantizer.scale).min())), float(most)

    def scale(self) -> Tensor:
        exponent = at_least_float32(self.log2_gain)
        if self.start.format.power_of_two:
            exponent = round_through(exponent)
        scale = at_least_float32(self.initial_scale) * exponent.exp2()
        # The gradient passes the bounds, so that a scale which has met one can leave it again.
        return scale.detach().abs().clamp(*self._bounds).copysign(scale.detach()) + (scale - scale.detach())

    def zero_point(self) -> Tensor:
        if self.shift is None:
            return self.initial_zero_point
        low, high = self.start.quantizer.low, self.start.quantizer.high
        return (self.initial_zero_point + round_through(at_least_float32(self.shift) * (high - low))).clamp(low, high)


class TrainedThreshold(LearnedStep):
    """Straight-through rounding whose thresholds learn from the values that they clip (PACT, Choi et al., 2018)."""

    clipping_only = True


class Switchable(TrainableQuantizer):
    """Quantizers of several widths for one tensor. The active one does all the work, and alone gets gradients.

    The initial scale stays that of the first, which the biases were scaled for.
    """

    def __init__(self, candidates: Sequence[TrainableQuantizer]) -> None:
        super().__init__(candidates[0].start)
        self.candidates = nn.ModuleDict({str(each.start.format.bits): each for each in candidates})

    @property
    def active(self) -> TrainableQuantizer:
        return self.at(self.start.format.bits)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(map(int, self.candidates))

    def at(self, bits: int) -> TrainableQuantizer:
        candidate = self.candidates[str(bits)]
        assert isinstance(candidate, TrainableQuantizer)
        return candidate

    def switch(self, bits: int) -> None:
        self.start = self.at(bits).start

    def scale(self) -> Tensor:
        return self.active.scale()

    def zero_point(self) -> Tensor:
        return self.active.zero_point()

    def forward(self, x: Tensor) -> Tensor:
        quantized: Tensor = self.active(x)
        return quantized

    def export(self) -> Quantizer:
        return self.active.export()

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.start.format.bits)

    def set_extra_state(self, state: Tensor) -> None:
        if (bits := int(state)) not in self.widths:
            raise ConfigError(f"the checkpoint is damaged: its active width, {bits}, is not among its candidates.")
        self.switch(bits)


class Dynamic(nn.Module):
    """DynamicQuantizeLinear and back: the grid follows each batch, and has nothing to train."""

    def forward(self, x: Tensor) -> Tensor:
        return fake_quantize(x, *dynamic_parameters(x), Grid(0, 255))


class Bias(TrainableQuantizer):
    """An int32 bias, whose scale is that of the sums that it is added to: the input's times the weight's."""

    def __init__(self, start: Start, quantizers: nn.ModuleDict, factors: tuple[str, str]) -> None:
        super().__init__(start)
        self._factors = quantizers, factors  # a tuple, so that they do not become this module's children

    def follows(self, key: str) -> bool:
        return key in self._factors[1]

    def scale(self) -> Tensor:
        quantizers, keys = self._factors
        first, second = (quantizers[key] for key in keys)
        assert isinstance(first, TrainableQuantizer) and isinstance(second, TrainableQuantizer)
        with torch.no_grad():
            now = self._tiled(first.scale().float() * second.scale().float())
            before = self._tiled(first.initial_scale.float() * second.initial_scale.float())
            return torch.where(
                now == before, self.initial_scale, now
            )  # another tool's product may differ in its last bit

    def _tiled(self, product: Tensor) -> Tensor:
        """A grouped ConvTranspose has fewer weight scales than channels."""
        count = self.initial_scale.numel() // product.numel()
        return product.reshape(-1).repeat(count).reshape(self.initial_scale.shape)


Kind = TypeVar("Kind", bound=type[TrainableQuantizer])
_REGISTRY: dict[tuple[str, str, str], type[TrainableQuantizer]] = {}


def register_quantizer(
    method: str, *, roles: str | Iterable[str] = ROLES, grids: str | Iterable[str] = GRIDS
) -> Callable[[Kind], Kind]:
    """A decorator that makes a subclass of `TrainableQuantizer` the training method of that name.

    `roles` are "weights" and "activations"; `grids` are "power_of_two", "symmetric", "uniform" and "codebook".
    """
    keys = list(itertools.product(_among(roles, ROLES), _among(grids, GRIDS), [word(method)]))

    def register(kind: Kind) -> Kind:
        if not (isinstance(kind, type) and issubclass(kind, TrainableQuantizer)):
            raise ConfigError(f"{kind!r} cannot be a quantizer: make it a subclass of qcompiler.TrainableQuantizer.")
        _REGISTRY.update(dict.fromkeys(keys, kind))
        return kind

    return register


def known_method(role: str, method: object) -> str:
    known = list(dict.fromkeys(name for own, _, name in _REGISTRY if own == role))
    if (name := word(str(method))) not in known:
        hint = suggestion(name, known) or f" There are {', '.join(known)}, and qcompiler.register_quantizer adds more."
        raise ConfigError(f"there is no training method '{method}' for {role}.{hint}")
    return str(name)


def make_quantizer(start: Start, method: str) -> TrainableQuantizer:
    key = start.role, start.grid, known_method(start.role, method)
    if key not in _REGISTRY:
        raise ConfigError(
            f"the model has {start.role} on a {start.grid} grid, for which '{method}' is not registered. "
            "Register it for that grid, or choose another method."
        )
    return _REGISTRY[key](start)


def _among(given: str | Iterable[str], known: tuple[str, ...]) -> list[str]:
    names = [word(name) for name in ([given] if isinstance(given, str) else given)]
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"'{unknown[0]}' is not one of {', '.join(known)}.")
    return names


register_quantizer("ste")(TrainableQuantizer)
register_quantizer("threshold")(TrainedThreshold)
register_quantizer("lsq")(LearnedStep)

"""The plan: which tensors are quantized, and how. It refers to tensors and nodes by name."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from typing import Literal

from qcompiler.ir.model import Array
from qcompiler.ir.quantizer import Format, Quantizer

Role = Literal["activation", "weight", "constant", "bias"]
Bits = int | Literal["float"]
ErrorFunction = Callable[[Array, Array, Array], float]  # (values, quantized values, how often each occurs) → cost
SQUARED = ("mse", "hessian")  # the searches for the least squared error, which later fitting may take further


@dataclass(frozen=True)
class Search:
    """How a range is chosen."""

    method: str | ErrorFunction = "mse"
    p: float = 3.0
    percentile: float = 99.99
    z_threshold: float | None = None


@dataclass
class Slot:
    """One quantized tensor."""

    tensor: str
    role: Role
    format: Format
    candidates: tuple[Format, ...] = ()
    readers: frozenset[str] | None = None  # the nodes that see quantized values; None is all, graph outputs too
    axis: int | None = None  # of the channels or blocks
    tie: str | None = None  # slots with the same tie share one quantizer
    search: Search = Search()
    bounds: tuple[float, float] | None = None  # a range given by the user
    dynamic: bool = False  # the runtime computes the scale, for each run
    fixed: bool = False  # the target or the input file dictates the quantizer
    quantizer: Quantizer | None = None
    integers: Array | None = None  # of a constant, where they are not simply the nearest

    def seen_by(self, node: str) -> bool:
        return self.readers is None or node in self.readers


@dataclass(frozen=True)
class Correction:
    """An amount added to `bias` to cancel the mean error of quantizing `cause`."""

    bias: str
    cause: str
    shift: Array


@dataclass(frozen=True)
class Choice:
    """What a rule or a repair asks for one node; None leaves the default."""

    weight_bits: Bits | None = None
    activation_bits: Bits | None = None
    weight_method: str | None = None
    activation_method: str | None = None
    weight_search: Search | None = None
    activation_search: Search | None = None
    activation_range: tuple[float, float] | None = None
    dynamic: bool | None = None
    why: str | None = None  # for the summary, where it was neither

    def then(self, later: Choice) -> Choice:
        return replace(self, **{key: value for key, value in vars(later).items() if value is not None})


@dataclass(frozen=True)
class Timeline:
    """The order in which a model runs, and the activations that are live during each step."""

    shapes: dict[str, tuple[int, ...]]  # of the inputs that it was counted for
    steps: tuple[str, ...]  # the first node of each op or fused group
    cuts: tuple[int, ...]  # in bytes
    tensors: tuple[tuple[str, ...], ...] = ()  # of each cut; empty where the file is from before they were listed


@dataclass
class Plan:
    slots: dict[str, Slot] = field(default_factory=dict)
    groups: list[tuple[str, ...]] = field(default_factory=list)  # nodes that the target runs as one
    choices: dict[str, Choice] = field(default_factory=dict)  # by node
    repairs: dict[str, Choice] = field(default_factory=dict)  # by tensor; they reach its slot alone
    corrections: dict[tuple[str, str], Correction] = field(default_factory=dict)
    adopted: dict[str, Slot] = field(default_factory=dict)  # quantizers that came with the model
    fenced: set[str] = field(default_factory=set)  # float layers that the runtime must not quantize by itself
    folded: set[str] = field(default_factory=set)  # float layers whose weights are dequantized once, at load
    normalized: set[str] = field(default_factory=set)  # layers that took in a BatchNormalization
    selected: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by node, the rules that chose it
    rotated: bool = False  # the residual stream was
    schedule: Timeline | None = None
    finished: bool = False  # a floor was checked on these very numbers, so no later pass may fit them again

    def of(self, *roles: Role) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.role in roles]

    def ties(self, *roles: Role) -> dict[str, list[Slot]]:
        """The slots, grouped by the quantizer that they share."""
        tied: dict[str, list[Slot]] = defaultdict(list)
        for slot in self.of(*roles):
            tied[slot.tie or slot.tensor].append(slot)
        return dict(tied)

    def correct(self, bias: str, cause: str, shift: Array) -> None:
        self.corrections[bias, cause] = Correction(bias, cause, shift)

    def inherit(self, heir: str, merged: str) -> None:
        """What rules said of a node now holds for the one that it was merged into. The later rule wins."""
        if merged in self.selected:
            first, last = sorted((heir, merged), key=lambda name: max(self.selected.get(name, (-1,))))
            self.choices[heir] = self.choices.get(first, Choice()).then(self.choices[last])
            self.selected[heir] = (*self.selected.get(heir, ()), *self.selected.pop(merged))

    def has_range(self, nodes: Iterable[str]) -> bool:
        """Whether a rule gave one of them a range, which rescaling would make mean something else."""
        return any(self.choices[name].activation_range for name in nodes if name in self.choices)

    def part(self, tensors: Collection[str]) -> Plan:
        """All that emitting a part of the graph needs, which has these tensors. The slots are shared."""
        slots = {name: self.slots[name] for name in tensors if name in self.slots}
        corrections = {key: each for key, each in self.corrections.items() if each.bias in tensors}
        return Plan(slots, corrections=corrections, fenced=self.fenced, folded=self.folded)

    def only(self, tensors: Collection[str]) -> Plan:
        """Their slots, and the corrections for them."""
        slots = {name: self.slots[name] for name in tensors if name in self.slots}
        return Plan(slots, corrections={key: each for key, each in self.corrections.items() if each.cause in slots})

    def copy(self) -> Plan:
        plan = Plan(**{key: copy.copy(item) for key, item in vars(self).items()})
        return replace(plan, slots={name: replace(slot) for name, slot in self.slots.items()})

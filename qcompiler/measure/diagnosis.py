"""Each quantizer's share of the error at the model's outputs.

The errors of different quantizers add up, nearly. So groups of them are switched on in an otherwise float model, and
only a group that matters is split further: a few dozen short runs find the culprits among hundreds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.ir.plan import Plan, Slot
from qcompiler.ir.program import Program, producer
from qcompiler.log import Suspect
from qcompiler.measure.errors import as_array, decibels
from qcompiler.measure.quality import Reference
from qcompiler.measure.tracer import Tracer
from qcompiler.qdq.emit import stored_values
from qcompiler.quantizers.activations import noise_share
from qcompiler.quantizers.histogram import Histogram

_FAN_OUT = 4


@dataclass(frozen=True)
class Unit:
    """Slots that share one quantizer."""

    slots: tuple[Slot, ...]
    node: str
    noise: float  # over the signal, in the tensor itself

    @property
    def first(self) -> Slot:
        return self.slots[0]

    @property
    def tensors(self) -> list[str]:
        return [slot.tensor for slot in self.slots]

    def suspect(self, share: float | None = None) -> Suspect:
        return Suspect(self.first.tensor, self.node, decibels(self.noise), share)


@dataclass(frozen=True, eq=False)
class Finding:
    unit: Unit
    error: float  # at the outputs
    measured: bool  # by itself; else it has a part of its group's error, by its own noise


def units(program: Program, histograms: Mapping[str, Histogram]) -> list[Unit]:
    """In the order of the graph."""
    tensors, found = program.tensors(), []
    order = {name: index for index, name in enumerate(tensors)}
    for tied in program.plan.ties("activation", "weight", "constant").values():
        slot, tensor = tied[0], tensors[tied[0].tensor]
        noise = 0.0
        if slot.role != "activation":
            error = stored_values(slot, tensor.values)
            error -= tensor.values
            noise = float(np.vdot(error, error)) / max(float(np.vdot(tensor.values, tensor.values)), 1e-30)
        elif slot.quantizer is not None and (histogram := histograms.get(slot.tensor)) and not histogram.empty:
            noise = noise_share(histogram, slot.quantizer)
        maker = producer(tensor) if slot.readers is None else None
        node = maker or next(node for node in tensor.outputs if slot.seen_by(node.name))
        found.append(Unit(tuple(tied), node.name, noise))
    return sorted(found, key=lambda unit: order[unit.first.tensor])


class Diagnosis:
    """It remembers what it has measured, so after a repair only the groups that changed are run again."""

    def __init__(
        self, probe: Reference, histograms: Mapping[str, Histogram], resolution: float, advance: Callable[[int], None]
    ) -> None:
        """A quantizer with more than `resolution` of the error is measured by itself."""
        self.probe, self.histograms, self.resolution, self.advance = probe, histograms, resolution, advance
        self._errors: dict[Hashable, float] = {}
        self._group_of: dict[str, int] = {}  # by a unit's first tensor
        self._tracer: Tracer | None = None

    def error_of(self, program: Program, tensors: Iterable[str]) -> float:
        """The output error when only those tensors are quantized."""
        plan = program.plan.only(list(tensors))
        if plan.slots and (key := frozenset(map(_state, plan.slots.values()))) not in self._errors:
            self.advance(len(self._errors))
            self._errors[key] = self._measured(program, plan)
        return self._errors[key] if plan.slots else 0.0

    def _measured(self, program: Program, plan: Plan) -> float:
        probe = self.probe
        if self._tracer is None or self._tracer.slicer.program.graph is not program.graph:
            batches = zip(probe.wanted, probe.data.batches(probe.batch_size), strict=False)
            self._tracer = Tracer(replace(program), [batch.feeds for _, batch in batches], probe.names)
        got = [
            [as_array(moved.get(name, still)) for name, still in zip(probe.names, wanted, strict=True)]
            for (moved,), wanted in zip(self._tracer.trace([plan]), probe.wanted, strict=True)
        ]
        return probe.judge(got).error

    def findings(self, program: Program) -> list[Finding]:
        """The worst first."""

        def error(part: list[Unit]) -> float:
            return self.error_of(program, (name for unit in part for name in unit.tensors))

        earlier: dict[Hashable, list[Unit]] = {}
        for unit in units(program, self.histograms):
            earlier.setdefault((self._group_of.get(unit.first.tensor), unit.first.role == "weight"), []).append(unit)
        groups = list(earlier.values())
        while groups:
            least = self.resolution * sum(map(error, groups))
            worst = max((group for group in groups if len(group) > 1), key=error, default=None)
            if worst is None or error(worst) <= least:
                break
            size = -(-len(worst) // _FAN_OUT)
            groups = [group for group in groups if group is not worst]
            groups += [worst[start : start + size] for start in range(0, len(worst), size)]
        self._group_of = {unit.first.tensor: number for number, group in enumerate(groups) for unit in group}
        found = []
        for group in groups:
            noises = np.nan_to_num([unit.noise for unit in group], nan=1, posinf=1) + 1e-12
            shares = (error(group) * noises / noises.sum()).tolist()
            found += [Finding(unit, share, len(group) == 1) for unit, share in zip(group, shares, strict=True)]
        return sorted(found, key=lambda finding: (-finding.error, -finding.unit.noise))


def _state(slot: Slot) -> Hashable:
    grid = None if slot.quantizer is None else (slot.quantizer.scale.tobytes(), slot.quantizer.zero_point.tobytes())
    return slot.tensor, slot.format, slot.readers, slot.dynamic, grid

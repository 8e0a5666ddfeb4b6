"""Choosing which quantizers to repair on the way to a quality floor, so that as little as possible is given up."""

from __future__ import annotations

from qcompiler.config import Config
from qcompiler.ir.layers import weight_indices
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program
from qcompiler.measure.diagnosis import Finding
from qcompiler.measure.quality import Quality
from qcompiler.search.remedies import wider

_FLOAT_COST = 32  # in bits a weight, as for widening; it stands for the lost integer kernel too


def share_to_remove(quality: Quality, config: Config, round: int) -> float:
    """The part of the error that stands between `quality` and the floor. Early rounds take 6 dB or so at most."""
    if config.min_sqnr is not None and (gap_db := config.min_sqnr - (quality.worst_db or 0)) > 0:
        return 1 - 10 ** (-min(gap_db + 0.3, 6 * (round + 1)) / 10)
    # Predictions flip in proportion to the amplitude of the noise, roughly.
    left = ((config.max_drop or 0) / max(quality.drop or 0, 1e-300)) ** 2
    return 1 - min(max(left, 0.25), 0.7)


def cheapest(program: Program, found: list[Finding], wanted: float) -> list[Finding]:
    """Those whose repair removes the `wanted` error at the least cost."""
    tensors = program.tensors()

    def weights(finding: Finding) -> int:
        nodes = [node for name in finding.unit.tensors for node in (*tensors[name].inputs, *tensors[name].outputs)]
        return sum(node.inputs[index].values.size for node in nodes for index in weight_indices(node))

    def removed(chosen: list[Finding]) -> float:
        """A layer that goes to float takes with it the quantizers that it alone reads."""
        slots = [each.unit.first for each in chosen]
        floats = {name for slot in slots if slot.role == "weight" and not wider(slot) for name in slot.readers or ()}
        return sum(each.error for each in found if each in chosen or _serves_only(each.unit.first, floats))

    sizes = {each: weights(each) for each in found}
    overhead = 1 + sum(sizes.values()) / max(len(sizes), 1) / 4  # a small layer is not free: it may run at many places
    chosen: list[Finding] = []
    for each in sorted(found, key=lambda each: -removed([each]) / (sizes[each] + overhead) / _cost(each.unit.first)):
        if not chosen or (removed(chosen) < wanted and removed([*chosen, each]) > removed(chosen)):
            chosen.append(each)
    for each in chosen[::-1]:  # a later choice may have made an earlier one needless
        if (rest := [other for other in chosen if other is not each]) and removed(rest) >= wanted:
            chosen = rest
    return chosen


def _cost(slot: Slot) -> int:
    bits = wider(slot)
    return _FLOAT_COST if bits is None else bits - slot.format.bits


def _serves_only(slot: Slot, nodes: set[str]) -> bool:
    return slot.readers is not None and slot.readers <= nodes

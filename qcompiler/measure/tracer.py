"""What a few quantizers alone do to an otherwise float program.

The float slice before them goes on from where the last trace began, and the one after them serves all their variants.
Emitting is the dear part, so only the stretch that holds them is emitted, and a lone quantizer is applied in numpy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from qcompiler.ir.plan import Plan
from qcompiler.ir.program import Program, is_constant, within
from qcompiler.qdq.emit import stored_values
from qcompiler.runtime.slices import Slice, Slicer, Stepper, Values


class Tracer:
    def __init__(self, program: Program, batches: list[Values], points: Sequence[str]) -> None:
        """The effects are read at the tensors `points`."""
        self.slicer, self.batches, self.points = Slicer(program), batches, points
        self._stepper, self._tensors = Stepper(self.slicer, batches, None, "exact"), program.tensors()
        self._touched = [
            {tensor.name for each in within(node) for tensor in (*each.inputs, *each.outputs)}
            for node in self.slicer.nodes
        ]

    def places(self, plans: Sequence[Plan]) -> list[int]:
        """Of the nodes that make or read what the plans change. Traces are quickest in the order of these."""
        names = _changed(plans)
        return [index for index, touched in enumerate(self._touched) if not names.isdisjoint(touched)]

    def trace(self, plans: Sequence[Plan]) -> Iterator[list[Values]]:
        """For each batch and each of the plans, which are for the same tensors: the points that it reaches."""
        slicer, places, lone = self.slicer, self.places(plans), all(map(self._is_lone, plans))
        moved = {name for index in places for name in slicer.makes[index]}
        for makes, reads in zip(slicer.makes, slicer.reads, strict=True):
            moved.update(() if moved.isdisjoint(reads) else makes)
        points = [name for name in self.points if name in moved]

        def back(wanted: list[str], last: int) -> tuple[list[int], list[str]]:
            """To tensors that have not moved, or that the nodes up to `last` make."""
            return slicer.trace_back(
                wanted, lambda n: slicer.can_feed(n) and (n not in moved or slicer.maker[n] <= last)
            )

        if lone:
            before = back(points, max(slicer.maker.get(name, -1) for name in plans[0].slots))[1]
            between, stretches = [*before, *_changed(plans)], [self._applied(plan, plans) for plan in plans]
        else:
            again, between = back(points, places[-1])
            if again and again[0] <= places[-1]:  # a sequence spans the end of the stretch
                between = points
            before = back(between, -1)[1]
            stretches = [slicer.slice(between, before, plan, "exact") for plan in plans]
        rest = slicer.slice(points, between, mode="exact")
        if places[0] < self._stepper.cut:
            self._stepper = Stepper(slicer, self.batches, None, "exact")
        for values in self._stepper.values_at(slicer.nodes[places[0]], before):
            yield [rest(stretch(values)) for stretch in stretches]

    def _is_lone(self, plan: Plan) -> bool:
        """Whether it has one fixed grid, on a tensor that a slice can start at, and that all see quantized."""
        slot, *others = plan.slots.values()
        slicer, tensor = self.slicer, self._tensors[slot.tensor]
        made = slicer.makes[slicer.maker[slot.tensor]] if slot.tensor in slicer.maker else []
        fed = is_constant(tensor) or (slot.tensor in slicer.tensors and all(map(slicer.can_feed, made)))
        hidden = slot.readers is not None and slicer.program.is_output(tensor)
        return fed and not (others or slot.dynamic or hidden) and all(slot.seen_by(n.name) for n in tensor.outputs)

    def _applied(self, plan: Plan, variants: Sequence[Plan]) -> Slice:
        ((name, slot),) = plan.slots.items()
        new = {each: self._tensors[each].values for each in _changed(variants) if is_constant(self._tensors[each])}
        for each in plan.corrections.values():
            new[each.bias] = new[each.bias] + each.shift.astype(np.float32)
        if name not in new:
            return lambda values: {**values, **new, name: np.asarray(stored_values(slot, values[name]))}
        new[name] = np.asarray(stored_values(slot, new[name]))
        return lambda values: {**values, **new}


def _changed(plans: Sequence[Plan]) -> set[str]:
    return {name for plan in plans for name in (*plan.slots, *(each.bias for each in plan.corrections.values()))}

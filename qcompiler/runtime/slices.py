"""Running part of a program's main graph: what lies between the tensors that are known and those that are wanted.

A slice shares its nodes with the program, so making one costs what the part costs, however large the whole is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from qcompiler.ir import serialize
from qcompiler.ir.plan import Plan
from qcompiler.ir.program import Names, Node, Program, within
from qcompiler.qdq.emit import emit
from qcompiler.runtime.session import Mode, Session

Values = dict[str, Any]  # by tensor
Slice = Callable[[Mapping[str, Any]], Values]

_STATE_BYTES = 400 << 20


class Slicer:
    """Nodes go by their place in the main graph. Constants may change while it is in use, but not the wiring."""

    def __init__(self, program: Program) -> None:
        self.program, self.nodes = program, list(program.graph.nodes)
        self.place = {node.name: index for index, node in enumerate(self.nodes)}
        self.makes = [[tensor.name for tensor in node.outputs if tensor.name] for node in self.nodes]
        self.maker = {name: index for index, names in enumerate(self.makes) for name in names}
        variables = (*program.graph.inputs, *(tensor for node in self.nodes for tensor in node.outputs))
        self.tensors = {tensor.name: tensor for tensor in variables if tensor.name}
        read = ((tensor.name for each in within(node) for tensor in each.inputs) for node in self.nodes)
        self.reads = [[name for name in names if name in self.tensors] for names in read]
        self.last_read = {name: index for index, names in enumerate(self.reads) for name in names}

    def can_feed(self, name: str) -> bool:
        """Whether a slice can start at it. A sequence or a map must be made again, and numpy has no bfloat16."""
        dtype = self.tensors[name].dtype
        return dtype is not None and np.dtype(dtype).type.__module__ == "numpy"

    def trace_back(self, wanted: Iterable[str], is_known: Callable[[str], bool]) -> tuple[list[int], list[str]]:
        """The nodes that compute `wanted`, and the known tensors and inputs that they start from."""
        indices, starts, pending = set[int](), dict[str, None](), list(wanted)
        while pending:
            if (name := pending.pop()) not in self.maker or is_known(name):
                starts[name] = None
            elif (index := self.maker[name]) not in indices:
                indices.add(index)
                pending += self.reads[index]
        return sorted(indices), list(starts)

    def slice(
        self,
        wanted: Iterable[str],
        known: Collection[str] = (),
        plan: Plan | None = None,
        mode: Mode = "default",
        lean: bool = False,
    ) -> Slice:
        """A function from the inputs and the `known` tensors to the `wanted` ones: in float, or as `plan` has them.

        A constant that is among the `known` is fed too.
        """
        names = list(dict.fromkeys(wanted))
        new = [name for name in names if name in self.maker and name not in known]
        session = None
        if new:
            view = self._view(new, set(known), plan or Plan())
            model = emit(view) if view.plan.slots else serialize.write(view)
            session = Session(model.with_inputs(known), mode, lean=lean)

        def run(values: Mapping[str, Any]) -> Values:
            found = {**values, **dict(zip(new, session.run(values) if session else (), strict=True))}
            return {name: found[name] for name in names}

        return run

    def _view(self, outputs: list[str], known: set[str], plan: Plan) -> Program:
        indices, inputs = self.trace_back(outputs, known.__contains__)
        ends = ([self.tensors[name] for name in names] for names in (inputs, outputs))
        graph = gs.Graph([self.nodes[index] for index in indices], *ends, "slice")
        view = replace(self.program, graph=graph, tensor_names=Names(), node_names=Names())
        view.plan, view.outputs = plan.part(view.tensors()), view.outputs | set(outputs)
        inner = known & self.maker.keys()  # the shape that an output declares need not be true
        view.declared = {name: each for name, each in view.declared.items() if name not in inner}
        return view


class Stepper:
    """Holds every batch's live tensors at one cut of the graph, and computes from there.

    The cut moves forward wherever its tensors fit in a fixed amount of memory. Past wider cuts, a stretch is run again.
    The part of `plan` that lies beyond the cut may still change.
    """

    def __init__(self, slicer: Slicer, batches: Iterable[Values], plan: Plan | None, mode: Mode) -> None:
        self.slicer, self.states, self.plan, self.mode = slicer, list(batches), plan, mode
        self.cut = 0

    def values_at(self, node: Node, names: Sequence[str]) -> Iterator[Values]:
        """Each batch's values of tensors that are read by `node` or after it. Nodes come in the graph's order."""
        slicer, cut = self.slicer, self.slicer.place[node.name]
        made = (name for each in slicer.makes[self.cut : cut] for name in each)
        live = [name for name in (*self.states[0], *made) if slicer.last_read.get(name, -1) >= cut]
        movable = all(map(slicer.can_feed, live))
        run = slicer.slice([*(live if movable else ()), *names], self.states[0], self.plan, self.mode)
        for index, state in enumerate(self.states):
            found = run(state)
            if index == 0:
                movable = movable and sum(found[name].nbytes for name in live) * len(self.states) <= _STATE_BYTES
            if movable:  # a copy lets go of the session's memory
                self.states[index] = {name: state[name] if name in state else found[name].copy() for name in live}
            yield {name: found[name] for name in names}
        self.cut = cut if movable else self.cut

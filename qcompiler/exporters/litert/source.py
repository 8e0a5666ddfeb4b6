"""A QDQ model made ready for writing: lifted, with every shape known, and all that needs no input computed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from qcompiler.exporters.litert import grids
from qcompiler.ir import composites, ops, serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, is_constant, kind, position, producer, rewrite, subgraphs
from qcompiler.qdq.lift import lift
from qcompiler.runtime.session import Session


@dataclass
class Source:
    """Each activation's quantizer is an Identity node, so that what reads it and what does not is in the graph."""

    program: Program
    snaps: dict[str, Slot] = field(default_factory=dict)  # by the name of that node

    @classmethod
    def of(cls, model: Model) -> Source:
        source = cls(lift(model))
        tensors = source.program.tensors()
        for slot in source.program.plan.of("activation"):
            source._mark(slot, tensors[slot.tensor])
        source.program.tidy()
        composites.recognise(source.program)
        return source

    def _mark(self, slot: Slot, tensor: Tensor) -> None:
        program, maker = self.program, producer(tensor)
        readers = [node for node in tensor.outputs if slot.seen_by(node.name)]
        if slot.readers is None and maker is not None:
            inner, _ = program.detach_output(maker, tensor.name, position(maker.outputs, tensor))
            snapped = program.add("Identity", [inner], tensor, maker)
        elif readers:
            snapped = program.add("Identity", [tensor], tensor.name, readers[0])
            program.redirect(tensor, snapped, readers)
        else:
            return
        self.snaps[snapped.inputs[0].name] = slot

    def computed_once(self) -> list[Node]:
        """The nodes whose results follow from shapes and float constants. Quantized constants stay as they are."""
        known, found = set[str](), []
        for node in self.program.graph.nodes:
            given = (t for t in node.inputs if t.name and t.name not in known)
            is_fixed = all(is_constant(t) and t.name not in self.program.plan.slots for t in given)
            is_pure = kind(node) not in ops.RANDOM and not subgraphs(node) and node.name not in self.snaps
            if kind(node) in ("Shape", "Size") or (is_fixed and is_pure):
                known.update(tensor.name for tensor in node.outputs)
                found.append(node)
        return found

    def settle(self, feeds: Mapping[str, Array]) -> None:
        """Give every tensor the shape and type that it has in a run on `feeds`, and fold what is computed once."""
        program, model = self.program, serialize.write(self.program)
        made = [tensor for node in program.graph.nodes for tensor in node.outputs if tensor.name]
        inner = (tensor for tensor in made if not program.is_output(tensor))
        model.proto.graph.output.extend(onnx.ValueInfoProto(name=tensor.name) for tensor in inner)
        session = Session(model, "unoptimized", lean=True)
        results = {**feeds, **dict(zip(session.outputs, session.run(feeds), strict=True))}
        for tensor in (*program.graph.inputs, *made):
            result = results[tensor.name]
            if isinstance(result, np.ndarray):  # a sequence is only ever met in what is folded next
                tensor.dtype, tensor.shape = result.dtype, list(result.shape)
        for node in self.computed_once():
            for tensor in (t for t in node.outputs if isinstance(results.get(t.name), np.ndarray)):
                folded = program.constant(tensor.name, results[tensor.name])
                program.redirect(tensor, folded)
                program.graph.outputs = [folded if each is tensor else each for each in program.graph.outputs]
        program.tidy()


def unrounded(model: Model) -> Model:
    """The model with its activations clipped to their grids' ranges, but not rounded."""
    source = Source.of(model)
    for node in source.program.nodes("Identity"):
        slot = source.snaps.get(node.name)
        if slot is not None and slot.quantizer is not None:
            ends = np.array(grids.span(slot.quantizer), np.float32)
            rewrite(node, "Clip", [node.inputs[0], *(source.program.constant("end", end) for end in ends)])
    return serialize.write(source.program)

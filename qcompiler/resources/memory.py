"""Activation memory: the steps that a program runs in, and the buffers that are live during each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qcompiler.ir import ops
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, kind, producer, within

# What decides a tensor's bits: the name of a quantizer (a tie, or a slot that has none), or else their number.
Width = str | int

_ALIASES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_SIZE_READERS = ("Shape", "Size")


@dataclass(frozen=True)
class Size:
    shape: tuple[int, ...]
    bits: int  # of an element, as the graph types it

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Buffer:
    tensor: str
    elements: int
    width: Width


@dataclass(frozen=True)
class Step:
    """One op, or one fused group. Buffers and steps go by their numbers."""

    nodes: tuple[str, ...]
    after: frozenset[int]  # the steps whose results it needs
    reads: frozenset[int]
    makes: tuple[int, ...]


@dataclass(frozen=True)
class Flow:
    """The steps, in the program's order. A buffer that no step makes is an input."""

    steps: tuple[Step, ...]
    buffers: tuple[Buffer, ...]
    kept: frozenset[int]  # the outputs, which live to the end

    def spans(self, order: Sequence[int] | None = None) -> list[range]:
        """For each buffer, the places in the order at which it is live."""
        first, last = [0] * len(self.buffers), [-1] * len(self.buffers)
        for place, index in enumerate(range(len(self.steps)) if order is None else order):
            for buffer in self.steps[index].makes:
                first[buffer] = last[buffer] = place
            for buffer in self.steps[index].reads:
                last[buffer] = place
        return [range(first[b], len(self.steps) if b in self.kept else last[b] + 1) for b in range(len(first))]

    def cuts(self, sizes: Sequence[int], order: Sequence[int] | None = None) -> list[int]:
        """What is live during each step: its inputs, its outputs, and all that later steps need."""
        changes = [0] * (len(self.steps) + 1)
        for size, span in zip(sizes, self.spans(order), strict=True):
            changes[span.start] += size
            changes[span.stop] -= size
        return list(itertools.accumulate(changes[:-1]))

    def live(self) -> list[tuple[str, ...]]:
        """The tensors of each cut, the oldest first."""
        names: list[list[str]] = [[] for _ in self.steps]
        for buffer, span in zip(self.buffers, self.spans(), strict=True):
            for place in span:
                names[place].append(buffer.tensor)
        return [tuple(each) for each in names]


def key_of(slot: Slot) -> str:
    return slot.tie or slot.tensor


def flow_of(program: Program, sizes: Mapping[str, Size]) -> Flow:
    """An If, Loop or Scan is one step. A reshape is an alias, unless it changes the quantizer."""
    buffers: list[Buffer] = []
    homes: dict[str, int] = {}  # each tensor's buffer
    makers: dict[str, int] = {}
    widths: dict[str, Width] = {}

    def place(tensor: Tensor) -> tuple[int, ...]:
        """Give the tensor a buffer. Returns it, if it is new."""
        node, width = producer(tensor), widths[tensor.name]
        source = homes.get(node.inputs[0].name) if node is not None and kind(node) in _ALIASES else None
        if source is not None and buffers[source].width == width:
            homes[tensor.name] = source
            return ()
        homes[tensor.name] = len(buffers)
        buffers.append(Buffer(tensor.name, sizes[tensor.name].elements, width))
        return (homes[tensor.name],)

    for tensor in (*program.graph.inputs, *(t for node in program.graph.nodes for t in node.outputs if t.name)):
        widths[tensor.name] = _width(program, tensor, widths, sizes[tensor.name].bits)
    for tensor in program.graph.inputs:
        place(tensor)
    steps: list[Step] = []
    for nodes in _fused(program):
        read = [t.name for node in nodes for reader in within(node) for t in reader.inputs if t.name in homes]
        made = [t for node in nodes for t in node.outputs if t.name and _leaves(program, t, nodes)]
        after = frozenset(makers[name] for name in read if name in makers)
        makes = tuple(buffer for tensor in made for buffer in place(tensor))
        makers.update({tensor.name: len(steps) for tensor in made})
        steps.append(Step(tuple(node.name for node in nodes), after, frozenset(homes[name] for name in read), makes))
    return Flow(tuple(steps), tuple(buffers), frozenset(homes[tensor.name] for tensor in program.graph.outputs))


def _fused(program: Program) -> list[list[Node]]:
    """The nodes of each step. A group runs when its last node does, so nothing else may need its earlier ones."""
    nodes = {node.name: node for node in program.graph.nodes}
    places = {name: place for place, name in enumerate(nodes)}
    steps = {name: [node] for name, node in nodes.items()}
    for group in program.plan.groups:
        if all(len(steps.get(name, ())) == 1 for name in group):
            members = [nodes[name] for name in sorted(group, key=places.__getitem__)]
            if not any(t.outputs and _leaves(program, t, members) for node in members[:-1] for t in node.outputs):
                steps.update({name: [] for name in group} | {members[-1].name: members})
    return [members for members in steps.values() if members]


def _leaves(program: Program, tensor: Tensor, step: list[Node]) -> bool:
    outside = any(all(reader is not node for node in step) for reader in tensor.outputs)
    return outside or program.is_output(tensor)


def _width(program: Program, tensor: Tensor, widths: Mapping[str, Width], bits: int) -> Width:
    """A tensor is held quantized if nothing needs it in float, or if its op only moves quantized values."""
    slot = program.plan.slots.get(tensor.name)
    if slot is not None and not slot.dynamic:
        seen = all(slot.seen_by(node.name) or kind(node) in _SIZE_READERS for node in tensor.outputs)
        if seen and (slot.readers is None or not program.is_output(tensor)):
            return key_of(slot)
    node = producer(tensor)
    if node is None or not ops.op(node).keeps_grid or len(sources := ops.data_inputs(node)) != 1 or bits != 32:
        return bits
    moved = program.plan.slots.get(sources[0].name)
    if moved is not None and moved.role == "activation" and moved.seen_by(node.name) and not moved.dynamic:
        return key_of(moved)
    return widths.get(sources[0].name, bits) if moved is None else bits

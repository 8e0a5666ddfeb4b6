"""A Program: a float graph, the plan for quantizing it, and the edits that passes make.

Every tensor and node has a name that is unique in the whole program, subgraphs included. Constants belong to no
graph, and their arrays are replaced, never written to. An edit may leave dead or unordered nodes; `tidy` ends that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from qcompiler.errors import ModelError
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Plan

# graphsurgeon has no type information. Its tensors compare by name, and nothing can be hashed: use `is`, or names.
Graph: TypeAlias = Any
# With attributes of ours: `owner`, its graph; `scope`, its module or layer path; `modules`, the classes along that.
Node: TypeAlias = Any
Tensor: TypeAlias = Any


class _Node(gs.Node):  # type: ignore[misc]
    __eq__ = object.__eq__  # an edit looks a node up among a tensor's readers, and comparing contents makes that slow


def make_node(
    op: str, name: str, attributes: dict[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor], owner: Graph
) -> Node:
    node = _Node(op, name, attributes, list(inputs), list(outputs))
    node.owner, node.scope, node.modules = owner, "", ()
    return node


def in_scope(scope: str, node: Node) -> bool:
    """Whether the node came from the module or layer of that path, or from one inside it."""
    return f"{node.scope}.".startswith(f"{scope}.")


class Names:
    """Hands out names that are not yet taken. Repeats are numbered from `first`: `output`, `output_2`, …"""

    def __init__(self, taken: Iterable[str] = (), first: int = 2) -> None:
        self.taken, self._first = {"", *taken}, first
        self._last: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._last[wanted] = self._last.get(wanted, self._first - 1) + 1
            name = f"{wanted}_{self._last[wanted]}"
        self.taken.add(name)
        return name


@dataclass
class Program:
    """What a pass edits: a float graph, and the plan for quantizing it."""

    graph: Graph
    header: onnx.ModelProto  # all of the model but its graph
    opset: int
    plan: Plan = field(default_factory=Plan)
    declared: dict[str, onnx.ValueInfoProto] = field(default_factory=dict)  # of inputs, outputs and custom ops
    outputs: set[str] = field(default_factory=set)  # of every graph
    tensor_names: Names = field(default_factory=Names)
    node_names: Names = field(default_factory=Names)
    approximate: bool = False  # a pass has changed the float function on purpose

    def nodes(self, *ops: str) -> Iterator[Node]:
        """The nodes of every graph, or only the standard `ops`. Nodes removed along the way are skipped."""
        for node in list(walk(self.graph)):
            if node.outputs and (not ops or kind(node) in ops):
                yield node

    def tensors(self) -> dict[str, Tensor]:
        found = {tensor.name: tensor for tensor in self.graph.inputs}
        found.update((t.name, t) for node in self.nodes() for t in (*node.inputs, *node.outputs) if t.name)
        return found

    def is_output(self, tensor: Tensor) -> bool:
        return tensor.name in self.outputs

    def sole_reader(self, tensor: Tensor, *ops: str) -> Node | None:
        """The node that alone sees `tensor`, once and in the graph that makes it, if it is one of `ops`."""
        if len(tensor.outputs) != 1 or self.is_output(tensor):
            return None
        reader, source = tensor.outputs[0], producer(tensor)
        if source is not None and source.owner is not reader.owner:
            return None
        return reader if not ops or kind(reader) in ops else None

    def constant(self, name: str, values: Array) -> Tensor:
        return gs.Constant(self.tensor_names.fresh(name), np.asarray(values))

    def variable(self, name: str, like: Tensor | None = None) -> Tensor:
        dtype, shape = (None, None) if like is None else (like.dtype, like.shape)
        return gs.Variable(self.tensor_names.fresh(name), dtype, None if shape is None else list(shape))

    def add(self, op: str, inputs: Sequence[Tensor], output: Tensor | str, near: Node, **attributes: Any) -> Tensor:
        """Add a node to the graph and scope of `near`. A new output is named `output` and typed like input 0."""
        if isinstance(output, str):
            output = self.variable(output, inputs[0] if op in _KEEPS_TYPE else None)
        node = make_node(op, self.node_names.fresh(f"{near.name}/{op}"), attributes, inputs, [output], near.owner)
        node.scope, node.modules = near.scope, near.modules
        near.owner.nodes.append(node)
        return output

    def set_input(self, node: Node, index: int, values: Array, name: str | None = None) -> Tensor:
        """Give `node` a constant input, leaving alone the other readers of the one it had."""
        while len(node.inputs) <= index:
            node.inputs.append(gs.Variable.empty())
        old = node.inputs[index]
        if is_constant(old) and len(old.outputs) == 1:
            old.values = np.asarray(values)
        else:
            node.inputs[index] = self.constant(old.name or name or f"{node.name}.input{index}", values)
        return node.inputs[index]

    def redirect(self, old: Tensor, new: Tensor, readers: Sequence[Node] | None = None) -> None:
        """Make `readers`, or all the readers of `old`, read `new`."""
        for node in list(old.outputs if readers is None else readers):
            for index, tensor in enumerate(node.inputs):
                if tensor is old:
                    node.inputs[index] = new

    def detach_output(self, node: Node, name: str, index: int = 0) -> tuple[Tensor, Tensor]:
        """Give `node` a new output, so that other nodes can go between it and the old one. Returns (new, old)."""
        old = node.outputs[index]
        node.outputs[index] = self.variable(name, old)
        return node.outputs[index], old

    def absorb(self, node: Node, follower: Node) -> None:
        """Remove `follower`, the sole reader of `node`, which now makes its output."""
        output = follower.outputs[0]
        self.remove(follower)
        node.outputs[0] = output

    def bypass(self, node: Node, index: int = 0) -> bool:
        """Remove a node whose output equals its input `index`. One that gives a graph output its name may stay."""
        source, output = node.inputs[index], node.outputs[0]
        maker = producer(source)
        if not self.is_output(output):
            self.remove(node)
            self.redirect(output, source)
        elif maker is not None and maker.owner is node.owner and not self.is_output(source):
            self.remove(node)
            self.redirect(source, output)
            maker.outputs[position(maker.outputs, source)] = output
        else:
            rewrite(node, "Identity", [source])
            return False
        return True

    def remove(self, node: Node) -> None:
        for inner in within(node):
            inner.inputs.clear()
            inner.outputs.clear()

    def tidy(self) -> None:
        """Drop the nodes that no output needs, and put the rest in order, as near to their old one as can be."""
        self._tidy(self.graph)

    def _tidy(self, graph: Graph) -> list[Tensor]:
        """Returns the tensors that `graph` reads from the graphs around it."""
        reads = {id(node): list(node.inputs) for node in graph.nodes}
        for node in graph.nodes:
            for inner in subgraphs(node) if node.outputs else ():
                reads[id(node)] += self._tidy(inner)

        def sources(tensors: list[Tensor]) -> list[Node]:
            return [node for node in map(producer, tensors) if node is not None and node.owner is graph]

        live: set[int] = set()
        pending = sources(graph.outputs)
        while pending:
            if id(node := pending.pop()) not in live:
                live.add(id(node))
                pending += sources(reads[id(node)])
        for node in graph.nodes:
            if id(node) not in live:
                self.remove(node)

        ordered: dict[int, Node] = {}
        entered: set[int] = set()
        stack = [(node, False) for node in reversed(graph.nodes) if id(node) in live]
        while stack:
            node, ready = stack.pop()
            if ready:
                ordered[id(node)] = node
            elif id(node) not in ordered:
                if id(node) in entered:
                    raise ModelError(f"the graph has a cycle through node '{node.name}'. Export the model again.")
                entered.add(id(node))
                stack += [(node, True), *((source, False) for source in reversed(sources(reads[id(node)])))]
        graph.nodes = list(ordered.values())
        if graph is self.graph:
            return []
        variables = (t for node in graph.nodes for t in reads[id(node)] if t.name and not is_constant(t))
        return [tensor for tensor in variables if not sources([tensor])]


_KEEPS_TYPE = {"Add", "Sub", "Mul", "Div", "Identity", "Clip", "Sum", "Sigmoid", "Erf", "Tanh", "HardSigmoid", "Relu"}


def kind(node: Node) -> str:
    """The op type, with its domain in front unless that is ONNX's own."""
    return f"{node.domain}.{node.op}" if node.domain else str(node.op)


def walk(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for inner in subgraphs(node):
            yield from walk(inner)


def within(node: Node) -> list[Node]:
    """The node, and all those in its subgraphs."""
    return [node, *(inner for graph in subgraphs(node) for inner in walk(graph))]


def subgraphs(node: Node) -> list[Graph]:
    return [value for value in node.attrs.values() if isinstance(value, gs.Graph)]


def producer(tensor: Tensor, *ops: str) -> Node | None:
    """The node that makes `tensor`, if it is one of `ops`."""
    node = tensor.inputs[0] if tensor.inputs else None
    return node if node is not None and (not ops or kind(node) in ops) else None


def is_constant(tensor: Tensor) -> bool:
    return isinstance(tensor, gs.Constant)


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype == np.float32


def rank(tensor: Tensor) -> int | None:
    return None if tensor.shape is None else len(tensor.shape)


def given(node: Node, index: int) -> Tensor | None:
    """An optional input."""
    return node.inputs[index] if index < len(node.inputs) and node.inputs[index].name else None


def value(node: Node, index: int) -> Array | None:
    """The values of an input, if it is there and constant."""
    tensor = given(node, index)
    return tensor.values if tensor is not None and is_constant(tensor) else None


def scalar(node: Node, index: int) -> float | None:
    """The value of an input that is one constant number."""
    values = value(node, index)
    return float(values.item()) if values is not None and values.size == 1 and values.dtype.kind in "fiub" else None


def position(tensors: Sequence[Tensor], tensor: Tensor) -> int:
    return next(index for index, other in enumerate(tensors) if other is tensor)


def rewrite(node: Node, op: str, inputs: Sequence[Tensor], **attributes: Any) -> None:
    """Turn `node` into a standard op with the same name and first output."""
    node.op, node.domain, node.attrs, node.inputs = op, None, attributes, list(inputs)
    while len(node.outputs) > 1:
        node.outputs.pop()

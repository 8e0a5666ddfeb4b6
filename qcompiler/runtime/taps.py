"""Making a program's inner tensors into outputs, from inside If, Loop and Scan too.

A tensor in a subgraph has any number of values in one run. They leave as two flat streams, one of their elements and
one of their ranks and shapes: streams can be joined, so any nesting works alike.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.program import Graph, Node, Program, Tensor, kind, producer, subgraphs


@dataclass(frozen=True)
class Tap:
    outputs: tuple[str, ...]  # the tensor itself, or its two streams

    def values(self, results: dict[str, Array]) -> Iterator[Array]:
        if len(self.outputs) == 1:
            yield results[self.outputs[0]]
            return
        elements, shapes = (results[name] for name in self.outputs)
        start = at = 0
        while at < len(shapes):
            shape = shapes[at + 1 : at + 1 + shapes[at]]
            yield elements[start : start + shape.prod()].reshape(shape)
            start, at = start + int(shape.prod()), at + 1 + len(shape)


def tapped(program: Program, names: Sequence[str]) -> tuple[Model, dict[str, Tap]]:
    """A model that computes only the float tensors `names`, and how to read each from its outputs."""
    program = serialize.copy(program)
    tensors = program.tensors()
    parents = {id(graph): node for node in program.nodes() for graph in subgraphs(node)}
    homes = {tensor.name: graph for node in parents.values() for graph in subgraphs(node) for tensor in graph.inputs}
    outputs, taps = [], {}
    for name in names:
        tensor = tensors[name]
        graph = homes.get(name, program.graph) if (maker := producer(tensor)) is None else maker.owner
        streams = [tensor] if graph is program.graph else _streams(program, tensor, graph)
        while graph is not program.graph:
            parent = parents[id(graph)]
            streams, graph = [_EXITS[kind(parent)](program, parent, graph, each) for each in streams], parent.owner
        tensor.dtype = np.dtype(np.float32)
        outputs += streams
        taps[name] = Tap(tuple(each.name for each in streams))
    program.graph.outputs = outputs
    program.tidy()
    return serialize.write(program), taps


def reachable(program: Program) -> set[int]:
    """The ids of the graphs whose tensors can be tapped.

    A Scan's outputs have one shape for all steps, which streams from an If or a Loop within it may not.
    """
    found = {id(program.graph)}
    scans: set[int] = set()
    for node in program.nodes(*_EXITS):
        if id(node.owner) in found and (kind(node) == "Scan" or id(node.owner) not in scans):
            found.update(map(id, subgraphs(node)))
            scans.update(map(id, subgraphs(node) if kind(node) == "Scan" else ()))
    return found


@dataclass(frozen=True)
class _Site:
    """Where nodes are added, for a graph that may have none to stand next to."""

    owner: Graph
    name: str = "tap"
    scope: str = ""
    modules: tuple[str, ...] = ()


def _add(program: Program, graph: Graph, op: str, inputs: list[Tensor], dtype: Any, **attributes: Any) -> Tensor:
    output = program.add(op, inputs, "tap", _Site(graph), **attributes)
    output.dtype, output.shape = np.dtype(dtype), None
    return output


def _flat(program: Program, graph: Graph, tensor: Tensor, dtype: Any) -> Tensor:
    return _add(program, graph, "Reshape", [tensor, program.constant("tap", np.array([-1]))], dtype)


def _streams(program: Program, tensor: Tensor, graph: Graph) -> list[Tensor]:
    shape = _add(program, graph, "Shape", [tensor], np.int64)
    rank = _add(program, graph, "Shape", [shape], np.int64)
    return [_flat(program, graph, tensor, np.float32), _add(program, graph, "Concat", [rank, shape], np.int64, axis=0)]


def _new_output(program: Program, stream: Tensor) -> Tensor:
    output = program.variable("tap")
    output.dtype = stream.dtype
    return output


def _exit_if(program: Program, node: Node, graph: Graph, stream: Tensor) -> Tensor:
    nothing = program.constant("tap", np.zeros(0, stream.dtype))
    for branch in subgraphs(node):
        branch.outputs.append(stream if branch is graph else _add(program, branch, "Identity", [nothing], stream.dtype))
    node.outputs.append(_new_output(program, stream))
    return node.outputs[-1]


def _exit_loop(program: Program, node: Node, body: Graph, stream: Tensor) -> Tensor:
    carried = len(body.inputs) - 2
    so_far, output = _new_output(program, stream), _new_output(program, stream)
    body.inputs.append(so_far)
    body.outputs.insert(1 + carried, _add(program, body, "Concat", [so_far, stream], stream.dtype, axis=0))
    node.inputs.append(program.constant("tap", np.zeros(0, stream.dtype)))
    node.outputs.insert(carried, output)
    return output


def _exit_scan(program: Program, node: Node, body: Graph, stream: Tensor) -> Tensor:
    body.outputs.append(stream)
    node.outputs.append(_new_output(program, stream))
    for key in {"scan_output_axes", "scan_output_directions"} & set(node.attrs):
        node.attrs[key] = [*node.attrs[key], 0]
    return _flat(program, node.owner, node.outputs[-1], stream.dtype)


_EXITS = {"If": _exit_if, "Loop": _exit_loop, "Scan": _exit_scan}

"""Cutting a lifted program into the layers that a comparison lists. Each quantizer belongs to one."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.ir import ops
from qcompiler.ir.layers import LINEAR, Layer, weight_indices
from qcompiler.ir.program import Node, Program, Tensor, is_constant, is_float, kind, producer, rank
from qcompiler.qdq.lift import DEQUANTIZE
from qcompiler.runtime.padding import channels_first


@dataclass(frozen=True)
class Stage:
    tensor: str  # that it ends in
    nodes: tuple[Node, ...]  # any node, and those after it that work on each of its values; none for an input
    axes: tuple[int, ...]  # where the channels may be, the likelier first

    @property
    def name(self) -> str:
        return str(self.nodes[0].name) if self.nodes else self.tensor


def stages(program: Program, source: Program) -> list[Stage]:
    """Of the main graph, in its order."""
    slots, in_source = program.plan.slots, {_end(source, node).name for node in source.graph.nodes if _is_layer(node)}
    ends = {_end(program, node).name for node in program.graph.nodes if _is_layer(node)} | program.outputs
    # Where integer ops stand for layers, they show only where their results turn into floats again.
    ends |= {node.outputs[0].name for node in program.nodes(*DEQUANTIZE) if not is_constant(node.inputs[0])}
    if any(program.nodes(*ops.INTEGER_LAYERS)):
        ends |= in_source
    found, around_convolutions = [], channels_first(program)
    for tensor in (*program.graph.inputs, *(each for node in program.graph.nodes for each in node.outputs)):
        if tensor.name in slots or (tensor.name in ends and is_float(tensor)):
            nodes = [] if (node := producer(tensor)) is None else [node]
            while nodes and (before := _before(program, nodes[0], ends)) is not None:
                nodes.insert(0, before)
            first = tensor.name in around_convolutions or (rank(tensor) or 0) > 3
            layer = Layer.of(program, nodes[0]) if nodes else None
            found.append(Stage(tensor.name, tuple(nodes), (layer.axis,) if layer else (1, -1) if first else (-1, 1)))
    return found


def _is_layer(node: Node) -> bool:
    return kind(node) in LINEAR or bool(weight_indices(node))


def _operand(node: Node) -> Tensor | None:
    """The one tensor of which the node maps each value by itself."""
    variables = [tensor for tensor in node.inputs if tensor.name and not is_constant(tensor)]
    pointwise = ops.op(node).elementwise or kind(node) == "BatchNormalization"
    return variables[0] if pointwise and len(variables) == 1 else None


def _end(program: Program, node: Node) -> Tensor:
    tensor = next(each for each in node.outputs if each.name)
    while tensor.name not in program.plan.slots and (reader := program.sole_reader(tensor)) and _operand(reader):
        tensor = reader.outputs[0]
    return tensor


def _before(program: Program, node: Node, ends: set[str]) -> Node | None:
    tensor = _operand(node)
    if tensor is None or tensor.name in ends or tensor.name in program.plan.slots or not program.sole_reader(tensor):
        return None
    return producer(tensor)

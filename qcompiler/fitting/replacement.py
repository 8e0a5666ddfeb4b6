"""Handing one node to a user's function, as plain ONNX, and putting what comes back in its place."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import onnx
from onnx import helper

from qcompiler.config import Replace
from qcompiler.errors import ConfigError, ModelError, users_code
from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.program import Node, Program, Tensor, is_constant, subgraphs


def replace_node(program: Program, node: Node, function: Replace, where: str) -> list[Node] | None:
    """The new nodes; None if the function leaves this one alone. The one that makes its output takes its name."""
    where = f"{where}: replacing '{node.name}'"
    if subgraphs(node):
        raise ConfigError(f"{where} is not possible, as it holds a subgraph. Select the nodes inside it.")
    constants = {tensor.name: tensor.values.copy() for tensor in node.inputs if is_constant(tensor)}
    with users_code(f"{where} failed"):
        made = function(_as_proto(node), constants)
    if made is None:
        return None
    protos = list(made) if isinstance(made, Iterable) else [made]
    if not protos or not all(isinstance(proto, onnx.NodeProto) for proto in protos):
        raise ConfigError(f"{where} must give an onnx.NodeProto, a list of them, or None.")
    missing = {t.name for t in node.outputs if t.name} - {name for proto in protos for name in proto.output}
    if missing:
        raise ConfigError(f"{where} gave no node that makes its output '{min(missing)}'.")
    try:
        return _splice(program, node, _read(node, protos, constants, program.opset))
    except ModelError as error:
        raise ConfigError(f"{where}: {str(error).partition(', which')[0]}, which is not defined.") from None


def _as_proto(node: Node) -> onnx.NodeProto:
    names = ([tensor.name for tensor in tensors] for tensors in (node.inputs, node.outputs))
    proto = helper.make_node(node.op, next(names), next(names), node.name, domain=node.domain)
    for key, item in node.attrs.items():
        proto.attribute.append(item if isinstance(item, onnx.AttributeProto) else helper.make_attribute(key, item))
    return proto


def _read(node: Node, protos: list[onnx.NodeProto], constants: dict[str, Array], opset: int) -> Program:
    """The new nodes, as a program of their own."""
    inputs = dict.fromkeys(t.name for t in node.inputs if t.name and not is_constant(t))
    ends = [[onnx.ValueInfoProto(name=name) for name in names if name] for names in (inputs, _names(node.outputs))]
    graph = helper.make_graph(protos, "replacement", ends[0], ends[1])
    model = Model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]))
    for name, given in constants.items():
        values = np.asarray(given)
        model.add_initializer(name, values.astype(np.float32) if values.dtype == np.float64 else values)
    return serialize.read(model)


def _names(tensors: Iterable[Tensor]) -> list[str]:
    return [tensor.name for tensor in tensors]


def _splice(program: Program, node: Node, new: Program) -> list[Node]:
    known = {tensor.name: tensor for tensor in (*node.inputs, *node.outputs)}
    for name, tensor in new.tensors().items():
        old = known.get(name)
        if not is_constant(tensor):
            known[name] = program.variable(name) if old is None else old
        elif old is None or not (is_constant(old) and np.array_equal(old.values, tensor.values)):
            known[name] = program.constant(name, tensor.values)
    first, parts = node.outputs[0], list(new.graph.nodes)
    program.remove(node)
    for part in parts:
        if subgraphs(part):
            raise ConfigError(f"the replacement for '{node.name}' holds a subgraph. Use plain nodes.")
        part.inputs, part.outputs = ([known.get(t.name, t) for t in each] for each in (part.inputs, part.outputs))
        keeps_name = any(tensor is first for tensor in part.outputs)
        part.name = node.name if keeps_name else program.node_names.fresh(f"{node.name}/{part.op}")
        part.owner, part.scope, part.modules = node.owner, node.scope, node.modules
        node.owner.nodes.append(part)
    return parts

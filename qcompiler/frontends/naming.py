"""Naming a converted model's nodes and tensors after the modules or layers they came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx

from qcompiler.ir.model import graphs, rename_tensors
from qcompiler.ir.program import Names
from qcompiler.ir.serialize import MODULES_KEY, SCOPE_KEY

# The op that stands for a whole module is the last one of the first group that the module has.
_MAIN_OPS = (
    {"LSTM", "GRU", "RNN"},
    {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum"},
    {"BatchNormalization", "LayerNormalization", "InstanceNormalization"},
    {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "Resize", "Softmax"},
)
_INCIDENTAL_OPS = {"Constant", "Transpose", "Identity", "Cast", "CastLike", "Shape", "Equal", "Not"}


def scope_of(node: onnx.NodeProto) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == SCOPE_KEY), "")


def set_scope(node: onnx.NodeProto, scope: str, modules: Sequence[str] = ()) -> None:
    """Make the scope and its classes the node's only metadata: an exporter's holds stack traces and local paths."""
    node.ClearField("doc_string")
    del node.metadata_props[:]
    node.metadata_props.add(key=SCOPE_KEY, value=scope)
    if scope and modules:
        node.metadata_props.add(key=MODULES_KEY, value="/".join(modules))


def enclosing(scope: str) -> list[str]:
    """`a.b.c` gives `a` and `a.b`."""
    parts = scope.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts))]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH]


def name_graph(
    graph: onnx.GraphProto, inputs: Sequence[str], outputs: Sequence[str], labels: Mapping[str, str] | None = None
) -> dict[str, str]:
    """Name nodes by their scopes (or those scopes' `labels`) and tensors by their nodes. Returns the tensors' renaming.

    Each graph output must come from a node of its own. One that would repeat a name is numbered.
    """
    _name_nodes([node for part in graphs(graph) for node in part.node], labels or {})
    unique = Names(first=1)
    edges = zip([*graph.input, *graph.output], [*inputs, *outputs], strict=True)
    names = {value.name: unique.fresh(wanted) for value, wanted in edges}
    for part in graphs(graph):
        inner = [name for node in part.node for name in node.output] if part is not graph else []
        for name in (*inner, *(value.name for value in part.input), *(weight.name for weight in part.initializer)):
            if name and name not in names:
                names[name] = unique.fresh(name)
    for node in graph.node:
        names |= {name: unique.fresh(f"{node.name}/output") for name in node.output if name and name not in names}
    rename_tensors(graph, names)
    return names


def _name_nodes(nodes: Sequence[onnx.NodeProto], labels: Mapping[str, str]) -> None:
    by_scope = defaultdict(list)
    for node in nodes:
        node.name = ""
        by_scope[scope_of(node)].append(node)
    containers = {"", *(outer for scope in by_scope for outer in enclosing(scope))}
    unique = Names(first=1)
    for scope, members in by_scope.items():
        if scope not in containers:
            _main_node(members).name = unique.fresh(labels.get(scope, scope))
    for node in nodes:
        if not node.name:
            label = labels.get(scope_of(node), scope_of(node))
            node.name = unique.fresh(f"{label}/{node.op_type}" if label else node.op_type)


def _main_node(nodes: Sequence[onnx.NodeProto]) -> onnx.NodeProto:
    for group in _MAIN_OPS:
        if found := [node for node in nodes if node.op_type in group]:
            return found[-1]
    return ([node for node in nodes if node.op_type not in _INCIDENTAL_OPS] or nodes)[-1]

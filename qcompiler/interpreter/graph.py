"""An ONNX model read into plain nodes and torch constants, with one namespace for the graph and its subgraphs."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, numpy_helper
from torch import Tensor

from qcompiler.errors import ModelError
from qcompiler.interpreter.ops.dtypes import DTYPES, INTEGER_RANGES, as_tensor
from qcompiler.interpreter.ops.registry import Op, find_op, standard_domain
from qcompiler.ir.serialize import CONSTANT_TYPES, densified

MIN_OPSET = 13

# An input whose ONNX type, which its torch type does not tell, is given to the function as an attribute.
_TYPED_BY_INPUT = {"QuantizeLinear": (2, "output_dtype"), "CastLike": (1, "to")}
_KEEPS_TYPE = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
)
# ONNX Runtime's tools write these in their own domain where the model's opset lacks them or their types.
_SAME_AS_STANDARD = {("com.microsoft", op_type) for op_type in ("DequantizeLinear", "Gelu", "QuantizeLinear")}


@dataclass(frozen=True, eq=False)
class Node:
    """An input or output that is left out has the name ''. `reads` adds what the subgraphs take from outside."""

    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    subgraphs: dict[str, Graph]
    reads: tuple[str, ...]

    @property
    def kind(self) -> str:
        """The op type, with the domain in front unless it is ONNX's own."""
        return f"{self.op.domain}.{self.op.op_type}" if self.op.domain else self.op.op_type


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]

    def walk(self) -> Iterator[Node]:
        """Every node, each after those of its subgraphs."""
        for node in self.nodes:
            for subgraph in node.subgraphs.values():
                yield from subgraph.walk()
            yield node

    def captures(self) -> list[str]:
        """The tensors that it reads and does not make: constants, and those of the graphs around it."""
        own = {"", *self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = [*(name for node in self.nodes for name in node.reads), *self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]


class Reader:
    """Reads a model into `graph`, `constants` and `names`, or raises one error with all that is unsupported.

    Subgraphs may reuse a name. The first tensor keeps it, and later ones become 'name#2', 'name#3' and so on: a
    graph's own tensors come before those of its subgraphs, which come in the order of the file.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.constants: dict[str, Tensor] = {}
        self.names: dict[str, None] = {}
        self._opsets = {standard_domain(entry.domain): entry.version for entry in model.opset_import}
        self._types: dict[str, int] = {}
        self._problems: dict[str, list[str]] = {}
        if self._opsets.get("", MIN_OPSET) < MIN_OPSET:
            raise ModelError(
                f"The model has opset {self._opsets['']}, and running it in torch needs {MIN_OPSET} or newer. "
                "Upgrade it with `qcompiler convert`."
            )
        self.graph = self._graph(model.graph, ChainMap({"": ""}))
        if self._problems:
            raise ModelError(self._report())

    def _report(self) -> str:
        lines = [
            f"  {problem}: at {places[0]!r}" + (f" and {len(places) - 1} more" if len(places) > 1 else "")
            for problem, places in self._problems.items()
        ]
        advice = "Export the model without these, or give an op its torch function with qcompiler.register_op."
        return "\n".join(["The model cannot run in torch. Not supported:", *lines, advice])

    def _refuse(self, problem: str, place: str) -> None:
        self._problems.setdefault(problem, []).append(place)

    def _graph(self, proto: onnx.GraphProto, outer: ChainMap[str, str]) -> Graph:
        stored: dict[str, Any] = {tensor.name: tensor for tensor in proto.initializer}
        stored |= {sparse.values.name: sparse for sparse in proto.sparse_initializer}
        inputs = [value for value in proto.input if value.name not in stored]
        made = [name for node in proto.node for name in node.output if name]
        own = {name: self._unique(name) for name in [*(value.name for value in inputs), *stored, *made]}
        scope = outer.new_child({name: own[name] for name in [*(value.name for value in inputs), *stored]})
        for value in [*inputs, *proto.value_info, *proto.output]:
            if value.name in own and (element_type := value.type.tensor_type.elem_type):
                self._types[own[value.name]] = element_type
        for value in inputs:
            self._is_supported(self._types.get(own[value.name], TensorProto.FLOAT), value.name)
        for name, tensor in stored.items():
            self._constant(own[name], tensor)
        nodes = []
        for node in proto.node:
            nodes += self._node(node, scope, tuple(own.get(name, "") for name in node.output))
            scope.update({name: own[name] for name in node.output if name})
        outputs = tuple(self._find(value.name, scope) for value in proto.output)
        return Graph(tuple(own[value.name] for value in inputs), outputs, tuple(nodes))

    def _unique(self, name: str) -> str:
        unique, count = name, 1
        while unique in self.names:
            count += 1
            unique = f"{name}#{count}"
        self.names[unique] = None
        return unique

    def _find(self, name: str, scope: ChainMap[str, str]) -> str:
        if name not in scope:
            self._refuse("a tensor that is read before anything makes it", name)
        return scope.get(name, "")

    def _node(self, proto: onnx.NodeProto, scope: ChainMap[str, str], outputs: tuple[str, ...]) -> list[Node]:
        domain, place = standard_domain(proto.domain), proto.name or next(filter(None, outputs), "")
        if (domain, proto.op_type) in _SAME_AS_STANDARD and not find_op(proto.op_type, domain):
            domain = ""
        if (domain, proto.op_type) == ("", "Constant"):
            self._constant_node(proto.attribute[0], outputs[0])
            return []
        inputs = tuple(self._find(name, scope) for name in proto.input)
        subgraphs = {a.name: self._graph(a.g, scope) for a in proto.attribute if a.type == AttributeProto.GRAPH}
        op, label = find_op(proto.op_type, domain), f"{proto.op_type} (domain {domain})" if domain else proto.op_type
        if op is None:
            self._refuse(label, place)
            return []
        values = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute if a.name not in subgraphs}
        attributes = {name: self._attribute(value, place) for name, value in values.items()}
        context = {"output_count": len(outputs), "opset": self._opsets.get(domain, 1)}
        attributes |= {name: value for name, value in context.items() if name in op.parameters}
        if not domain:
            self._follow_types(op, inputs, outputs, attributes)
        for objection in op.objections(attributes | subgraphs):
            self._refuse(f"{label} with {objection}", place)
        reads = [*filter(None, inputs), *(name for graph in subgraphs.values() for name in graph.captures())]
        return [Node(op, inputs, outputs, attributes, subgraphs, tuple(dict.fromkeys(reads)))]

    def _follow_types(
        self, op: Op, inputs: tuple[str, ...], outputs: tuple[str, ...], attributes: dict[str, Any]
    ) -> None:
        types = [self._types.get(name, 0) for name in inputs]
        if op.op_type in _TYPED_BY_INPUT:
            index, attribute = _TYPED_BY_INPUT[op.op_type]
            if index < len(types) and types[index] in INTEGER_RANGES and attribute in op.parameters:
                attributes[attribute] = types[index]
        made = types[0] if op.op_type in _KEEPS_TYPE else attributes.get("to") or attributes.get("output_dtype")
        if made:
            self._types[outputs[0]] = made

    def _attribute(self, value: Any, place: str) -> Any:
        if isinstance(value, list):
            return [self._attribute(item, place) for item in value]
        if isinstance(value, TensorProto):
            return self._tensor(value, place)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def _constant_node(self, attribute: AttributeProto, name: str) -> None:
        value = onnx.helper.get_attribute_value(attribute)
        if attribute.name in CONSTANT_TYPES:
            self._constant(name, numpy_helper.from_array(np.array(value, CONSTANT_TYPES[attribute.name])))
        elif attribute.name in ("value", "sparse_value"):
            self._constant(name, value)
        else:
            self._is_supported(TensorProto.STRING, name)

    def _constant(self, name: str, proto: TensorProto | onnx.SparseTensorProto) -> None:
        stored = proto if isinstance(proto, TensorProto) else numpy_helper.from_array(densified(proto))
        if (tensor := self._tensor(stored, name)) is not None:
            self.constants[name], self._types[name] = tensor, stored.data_type

    def _tensor(self, proto: TensorProto, place: str) -> Tensor | None:
        if proto.data_location == TensorProto.EXTERNAL:
            self._refuse("external data that is not loaded", place)
            return None
        return as_tensor(numpy_helper.to_array(proto)) if self._is_supported(proto.data_type, place) else None

    def _is_supported(self, element_type: int, place: str) -> bool:
        if element_type not in DTYPES:
            self._refuse(f"the element type {TensorProto.DataType.Name(element_type)}", place)
        return element_type in DTYPES

"""Models to Programs and back.

graphsurgeon's own importer and exporter drop metadata, copy weights, cannot write sub-byte tensors and keep names
that repeat between subgraphs, so its graph is filled and read here.
"""

from __future__ import annotations

import ast
import contextlib
from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from qcompiler.errors import ModelError
from qcompiler.ir import composites
from qcompiler.ir.model import Array, Model, graphs
from qcompiler.ir.plan import Plan
from qcompiler.ir.program import Graph, Node, Program, Tensor, is_constant, kind, make_node, producer, subgraphs

SCOPE_KEY = "qcompiler.scope"
MODULES_KEY = "qcompiler.modules"
TORCH_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_TORCH_CLASSES_KEY = "pkg.torch.onnx.class_hierarchy"
_PLAIN_ATTRIBUTES = {AttributeProto.INT, AttributeProto.FLOAT, AttributeProto.INTS, AttributeProto.FLOATS}
CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_SUB_BYTE_IR = {TensorProto.INT4: 10, TensorProto.UINT4: 10, TensorProto.INT2: 13, TensorProto.UINT2: 13}

Scope = MutableMapping[str, Tensor]


def read(model: Model) -> Program:
    """The program that `model` holds. Its arrays are shared, not copied."""
    header = model.copy().proto
    header.ClearField("graph")
    program = Program(None, header, model.opset)
    program.graph = _Reader(program, model).graph(model.proto.graph, ChainMap(), top=True)
    program.tidy()
    return program


class _Reader:
    def __init__(self, program: Program, model: Model) -> None:
        self.program, self.weights = program, model.weights
        self.defined: set[str] = set()
        self.named_nodes: set[str] = set()
        for graph in graphs(model.proto.graph):
            program.tensor_names.taken.update(value.name for value in (*graph.input, *graph.initializer))
            program.tensor_names.taken.update(name for node in graph.node for name in node.output)
            program.node_names.taken.update(node.name for node in graph.node)
        for name in (*program.tensor_names.taken, *program.node_names.taken):
            if not isinstance(name, str):
                raise ModelError("the model is damaged: it has names that are not UTF-8 text. Export or copy it again.")

    def unique(self, name: str) -> str:
        if name in self.defined:
            return self.program.tensor_names.fresh(name)
        self.defined.add(name)
        return name

    def graph(self, proto: onnx.GraphProto, outer: ChainMap[str, Tensor], top: bool = False) -> Graph:
        graph, scope = gs.Graph(name=proto.name or "graph", doc_string=proto.doc_string), outer.new_child()
        for tensor in proto.initializer:
            held = self.weights.get(tensor.name) if top else None
            values = numpy_helper.to_array(tensor) if held is None else held
            scope[tensor.name] = gs.Constant(self.unique(tensor.name), values)
        for sparse in proto.sparse_initializer:
            scope[sparse.values.name] = gs.Constant(self.unique(sparse.values.name), densified(sparse))
        for info in proto.input:
            if info.name not in scope.maps[0]:
                scope[info.name] = gs.Variable(self.unique(info.name))
                graph.inputs.append(self.declare(scope[info.name], info))
        # Outputs first, so that nodes may come in any order.
        nodes = [node for node in proto.node if not self.define_outputs(node, scope)]
        graph.nodes = [self.node(node, graph, scope) for node in nodes]
        for info in proto.value_info:
            maker = producer(scope[info.name]) if info.name in scope.maps[0] else None
            if maker is not None and maker.domain:  # inference cannot work these out again
                self.declare(scope[info.name], info)
        for info in proto.output:
            graph.outputs.append(self.output(info, graph, scope, top))
        return graph

    def define_outputs(self, node: onnx.NodeProto, scope: ChainMap[str, Tensor]) -> bool:
        """Returns whether the node was a Constant, and so is no more."""
        values = _constant_value(node)
        for name in filter(None, node.output):
            if name in scope.maps[0]:
                raise ModelError(f"the model defines the tensor '{name}' twice. Export it again.")
            unique = self.unique(name)
            scope[name] = gs.Variable(unique) if values is None else gs.Constant(unique, values)
        return values is not None

    def node(self, proto: onnx.NodeProto, graph: Graph, scope: ChainMap[str, Tensor]) -> Node:
        name = proto.name
        if not name or name in self.named_nodes:
            name = self.program.node_names.fresh(name or next(filter(None, proto.output), proto.op_type))
        self.named_nodes.add(name)
        inputs = [_look_up(scope, tensor, f"node '{name}'") for tensor in proto.input]
        outputs = [_look_up(scope, tensor, f"node '{name}'") for tensor in proto.output]
        attributes = {attribute.name: self.attribute(attribute, scope) for attribute in proto.attribute}
        node = make_node(proto.op_type, name, attributes, inputs, outputs, graph)
        node.domain, node.scope = None if proto.domain in ("", "ai.onnx") else proto.domain, _scope_of(proto)
        node.modules = modules_of(proto)
        return node

    def attribute(self, proto: AttributeProto, scope: ChainMap[str, Tensor]) -> Any:
        if proto.type == AttributeProto.GRAPH:
            return self.graph(proto.g, scope)
        if proto.type == AttributeProto.STRING and proto.s.isascii():
            return proto.s.decode()
        if proto.type in _PLAIN_ATTRIBUTES and (plain := helper.get_attribute_value(proto)) != []:
            return plain
        return proto  # written back as it is

    def output(self, info: onnx.ValueInfoProto, graph: Graph, scope: Scope, top: bool) -> Tensor:
        tensor = _look_up(scope, info.name, "a graph output")
        maker = producer(tensor)
        own = maker is not None and maker.owner is graph and not self.program.is_output(tensor)
        if is_constant(tensor) or not (top or own):
            source, fresh = tensor, self.program.tensor_names.fresh(tensor.name)
            tensor = gs.Variable(source.name if top else fresh)
            if top:
                source.name = fresh
            name = self.program.node_names.fresh(tensor.name)
            graph.nodes.append(make_node("Identity", name, {}, [source], [tensor], graph))
        self.program.outputs.add(tensor.name)
        return self.declare(tensor, info)

    def declare(self, tensor: Tensor, info: onnx.ValueInfoProto) -> Tensor:
        declared = onnx.ValueInfoProto(name=tensor.name)
        if info.HasField("type"):
            declared.type.CopyFrom(info.type)
        if info.doc_string:
            declared.doc_string = info.doc_string
        self.program.declared.setdefault(tensor.name, declared)
        tensor.dtype, tensor.shape = tensor_type(info)
        return tensor


def element_type(code: int) -> np.dtype[Any] | None:
    try:
        return helper.tensor_dtype_to_np_dtype(code) if code else None
    except KeyError:
        raise ModelError(
            f"the model has a tensor of the unknown type {code}. Export it again, or upgrade onnx."
        ) from None


def tensor_type(info: onnx.ValueInfoProto) -> tuple[np.dtype[Any] | None, list[int | str | None] | None]:
    """The element type and shape, as far as they are declared."""
    declared = info.type.tensor_type
    dtype = element_type(declared.elem_type)
    if not declared.HasField("shape"):
        return dtype, None
    dims = declared.shape.dim
    return dtype, [d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in dims]


def _look_up(scope: Scope, name: str, reader: str) -> Tensor:
    if not name:
        return gs.Variable.empty()
    if name not in scope:
        raise ModelError(f"{reader} reads '{name}', which nothing in the model makes. Export the model again.")
    return scope[name]


def _constant_value(node: onnx.NodeProto) -> Array | None:
    if node.op_type != "Constant" or node.domain not in ("", "ai.onnx") or len(node.attribute) != 1:
        return None
    attribute = node.attribute[0]
    if attribute.name in CONSTANT_TYPES:
        return np.array(helper.get_attribute_value(attribute), CONSTANT_TYPES[attribute.name])
    if attribute.name == "sparse_value":
        return densified(attribute.sparse_tensor)
    return numpy_helper.to_array(attribute.t) if attribute.name == "value" else None


def densified(sparse: onnx.SparseTensorProto) -> Array:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _scope_of(node: onnx.NodeProto) -> str:
    """The module or layer that a node came from, by what its exporter left behind."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    if SCOPE_KEY in metadata:
        return str(metadata[SCOPE_KEY])
    with contextlib.suppress(KeyError, IndexError, ValueError, SyntaxError, TypeError):
        return str(ast.literal_eval(metadata[TORCH_SCOPES_KEY])[-2])
    # TorchScript names nodes like /layer1/layer1.0/conv1/Conv, where an item of a container repeats its parent.
    parts = node.name.strip("/").split("/")[:-1]
    kept = [part for part, inner in zip(parts, [*parts[1:], ""], strict=False) if not inner.startswith(f"{part}.")]
    return ".".join(kept)


def modules_of(node: onnx.NodeProto, root: str = "") -> tuple[str, ...]:
    """The classes of the modules or layers that a node came from, the outermost first, but for the model `root`."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    if MODULES_KEY in metadata:
        return tuple(str(metadata[MODULES_KEY]).split("/"))
    with contextlib.suppress(KeyError, ValueError, SyntaxError, TypeError, AttributeError):
        paths, classes = (ast.literal_eval(metadata[key])[:-1] for key in (TORCH_SCOPES_KEY, _TORCH_CLASSES_KEY))
        inner = (name for path, name in zip(paths, classes, strict=True) if path not in ("", root))
        return tuple(name.rpartition(".")[2] for name in inner)
    return ()


def write(program: Program) -> Model:
    """The float model that `program`'s graph is, at the lowest IR version that holds it. The plan is not applied."""
    if composites.unwritable(program):
        composites.lower(program := copy(program))
    return _write(program)


def _write(program: Program) -> Model:
    model = Model(onnx.ModelProto())
    model.proto.CopyFrom(program.header)
    _write_graph(program, program.graph, model.proto.graph)
    for tensor in program.tensors().values():
        if is_constant(tensor):
            model.add_initializer(tensor.name, tensor.values)
    domains = {node.domain for node in program.nodes()}
    imports = [helper.make_opsetid("", program.opset)]
    imports += [entry for entry in program.header.opset_import if entry.domain in domains]
    del model.proto.opset_import[:]
    model.proto.opset_import.extend(imports)
    types = {tensor.data_type for tensor in model.proto.graph.initializer}
    needs = [helper.find_min_ir_version_for(imports, ignore_unknown=True), *(_SUB_BYTE_IR.get(t, 4) for t in types)]
    model.proto.ir_version = max(needs)
    return model


def _write_graph(program: Program, graph: Graph, proto: onnx.GraphProto) -> None:
    proto.name = graph.name
    if graph.doc_string:
        proto.doc_string = graph.doc_string
    proto.input.extend(_value_info(program, tensor) for tensor in graph.inputs)
    proto.output.extend(_value_info(program, tensor) for tensor in graph.outputs)
    for node in graph.nodes:
        written = proto.node.add(op_type=node.op, name=node.name, domain=node.domain)
        written.input.extend(tensor.name for tensor in node.inputs)
        written.output.extend(tensor.name for tensor in node.outputs)
        if node.scope:
            written.metadata_props.add(key=SCOPE_KEY, value=node.scope)
        if node.scope and node.modules:
            written.metadata_props.add(key=MODULES_KEY, value="/".join(node.modules))
        for key, attribute in node.attrs.items():
            if isinstance(attribute, gs.Graph):
                _write_graph(program, attribute, written.attribute.add(name=key, type=AttributeProto.GRAPH).g)
            else:
                ready = isinstance(attribute, AttributeProto)
                written.attribute.append(attribute if ready else helper.make_attribute(key, attribute))
        if node.domain:
            typed = (t for t in node.outputs if t.name and t.dtype is not None and not program.is_output(t))
            proto.value_info.extend(_value_info(program, tensor) for tensor in typed)


def _value_info(program: Program, tensor: Tensor) -> onnx.ValueInfoProto:
    if tensor.name in program.declared:
        return program.declared[tensor.name]
    return with_rank(gs.Variable(tensor.name, tensor.dtype))


def with_rank(tensor: Tensor) -> onnx.ValueInfoProto:
    """A declaration of the tensor's type and rank, as far as they are known."""
    if tensor.dtype is None:
        return onnx.ValueInfoProto(name=tensor.name)
    shape = None if tensor.shape is None else [None] * len(tensor.shape)
    return helper.make_tensor_value_info(tensor.name, helper.np_dtype_to_tensor_dtype(np.dtype(tensor.dtype)), shape)


def copy(program: Program) -> Program:
    """An independent program with the same names, types and plan."""
    return unpacked(*packed(program))


def packed(program: Program) -> tuple[Model, dict[str, Any], Plan, bool, set[str]]:
    """All that a program is, with no graph of linked objects."""
    types = {name: (tensor.dtype, tensor.shape) for name, tensor in program.tensors().items()}
    return _write(program), types, program.plan.copy(), program.approximate, program.tensor_names.taken


def unpacked(model: Model, types: dict[str, Any], plan: Plan, approximate: bool, taken: set[str]) -> Program:
    program = read(model)
    for name, tensor in program.tensors().items():
        if not is_constant(tensor) and name in types:
            tensor.dtype, tensor.shape = types[name]
    program.plan, program.approximate = plan, approximate
    program.tensor_names.taken |= taken
    return program


def infer_types(program: Program) -> None:
    """Set every variable's element type and shape, as far as they can be known without running the model."""
    proto = write(program).proto
    for info, tensor in zip(proto.graph.output, program.graph.outputs, strict=True):
        for dim in info.type.tensor_type.shape.dim if producer(tensor) is not None else ():
            dim.Clear()  # a model whose batch was freed by hand still declares outputs of the old size
    for graph in graphs(proto.graph):
        graph.value_info.extend(_loop_ranks(graph))
    inferred = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    infos = {info.name: info for g in graphs(inferred.graph) for info in (*g.input, *g.value_info, *g.output)}
    for node in program.nodes():
        for tensor in (*node.outputs, *(t for graph in subgraphs(node) for t in graph.inputs)):
            tensor.dtype, tensor.shape = tensor_type(infos[tensor.name]) if tensor.name in infos else (None, None)
        if kind(node) in _TYPED_LIKE_OPERANDS and node.outputs[0].dtype is None:  # it follows an unknown op
            operands = node.inputs[: _TYPED_LIKE_OPERANDS[kind(node)]]
            node.outputs[0].dtype = next((t.dtype for t in operands if t.dtype is not None), None)
            for tensor in operands:
                if tensor.dtype is None:
                    tensor.dtype = node.outputs[0].dtype


def _loop_ranks(graph: onnx.GraphProto) -> Iterator[onnx.ValueInfoProto]:
    """Inference gives a Loop's final states no shape, though its body may declare that their rank stays the same."""
    declared = {info.name for info in graph.output}
    for loop in (node for node in graph.node if node.op_type == "Loop" and not node.domain):
        for body in (attribute.g for attribute in loop.attribute):
            for name, first, last in zip(loop.output, body.input[2:], body.output[1:], strict=False):
                before, after = tensor_type(first)[1], tensor_type(last)[1]
                if name and name not in declared and before and after and len(before) == len(after):
                    yield helper.make_tensor_value_info(name, last.type.tensor_type.elem_type, [None] * len(after))


_TYPED_LIKE_OPERANDS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul", "Add", "Sub", "Mul", "Div"), 2),
    **dict.fromkeys(("Relu", "Clip", "Sigmoid", "MaxPool", "Reshape", "Transpose", "BatchNormalization"), 1),
}

"""Converting a layer that cannot be traced: torch exports it, and its nodes are spliced into the graph.

The built-in layers that it calls are exported as placeholders, and converted by their rules like any other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import onnx
import torch

from qcompiler.frontends import dynamo
from qcompiler.frontends.keras.elementwise import broadcast
from qcompiler.frontends.keras.graph import Graph, Shape, Traced, onnx_type, reads
from qcompiler.frontends.keras.interception import intercepted, mask_of, wrapped_backend
from qcompiler.frontends.keras.rules import builtin_class
from qcompiler.ir.model import graphs, rename_tensors

Apply = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_PLACEHOLDER = "KerasLayer"
_OPSET = 20
_BATCH, _UNKNOWN_SIZE = 3, 24
# Float ops that can stay in the order in which their operands are held.
_ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Neg", "Abs", "Exp", "Log", "Sqrt", "Erf", "Sin", "Cos"),
    *("Reciprocal", "Relu", "LeakyRelu", "Elu", "Gelu", "Sigmoid", "Tanh", "Softplus", "HardSigmoid", "HardSwish"),
    *("Clip", "Identity"),
}


@dataclass(frozen=True)
class _Slot:
    index: int
    mask: int | None


class _Nest:
    """A nest of arguments or results with its tensors, and their masks, taken out."""

    def __init__(self, nest: Any, kind: type) -> None:
        self.tensors: list[Any] = []
        self._nest = keras.tree.map_structure(lambda leaf: self._slot(leaf) if isinstance(leaf, kind) else leaf, nest)
        self.specs = [(_shape(tensor), keras.backend.standardize_dtype(tensor.dtype)) for tensor in self.tensors]

    def _slot(self, tensor: Any) -> _Slot:
        return _Slot(self._index(tensor), None if mask_of(tensor) is None else self._index(mask_of(tensor)))

    def _index(self, tensor: Any) -> int:
        if not any(tensor is known for known in self.tensors):
            self.tensors.append(tensor)
        return next(index for index, known in enumerate(self.tensors) if known is tensor)

    def filled(self, tensors: Sequence[Any]) -> Any:
        def fill(leaf: Any) -> Any:
            if not isinstance(leaf, _Slot):
                return leaf
            if leaf.mask is not None:
                tensors[leaf.index]._keras_mask = tensors[leaf.mask]
            return tensors[leaf.index]

        return keras.tree.map_structure(fill, self._nest)


def _shape(tensor: Any) -> Shape:
    return tuple(size if isinstance(size, int) else None for size in tensor.shape)


class _Module(torch.nn.Module):
    """A function as a module. torch undoes changes to a module's attributes and fakes its parameters: this has none."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.function(*tensors)


class _Export:
    """One call of a layer, from tensors to tensors, and what was seen during it."""

    def __init__(self, op: Any, arguments: _Nest) -> None:
        self.op = op
        self.arguments = arguments
        self.results: list[_Nest] = []
        self.placeholders: list[tuple[Any, _Nest]] = []

    def run(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        args, kwargs = self.arguments.filled(tensors)
        with intercepted(self._placeholder), wrapped_backend("arange", _arange):
            self.results.append(_Nest(self.op.call(*args, **kwargs), torch.Tensor))
        return tuple(self.results[-1].tensors)

    def _placeholder(self, op: Any, proceed: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments = _Nest((args, kwargs), torch.Tensor)
        if not (isinstance(op, keras.Layer) and builtin_class(op) and arguments.tensors):
            return proceed(*args, **kwargs)
        # The real call gives the shapes and the masks. Its other nodes are read by nothing, and dropped.
        with intercepted(lambda _, proceed, args, kwargs: proceed(*args, **kwargs)):
            is_recurrent = isinstance(op, keras.layers.RNN | keras.layers.Bidirectional)
            real = _recurrent_outputs(op, arguments) if is_recurrent else proceed(*args, **kwargs)
        tensors = keras.tree.flatten(real)
        stand_ins = torch.onnx.ops.symbolic_multi_out(
            f"qcompiler::{_PLACEHOLDER}",
            arguments.tensors,
            {"index": len(self.placeholders)},
            dtypes=[tensor.dtype for tensor in tensors],
            shapes=[tensor.shape for tensor in tensors],
            version=1,
        )
        self.placeholders.append((op, arguments))
        for stand_in, tensor in zip(stand_ins, tensors, strict=True):
            stand_in._keras_mask = mask_of(tensor)  # type: ignore[attr-defined]
        return keras.tree.pack_sequence_as(real, stand_ins)


def _arange(original: Callable[..., Any], start: Any, stop: Any = None, step: Any = None, dtype: Any = None) -> Any:
    """Keras's own cannot count up to an unknown length, as position embeddings do."""
    if not any(isinstance(bound, torch.SymInt) for bound in (start, stop)):
        return original(start, stop, step, dtype)
    first, end = (0, start) if stop is None else (start, stop)
    return keras.ops.cast(torch.arange(first, end, step or 1), dtype or "int32")


def _recurrent_outputs(layer: Any, arguments: _Nest) -> Any:
    """Tensors shaped like a recurrent layer's outputs: running it would unroll its loop, and fix the length."""
    args, kwargs = arguments.filled([keras.KerasTensor(*spec) for spec in arguments.specs])
    x = arguments.tensors[0]
    return keras.tree.map_structure(
        lambda spec: x.new_empty([size or x.shape[axis] for axis, size in enumerate(spec.shape)]),
        layer.compute_output_spec(*args, **kwargs),
    )


def splice(g: Graph, apply: Apply, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    arguments = _Nest((args, kwargs), Traced)
    export = _Export(op, arguments)
    examples = [
        keras.ops.ones([size or (_UNKNOWN_SIZE if axis else _BATCH) for axis, size in enumerate(shape)], dtype)
        for shape, dtype in arguments.specs
    ]
    dynamic = [[axis for axis, size in enumerate(shape) if size is None] for shape, _ in arguments.specs]
    graph = dynamo.translate(dynamo.capture(_Module(export.run), examples, dynamic), opset=_OPSET).graph
    g.opset = _OPSET

    splicer = _Splicer(g, graph, arguments.tensors)
    for node in graph.node:
        if node.op_type == _PLACEHOLDER:
            splicer.add_layer(node, apply, *export.placeholders[node.attribute[0].i])
        else:
            splicer.add(node)
    results = export.results[-1]
    outputs = [splicer.traced(output.name, *spec) for output, spec in zip(graph.output, results.specs, strict=True)]
    return results.filled(outputs)


class _Splicer:
    """Copies an exported graph's nodes. Tensors that rules made, or can read, stay traced until a node needs them."""

    def __init__(self, g: Graph, graph: onnx.GraphProto, inputs: Sequence[Traced]) -> None:
        self._g = g
        prefix = g.names.fresh("#")
        names = {name for part in graphs(graph) for node in part.node for name in (*node.input, *node.output) if name}
        rename_tensors(graph, {name: f"{prefix}/{name}" for name in names})
        self._types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}
        self._traced = {value.name: x for value, x in zip(graph.input, inputs, strict=True)}
        self._constants = {weight.name: onnx.numpy_helper.to_array(weight) for weight in graph.initializer}

    def traced(self, name: str, shape: Shape, dtype: str) -> Traced:
        if name in self._traced:
            x = self._traced[name]
            return x.like(x.value, dtype)
        value = self._name(name)
        if "float" in dtype and dtype != "float32":
            value = self._g.add("Cast", value, to=onnx_type(dtype))
        return Traced(value, shape, dtype)

    def add_layer(self, node: onnx.NodeProto, apply: Apply, layer: Any, arguments: _Nest) -> None:
        inputs = [self.traced(name, *spec) for name, spec in zip(node.input, arguments.specs, strict=True)]
        outputs = keras.tree.flatten(apply(layer, *arguments.filled(inputs)))
        self._traced.update(zip(node.output, outputs, strict=False))

    def add(self, node: onnx.NodeProto) -> None:
        if node.domain:
            raise ValueError(f"it needs the custom op {node.domain}::{node.op_type}.")
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        operands = [self._traced.get(name, self._constants.get(name)) for name in node.input]
        if node.op_type == "Constant" and "value" in attributes:
            self._constants[node.output[0]] = onnx.numpy_helper.to_array(attributes["value"])
        elif node.op_type in _ELEMENTWISE and all(x is not None and x.dtype == "float32" for x in operands):
            dtypes = ["float32"] * len(operands)
            self._traced[node.output[0]] = broadcast(self._g, node.op_type, operands, dtypes, "float32", **attributes)
        else:
            part = onnx.GraphProto(node=[node])
            rename_tensors(part, {name: self._name(name) for name in sorted(reads(node))})
            self._g.append(part.node[0])

    def _name(self, name: str) -> str:
        """The tensor as torch left it: in Keras's order, and in its own float type."""
        if name in self._constants:
            return self._g.constant(self._constants[name])
        if name not in self._traced:
            return name
        x = self._traced[name]
        if "float" in x.dtype and x.dtype != "float32" and name in self._types:
            return self._g.add("Cast", self._g.held(x), to=self._types[name].elem_type)
        return self._g.held(x)

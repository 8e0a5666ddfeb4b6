"""An ONNX model with its large tensors held beside the proto.

Protobuf copies everything it touches and stops at 2 GB. With the weights outside, shape inference, opset upgrades
and building a session cost what the graph costs, whatever the model's size.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy.typing as npt
import onnx
from onnx import TensorProto, numpy_helper

from qcompiler.errors import ModelError

Array = npt.NDArray[Any]

MAX_NESTING = 24
HUGE_BYTES = 10**9
_LARGE = 1024  # elements; shape inference needs the values of smaller tensors
_PLAIN_TYPES = {
    TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16,
    TensorProto.UINT16, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL,
}  # fmt: skip


@dataclass(frozen=True)
class Model:
    """`proto` has a placeholder initializer for each array in `weights`. Arrays are shared, so never written to."""

    proto: onnx.ModelProto
    weights: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def from_proto(cls, proto: onnx.ModelProto, weights: dict[str, Array] | None = None) -> Model:
        """Split `proto`, which is left as it was. `weights` are the values of initializers that hold none."""
        weights = dict(weights or {})
        light = onnx.ModelProto()
        _copy_fields(proto, light, but="graph")
        _copy_fields(proto.graph, light.graph, but="initializer")
        for tensor in proto.graph.initializer:
            if tensor.name not in weights and is_large(tensor):
                weights[tensor.name] = numpy_helper.to_array(tensor)
            held = weights.get(tensor.name)
            light.graph.initializer.append(tensor if held is None else _placeholder(tensor.name, held))
        return cls(light, weights)

    def to_proto(self) -> onnx.ModelProto:
        """An ordinary ModelProto, with every tensor inside."""
        proto = self.copy().proto
        for tensor in proto.graph.initializer:
            if tensor.name in self.weights:
                del tensor.external_data[:]
                tensor.ClearField("data_location")
                tensor.raw_data = self.weights[tensor.name].tobytes()
        return proto

    def copy(self) -> Model:
        proto = onnx.ModelProto()
        proto.CopyFrom(self.proto)
        return Model(proto, dict(self.weights))

    def with_inputs(self, constants: Collection[str]) -> Model:
        """A copy in which those initializers are inputs, to be fed."""
        model = self.copy()
        graph = model.proto.graph
        declared = {info.name for info in graph.input}
        for index, tensor in reversed(list(enumerate(graph.initializer))):
            if tensor.name in constants:
                if tensor.name not in declared:
                    graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
                model.weights.pop(tensor.name, None)
                del graph.initializer[index]
        return model

    def add_initializer(self, name: str, values: Array) -> None:
        if values.size > _LARGE and onnx.helper.np_dtype_to_tensor_dtype(values.dtype) in _PLAIN_TYPES:
            self.weights[name] = values
            self.proto.graph.initializer.append(_placeholder(name, values))
        else:
            self.proto.graph.initializer.append(numpy_helper.from_array(values, name))

    @property
    def opset(self) -> int:
        return max((entry.version for entry in self.proto.opset_import if entry.domain in ("", "ai.onnx")), default=0)

    @property
    def inputs(self) -> list[onnx.ValueInfoProto]:
        """The inputs that must be fed: old exporters list every initializer as an input too."""
        stored = {tensor.name for tensor in self.proto.graph.initializer}
        return [value for value in self.proto.graph.input if value.name not in stored]

    @property
    def nbytes(self) -> int:
        return int(self.proto.ByteSize()) + sum(array.nbytes for array in self.weights.values())

    @property
    def is_huge(self) -> bool:
        """Whether one more copy of the weights, as floats, is worth avoiding at some cost in speed."""
        return int(self.proto.ByteSize()) + 4 * sum(array.size for array in self.weights.values()) > HUGE_BYTES


def is_large(tensor: TensorProto) -> bool:
    return tensor.data_type in _PLAIN_TYPES and int(math.prod(tensor.dims)) > _LARGE


def graphs(graph: onnx.GraphProto, depth: int = 0) -> Iterator[onnx.GraphProto]:
    """`graph` and every graph nested in it."""
    if depth > MAX_NESTING:
        raise ModelError(f"the model nests If, Loop and Scan more than {MAX_NESTING} deep. Flatten its control flow.")
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from graphs(inner, depth + 1)


def rename_tensors(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    for part in graphs(graph):
        for node in part.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for value in (*part.input, *part.output, *part.value_info):
            value.name = names.get(value.name, value.name)
        for weight in part.initializer:
            weight.name = names.get(weight.name, weight.name)


def _placeholder(name: str, values: Array) -> TensorProto:
    data_type = onnx.helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = TensorProto(name=name, dims=values.shape, data_type=data_type, data_location=TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value="#held")  # ONNX's checker takes a leading # to mean "in memory"
    return tensor


def _copy_fields(source: Any, destination: Any, but: str) -> None:
    for descriptor, value in source.ListFields():
        if descriptor.name == but:
            continue
        if isinstance(value, str | bytes | int | float):
            setattr(destination, descriptor.name, value)
        else:
            getattr(destination, descriptor.name).MergeFrom(value)

"""The ONNX graph under construction, and the symbolic Keras tensors that stand for its values.

A tensor's shape is always the one Keras sees. ONNX may hold its axes in another order, and a Transpose is added only
when a reader needs an order that does not exist yet.
"""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import numpy as np
import onnx

from qcompiler.data.spec import Array
from qcompiler.frontends.naming import set_scope, subgraphs
from qcompiler.ir.model import graphs
from qcompiler.ir.program import Names

Order = tuple[int, ...]
Shape = tuple[int | None, ...]


class Unsupported(Exception):
    """A rule cannot express this call, so torch has to export it."""


class Traced(keras.KerasTensor):  # type: ignore[misc]
    """The ONNX tensor `value`, whose axis `i` is this tensor's axis `order[i]`. All floats are held as float32."""

    def __init__(self, value: str, shape: Iterable[int | None], dtype: str, order: Iterable[int] | None = None) -> None:
        super().__init__(tuple(shape), dtype, name="traced")
        self.value = value
        self.order = natural(self.ndim) if order is None else tuple(order)
        self.views = {self.order: value}
        # The same features in another sequence, which a Dense can read without a Transpose: (tensor, their indices).
        self.shuffled: tuple[str, Array] | None = None

    def like(self, value: str, dtype: str | None = None) -> Traced:
        return Traced(value, self.shape, dtype or self.dtype, self.order)

    def position(self, axis: int) -> int:
        """Where ONNX holds one of Keras's axes."""
        return int(self.order.index(axis % self.ndim))


def natural(rank: int) -> Order:
    return tuple(range(rank))


def channels_first(rank: int, channel_axis: int = -1) -> Order:
    channel_axis %= rank
    return (0, channel_axis, *(axis for axis in range(1, rank) if axis != channel_axis))


def is_channels_first(x: Traced) -> bool:
    """Whether ONNX holds the last axis as the channels of an image."""
    return bool(x.ndim > 2 and x.order == channels_first(x.ndim))


def keeps_samples(old: Sequence[Any], new: Sequence[Any]) -> bool:
    """Whether a reshape leaves the first axis alone. Two unknown sizes need not be the same size."""
    return bool(old and new) and None not in (*old[1:], *new[1:]) and math.prod(old[1:]) == math.prod(new[1:])


def storage_type(dtype: str) -> np.dtype[Any]:
    return np.dtype("float32" if "float" in dtype else dtype)


def onnx_type(dtype: str | np.dtype[Any]) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(storage_type(dtype) if isinstance(dtype, str) else dtype)


def as_array(value: Any) -> Array:
    """A weight, a backend tensor or a Python number as an array."""
    if any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(value)):
        raise Unsupported
    is_backend = isinstance(value, keras.Variable) or keras.ops.is_tensor(value)
    array = np.asarray(keras.ops.convert_to_numpy(value) if is_backend else value)
    return array.astype(storage_type(array.dtype.name), copy=False)


class Graph:
    """Nodes and weights, each made in the current `scope`."""

    def __init__(self) -> None:
        self.scope = ""
        self.modules: tuple[str, ...] = ()  # the classes of the layers along the scope
        self.opset = 18
        self.names = Names(first=1)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: dict[str, Array] = {}
        self._weight_names: dict[tuple[Any, ...], str] = {}
        self._reshaped_from: dict[str, tuple[str, Shape]] = {}

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(op, 1, *inputs, **attributes)[0]

    def add_many(self, op: str, outputs: int, *inputs: str, **attributes: Any) -> list[str]:
        names = [self.names.fresh("#") for _ in range(outputs)]
        self.append(onnx.helper.make_node(op, inputs, names, **attributes))
        return names

    def append(self, node: onnx.NodeProto) -> None:
        for part in (node, *(n for sub in subgraphs(node) for graph in graphs(sub) for n in graph.node)):
            set_scope(part, self.scope, self.modules)
        self._nodes.append(node)

    def constant(self, array: Array, role: str = "constant") -> str:
        """A weight. A layer that is called twice stores it once."""
        key = (self.scope, role, array.shape, array.dtype, hashlib.blake2b(array.tobytes()).digest())
        if key not in self._weight_names:
            self._weight_names[key] = self.names.fresh(f"{self.scope}/{role}" if self.scope else role)
            self._weights[self._weight_names[key]] = array
        return self._weight_names[key]

    def weight(self, value: Any, role: str) -> str:
        return self.constant(as_array(value).astype(np.float32, copy=False), role)

    def integers(self, values: Any, role: str = "axes") -> str:
        return self.constant(np.asarray(values, np.int64), role)

    def held(self, x: Any, order: Sequence[int] | None = None, dtype: str | None = None) -> str:
        """The name of `x` with its axes in `order` (by default Keras's own), as `dtype`. `x` may be a constant."""
        if not isinstance(x, Traced):
            array = as_array(x).astype(storage_type(dtype)) if dtype else as_array(x)
            role = x.name if isinstance(x, keras.Variable) else "constant"
            if order is not None and array.ndim and tuple(order) != natural(len(order)):
                array = array.reshape((1,) * (len(order) - array.ndim) + array.shape).transpose(order)
            return self.constant(array, role)
        order = natural(x.ndim) if order is None else tuple(order)
        if order not in x.views:
            x.views[order] = self._reordered(x, order)
        if dtype and storage_type(dtype) != storage_type(x.dtype):
            return self.add("Cast", x.views[order], to=onnx_type(dtype))
        return x.views[order]

    def _reordered(self, x: Traced, order: Order) -> str:
        old, new = (tuple(x.shape[axis] for axis in axes) for axes in (x.order, order))
        old_axes, new_axes = ([axis for axis in axes if x.shape[axis] != 1] for axes in (x.order, order))
        if old_axes == new_axes and new.count(None) <= 1:
            return self.reshaped(x.value, old, new)
        return self.add("Transpose", x.value, perm=[x.position(axis) for axis in order])

    def reshaped(self, value: str, old: Shape, new: Shape) -> str:
        """A Reshape to a shape with one unknown size at most. Chains of them collapse, or cancel."""
        value, old = self._reshaped_from.get(value, (value, old))
        if old == new:
            return value
        if len(new) == 2 and keeps_samples(old, new):
            result = self.add("Flatten", value, axis=1)
        else:
            result = self.add("Reshape", value, self.integers([-1 if size is None else size for size in new], "shape"))
        self._reshaped_from[result] = (value, old)
        return result

    def finish(self, inputs: Sequence[onnx.ValueInfoProto], outputs: Sequence[onnx.ValueInfoProto]) -> onnx.ModelProto:
        """The model, without what no output needs: unused masks, orders that nobody read, abandoned attempts."""
        needed, nodes = {output.name for output in outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(filter(None, node.output)):
                nodes.append(node)
                needed |= reads(node)
        graph = onnx.helper.make_graph(nodes[::-1], "keras", inputs, outputs)
        opsets = [onnx.helper.make_opsetid("", self.opset)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="qcompiler")
        for name, array in self._weights.items():
            if name in needed:
                model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return model


def reads(node: onnx.NodeProto) -> set[str]:
    """The tensors that a node reads, itself or from within its subgraphs."""
    return set(node.input).union(*(reads(inner) for graph in subgraphs(node) for inner in graph.node))

"""A LiteRT graph, before it is a flatbuffer. Every shape is fixed, and ops go by their builtin names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from qcompiler.data.spec import is_float
from qcompiler.ir.model import Array
from qcompiler.ir.quantizer import Quantizer

FLOAT = np.dtype(np.float32)
LOWEST = float(np.finfo(np.float32).min)  # what a maximum never picks
SNAP = "SNAP"  # no op of LiteRT's: it rounds to the grid in its options, and is gone once ops are on integers

Shape = tuple[int, ...]


class Unwritable(Exception):
    """LiteRT has no form for something. The text completes "cannot write node 'x' (Op): "."""


def held_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that stands for one of ONNX's. Floats of every width are float32."""
    if is_float(dtype):
        return FLOAT
    if dtype.name not in ("bool", "int8", "uint8", "int16", "int32", "int64"):
        raise Unwritable(f"LiteRT's kernels take no {'text' if dtype.hasobject else dtype.name}. Export it with int32")
    return dtype


@dataclass(eq=False)
class Tensor:
    """With a `grid`, its integers stand for reals."""

    name: str
    shape: Shape
    dtype: np.dtype[Any] = FLOAT
    grid: Quantizer | None = None
    data: Array | None = None  # of a constant

    @property
    def is_real(self) -> bool:
        return self.grid is not None or self.dtype == FLOAT

    @property
    def is_int4(self) -> bool:
        """Its data is int8 until it is written."""
        return self.grid is not None and self.grid.high == 7

    @property
    def values(self) -> Array:
        """What a constant stands for."""
        assert self.data is not None
        return self.data if self.grid is None else self.grid.dequantize(self.data)

    def rearranged(self, move: Callable[[Array], Array]) -> Tensor:
        """A constant whose elements `move` has reordered, dropped or repeated. Each keeps its scale."""
        assert self.data is not None
        data, grid = move(self.data), self.grid
        if grid is None or grid.axis is None:
            return constant(self.name, data, grid)
        numbers = np.arange(grid.scale.size, dtype=np.min_scalar_type(grid.scale.size))
        channels = move(np.broadcast_to(grid.spread(numbers, self.shape), self.shape))
        if (only := channels.min()) == channels.max():
            return constant(self.name, data, _channels(grid, only, None))
        for axis in range(data.ndim):
            line = channels[tuple(slice(None) if each == axis else slice(1) for each in range(data.ndim))]
            if (channels == line).all():
                return constant(self.name, data, _channels(grid, line.ravel(), axis))
        return constant(self.name, move(self.values))


def _channels(grid: Quantizer, chosen: Array, axis: int | None) -> Quantizer:
    return replace(
        grid, scale=np.asarray(grid.scale[chosen]), zero_point=np.asarray(grid.zero_point[chosen]), axis=axis
    )


def constant(name: str, data: Array, grid: Quantizer | None = None) -> Tensor:
    data = np.asarray(data)
    return Tensor(name, data.shape, data.dtype, grid, data)


def indices(numbers: Sequence[Any] | Array) -> Tensor:
    """Sizes, axes or positions, as an op's input."""
    return constant("", np.array(numbers, np.int32))


@dataclass(eq=False)
class Op:
    code: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    options: dict[str, Any] = field(default_factory=dict)  # by the schema's names


@dataclass
class Graph:
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)  # in the order in which they run

    def add(self, code: str, inputs: Sequence[Tensor], output: Tensor, **options: Any) -> Tensor:
        self.ops.append(Op(code, list(inputs), [output], options))
        return output

    def reshaped(self, tensor: Tensor, shape: Shape) -> Tensor:
        if shape == tensor.shape:
            return tensor
        return self.copied(tensor, shape) if tensor.data is None else tensor.rearranged(lambda a: a.reshape(shape))

    def copied(self, tensor: Tensor, shape: Shape) -> Tensor:
        """The output of a RESHAPE. That of a scalar is told its shape by its options alone."""
        inputs = [tensor, indices(shape)] if shape else [tensor]
        return self.add("RESHAPE", inputs, replace(tensor, shape=shape, data=None), newShape=list(shape))

    def readers(self) -> defaultdict[Tensor, list[Op | None]]:
        """None stands for the caller, who reads the outputs."""
        found: defaultdict[Tensor, list[Op | None]] = defaultdict(list)
        for op in self.ops:
            for tensor in op.inputs:
                found[tensor].append(op)
        for tensor in self.outputs:
            found[tensor].append(None)
        return found

    def tidy(self) -> None:
        """Merge each run of RESHAPEs, and drop the ops that change nothing or that no output needs."""
        origins: dict[Tensor, Tensor] = {}
        equals: dict[Tensor, Tensor] = {}
        for op in self.ops:
            op.inputs = [equals.get(tensor, tensor) for tensor in op.inputs]
            if op.code == "RESHAPE":
                op.inputs[0] = origins[op.outputs[0]] = origins.get(op.inputs[0], op.inputs[0])
                if op.inputs[0].shape == op.outputs[0].shape:
                    equals[op.outputs[0]] = op.inputs[0]
        self.outputs = [equals.get(tensor, tensor) for tensor in self.outputs]
        needed, kept = set(self.outputs), []
        for op in reversed(self.ops):
            if needed.intersection(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        self.ops = kept[::-1]

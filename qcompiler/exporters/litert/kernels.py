"""The kernel table: what each of LiteRT's ops can do on integers, and which version of it that takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from qcompiler.exporters.litert import grids
from qcompiler.exporters.litert.graph import Op, Tensor
from qcompiler.ir.quantizer import Quantizer


@dataclass(frozen=True)
class Kernel:
    options: str | None = None  # the schema's table, without its suffix
    int8: int | None = None  # the version that has such a kernel
    int16: int | None = None
    # own: the output may have any grid. kept: it has the input's. moves: that too, and rounding commutes with the op.
    grid: Literal["own", "kept", "moves"] = "own"
    fixed: dict[int, Quantizer] = field(default_factory=dict)  # by width, the grid that the output must have
    fuses: bool = False  # a RELU or RELU6 after it
    data: int = 0  # the input whose type selects the kernel


def _moves(options: str | None = None, int8: int = 1, int16: int | None = 1) -> Kernel:
    return Kernel(options, int8, int16, "moves")


_FRACTION = grids.grid(2**-15, bits=16)
_PROBABILITY = {8: grids.grid(2**-8, -128), 16: _FRACTION}

LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")  # weights second, and the bias last
CLAMPS = {"RELU": (0.0, np.inf), "RELU6": (0.0, 6.0)}
KERNELS: dict[str, Kernel] = {
    "CONV_2D": Kernel("Conv2D", 3, 4, fuses=True),
    "DEPTHWISE_CONV_2D": Kernel("DepthwiseConv2D", 3, 5, fuses=True),
    "FULLY_CONNECTED": Kernel("FullyConnected", 4, 7, fuses=True),
    "TRANSPOSE_CONV": Kernel("TransposeConv", 3, 3, data=2),
    "BATCH_MATMUL": Kernel("BatchMatMul", 2, 3),
    "ADD": Kernel("Add", 2, 3, fuses=True),
    "SUB": Kernel("Sub", 2, 5, fuses=True),
    "MUL": Kernel("Mul", 2, 4, fuses=True),
    "DIV": Kernel("Div"),
    "MEAN": Kernel("Reducer", 2, 3),
    "SUM": Kernel("Reducer", 2),
    "REDUCE_PROD": Kernel("Reducer"),
    "AVERAGE_POOL_2D": Kernel("Pool2D", 2, 3, "kept"),
    "RESIZE_BILINEAR": Kernel("ResizeBilinear", 2, 4, "kept"),
    "SOFTMAX": Kernel("Softmax", 2, 3, fixed=_PROBABILITY),
    "LOGISTIC": Kernel(None, 2, 3, fixed=_PROBABILITY),
    "TANH": Kernel(None, 2, 3, fixed={8: grids.grid(2**-7), 16: _FRACTION}),
    "LOG_SOFTMAX": Kernel(None, 2, fixed={8: grids.grid(2**-4, 127)}),
    "L2_NORMALIZATION": Kernel("L2Norm", 2, fixed={8: grids.grid(2**-7)}),
    "RELU": Kernel(None, 2, 3),
    "RELU6": Kernel(None, 2, 3),
    "LEAKY_RELU": Kernel("LeakyRelu", 1, 2),
    "GELU": Kernel("Gelu", 2),
    "ABS": Kernel(None, 2, 3),
    "EXP": Kernel(None, 2, 2),
    **dict.fromkeys(("HARD_SWISH", "PRELU", "ELU"), Kernel(None, 1)),
    "MAX_POOL_2D": _moves("Pool2D", 2, 3),
    "RESIZE_NEAREST_NEIGHBOR": _moves("ResizeNearestNeighbor", 2, 4),
    "RESHAPE": _moves("Reshape"),
    "TRANSPOSE": _moves(None, 2, 5),
    "CONCATENATION": _moves("Concatenation", 2, 3),
    "SLICE": _moves(None, 2, 4),
    "STRIDED_SLICE": _moves("StridedSlice", 2, 2),
    "GATHER": _moves("Gather", 2, 4),
    "GATHER_ND": _moves(None, 1, 3),
    "PAD": _moves(None, 2, 3),
    "PADV2": _moves(None, 2, 3),
    "MIRROR_PAD": _moves("MirrorPad", 2, 3),
    "TILE": _moves(None, 3, None),
    "BROADCAST_TO": _moves(None, 3, 3),
    "DEPTH_TO_SPACE": _moves("DepthToSpace", 2, None),
    "SPACE_TO_DEPTH": _moves("SpaceToDepth", 2, None),
    "SELECT_V2": _moves(),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), _moves(None, 2, 4)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), _moves("Reducer", 2, 3)),
    "ARG_MAX": Kernel("ArgMax", 2),
    "ARG_MIN": Kernel("ArgMin", 2),
    "CUMSUM": Kernel("Cumsum"),
    "DEQUANTIZE": Kernel(None, 2, 3),
}


def kernel(op: Op) -> Kernel:
    """An op that is not listed has no options, and is given only floats and true integers."""
    return KERNELS.get(op.code, Kernel())


def _per_channel(tensor: Tensor) -> bool:
    return tensor.grid is not None and tensor.grid.axis is not None


def _is_hybrid(op: Op) -> bool:
    return op.inputs[0].grid is None and op.inputs[1].grid is not None


def _grows(op: Op) -> bool:
    a, b, product = (1.0 if t.grid is None else float(t.grid.scale) for t in (*op.inputs, *op.outputs))
    return op.outputs[0].grid is not None and a * b >= product


def _typed(dtype: type, index: int = 0) -> Callable[[Op], bool]:
    return lambda op: op.inputs[index].dtype == dtype


def _rank_over(most: int) -> Callable[[Op], bool]:
    return lambda op: any(len(tensor.shape) > most for tensor in op.inputs)


def _option(*names: str) -> Callable[[Op], bool]:
    return lambda op: any(op.options.get(name) for name in names)


def _casts(dtype: type) -> Callable[[Op], bool]:
    return lambda op: dtype in (op.inputs[0].dtype, op.outputs[0].dtype)


# The features that came later than an op's first kernel, each with the version that brought it.
_FEATURES: dict[str, dict[int, Callable[[Op], bool]]] = {
    "CONV_2D": {6: lambda op: op.inputs[0].shape[3] != op.inputs[1].shape[3], 7: lambda op: op.inputs[1].is_int4},
    "DEPTHWISE_CONV_2D": {
        2: lambda op: op.options["dilationHFactor"] * op.options["dilationWFactor"] > 1,
        7: lambda op: op.inputs[1].is_int4,
    },
    "FULLY_CONNECTED": {
        5: _option("keepNumDims"),
        9: _is_hybrid,
        10: lambda op: op.inputs[1].is_int4,
        12: lambda op: _is_hybrid(op) and _per_channel(op.inputs[1]),
        13: lambda op: op.inputs[1].is_int4 and op.inputs[0].dtype == np.int16,
    },
    "TRANSPOSE_CONV": {3: lambda op: len(op.inputs) == 4},
    "ADD": {4: _typed(np.int64)},
    "SUB": {3: _rank_over(4), 4: _typed(np.int64)},
    "MUL": {3: _grows, 5: _typed(np.int64)},
    "DIV": {2: _rank_over(4)},
    "ABS": {5: _typed(np.int32)},
    "SIGN": {2: _typed(np.int32)},
    **{code: {3: _rank_over(4)} for code in ("MAXIMUM", "MINIMUM")},
    "RESIZE_BILINEAR": {3: _option("halfPixelCenters")},
    "RESIZE_NEAREST_NEIGHBOR": {3: _option("halfPixelCenters", "alignCorners")},
    "TRANSPOSE": {3: _typed(np.bool_), 4: _rank_over(4), 6: _rank_over(5)},
    "SLICE": {5: _rank_over(4)},
    "STRIDED_SLICE": {3: _typed(np.bool_), 4: _rank_over(4)},
    "GATHER": {3: _typed(np.bool_), 7: lambda op: op.inputs[0].is_int4},
    "GATHER_ND": {5: _typed(np.bool_)},
    **{code: {4: _rank_over(4), 5: _typed(np.bool_)} for code in ("PAD", "PADV2")},
    "BROADCAST_TO": {2: lambda op: True},  # its first version was withdrawn
    "CAST": {3: _casts(np.int8), 4: _casts(np.uint16)},
    "QUANTIZE": {2: lambda op: op.outputs[0].dtype == np.int16},
    "DEQUANTIZE": {5: lambda op: _per_channel(op.inputs[0]), 6: lambda op: op.inputs[0].is_int4},
}


def version(op: Op) -> int:
    """The oldest that runs the op, so that an older runtime refuses the file and does not misread it."""
    own = kernel(op)
    by_type = {"int8": own.int8, "int16": own.int16}.get(op.inputs[own.data].dtype.name)
    return max([by_type or 1, *(number for number, uses in _FEATURES.get(op.code, {}).items() if uses(op))])

"""The op table: what qcompiler knows of each ONNX op. An op that is not listed is opaque, and stays as it is."""

from __future__ import annotations

import math
from dataclasses import dataclass

from qcompiler.ir.masks import BOUNDLESS
from qcompiler.ir.program import Node, Tensor, given, kind, scalar

INF = math.inf


@dataclass(frozen=True)
class Op:
    data: tuple[int, ...] | None = (0,)  # the inputs that carry signal, not sizes, bounds or indices; None is all
    weights: tuple[int, ...] = ()  # the inputs that are weights when constant
    bias: int | None = None
    elementwise: bool = False  # works in any layout
    keeps_grid: bool = False  # every output value is one of the input's, or zero
    per_channel: bool = False  # f(s·x) = s·f(x) for a positive s in each channel
    bounds: tuple[float, float] = (-INF, INF)  # of the output


_UNARY = Op(elementwise=True)
_BINARY = Op(data=None, elementwise=True)
_MOVES = Op(keeps_grid=True)

OPS: dict[str, Op] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm"), Op(data=(0, 1), weights=(1,), bias=2)),
    "MatMul": Op(data=(0, 1), weights=(1,)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), Op(weights=(1, 2))),
    "Gather": Op(weights=(0,), keeps_grid=True),
    **dict.fromkeys(("Add", "Sub", "Sum", "Max", "Min"), Op(data=None, elementwise=True, per_channel=True)),
    **dict.fromkeys(("Mul", "Div"), _BINARY),
    "Pow": _UNARY,
    "Relu": Op(elementwise=True, keeps_grid=True, per_channel=True, bounds=(0, INF)),
    **dict.fromkeys(("LeakyRelu", "PRelu"), Op(elementwise=True, per_channel=True)),
    **dict.fromkeys(("Sigmoid", "HardSigmoid"), Op(elementwise=True, bounds=(0, 1))),
    **dict.fromkeys(("Tanh", "Erf", "Sin", "Cos", "Softsign"), Op(elementwise=True, bounds=(-1, 1))),
    **dict.fromkeys(("Abs", "Exp", "Sqrt", "Softplus"), Op(elementwise=True, bounds=(0, INF))),
    **dict.fromkeys(("Clip", "Elu", "Selu", "Celu", "Gelu", "Swish", "HardSwish", "Mish"), _UNARY),
    **dict.fromkeys(("Neg", "Log", "Reciprocal"), _UNARY),
    "Identity": Op(elementwise=True, keeps_grid=True, per_channel=True),
    "Softmax": Op(bounds=(0, 1)),
    "LogSoftmax": Op(bounds=(-INF, 0)),
    "LpNormalization": Op(bounds=(-1, 1)),
    **dict.fromkeys(("MaxPool", "GlobalMaxPool", "Pad"), Op(keeps_grid=True, per_channel=True)),
    **dict.fromkeys(("AveragePool", "GlobalAveragePool", "Resize"), Op(per_channel=True)),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Expand"), _MOVES),
    **dict.fromkeys(("Tile", "DepthToSpace", "SpaceToDepth", "GatherElements", "GatherND"), _MOVES),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _MOVES),
    "Concat": Op(data=None, keeps_grid=True),
    "Where": Op(data=(1, 2), keeps_grid=True),
    "Einsum": Op(data=None),
    **dict.fromkeys(("Shape", "Size"), Op(data=())),
}
_OPAQUE = Op()

RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli"}
)
QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
INTEGER_LAYERS = (
    "QLinearConv", "QLinearMatMul", "ConvInteger", "MatMulInteger", "com.microsoft.QGemm", "com.microsoft.MatMulNBits",
)  # fmt: skip
# Activations that dip a little under zero.
DIPPING = ("Swish", "HardSwish", "Gelu", "Mish", "Elu", "Celu", "Selu", "PRelu", "LeakyRelu")
NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")  # of an input, a gain and a bias
# Their second input is a gain, slope or exponent, which an integer kernel holds as integers too.
PARAMETRIC = (*NORMS, "PRelu", "Pow")
# The inputs that say how large an op's output is.
SIZE_INPUTS = {
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Expand": (1,),
    "ConstantOfShape": (0,),
    "Tile": (1,),
    "Resize": (2, 3),
}


def op(node: Node) -> Op:
    return OPS.get(kind(node), _OPAQUE)


def data_inputs(node: Node) -> list[Tensor]:
    indices = op(node).data
    wanted = range(len(node.inputs)) if indices is None else indices
    return [tensor for index in wanted if (tensor := given(node, index)) is not None]


def bounds(node: Node) -> tuple[float, float]:
    """The range that the node's output has on any input."""
    if kind(node) != "Clip":
        return op(node).bounds
    low, high = scalar(node, 1), scalar(node, 2)
    return -INF if low is None or low < -BOUNDLESS else low, INF if high is None or high > BOUNDLESS else high


def has_constant_bounds(clip: Node) -> bool:
    return all(given(clip, index) is None or scalar(clip, index) is not None for index in (1, 2))


def pads_with_zero(pad: Node) -> bool:
    return bool(pad.attrs.get("mode", "constant") == "constant") and (given(pad, 2) is None or scalar(pad, 2) == 0)

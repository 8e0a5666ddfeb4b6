"""A small graph for each form of each op. The input `x` is an image, unless a case gives it another shape."""

import re

import numpy as np

from tests.graphs import model, positive


def ints(*numbers):
    return np.array(numbers, np.int64)


def floats(*numbers):
    return np.array(numbers, np.float32)


def case(text, x=(1, 4, 7, 6), opset=21, **constants):
    """Its outputs are `y`, and any named like `y2`."""
    outputs = ", ".join(dict.fromkeys(re.findall(r"\by\d?\b", text)))
    return model(f"g (float{list(x) or ''} x) => ({outputs}) {{ {text} }}", opset, **constants)


def after_conv(text, **constants):
    """`c` is held channels-last."""
    return case(f"c = Conv(x, stem)\n {text}", stem=(4, 4, 1, 1), **constants)


def resize(attributes, scales=(1, 1, 2, 2), **more):
    return after_conv(f'y = Resize<{attributes}>(c, "", s)', s=floats(*scales), **more)


def recurrent(op, gates, attributes, directions=1, outputs="y, y2", more=""):
    shapes = {"w": (directions, gates * 3, 4), "r": (directions, gates * 3, 3), "b": (directions, gates * 6)}
    text = f"{outputs} = {op}<hidden_size=3{attributes}>(x, w, r, b{more})"
    return case(text, (5, 2, 4), **shapes, **({"h": (directions, 2, 3)} if more else {}))


_MAPPED = 'mode="{}", coordinate_transformation_mode="{}"'
LINE, VOLUME = (1, 4, 9), (1, 4, 5, 6, 4)

# With 8-bit tensors around them, these run on integers alone, on both runtimes.
INTEGER = {
    "conv same": case("y = Conv<pads=[1,1,1,1]>(x, w, b)", w=(5, 4, 3, 3), b=5),
    "conv strided": case("y = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w)", w=(5, 4, 3, 3)),
    "conv lopsided": case("y = Conv<pads=[2,0,0,1], strides=[1,2]>(x, w, b)", w=(5, 4, 3, 2), b=5),
    "conv same_lower": case('y = Conv<auto_pad="SAME_LOWER">(x, w)', w=(5, 4, 2, 2)),
    "conv same_upper": case('y = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, w)', w=(5, 4, 3, 3)),
    "conv dilated": case("y = Conv<dilations=[2,1], pads=[2,1,2,1]>(x, w)", w=(5, 4, 3, 3)),
    "conv grouped": case("y = Conv<group=2>(x, w, b)", w=(6, 2, 3, 3), b=6),
    "conv depthwise": case("y = Conv<group=4, dilations=[2,2]>(x, w, b)", w=(8, 1, 3, 3), b=8),
    "conv of one channel": case("y = Conv(x, w, b)", (1, 1, 7, 6), w=(3, 1, 3, 3), b=3),
    "conv to one channel": case("y = Conv(x, w, b)", w=(1, 4, 3, 3), b=1),
    "conv across": after_conv(
        "t = Transpose<perm=[0,1,3,2]>(c)\n y = Conv<strides=[2,1], pads=[1,0,0,0]>(t, w)", w=(5, 4, 3, 2)
    ),
    "conv 1d": case("y = Conv<pads=[2,0], strides=[2]>(x, w, b)", LINE, w=(5, 4, 3), b=5),
    "conv 1d depthwise": case("y = Conv<group=4, pads=[1,1]>(x, w)", LINE, w=(4, 1, 3)),
    "conv 3d": case("y = Conv<pads=[1,1,0,1,1,0], strides=[2,1,1]>(x, w, b)", VOLUME, w=(5, 4, 3, 3, 2), b=5),
    "conv 3d grouped": case("y = Conv<group=2, dilations=[2,1,1]>(x, w)", VOLUME, w=(6, 2, 2, 3, 2)),
    "deconv": case("y = ConvTranspose<strides=[2,2]>(x, w, b)", w=(4, 3, 2, 2), b=3),
    "deconv same": case("y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w, b)", w=(4, 3, 4, 4), b=3),
    "deconv cropped": case(
        "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w)", w=(4, 3, 3, 3)
    ),
    "deconv extended": case("y = ConvTranspose<strides=[3,2], output_padding=[2,1]>(x, w, b)", w=(4, 3, 3, 3), b=3),
    "deconv of small kernel": case("y = ConvTranspose<strides=[3,3]>(x, w, b)", w=(4, 3, 2, 1), b=3),
    "deconv shaped": case("y = ConvTranspose<strides=[2,2], output_shape=[14,12]>(x, w)", w=(4, 3, 3, 3)),
    "deconv same_upper": case('y = ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER">(x, w)', w=(4, 3, 3, 3)),
    "deconv grouped": case("y = ConvTranspose<strides=[2,2], group=2, pads=[1,0,1,0]>(x, w, b)", w=(4, 3, 3, 2), b=6),
    "deconv depthwise": case("y = ConvTranspose<strides=[2,2], group=4, pads=[1,1,1,1]>(x, w)", w=(4, 1, 4, 4)),
    "deconv dilated": case("y = ConvTranspose<dilations=[2,2], pads=[3,0,3,0]>(x, w)", w=(4, 3, 2, 3)),
    "deconv 1d": case("y = ConvTranspose<strides=[2], pads=[1,0]>(x, w, b)", LINE, w=(4, 3, 3), b=3),
    "deconv 3d": case("y = ConvTranspose<strides=[2,2,2]>(x, w, b)", VOLUME, w=(4, 3, 2, 2, 2), b=3),
    "gemm": case("y = Gemm<transB=1>(x, w, b)", (1, 9), w=(5, 9), b=5),
    "gemm scaled": case("y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", (1, 9), w=(9, 5), b=(1, 5)),
    "matmul with bias": case("m = MatMul(x, w)\n y = Add(m, b)", LINE, w=(9, 5), b=5),
    "matmul from the left": case("y = MatMul(w, x)", LINE, w=(5, 4)),
    "matmul of activations": after_conv("t = Transpose<perm=[0,1,3,2]>(c)\n y = MatMul(c, t)"),
    "flatten into dense": after_conv("f = Flatten(c)\n y = Gemm(f, w)", w=(168, 5)),
    "max pool": after_conv("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)"),
    "max pool ceil": after_conv("y = MaxPool<kernel_shape=[3,2], strides=[3,2], ceil_mode=1>(c)"),
    "max pool 1d": case("y = MaxPool<kernel_shape=[2], strides=[2]>(x)", LINE),
    "max pool 3d": case("y = MaxPool<kernel_shape=[2,2,2], strides=[2,2,2]>(x)", VOLUME),
    "global max pool": after_conv("y = GlobalMaxPool(c)"),
    "average pool": after_conv("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)"),
    "average pool strided": after_conv("y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)"),
    "average pool with pads": after_conv(
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], count_include_pad=1, ceil_mode=1>(c)"
    ),
    "average pool whole": after_conv("y = AveragePool<kernel_shape=[7,6]>(c)"),
    "global average pool": after_conv("y = GlobalAveragePool(c)"),
    "global average pool 1d": case("y = GlobalAveragePool(x)", LINE),
    "reduce mean": after_conv("y = ReduceMean<keepdims=0>(c, a)", a=ints(2)),
    "reduce sum": after_conv("y = ReduceSum(c, a)", a=ints(1, -1)),
    "reduce max": after_conv("y = ReduceMax<keepdims=0>(c, a)", a=ints(2, 3)),
    "argmax": after_conv("y = ArgMax<axis=1, keepdims=0>(c)"),
    "argmin": after_conv("y = ArgMin<axis=2>(c)"),
    "add": after_conv("y = Add(c, x)"),
    "sub from a constant": after_conv("y = Sub(k, c)", k=(7, 1)),
    "mul by a gate": after_conv("m = GlobalAveragePool(c)\n y = Mul(m, c)"),
    "div by a number": after_conv("y = Div(c, k)", k=-3.0),
    "max": after_conv("y = Max(c, x)"),
    "min": after_conv("y = Min(c, k)", k=(4, 1, 1)),
    "clip": after_conv("y = Clip(c, lo, hi)", lo=-0.5, hi=1.0),
    "relu6": after_conv("m = Mul(c, c)\n y = Clip(m, lo, hi)", lo=0.0, hi=6.0),
    "prelu": after_conv("y = PRelu(c, k)", k=(4, 1, 1)),
    "prelu of one slope": after_conv("y = PRelu(c, k)", k=floats(0.25)),
    "leaky relu": after_conv("y = LeakyRelu<alpha=0.1>(c)"),
    **{op.lower(): after_conv(f"y = {op}(c)") for op in "Relu Sigmoid Tanh HardSwish HardSigmoid Elu Abs Neg".split()},  # noqa: SIM905
    "swish": after_conv("s = Sigmoid(c)\n y = Mul(c, s)"),
    "softmax": after_conv("y = Softmax<axis=1>(c)"),
    "softmax across": after_conv("y = Softmax<axis=2>(c)"),
    "log softmax": case("y = LogSoftmax(x)", (1, 9)),
    "l2 normalization": after_conv("y = LpNormalization<axis=1>(c)"),
    "concat": after_conv("y = Concat<axis=1>(c, x)"),
    "concat of many": after_conv(f"y = Concat<axis=-1>({', '.join(['c', 'x'] * 6)})"),
    "split": after_conv("y, y2 = Split<axis=1>(c, s)", s=ints(1, 3)),
    "slice": after_conv("y = Slice(c, s, e, a)", s=ints(1, -4), e=ints(3, 99), a=ints(1, 3)),
    "slice strided": after_conv("y = Slice(c, s, e, a, t)", s=ints(1, -1), e=ints(7, -99), a=ints(2, 3), t=ints(2, -1)),
    "pad": after_conv("y = Pad(c, p)", p=ints(0, 1, 2, 0, 0, 0, -1, 1)),
    "pad with a value": after_conv("y = Pad(c, p, v, a)", p=ints(1, 2), v=0.5, a=ints(-1)),
    **{
        f"pad {mode}": after_conv(f'y = Pad<mode="{mode}">(c, p)', p=ints(0, 0, 2, 1, 0, 0, 1, 2))
        for mode in ("reflect", "edge", "wrap")
    },
    "nearest": resize('mode="nearest"'),
    "nearest as torch": resize(_MAPPED.format("nearest", "asymmetric") + ', nearest_mode="floor"', (1, 1, 1.5, 0.5)),
    "nearest rounded up": resize(_MAPPED.format("nearest", "asymmetric") + ', nearest_mode="ceil"'),
    **{
        f"linear {mapping}": resize(_MAPPED.format("linear", mapping))
        for mapping in ("half_pixel", "align_corners", "asymmetric", "pytorch_half_pixel")
    },
    "linear 1d": case('y = Resize<mode="linear">(x, "", "", s)', LINE, s=ints(1, 4, 18)),
    "reshape": after_conv("y = Reshape(c, s)", s=ints(1, 2, 2, 42)),
    "squeeze": after_conv("u = Unsqueeze(c, a)\n y = Squeeze(u, z)", a=ints(2), z=ints(0)),
    "transpose": after_conv("y = Transpose<perm=[0,3,1,2]>(c)"),
    "channel shuffle": after_conv(
        "r = Reshape(c, s)\n t = Transpose<perm=[0,2,1,3,4]>(r)\n y = Reshape(t, e)",
        s=ints(1, 2, 2, 7, 6), e=ints(1, 4, 7, 6),
    ),
    "depth to space": case("c = Conv(x, w)\n y = DepthToSpace<blocksize=2>(c)", w=(12, 4, 1, 1)),
    "pixel shuffle": case('c = Conv(x, w, b)\n y = DepthToSpace<blocksize=2, mode="CRD">(c)', w=(12, 4, 1, 1), b=12),
    "space to depth": after_conv("y = SpaceToDepth<blocksize=2>(c)", x=(1, 4, 4, 6)),
    "gather one": after_conv("y = Gather<axis=2>(c, i)", i=np.array(-1)),
    "gather some": after_conv("y = Gather<axis=1>(c, i)", i=ints([3, 0], [1, -1])),
}  # fmt: skip

_UNARY = "Exp Sin Cos Floor Ceil Round Sign Erf Selu Softplus Softsign Mish Gelu Identity Dropout IsNaN IsInf"
_REDUCTIONS = "Min Prod L1 L2 SumSquare LogSumExp"
OTHERS = {
    **{op.lower(): after_conv(f"y = {op}(c)") for op in _UNARY.split()},
    **{op.lower(): after_conv(f"e = Exp(c)\n y = {op}(e)") for op in ("Log", "Sqrt", "Reciprocal")},
    **{f"reduce {op}": after_conv(f"y = Reduce{op}<keepdims=0>(c, a)", a=ints(3)) for op in _REDUCTIONS.split()},
    **{op.lower(): after_conv(f"y = {op}(c, x, k)", k=(6,)) for op in ("Sum", "Mean")},
    **{
        op.lower(): after_conv(f"r = Round(c)\n t = {op}(r, k)\n y = Where(t, c, k)", k=1.0)
        for op in ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
    },
    **{
        op.lower(): after_conv(f"p = Less(c, x)\n q = Less(c, k)\n n = Not(q)\n y = {op}(p, n)", k=0.0)
        for op in ("And", "Or", "Xor")
    },
    **{f"pow {k}": after_conv("e = Exp(c)\n y = Pow(e, k)", k=k) for k in (2.0, 3.0, 0.5, -0.5, 1.7)},
    "div": after_conv("e = Exp(c)\n y = Div(x, e)"),
    "integer arithmetic": after_conv(
        "m = Mul(c, k)\n i = Cast<to=7>(m)\n d = Div(i, n)\n s = Sub(d, n)\n y = CastLike(s, c)", k=9.0, n=ints(2)
    ),
    "computed bounds": after_conv("m = ReduceMean<keepdims=0>(c)\n y = Clip(c, m)"),
    "elu scaled": after_conv("y = Elu<alpha=0.5>(c)"),
    "celu": after_conv("y = Celu<alpha=2.0>(c)"),
    "gelu tanh": after_conv('y = Gelu<approximate="tanh">(c)'),
    "swish scaled": after_conv("y = Swish<alpha=2.0>(c)", opset=24),
    "l1 normalization": after_conv("y = LpNormalization<axis=1, p=1>(c)"),
    "layer norm": after_conv("y = LayerNormalization<axis=-2>(c, g, b)", g=(7, 6), b=(7, 6)),
    "rms norm": case("y = RMSNormalization(x, g)", LINE, 23, g=9),
    "instance norm": after_conv("y = InstanceNormalization(c, g, b)", g=4, b=4),
    "group norm": after_conv("y = GroupNormalization<num_groups=2>(c, g, b)", g=4, b=4),
    "batch norm": after_conv("y = BatchNormalization(c, g, b, m, v)", g=4, b=4, m=4, v=positive(4)),
    "batch norm of depthwise": case(
        "c = Conv<group=4>(x, w)\n y = BatchNormalization(c, g, b, m, v)", w=(4, 1, 3, 3), g=4, b=4, m=4, v=positive(4)
    ),
    "top k": after_conv("y, y2 = TopK<axis=2, largest=0>(c, k)", k=ints(3)),
    "cumsum": after_conv("y = CumSum<reverse=1>(c, a)", a=np.array(1)),
    "expand": after_conv("m = GlobalAveragePool(c)\n y = Expand(m, s)", s=ints(2, 1, 1, 3, 2)),
    "tile": after_conv("y = Tile(c, r)", r=ints(1, 2, 1, 3)),
    "shape arithmetic": after_conv(
        "s = Shape<end=2>(c)\n t = Concat<axis=0>(s, m)\n y = Reshape(c, t)", m=ints(-1)
    ),
    "lookup": case("i = ArgMax<axis=2, keepdims=0>(x)\n y = Gather(w, i)", LINE, w=(9, 3)),
    "gather nd": after_conv("y = GatherND(c, i)", i=ints([0, 2], [0, -1])),
    "gather nd computed": case("i = ArgMax<axis=2>(x)\n y = GatherND(w, i)", LINE, w=(9, 3)),
    "gather elements": after_conv("i = ArgMax<axis=2>(x)\n y = GatherElements<axis=2>(c, i)"),
    "conv of computed operands": case(
        "w = Reshape(x, s)\n b = ReduceMean<keepdims=0>(x, a)\n y = Conv(x, w, b)", s=ints(4, 4, 3, 2), a=ints(0, 2, 3),
        x=(1, 4, 4, 6),
    ),
    "gemm transposed": case("y = Gemm<transA=1>(x, x, b)", (3, 4), b=(4, 4)),
    "matmul of vectors": case("m = MatMul(x, v)\n y = MatMul(u, m)", (4, 9), v=9, u=4),
    "matmul broadcast": after_conv("y = MatMul(c, w)", w=(4, 6, 3)),
    "matmul of five axes": case("t = Transpose<perm=[0,1,2,4,3]>(x)\n y = MatMul(x, t)", VOLUME),
    "einsum dense": case('y = Einsum<equation="abc,cde->abde">(x, w)', LINE, w=(9, 2, 3)),
    "einsum attention": case('y = Einsum<equation="aecd,abcd->acbe">(x, x)'),
    "einsum implicit": case('y = Einsum<equation="...ij,jk">(x, w)', w=(6, 2)),
    "einsum sum": case('y = Einsum<equation="abcd->db">(x)'),
    "average pool even": after_conv("y = AveragePool<kernel_shape=[2,2], pads=[1,1,1,1]>(c)"),
    "average pool 3d": case("y = AveragePool<kernel_shape=[3,2,2], pads=[1,0,0,1,0,0]>(x)", VOLUME),
    "linear by a fraction": resize('mode="linear"', (1, 1, 1.3, 0.7)),
    "linear 3d": case('y = Resize<mode="linear">(x, "", s)', VOLUME, s=floats(1, 1, 2, 2, 2)),
    "linear channels last": case('y = Resize<mode="linear">(x, "", s)', s=floats(1, 2, 2, 1)),
    "scalar": case("y = Relu(x)\n y2 = Identity(k)", (), k=2.0),
    "rnn": recurrent("RNN", 1, ', activations=["Relu"], direction="reverse"'),
    "gru": recurrent("GRU", 3, ", linear_before_reset=1", more=', "", h'),
    "gru reset first": recurrent("GRU", 3, ""),
    "lstm": recurrent("LSTM", 4, ', direction="bidirectional"', 2, "y, y2, y3", ', "", h, h'),
}  # fmt: skip

"""Old and new opsets, and floats other than float32."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import qcompiler as qc
from tests.graphs import model, positive, run, samples, sqnr
from tests.judging import integer_weighted, interface, judge

NORM = {"g": positive(8), "be": 8, "m": 8, "v": positive(8)}
TWICE, SHRINK, NONE = np.float32([1, 1, 2, 2]), np.float32([1, 1, 0.6, 0.6]), np.zeros(0, np.float32)
OLD = {
    "upsample_linear": (7, 'b = Upsample<mode="linear", scales=[1.0,1.0,2.0,2.0]>(a)', {}),
    "upsample_input": (9, "b = Upsample(a, s)", {"s": np.float32([1, 1, 1.5, 3])}),
    "resize_linear": (10, 'b = Resize<mode="linear">(a, s)', {"s": TWICE}),
    "resize_nearest_down": (10, "b = Resize(a, s)", {"s": SHRINK}),
    "resize_nearest_both_ways": (10, "b = Resize(a, s)", {"s": np.float32([1, 1, 0.6, 1.7])}),
    "resize_by_sizes": (11, "b = Resize(a, e, e, s)", {"e": NONE, "s": np.array([1, 8, 9, 9])}),
    "resize_tf": (11,
        'b = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(a, e, s)',
        {"e": NONE, "s": np.float32([1, 1, 1.5, 1.5])}),
    "softmax": (9, "b = Softmax(a)", {}),
    "log_softmax": (12, "b = LogSoftmax<axis=2>(a)", {}),
    "softmax_negative_axis": (11, "b = Softmax<axis=-2>(a)", {}),
    "hardmax": (11, "h = Hardmax<axis=1>(x)  b = Add(h, a)", {}),
    "clip": (8, "b = Clip<max=0.5>(a)", {}),
    "pad": (10, "b = Pad<pads=[0,0,1,2,0,0,0,1], value=1.5>(a)", {}),
    "pad_reflect": (7, 'b = Pad<mode="reflect", pads=[0,0,1,1,0,0,1,1]>(a)', {}),
    "slice": (9, "b = Slice<starts=[1,-4], ends=[100,-1], axes=[2,3]>(a)", {}),
    "split": (11, "p, q = Split<axis=1, split=[3,5]>(a)  b = Concat<axis=1>(q, p)", {}),
    "squeeze": (11, "u = Unsqueeze<axes=[0,5]>(a)  s = ReduceSum<axes=[0]>(u)  b = Squeeze<axes=[0,5]>(s)", {}),
    "top_k": (9, "b, i = TopK<k=3>(a)", {}),
    "dropout_mask": (7, "b, mask = Dropout<ratio=0.3>(a)", {}),
    "dropout": (11, "b = Dropout<ratio=0.3>(a)", {}),
    "norm": (7, "b = BatchNormalization<spatial=1, momentum=0.8>(a, g, be, m, v)", NORM),
    "norm_not_spatial": (7, "b = BatchNormalization<spatial=0>(a, g, be, m, v)",
        {"g": positive(8, 6, 6), "be": (8, 6, 6), "m": (8, 6, 6), "v": positive(8, 6, 6)}),
    "prelu": (7, "b = PRelu(a, s)", {"s": (8, 1, 1)}),
    "pools": (7, "p = MaxPool<kernel_shape=[2,2]>(a)  b = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(p)", {}),
    "scatter": (9, "b = Scatter<axis=3>(a, i, u)", {"i": np.array([[[[2]]]]), "u": np.float32([[[[1]]]])}),
    "roi_align": (12, "b = RoiAlign<output_height=3, output_width=3>(a, r, i)",
        {"r": np.float32([[0, 1, 4, 5]]), "i": np.array([0])}),
    "softmax_in_a_branch": (11, """b = If(yes) <
        then_branch = t () => (float[1,8,6,6] p) { q = Softmax<axis=1>(a)  p = Mul(q, big) },
        else_branch = e () => (float[1,8,6,6] p) { p = Clip(a) }>""", {"yes": np.array(True), "big": 9.0}),
}  # fmt: skip


def between_convs(text, opset, **given):
    head = "g (float[1,8,6,6] x) => (float[N,C,H,W] y)"
    return model(f"{head} {{ a = Conv(x, w)  {text}  y = Conv(b, k) }}", opset, w=(8, 8, 1, 1), k=(4, 8, 1, 1), **given)


@pytest.mark.parametrize("name", OLD)
def test_an_old_op_keeps_its_meaning(name):
    opset, text, given = OLD[name]
    judge(between_convs(text, opset, **given), 2, db=20)


def test_an_old_opset_beside_the_runtimes_own_ops_and_under_its_long_name():
    before = between_convs("g = com.microsoft.Trilu(a)  b = Softmax(g)", 11)
    before.opset_import.add(domain="com.microsoft", version=1)
    before.opset_import[0].domain = "ai.onnx"
    judge(before, 2, db=20)


def test_ir_version_3_with_large_weights_listed_as_inputs():
    before = model(
        "g (float[N,64] x, float[64,32] w, float[32] b) => (float[N,32] y) { y = Gemm(x, w, b) }", 8, w=(64, 32), b=32
    )
    before.ir_version = 3
    judge(before, 1)


def test_scan_of_opset_8():
    text = """g (float[N,8] h, float[N,5,8] x) => (float[N,8] last, float[N,5,8] all) {
        last, all = Scan("", h, x) <num_scan_inputs=1, body = b (float[8] s, float[8] e) => (float[8] t, float[8] o) {
            p = MatMul(e, w)  q = Add(p, s)  t = Tanh(q)  o = Identity(t) }> }"""
    judge(model(text, 8, w=(8, 8)), 1)


def test_the_newest_opset_and_ir_version_are_lowered_to_what_the_runtime_loads():
    like = between_convs("r = Relu(a)  c = Cast<to=1>(r)  b = Reshape(c, s)", 21, s=np.array([1, 8, 4, 9]))
    before = onnx.helper.make_model(like.graph)
    assert (before.ir_version, before.opset_import[0].version) == (onnx.IR_VERSION, onnx.defs.onnx_opset_version())
    judge(before, 2, like=like)


def test_an_opset_from_the_future_is_refused_with_the_one_to_export_at():
    before = between_convs("b = Relu(a)", 99)
    with pytest.raises(qc.ModelError, match=r"opset 99.*Export it at opset \d+"):
        qc.quantize(before, samples(before))


def test_opset_6_is_refused():
    before = between_convs("b = Relu(a)", 6)
    with pytest.raises(qc.ModelError, match="the oldest supported is 7"):
        qc.quantize(before, samples(before))


@pytest.mark.parametrize("opset", [13, 18, 19, 21, 23])
def test_a_newer_opset_is_kept(opset):
    assert judge(between_convs("b = Relu(a)", opset), 2).report.opset == opset


def typed(name, dtype, opset=22):
    random = np.random.default_rng(0)
    shapes = {"w": (8, 3, 3, 3), "b": (8,), "k": (8, 4)}
    text = f"""g ({name}[N,3,6,6] x) => ({name}[N,4] y) {{
        c = Conv(x, w, b)  r = Relu(c)  p = GlobalAveragePool(r)  f = Flatten(p)  y = MatMul(f, k) }}"""
    return model(text, opset, **{key: (random.normal(size=shape) / 4).astype(dtype) for key, shape in shapes.items()})


@pytest.mark.parametrize(("name", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_floats_keep_their_interface(name, dtype):
    before, like = typed(name, dtype), typed("float", np.float32)
    result = qc.quantize(before, samples(before), debug=True)
    assert (interface(result.model), integer_weighted(result.model)) == (interface(before), 2)
    (got,) = run(result.model, samples(before, seed=2), optimized=True)
    assert got.dtype == dtype
    assert sqnr(run(like, samples(like, seed=2))[0], got) > 30


def test_bfloat16_keeps_its_interface():
    before = typed("bfloat16", ml_dtypes.bfloat16)
    result = qc.quantize(before, samples(typed("float", np.float32)))
    assert (interface(result.model), integer_weighted(result.model)) == (interface(before), 2)
    assert 30 < result.report.sqnr_db < 60


HALF = {"w": (np.random.default_rng(0).normal(size=(8, 8)) / 3).astype(np.float16)}
MIXED = {
    "inside_only": "g (float[N,8] x) => (float[N,8] y) { h = Cast<to=10>(x) p = MatMul(h, w) y = Cast<to=1>(p) }",
    "passthrough": "g (float16[N,8] x) => (float16[N,8] y, float16[N,8] x) { y = MatMul(x, w) }",
    "output_read_again": "g (float16[N,8] x) => (float16[N,8] p, float16[N,8] y) { p = MatMul(x, w) y = MatMul(p, w) }",
    "filled": """g (float16[N,8] x) => (float16[N,8] y) { s = Shape(x)
        o = ConstantOfShape<value = float16[1] {15360}>(s)  a = Add(x, o)  y = MatMul(a, w) }""",
    "in_a_branch": """g (float16[N,8] x) => (float16[N,8] y) { s = Size(x)  c = Cast<to=9>(s)  y = If(c) <
        then_branch = t () => (float16[N,8] p) { p = MatMul(x, w) },
        else_branch = e () => (float16[N,8] q) { q = Neg(x) }> }""",
    "in_a_sequence": """g (float16[N,8] x) => (float16[N,8] y) { p = MatMul(x, w)  e = SequenceEmpty<dtype=10>()
        s = SequenceInsert(e, p)  y = ConcatFromSequence<axis=0>(s) }""",
    "partly_quantized": """g (float16[N,8] x) => (float16[N,8] y) <float16 s = {10240}, uint8 z = {128}> {
        q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(d, w) }""",
}


@pytest.mark.parametrize("name", MIXED)
def test_float16(name):
    judge(model(MIXED[name], 19, **HALF), 1)


def test_a_float16_sequence_output_keeps_its_type():
    before = model(
        "g (float16[N,8] x) => (seq(float16[N,8]) y) { p = MatMul(x, w) y = SequenceConstruct(p, x) }", **HALF
    )
    result = qc.quantize(before, samples(before))
    assert "Export it in float32" in str(result.report)
    (want,), (got,) = run(before, samples(before)), run(result.model, samples(before))
    assert got[0].dtype == np.float16
    assert sqnr(want, got) > 30

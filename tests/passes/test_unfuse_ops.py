"""Each fused op against ONNX Runtime's own kernel for it."""

import numpy as np
import pytest

import qcompiler as qc
from tests.graphs import apply, assert_same_outputs, model, positive, samples
from tests.judging import judge

HEADER = '<ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]>'
IMAGE = "g (float[N,4,5,5] x) => (float[N,4,5,5] y)"
ROWS = "g (float[N,8] x) => (float[N,8] y)"
TOKENS = "g (float[N,4,8] x) => (float[A,B,C] y)"
WEIGHTS = {"k": (4, 4, 1, 1), "c": 4, "w": (8, 8), "b": 8, "g": positive(8), "qkv": (8, 24), "b3": 24}
CASES = {
    "conv_relu": IMAGE + '{ y = ms.FusedConv<activation="Relu">(x, k, c) }',
    "conv_clip": IMAGE + '{ y = ms.FusedConv<activation="Clip", activation_params=[0.0, 0.5]>(x, k) }',
    "conv_sum": IMAGE + '{ y = ms.FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, k, c, x) }',
    "gemm": ROWS + '{ y = ms.FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1, beta=2.0>(x, w, b) }',
    "matmul": TOKENS + "{ p = ms.FusedMatMul<transB=1, alpha=0.5>(x, w)  y = ms.FusedMatMul<transA=1>(p, x) }",
    "matmul_batch": TOKENS + "{ y = ms.FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, x) }",
    "skip_norm": TOKENS + "{ p = MatMul(x, w)  n, m, v, s = ms.SkipLayerNormalization(p, x, g, b, b)  y = Add(n, s) }",
    "gelus": ROWS + "{ p = ms.BiasGelu(x, b)  q = ms.FastGelu(p, b)  r = ms.Gelu(q)  y = ms.QuickGelu(r) }",
    "attention": TOKENS + "{ y = ms.Attention<num_heads=2>(x, qkv, b3) }",
    "causal": TOKENS + "{ y = ms.Attention<num_heads=2, unidirectional=1, scale=0.3>(x, qkv, b3) }",
    "widths": TOKENS + "{ y = ms.Attention<num_heads=2, qkv_hidden_sizes=[10, 10, 4]>(x, qkv, b3) }",
}  # fmt: skip
MASKS = {
    "ends": [4, 2, 3],
    "ends_and_starts": [4, 3, 4, 1, 0, 2],
    "keys": [[1, 1, 1, 1], [1, 1, 0, 0], [0, 1, 1, 0]],
    "pairs": [np.tri(4)] * 3,
}


def fused(text, **more):
    return model(HEADER + text.replace("ms.", "com.microsoft."), **WEIGHTS, **more)


def assert_unfused(before, feeds=None):
    after = apply([], before)
    assert not any(node.domain for node in after.graph.node)
    assert_same_outputs(before, after, feeds)


@pytest.mark.parametrize("name", CASES)
def test_becomes_standard_ops(name):
    assert_unfused(fused(CASES[name]))


@pytest.mark.parametrize("name", MASKS)
def test_attention_under_a_mask(name):
    mask = np.array(MASKS[name], np.int32)
    text = f"""g (float[N,4,8] x, int32[{",".join("PQR"[: mask.ndim])}] m) => (float[A,B,C] y) {{
        y = ms.Attention<num_heads=2>(x, qkv, b3, m) }}"""
    before = fused(text)
    assert_unfused(before, {"x": samples(before, 3)["x"], "m": mask})


def test_attention_with_a_past_and_a_bias():
    text = """g (float[N,2,8] x, float[2,N,2,P,4] past) => (float[A,B,C] y, float[2,N,2,T,4] present) {
        y, present = ms.Attention<num_heads=2, unidirectional=1>(x, qkv, b3, , past) }"""
    random = np.random.default_rng(0)
    feeds = {"x": random.normal(size=(3, 2, 8)), "past": random.normal(size=(2, 3, 2, 5, 4))}
    assert_unfused(fused(text), {name: array.astype(np.float32) for name, array in feeds.items()})
    assert_unfused(fused(TOKENS + "{ y = ms.Attention<num_heads=2>(x, qkv, b3, , , a) }", a=(1, 2, 4, 4)))


def bert():
    text = """g (int32[N,6] ids, int32[N,6] kinds, int32[N,6] mask) => (float[N,6,8] y) {
        e, lengths = ms.EmbedLayerNormalization(ids, kinds, words, places, segments, g, b, mask)
        [block] a = ms.Attention<num_heads=2>(e, qkv, b3, lengths)
        y = ms.SkipLayerNormalization(a, e, g, b) }"""
    return fused(text, words=(2000, 8), places=(16, 8), segments=(2, 8))


def sentences(count, seed):
    random = np.random.default_rng(seed)
    feeds = {"ids": random.integers(0, 2000, (count, 6)), "kinds": random.integers(0, 2, (count, 6))}
    feeds["mask"] = np.arange(6) < random.integers(2, 7, (count, 1))
    return {name: array.astype(np.int32) for name, array in feeds.items()}


def test_a_fused_encoder_is_quantized_with_its_table():
    assert_unfused(before := bert(), sentences(4, 0))
    report = judge(before, 3, data=sentences).report
    assert report.size_bytes < 0.5 * report.float_size_bytes
    assert "block" in [layer.name for layer in report.layers]
    assert "pass through in float" not in str(report)


def test_an_op_with_no_standard_form_is_named():
    before = fused(TOKENS + "{ p = MatMul(x, w)  y = ms.MultiHeadAttention<num_heads=2>(p, p, p) }")
    assert "in float: 'com.microsoft.MultiHeadAttention'" in str(qc.quantize(before, samples(before)))

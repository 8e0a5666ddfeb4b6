import numpy as np
import pytest

import qcompiler as qc
from qcompiler.passes.adopt_quantizers import AdoptQuantizers
from tests.graphs import apply, assert_same_outputs, constants, model, op_types, run, samples, sqnr

GIVEN = {"i": np.arange(12, dtype=np.int8).reshape(3, 4), "s": np.float32([0.1, 0.2, 0.3]), "z": np.zeros(3, np.int8)}


@pytest.mark.parametrize("source", ["q = Identity(i)", "q = QuantizeLinear<axis=0>(w, s, z)"])
def test_a_quantized_weight_is_transposed_before_its_quantizer(source):
    text = f"""g (float[N,4] x) => (float[N,3] y) {{
        {source}  d = DequantizeLinear<axis=0>(q, s, z)  t = Transpose(d)  y = MatMul(x, t) }}"""
    before = model(text, w=(3, 4), **GIVEN)
    after = apply(AdoptQuantizers(), before)
    assert op_types(after) == ["DequantizeLinear", "MatMul"]
    np.testing.assert_array_equal(constants(after)[after.graph.node[0].input[1]], GIVEN["s"])
    assert_same_outputs(before, after)


def test_a_reshape_stays_after_scales_for_each_channel():
    text = """g (float[N,4] x) => (float[N,3] y) {
        d = DequantizeLinear<axis=0>(i, s, z)  t = Reshape(d, shape)  y = MatMul(x, t) }"""
    before = model(text, shape=np.array([4, 3]), **GIVEN)
    after = apply(AdoptQuantizers(), before)
    assert op_types(after) == op_types(before)
    assert_same_outputs(before, after)


def trained(top):
    """Large positive inputs and weights, whose sums clip on a CPU without VNNI if the weights span all of int8."""
    text = """g (float[N,64] x) => (float[N,8] y) { a = Abs(x)  q = QuantizeLinear(a, t, u)
        r = DequantizeLinear(q, t, u)  d = DequantizeLinear(i, s)  y = MatMul(r, d) }"""
    integers = np.random.default_rng(0).integers(top - 20, top + 1, (64, 8)).astype(np.int8)
    return model(text, i=integers, s=0.01, t=0.004, u=np.array(0, np.uint8))


@pytest.mark.parametrize(
    ("top", "target", "stored"), [(127, "ort-cpu", np.uint8), (64, "ort-cpu", np.int8), (127, "ort-vnni", np.int8)]
)
def test_weights_whose_sums_would_clip_are_stored_unsigned(top, target, stored):
    feeds = samples(before := trained(top))
    result = qc.quantize(before, feeds, target=target)
    assert [array.dtype for array in constants(result.model).values() if array.ndim == 2] == [stored]
    assert (result.report.violations, result.report.float_layers) == ((), [])
    assert min(output.sqnr_db for output in result.report.outputs) > 80  # held against the exact meaning
    assert sqnr(run(before, feeds)[0], run(result.model, feeds, optimized=target == "ort-cpu")[0]) > 80

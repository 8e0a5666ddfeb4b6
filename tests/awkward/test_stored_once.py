"""A weight takes its room in the file once, as integers, however it is read."""

import numpy as np
import pytest

import qcompiler as qc
from tests.graphs import constants, model, op_types, positive
from tests.judging import judge

ROWS = "g (float[N,48] x) => (float[N,48] y)"
IMAGE = "g (float[N,16,4,4] x) => (float[N,16,4,4] y)"
CONV = "Conv<pads=[1,1,1,1]>"
GIVEN = {"w": (48, 48), "k": (16, 16, 3, 3), "g": positive(16), "h": positive(16)[::-1], "b": 16, "c": 48, "d": 48}
CASES = {
    "applied_twice": ROWS + "{ a = MatMul(x, w)  r = Relu(a)  y = MatMul(r, w) }",
    "with_two_biases": ROWS + "{ a = MatMul(x, w)  s = Add(a, c)  r = Relu(s)  m = MatMul(r, w)  y = Sub(m, d) }",
    "transposed_for_each_use": ROWS + "{ t = Transpose(w)  a = MatMul(x, t)  u = Transpose(w)  y = MatMul(a, u) }",
    "tied_to_its_transpose": ROWS + "{ a = MatMul(x, w)  r = Relu(a)  t = Transpose(w)  y = MatMul(r, t) }",
    "read_both_ways": ROWS + "{ a = Gemm(x, w, c)  r = Relu(a)  y = Gemm<transB=1>(r, w, d) }",
    "in_two_einsums": ROWS + '{ a = Einsum<equation="bi,oi->bo">(x, w)  y = Einsum<equation="bi,oi->bo">(a, w) }',
    "in_two_branches": ROWS + """{ s = ReduceSum<keepdims=0>(x)  z = ReduceMean<keepdims=0>(x)  p = Less(s, z)
        y = If(p) <then_branch = t () => (float[N,48] o) { u = Transpose(w)  o = MatMul(x, u) },
        else_branch = e () => (float[N,48] o) { u = Transpose(w)  n = Neg(x)  m = MatMul(n, u)  o = Neg(m) }> }""",
    "before_two_norms": IMAGE + f"""{{ a = {CONV}(x, k)  n = BatchNormalization(a, g, b, b, h)  r = Relu(n)
        e = {CONV}(r, k)  y = BatchNormalization(e, h, b, b, g) }}""",
    "before_one_norm": IMAGE + f"""{{ a = {CONV}(x, k)  n = BatchNormalization(a, g, b, b, h)  r = Relu(n)
        e = {CONV}(r, k)  y = BatchNormalization(e, g, b, b, h) }}""",
    "in_an_autoencoder": IMAGE + f"{{ a = {CONV}(x, k)  r = Relu(a)  y = ConvTranspose<pads=[1,1,1,1]>(r, k) }}",
}  # fmt: skip


def large(proto):
    return [array.dtype for array in constants(proto).values() if array.size > 1024]


@pytest.mark.parametrize("name", CASES)
def test_a_weight_with_two_layers(name):
    result = judge(model(CASES[name], **GIVEN), 2)
    assert large(result.model) == [np.int8]
    assert not result.report.violations
    if name == "before_one_norm":
        assert op_types(result.model).count("Conv") == 2


def test_layers_that_share_a_weight_are_balanced_by_one_gain():
    text = ROWS + "{ u = Mul(x, gain)  a = MatMul(u, w)  t = Tanh(a)  v = Mul(t, gain)  y = MatMul(v, w) }"
    gain = np.where(np.arange(48) % 16, 1, 100).astype(np.float32)
    before = model(text, w=constants(model(text, w=(48, 48)))["w"] / gain[:, None], gain=gain)
    assert large(judge(before, 2, passes={"repair": False}).model) == [np.int8]


def test_an_embedding_tied_to_the_output_layer():
    text = """g (int64[N,5] ids) => (float[N,5,200] y) {
        e = Gather(table, ids)  h = Tanh(e)  t = Transpose(table)  y = MatMul(h, t) }"""

    def data(count, seed):
        return {"ids": np.random.default_rng(seed).integers(0, 200, (count, 5))}

    result = judge(model(text, table=(200, 32)), 1, data=data)
    assert large(result.model) == [np.int8]
    assert (result.report.violations, result.report.float_layers) == ((), [])
    assert large(judge(result.model, 1, db=100, data=data).model) == [np.int8]
    assert len(large(qc.quantize(model(text, table=(200, 32)), data(64, 1), passes={"tie_weights": False}).model)) == 2


STYLED = "g (float[1,16,4,4] x, float[1,16,1,1] s) => (float[1,16,4,4] y)"
SCALED = {
    "modulated": STYLED + f"{{ m = Mul(k, s)  y = {CONV}(x, m) }}",
    "demodulated": STYLED + f"""{{ m = Mul(s, k)  n = ReduceL2<axes=[1,2,3]>(m)  u = Div(m, n)  y = {CONV}(x, u) }}""",
    "dense": "g (float[1,48] x, float[1,48] s) => (float[1,48] y) { m = Mul(w, s)  y = MatMul(x, m) }",
}


@pytest.mark.parametrize("name", SCALED)
def test_a_kernel_that_is_scaled_at_run_time(name):
    result = judge(model(SCALED[name], **GIVEN), 0, db=22)
    assert (large(result.model), result.report.violations) == ([np.int8], ())
    assert result.report.weight_bytes == 2304


def test_a_table_of_positions_is_no_kernel():
    text = """g (float[N,48,48] x) => (float[N,48,48] y) { r = Mul(x, w)  p = MatMul(x, r)  y = MatMul(p, v) }"""
    assert constants(judge(model(text, w=(48, 48), v=(48, 48)), 1).model)["w"].dtype == np.float32

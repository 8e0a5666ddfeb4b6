"""What the summary gives as a reason is true."""

import qcompiler as qc
from tests.graphs import model, samples

ROWS = "g (float[N,48] x) => (float[N,C] y)"


def report_of(text, options=None, **constants):
    return qc.quantize(before := model(text, **constants), samples(before), **options or {}).report


def test_weights_that_stay_float_are_named_and_scales_are_not_blamed():
    text = """{ axis = Constant<value_ints=[1]>()  u = Unsqueeze(x, axis)  d = Sub(u, centres)
        s = ReduceL2<axes=[2], keepdims=0>(d)  y = Gemm(s, w) }"""
    said = report_of(ROWS + text, centres=(48, 48), w=(48, 1)).warnings
    assert any("stay in float: 'centres' (read by Sub)" in text for text in said)
    assert not any("outweigh" in text for text in said)


def test_weights_that_a_rule_keeps_get_a_note():
    rules = {"rules": [{"select": {"name": "kept"}, "weight_bits": "float", "activation_bits": "float"}]}
    report = report_of(ROWS + "{ [kept] a = Gemm(x, w)  r = Relu(a)  y = Gemm(r, v) }", rules, w=(48, 48), v=(48, 48))
    assert any("stay in float: 'w' (as options or repairs ask)" in text for text in report.notes)
    assert [layer.reason for layer in report.layers] == ["by a rule or a repair", None]


def test_a_model_of_integer_weights_has_no_such_remark():
    assert "stay in float" not in str(report_of(ROWS + "{ y = Gemm(x, w) }", w=(48, 48)))


def test_a_branch_that_no_sample_reached_is_not_put_down_to_a_rule():
    text = """{ s = ReduceMax<keepdims=0>(x)  p = Greater(s, most)  y = If(p) <
        then_branch = t () => (float[N,4] o) { n = Neg(x)  [rare] o = Gemm(n, w) },
        else_branch = e () => (float[N,4] o) { [usual] o = Gemm(x, v) }> }"""
    report = report_of(ROWS + text, w=(48, 4), v=(48, 4), most=100.0)
    assert {layer.name: layer.reason for layer in report.layers} == {"rare": "no sample reached it", "usual": None}

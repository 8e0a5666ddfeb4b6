import numpy as np
import pytest

import qcompiler as qc
from tests.graphs import model, run, samples, sqnr

STEP = "g (float[N,8] x, float[N,8] state) => (float[N,8] y)"
CASES = {
    "read_by_a_layer": "a = Gemm(x, w)  [own] b = Gemm(state, u)  y = Add(a, b)",
    "after_a_layer": "a = Gemm(x, w)  h = Gemm(state, u, c)  r = Relu(h)  [own] b = Gemm(r, v)  y = Add(a, b)",
    "gated": "a = Gemm(x, w)  g = Sigmoid(a)  j = Mul(g, state)  [own] b = Gemm(j, u)  y = Add(a, b)",
    "joined_to_the_input": "a = Gemm(x, w)  j = Concat<axis=1>(x, state)  [own] b = Gemm(j, wide)  y = Add(a, b)",
}


def step(name):
    return model(f"{STEP} {{ {CASES[name]} }}", w=(8, 8), u=(8, 8), v=(8, 8), c=8, wide=(16, 8))


def starting(proto, value):
    return {**samples(proto), "state": np.full((64, 8), value, np.float32)}


@pytest.mark.parametrize(("name", "value"), [*((name, 0) for name in CASES), ("joined_to_the_input", 0.1)])
def test_a_state_that_never_varied_still_counts_in_use(name, value):
    result = qc.quantize(before := step(name), starting(before, value))
    feeds = samples(before, seed=2)
    feeds["state"] *= 5
    assert sqnr(run(before, feeds)[0], run(result.model, feeds, optimized=True)[0]) > 30
    assert sum("same value for 'state'" in text for text in result.report.warnings) == 1
    assert {layer.name for layer in result.report.layers if layer.input is None} >= {"own"}
    assert all(layer.weights for layer in result.report.layers)
    assert {layer.name for layer in result.report.layers if layer.input} == {"a"}


def test_the_summary_gives_the_reason():
    text = "g (float[N,4,2,2] x, float[N,4,2,2] state) => (float[N,4,2,2] y) { c = Conv(state, k)  y = Add(x, c) }"
    feeds = samples(before := model(text, k=(4, 4, 1, 1)))
    report = qc.quantize(before, {**feeds, "state": 0 * feeds["state"]}).report
    assert [layer.reason for layer in report.layers] == ["an input never varied in calibration"]


def test_a_state_that_varies_is_quantized():
    report = qc.quantize(before := step("read_by_a_layer"), samples(before)).report
    assert not report.float_layers
    assert "same value" not in str(report)


def test_a_target_with_no_floats_asks_for_other_data():
    report = qc.quantize(before := step("read_by_a_layer"), starting(before, 0), target="litert-micro").report
    assert not report.violations
    assert any("has no floats. Give samples with the values that occur in use" in text for text in report.warnings)

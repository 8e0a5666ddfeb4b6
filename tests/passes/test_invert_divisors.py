import numpy as np
import pytest

import qcompiler as qc
from qcompiler.passes.invert_divisors import InvertDivisors
from tests.graphs import apply, assert_same_outputs, model, op_types, samples


def normalized(deviations):
    text = """g (float[N,3,8,8] x) => (float[N,4,8,8] y) {
        d = Div(x, s)
        m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(d)
        y = Conv(m, w)
    }"""
    return model(text, s=np.float32(deviations).reshape(1, 3, 1, 1), w=(4, 3, 1, 1))


def test_keeps_the_function():
    before = normalized([0.2, -0.5, 3])
    after = apply(InvertDivisors(), before)
    assert op_types(after) == ["Mul", "MaxPool", "Conv"]
    assert_same_outputs(before, after)


def test_leaves_a_division_by_zero():
    assert "Div" in op_types(apply(InvertDivisors(), normalized([0.2, 0, 3])))


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
def test_a_normalized_input_runs_on_integers(target):
    before = normalized([0.2, 0.3, 0.4])
    report = qc.quantize(before, samples(before), target=target).report
    assert "no op computes in float" in str(report) and report.sqnr_db > 30

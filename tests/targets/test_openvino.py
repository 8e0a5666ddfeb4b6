"""`openvino` results on OpenVINO itself."""

import sys

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.extras import lacking
from qcompiler.ir.model import Model
from qcompiler.runtime.adapters.openvino import OpenVino
from tests.conftest import unavailable
from tests.graphs import model, run, samples, sqnr
from tests.targets.networks import NETWORKS, compiled, residual


def loaded(proto):
    if needed := lacking("openvino"):
        unavailable(f"needs {needed}")
    return OpenVino(Model.from_proto(proto))


@pytest.mark.parametrize("name", NETWORKS)
def test_openvino_gives_the_answers_that_were_verified(name):
    before = NETWORKS[name]()
    result, feeds = qc.quantize(before, samples(before), target="openvino").model, samples(before, 8, seed=2)
    got = loaded(result).run(feeds)[0]
    assert sqnr(run(result, feeds)[0], got) > 30
    assert sqnr(run(before, feeds)[0], got) > 22


@pytest.mark.parametrize(("name", "layers"), [("residual", 5), ("branches", 4)])
def test_every_layer_runs_on_integers(name, layers):
    before = NETWORKS[name]()
    result = qc.quantize(before, samples(before), target="openvino", passes={"repair": False})
    assert loaded(result.model).integer_layers() == (layers, layers)


def test_a_product_of_activations_is_integer_and_its_sums_do_not_clip():
    before = model("g (float[N,8,64] a, float[N,64,8] b) => (float[N,8,8] y) { y = MatMul(a, b) }")
    extremes = {name: np.sign(values) for name, values in samples(before).items()}
    result = qc.quantize(before, extremes, target="openvino")
    runtime = loaded(result.model)
    assert runtime.integer_layers() == (1, 1) and result.report.violations == ()
    assert sqnr(run(before, extremes)[0], runtime.run(extremes)[0]) > 35


def test_a_layer_in_float_is_counted():
    feeds, rules = samples(residual(), 1), [{"select": {"name": "c1"}, "quantize": False}]
    whole, partly = (loaded(compiled(residual(), "openvino", rules=each).model) for each in ([], rules))
    assert "Convolution" not in whole.placement(feeds).float_ops
    assert partly.placement(feeds).float_ops["Convolution"] == 1


def test_inputs_and_outputs_keep_their_order():
    ends = "(float[N,2] b, float[N,2] a) => (float[N,2] z, float[N,2] a, float[N,2] y)"
    before = model(f"g {ends} {{ y = Sub(a, b)\n z = Neg(b) }}")
    feeds = samples(before, 3)
    np.testing.assert_allclose(loaded(before).run(feeds), run(before, feeds), rtol=1e-6)


def test_its_errors_become_ours():
    text = '<ir_version: 10, opset_import: ["": 17, "my": 1]> g (float[2] x) => (float[2] y) { y = my.Op(x) }'
    with pytest.raises(qc.ModelError, match=r"OpenVINO \S+ cannot load the model"):
        loaded(model(text))
    with pytest.raises(qc.ModelError, match="fails on OpenVINO"):
        loaded(residual()).run({"x": np.ones((1, 5), np.float32)})


def test_nothing_that_sends_telemetry_is_loaded():
    loaded(residual())
    assert not [name for name in sys.modules if name.startswith(("openvino_telemetry", "openvino.tools.ovc"))]

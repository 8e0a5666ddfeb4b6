"""`imx500` against what Sony's converter and its platform's version 5.0 take."""

import numpy as np
import pytest

import qcompiler as qc
from tests.graphs import model
from tests.targets.networks import NETWORKS, File, compiled, ints, residual

KNOWN = {"k": (4, 1, 1), "pads": ints(0, 0, 1, 1, 0, 0, 1, 1), "fill": 0.5, "yes": np.array(True)}


def after_conv(op):
    text = f"g (float[N,4,4,4] x) => (float[N,4,H,W] y) {{ c = Conv(x, w)\n y = {op} }}"
    return model(text, 20, w=(4, 4, 1, 1), **{name: each for name, each in KNOWN.items() if f" {name}" in op})


@pytest.mark.parametrize(
    "op",
    ["Erf(c)", "Log(c)", "Softplus(c)", "PRelu(c, k)", "Elu(c)", "Where( yes, c, x)", 'Pad<mode="reflect">(c, pads)'],
)
def test_an_op_that_the_converter_lacks_is_refused_and_found(op):
    with pytest.raises(qc.ModelError, match=f"cannot run these ops: {op[:3]}"):
        compiled(after_conv(op), "imx500")
    assert "unsupported_op" in {each.rule for each in qc.check(compiled(after_conv(op), "pot").model, "imx500")}


def test_any_constant_padding_is_taken():
    assert compiled(after_conv("Pad(c, pads, fill)"), "imx500").report.violations == ()


@pytest.mark.parametrize("op", ["Gelu", "HardSigmoid"])
def test_a_layer_fuses_with_these_too(op):
    file = File(compiled(after_conv(f"{op}(c)"), "imx500").model)
    assert file.after(file.node("Conv")) is None and file.after(file.node(op)) is not None


@pytest.mark.parametrize(("op", "dtype"), [("Add", np.int16), ("Mul", np.int16), ("Div", np.int8)])
def test_constants_are_on_power_of_two_grids(op, dtype):
    before = model(f"g (float[N,4] x) => (float[N,4] y) {{ a = Abs(x)\n y = {op}(a, k) }}", k=np.float32([1, 3, 5, 7]))
    result = compiled(before, "imx500")
    file = File(result.model)
    assert file.integers(file.node(op)).dtype == dtype and np.log2(file.before(file.node(op), 1)[0]) % 1 == 0
    assert result.report.violations == ()


@pytest.mark.parametrize("name", NETWORKS)
def test_16_bit_activations_conform(name):
    assert compiled(NETWORKS[name](), "imx500", activation_bits=16).report.violations == ()


def test_layers_and_pools_read_8_bits_and_may_write_16():
    file = File(compiled(residual(), "imx500", activation_bits=16).model)
    assert file.after(file.node("Relu"))[1].dtype == np.uint8  # a MaxPool passes it on
    assert file.before(file.node("Add"))[1].dtype == file.after(file.node("Gemm"))[1].dtype == np.int16

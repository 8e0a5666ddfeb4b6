import numpy as np
import pytest

import qcompiler as qc
from qcompiler.passes.shift_negative_activations import ShiftNegativeActivations
from tests.graphs import apply, assert_same_outputs, constants, model, op_types, run, samples, sqnr

ACTIVATIONS = ["s = Sigmoid(c) a = Mul(c, s)", "a = HardSwish(c)", "a = Gelu(c)", "a = Elu(c)", "a = PRelu(c, slope)"]
ACTIVATIONS += ["a = LeakyRelu <alpha = 0.1> (c)"]


def network(activation=ACTIVATIONS[0], padding="pads = [1, 1, 1, 1]", size="8,8", outputs=""):
    text = f"""g (float[N,3,{size}] x) => (float[N,4,H,W] y{outputs}) {{
        c = Conv(x, w1)
        {activation}
        y = Conv <{padding}> (a, w2, b2)
    }}"""
    return model(text, 20, w1=(8, 3, 1, 1), w2=(4, 8, 3, 3), b2=4, slope=np.full((8, 1, 1), 0.15, "f"))


def shifted(before, target="imx500"):
    return apply(ShiftNegativeActivations(), before, samples(before), target=target)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_shifts_and_pads_with_the_shift(activation):
    lacked = activation.startswith(("a = Elu", "a = PRelu"))  # by Sony's converter
    after = shifted(before := network(activation), "pot" if lacked else "imx500")
    assert op_types(after)[-3:] == ["Add", "Pad", "Conv"]
    assert_same_outputs(before, after)


@pytest.mark.parametrize(
    "padding, size",
    [
        ('auto_pad = "SAME_UPPER", strides = [2, 2]', "8,7"),
        ('auto_pad = "SAME_LOWER", strides = [2, 3]', "8,8"),
        ('auto_pad = "SAME_UPPER"', "A,B"),
        ("pads = [0, 2, 1, 0]", "A,B"),
        ('auto_pad = "VALID"', "8,8"),
    ],
)
def test_keeps_every_kind_of_padding_right(padding, size):
    after = shifted(before := network(padding=padding, size=size))
    assert "Add" in op_types(after)
    assert_same_outputs(before, after)


@pytest.mark.parametrize(
    "before, target",
    [
        pytest.param(network("a = LeakyRelu <alpha = 0.9> (c)"), "imx500", id="as negative as positive"),
        pytest.param(network(outputs=", float[N,8,8,8] a"), "imx500", id="an output"),
        pytest.param(
            network(padding='auto_pad = "SAME_UPPER", strides = [2, 2]', size="A,B"), "imx500", id="free size"
        ),
        pytest.param(network(), "ort-cpu", id="a zero point does the same"),
    ],
)
def test_does_not_shift(before, target):
    assert "Add" not in op_types(shifted(before, target))


def test_does_not_shift_where_the_add_would_be_a_kernel_of_its_own(tmp_path):
    (path := tmp_path / "t.toml").write_text('extends = "pot"\n[fusions]\nshifted_layer = false\n')
    assert "Add" not in op_types(shifted(network(), path))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_file_has_one_unsigned_quantizer_for_the_activation(activation):
    before = network(activation)
    after = qc.quantize(before, samples(before), target="pot", passes={"shift_negative_activations": True}).model
    values = constants(after)
    grids = {node.input[0]: node.input[1:] for node in after.graph.node if node.op_type == "QuantizeLinear"}
    scale, zero_point = (values[name] for name in grids["a_shifted"])
    assert qc.check(after, "pot") == []
    assert "a" not in grids
    assert zero_point.dtype == np.uint8
    assert values["a_shift"] % scale == 0


def test_the_saved_sign_bit_lowers_the_error():
    before, decibels = network(), []
    data = {"x": np.rint(2 * samples(before)["x"]).clip(-7, 7) / 2}  # exact in 4 bits
    narrow = [{"select": "c", "activation_bits": 4}]
    for on in (False, True):
        passes = {"shift_negative_activations": on, "balance_channels": False, "scale_inputs": False}
        after = qc.quantize(before, data, target="pot", passes=passes, rules=narrow).model
        decibels.append(sqnr(run(before, data)[0], run(after, data)[0]))
    assert decibels[1] > decibels[0] + 1


def test_does_not_shift_what_a_rule_gives_a_range():
    before, rules = network(), [{"select": "c", "activation_range": (-1, 3)}]
    assert "Add" not in op_types(qc.quantize(before, samples(before), target="pot", rules=rules).model)

import numpy as np
import pytest

import qcompiler as qc
from qcompiler.passes.balance_channels import BalanceChannels
from qcompiler.passes.lower_gates import LowerGates
from qcompiler.passes.open_gates import OpenGates
from tests.graphs import apply, assert_same_outputs, constants, model, op_types, run, samples, sqnr

UNEVEN = np.geomspace(0.05, 20, 8).astype(np.float32)
SHUT = np.float32([-2.9, -2.8, -2.5, 0, 9, -9, -2.9, -2.7])  # gates from 0.02 to wide open, and one that never opens


def stem(gains=UNEVEN):
    """A HardSwish whose channels differ by `gains`, and a depthwise Conv that needs them all."""
    random, gains = np.random.default_rng(0), gains[:, None, None, None]
    text = """g (float[N,4,8,8] x) => (float[N,8,8,8] y) {
        c = Conv(x, w)
        a = HardSwish(c)
        y = Conv<group=8, pads=[1,1,1,1]>(a, d)
    }"""
    w, d = (random.normal(size=shape).astype(np.float32) for shape in ((8, 4, 1, 1), (8, 1, 3, 3)))
    return model(text, w=w / 2 * gains, d=d / gains)


def excited(outputs="float[N,4,8,8] y"):
    random = np.random.default_rng(0)
    text = f"""g (float[N,4,8,8] x) => ({outputs}) {{
        c = Conv(x, w)
        a = Relu(c)
        m = ReduceMean<axes=[2,3]>(a)
        e = Conv(m, s, b)
        gate = HardSigmoid<alpha=0.16666667>(e)
        p = Mul(gate, a)
        y = Conv(p, v)
    }}"""
    s, v = (random.normal(size=shape).astype(np.float32) for shape in ((8, 8, 1, 1), (4, 8, 1, 1)))
    return model(text, w=(8, 4, 1, 1), s=s / 100, b=SHUT, v=v / np.clip(SHUT / 6 + 0.5, 0.01, 1)[:, None, None])


def quality(proto, target, **passes):
    test = samples(proto, 8, seed=5)
    result = qc.quantize(proto, samples(proto), target=target, passes={"repair": False, **passes})
    got = [run(result.model, {"x": x[None]}, optimized=True)[0] for x in test["x"]]
    return sqnr(run(proto, test)[0], np.concatenate(got))


def test_a_gain_passes_through_what_was_a_hard_swish():
    before = stem()
    after = apply([LowerGates(), BalanceChannels()], before, samples(before))
    assert op_types(after) == ["Conv", "Conv", "Clip", "Mul", "Conv"]
    assert_same_outputs(before, after, samples(before, 16, seed=5))
    rows = np.linalg.norm(constants(after)["w"].reshape(8, -1), axis=1)
    assert rows.max() < 30 * rows.min()


@pytest.mark.parametrize("target", ["ort-cpu", "litert-micro"])
def test_uneven_channels_survive_a_hard_swish(target):
    assert quality(stem(), target) > quality(stem(), target, lower_gates=False) + 10


def test_a_target_keeps_its_own_kernel_where_channels_are_alike():
    before = stem(np.ones(8, np.float32))
    assert "HardSwish" in op_types(apply(LowerGates(), before, samples(before), target="litert-micro"))


def test_a_hard_swish_that_may_run_in_float_stays_whole():
    assert "HardSwish" in op_types(apply(LowerGates(), stem(), samples(stem()), budget="latency=float"))


@pytest.mark.parametrize("make", [stem, excited])
def test_leaves_a_model_whose_activations_stay_in_float(make):
    after = apply([LowerGates(), OpenGates()], make(), samples(make()), activation_bits="float")
    assert op_types(after) == op_types(apply([], make()))


def test_a_squeeze_and_excite_block_keeps_its_function_and_its_gates_open():
    before = excited()
    after = apply([LowerGates(), OpenGates()], before, samples(before))
    assert op_types(after) == ["Conv", "Relu", "GlobalAveragePool", "Conv", "Clip", "Mul", "Conv"]
    assert_same_outputs(before, after, samples(before, 16, seed=5))
    assert (constants(after)["b"][SHUT > -3] > 0.3).all()


def test_a_gate_stays_as_it_is_if_its_product_is_an_output():
    before = excited("float[N,4,8,8] y, float[N,8,8,8] p")
    assert_same_outputs(before, apply([LowerGates(), OpenGates()], before, samples(before)))


def test_open_gates_have_less_error():
    assert quality(excited(), "ort-cpu") > quality(excited(), "ort-cpu", open_gates=False) + 3

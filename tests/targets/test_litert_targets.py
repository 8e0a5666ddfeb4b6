"""What `litert` and `litert-micro` place, and that the second leaves no float."""

import numpy as np
import pytest

import qcompiler as qc
from tests.graphs import model, run, samples, sqnr
from tests.targets.networks import NETWORKS, File, attention, branches, compiled, gated, ints, residual


def pooled(pool):
    text = f"g (float[N,4,8,8] x) => (float[N,2,H,W] y) {{ c = Conv(x, w1)\n p = {pool}(c)\n y = Conv(p, w2) }}"
    return model(text, w1=(4, 4, 1, 1), w2=(2, 4, 1, 1))


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
@pytest.mark.parametrize(
    ("pool", "own"),
    [
        ("GlobalAveragePool", True),
        ("AveragePool<kernel_shape=[8,8], strides=[8,8]>", True),
        ("AveragePool<kernel_shape=[4,4], strides=[4,4]>", False),
        ("AveragePool<kernel_shape=[8,8], pads=[1,1,1,1]>", False),
    ],
)
def test_only_a_global_pool_has_a_grid_of_its_own(target, pool, own):
    result = compiled(pooled(pool), target)
    file = File(result.model)
    node = file.node(pool.partition("<")[0])
    assert (file.after(node)[0] < file.before(node)[0] / 2) if own else (file.after(node) == file.before(node))
    assert result.report.violations == ()


def test_a_float_tail_passes_on_litert_alone():
    rules = [{"select": {"op": op}, "quantize": False} for op in ("GlobalAveragePool", "Flatten", "Gemm")]
    tailed = compiled(residual(), "litert", rules=rules).model
    tailed.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    assert qc.check(tailed, "litert") == []
    assert {(each.node, each.rule) for each in qc.check(tailed, "litert-micro")} == {
        (name, "unquantized") for name in "afy"
    }
    with pytest.raises(qc.ConfigError, match="cannot run a node in float"):
        compiled(residual(), "litert-micro", rules=rules)


def test_no_repair_leaves_a_float():
    """One huge input feature spoils the first layer's grid, and nothing but floats mends that."""
    gains = np.array([3000.0, *[1.0] * 15], np.float32)
    before = model(
        "g (float[N,16] x) => (float[N,4] y) { a = Gemm(x, w1)\n t = Tanh(a)\n y = Gemm(t, w2) }",
        w1=(np.random.default_rng(0).normal(0, 0.2, (16, 8)) / gains[:, None]).astype(np.float32),
        w2=(8, 4),
    )
    data = samples(before)["x"] * gains
    loose, strict = (
        qc.quantize(before, data, target=target, passes={"balance_channels": False})
        for target in ("litert", "litert-micro")
    )
    assert any("float" in repair.remedy for repair in loose.report.repairs)
    assert strict.report.violations == ()
    assert File(strict.model).before(File(strict.model).node("Gemm")) is not None


def test_ops_that_microcontrollers_lack_are_refused():
    with pytest.raises(qc.ModelError, match=r"cannot run these ops: LayerNormalization \('n'\); Gelu"):
        compiled(attention(), "litert-micro")


def test_a_mask_is_refused_and_found():
    text = "g (float[1,4] x) => (float[1,4] y) { a = Gemm(x, w)\n m = Add(a, mask)\n y = Softmax(m) }"
    before = model(text, w=(4, 4), mask=np.float32([0, 0, 0, -1e9]))
    with pytest.raises(qc.ModelError, match=r"'m'.*attention mask.*target that has floats"):
        compiled(before, "litert-micro")
    assert "needs_float" in {each.rule for each in qc.check(compiled(before, "litert").model, "litert-micro")}


def types(proto):
    file = File(proto)
    return {file.parameters(node)[1].dtype.name for node in file.nodes if node.op_type == "QuantizeLinear"}


@pytest.mark.parametrize("name", NETWORKS)
def test_16_bit_activations_conform(name):
    before = NETWORKS[name]()
    wide, narrow = (compiled(before, "litert", activation_bits=bits) for bits in (16, 8))
    assert wide.report.violations == ()
    assert wide.report.sqnr_db > narrow.report.sqnr_db + 1


def test_16_bits_have_their_own_fixed_outputs_and_stop_at_8_bit_kernels():
    file = File(compiled(branches(), "litert", activation_bits=16).model)
    assert file.after(file.node("Sigmoid")) == file.after(file.node("Tanh")) == (1 / 32768, 0)
    file = File(compiled(gated(), "litert", activation_bits=16).model)
    swish, conv = file.node("HardSwish"), file.node("Conv", 1)
    assert file.before(swish)[1].dtype == file.after(swish)[1].dtype == np.int8
    assert file.before(conv)[1].dtype == file.after(conv)[1].dtype == np.int16


def test_16_bits_are_taken_unasked_only_for_a_floor_that_floats_cannot_reach():
    before = model("g (float[N,16] x) => (float[N,4] y) { a = Gemm(x, w1)\n y = Gemm(a, w2) }", w1=(16, 8), w2=(8, 4))
    data = samples(before, 256)
    floor = qc.quantize(before, data, target="litert-micro").report.sqnr_db + 3
    loose, strict = (qc.quantize(before, data, target=each, min_sqnr=floor) for each in ("litert", "litert-micro"))
    assert "int16" not in types(loose.model) and "int16" in types(strict.model)
    assert strict.report.violations == ()


def test_slopes_and_small_tables_are_integers_on_a_microcontroller():
    text = """g (float[N,4] x, int64[N] i) => (float[N,4] y) {
        a = Gemm(x, w)
        rows = Gather(table, i)
        s = Add(a, rows)
        y = PRelu(s, slope)
    }"""
    before = model(text, w=(4, 4), table=(3, 4), slope=4)
    result = qc.quantize(before, {"x": samples(before)["x"], "i": np.arange(64) % 3}, target="litert-micro")
    file = File(result.model)
    assert file.integers(file.node("PRelu")).dtype == file.integers(file.node("Gather"), 0).dtype == np.int8
    assert result.report.violations == () and result.report.sqnr_db > 30


def test_a_microcontroller_divides_by_a_number_only():
    text = "g (float[N,4] x) => (float[N,4] y) { a = Abs(x)\n y = Div(a, d) }"
    assert compiled(model(text, d=3.0), "litert-micro").report.violations == ()
    with pytest.raises(qc.ModelError, match="these ops: Div"):
        compiled(model(text, d=4), "litert-micro")


def test_a_fixed_grid_does_not_clip_a_padding_value():
    text = "g (float[N,4] x) => (float[N,5] y) { a = Gemm(x, w)\n s = Sigmoid(a)\n y = Pad(s, pads, fill) }"
    before = model(text, w=(4, 4), pads=ints(0, 1, 0, 0), fill=-1.5)
    result, feeds = compiled(before, "litert"), samples(before, 8)
    assert result.report.violations == () and sqnr(run(before, feeds)[0], run(result.model, feeds)[0]) > 35

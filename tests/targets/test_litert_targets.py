"""What `litert` and `litert-micro` place, and that the second leaves no float."""

import numpy as np
import pytest

import qcompiler as qc
from tests.graphs import model, samples
from tests.targets.networks import File, attention, compiled, residual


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

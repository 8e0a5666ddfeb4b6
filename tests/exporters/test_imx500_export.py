"""The file for Sony's converter. The converter itself runs in benchmarks/on_imx500.py."""

import numpy as np
import onnx
import pytest
import torch
from mct_quantizers import pytorch_quantizers as sony

import qcompiler as qc
from qcompiler.exporters import imx500
from tests.graphs import constants, model, op_types, run, samples, sqnr
from tests.targets.networks import NETWORKS, File, compiled, residual


def exported(folder, qdq, **options):
    qc.export(qdq, folder / "out.onnx", format="imx500", **options)
    return onnx.load(folder / "out.onnx")


def assert_equal_outputs(before, qdq, file):
    feeds = samples(before, 1, seed=3)
    got = run(imx500.in_standard_ops(file.SerializeToString()).to_proto(), feeds)[0]
    assert sqnr(run(qdq, feeds)[0], got) > 80


def attributes(node):
    return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}


def after_conv(ops, **given):
    return model(f"g (float[N,4,8,8] x) => (float[N,4,H,W] y) {{ c = Conv(x, w)\n {ops} }}", w=(4, 4, 1, 1), **given)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in NETWORKS),
        ("gated", {"activation_bits": 16}),
        ("residual", {"weight_bits": 2, "weight_method": "symmetric_codebook"}),
    ],
    ids=str,
)
def test_it_is_torchs_export_with_the_same_outputs(tmp_path, name, options):
    before = NETWORKS[name]()
    file = exported(tmp_path, qdq := compiled(before, "imx500", **options).model)
    assert (file.producer_name, file.opset_import[0].version) == ("pytorch", 20)
    assert [each.name for each in (*file.graph.input, *file.graph.output)] == ["x", "y"]
    assert not {"QuantizeLinear", "DequantizeLinear", "Erf", "Gather"} & set(op_types(file))
    assert_equal_outputs(before, qdq, file)


def test_sonys_quantizers_give_our_grids_at_the_thresholds_in_the_file(tmp_path):
    ours = File(qdq := compiled(residual(), "imx500", weight_bits=4).model)
    theirs = File(file := exported(tmp_path, qdq))
    for op in ("Relu", "Gemm"):
        (node,) = (each for each in theirs.nodes if theirs.node(op).output[0] in each.input)
        given, (scale, zero_point) = attributes(node), ours.after(ours.node(op))
        quantizer = sony.ActivationPOTInferableQuantizer(given["num_bits"], [given["threshold"]], given["signed"])
        assert (quantizer.scales, quantizer.min_quantized_domain) == (scale, np.iinfo(zero_point.dtype).min)
    node = theirs.makers[theirs.node("Conv").input[1]]
    given, thresholds = attributes(node), onnx.numpy_helper.to_array(theirs.makers[node.input[1]].attribute[0].t)
    quantizer = sony.WeightsSymmetricInferableQuantizer(
        given["num_bits"], thresholds.tolist(), True, given["channel_axis"]
    )
    wanted = ours.integers(ours.node("Conv")).astype(np.float32) * ours.before(ours.node("Conv"), 1)[0].reshape(
        -1, 1, 1, 1
    )
    assert (node.domain, given["num_bits"]) == ("mct_quantizers", 4)
    np.testing.assert_allclose(quantizer(torch.tensor(constants(file)[node.input[0]])), wanted, rtol=1e-6)


@pytest.mark.parametrize("window", ['auto_pad="SAME_UPPER"', "ceil_mode=1"])
def test_a_pool_that_reaches_past_one_end_follows_a_pad(tmp_path, window):
    before = after_conv(f"y = MaxPool<kernel_shape=[3,3], strides=[2,2], {window}>(c)")
    file = exported(tmp_path, qdq := compiled(before, "imx500").model)
    pool = File(file).node("MaxPool")
    assert attributes(pool)["ceil_mode"] == 0 and File(file).makers[pool.input[0]].op_type == "Pad"
    assert_equal_outputs(before, qdq, file)


ONE_D = model("g (float[N,4,8] x) => (float[N,4,8] y) { y = Conv(x, w) }", w=(4, 4, 1))
PAIR = model("g (float[2,4] x) => (float[2,4] y) { y = Gemm(x, w) }", w=(4, 4))


@pytest.mark.parametrize(
    ("before", "target", "message"),
    [
        (residual(), None, "no quantized activation.*--target imx500"),
        (after_conv("y = Relu(c)"), "ort-cpu", "has a zero point.*--target imx500"),
        (after_conv("y = Relu(c)"), "tensorrt", "power-of-two activations"),
        (after_conv("y = Erf(c)"), "pot", r"has no Erf \('y'\)"),
        (after_conv("y = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>(c)"), "imx500", "'y' has windows cut short"),
        (ONE_D, "imx500", "not two-dimensional"),
        (PAIR, "imx500", "a batch of one"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_the_converter_cannot_take_is_refused_and_nothing_is_written(tmp_path, before, target, message):
    qdq = before if target is None else compiled(before, target).model
    with pytest.raises(qc.ModelError, match=message):
        exported(tmp_path, qdq)
    assert not list(tmp_path.iterdir())


def test_a_broken_rule_is_told_and_integer_ends_are_refused(tmp_path):
    qdq = compiled(after_conv("y = Relu(c)"), "pot", activation_bits=6).model
    assert "may refuse it" in qc.export(qdq, tmp_path / "out.onnx", format="imx500").warnings[0]
    with pytest.raises(qc.ConfigError, match="--io int8 is for"):
        exported(tmp_path, qdq, io="int8")


@pytest.mark.parametrize("shifts", [True, False])
def test_a_shifted_activation_is_warned_of(tmp_path, shifts):
    before = after_conv("h = HardSwish(c)\n y = Conv(h, v)", v=(4, 4, 1, 1))
    passes = {"shift_negative_activations": shifts}
    qdq = qc.quantize(before, samples(before), target="imx500", effort="fast", passes=passes).model
    assert any("shifted" in each for each in qc.export(qdq, tmp_path / "o.onnx", format="imx500").warnings) == shifts


def test_an_export_that_computes_something_else_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(imx500, "_activation_quantizer", lambda slot: torch.neg)
    with pytest.raises(qc.VerificationError, match="torch's export differs"):
        exported(tmp_path, compiled(residual(), "imx500").model)
    assert not list(tmp_path.iterdir())

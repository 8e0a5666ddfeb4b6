"""What each shipped descriptor makes of a model, read from the file."""

import numpy as np
import onnx
import pytest

import qcompiler as qc
from tests.graphs import model, op_types, run, samples, sqnr
from tests.targets.networks import NETWORKS, File, attention, branches, compiled, gated, joined, residual

TARGETS = [
    "imx500",
    "litert",
    "litert-micro",
    "openvino",
    "ort-cpu",
    "ort-vnni",
    "pot",
    "qnn-htp",
    "qnnpack",
    "tensorrt",
]
POWERS_OF_TWO = ["imx500", "pot"]
NO_FLOAT = [*POWERS_OF_TWO, "litert-micro"]
REFUSED = {"litert-micro": ["attention", "attention_inf_mask", "lstm_gru"], "imx500": ["lstm_gru"]}
STATIC = ["litert-micro", "qnn-htp"]


def quality(before, after, count):
    feeds = samples(before, count, seed=5)
    run(after, feeds, optimized=True)
    return sqnr(run(before, feeds)[0], run(after, feeds)[0])


def test_there_are_ten_and_each_names_its_sources():
    assert qc.targets.names() == TARGETS
    assert all(target.sources and target.description for target in qc.targets())


def taken(names):
    """Each model with each target that takes it. The refusals are tested with their targets."""
    return [(name, target) for name in names for target in TARGETS if name not in REFUSED.get(target, ())]


@pytest.mark.parametrize(("name", "target"), taken(NETWORKS))
def test_a_result_conforms_and_runs(name, target):
    before = NETWORKS[name]()
    result = qc.quantize(before, samples(before, 32), target=target, effort="fast", passes={"repair": False})
    assert result.report.violations == ()
    assert qc.check(result.model, target) == []
    assert {node.domain for node in result.model.graph.node} == {""}
    assert quality(before, result.model, 1 if target in STATIC else 5) > 20


@pytest.mark.parametrize(
    ("target", "options", "db"),
    [
        *(("pot", {"weight_bits": bits}, 5 * bits - 12) for bits in range(2, 8)),
        *(("pot", {"activation_bits": bits}, 5 * bits - 14) for bits in range(2, 8)),
        *((target, {"weight_bits": 4}, 10) for target in ("imx500", "litert", "ort-cpu", "ort-vnni")),
        *((target, {"weight_bits": 2}, 0) for target in ("imx500", "ort-cpu")),
        *((target, {"weight_bits": 4, "weight_method": "symmetric_codebook"}, 10) for target in ("imx500", "ort-cpu")),
        ("pot", {"weight_bits": 3, "weight_method": "power_of_two_codebook"}, 5),
        ("pot", {"activation_bits": 4, "activation_method": "power_of_two_codebook"}, 8),
        ("ort-cpu", {"activation_bits": 5}, 12),
        ("qnn-htp", {"activation_bits": 16}, 30),
    ],
    ids=str,
)
@pytest.mark.parametrize("network", [residual, gated])
def test_other_widths_and_codebooks_conform(network, target, options, db):
    result = compiled(before := network(), target, **options)
    assert result.report.violations == ()
    assert quality(before, result.model, 1 if target in STATIC else 8) > db


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("part", ["weight_bits", "activation_bits"])
def test_half_quantized_models_conform_only_where_there_is_float(target, part):
    report = compiled(residual(), target, **{part: "float"}).report
    assert {each.rule for each in report.violations} == ({"unquantized"} if target in NO_FLOAT else set())
    assert any("breaks rules" in warning for warning in report.warnings) == (target in NO_FLOAT)


@pytest.mark.parametrize("target", [each for each in TARGETS if each not in NO_FLOAT])
@pytest.mark.parametrize("op", ["Sigmoid", "Concat", "AveragePool", "Conv"])
def test_an_op_left_in_float_conforms(target, op):
    rules = [{"select": {"op": op, **({"name": "c3"} if op == "Conv" else {})}, "quantize": False}]
    assert compiled(branches(), target, rules=rules).report.violations == ()


@pytest.mark.parametrize(("target", "limit"), [("ort-cpu", 64), ("openvino", 64), ("ort-vnni", 127), ("litert", 127)])
def test_weights_stay_within_the_limit(target, limit):
    file = File(compiled(residual(), target).model)
    assert np.abs(file.integers(file.node("Conv")).astype(int)).max() == limit
    assert np.abs(file.integers(file.node("Conv", 1)).astype(int)).max() == 127  # depthwise


def test_tensorrt_quantizes_the_inputs_of_layers_and_the_residual_branch():
    file = File(compiled(residual(), "tensorrt").model)
    for conv in (file.node("Conv", index) for index in range(4)):
        zero_point = file.before(conv)[1]
        assert (zero_point.dtype, zero_point) == (np.int8, 0)
        assert file.after(conv) is None
        assert file.values[conv.input[2]].dtype == np.float32
    assert file.before(file.node("Add"), 0) is None
    assert file.before(file.node("Add"), 1) is not None


def test_tensorrt_has_int4_blocks_for_weights_alone():
    result = compiled(attention(), "tensorrt", weight_bits=4, activation_bits="float")
    file = File(result.model)
    assert file.integers(file.node("MatMul")).dtype.name == "int4"
    assert file.before(file.node("MatMul"), 1)[0].shape == (1, 16)
    assert not {"QuantizeLinear", "Cast"} & set(op_types(result.model))
    assert result.report.violations == ()


def test_a_width_that_only_some_layers_have_is_not_dropped_in_silence():
    with pytest.raises(qc.ConfigError, match=r"no 4-bit format for any weight.*offers: 8.*--activation-bits float"):
        compiled(attention(), "tensorrt", weight_bits=4)
    report = compiled(residual(), "tensorrt", weight_bits=4, activation_bits="float").report
    assert "no weight-only kernel for 'w1', 'w2', 'w3' and 1 more, left in float" in report.notes[0]
    assert report.violations == ()
    with pytest.raises(qc.ConfigError, match="no 4-bit format for any weight"):
        compiled(branches(), "tensorrt", weight_bits=4, activation_bits="float")


@pytest.mark.parametrize("length", [32, 100, 128, 130])
@pytest.mark.parametrize("op", ["MatMul", "Gemm<transB=1>"])
def test_tensorrt_gets_whole_blocks(op, length):
    shape = (length, 8) if op == "MatMul" else (8, length)
    before = model(f"g (float[N,{length}] x) => (float[N,8] y) {{ y = {op}(x, w) }}", w=shape)
    result = compiled(before, "tensorrt", weight_bits=4, activation_bits="float")
    file = File(result.model)
    node = file.node(op.partition("<")[0])
    assert file.integers(node).size == 64 * file.before(node, 1)[0].size == 8 * (length + -length % 64)
    assert result.report.violations == () and quality(before, result.model, 8) > 17


def test_tensorrt_has_no_int8_weights_beside_floats_unless_asked():
    rules = [{"select": {"name": "c1"}, "activation_bits": "float"}]
    result = compiled(residual(), "tensorrt", rules=rules)
    assert File(result.model).integers(File(result.model).node("Conv")).dtype == np.float32
    assert result.report.violations == ()
    for before, options in ((residual(), {"weight_bits": 8}), (branches(), {})):
        report = compiled(before, "tensorrt", activation_bits="float", **options).report
        assert {each.rule for each in report.violations} == {"weight_only"}


def test_tensorrt_has_one_scale_for_a_deconvolution():
    file = File(compiled(gated(), "tensorrt").model)
    assert (file.before(file.node("ConvTranspose"), 1)[0].shape, file.before(file.node("Conv"), 1)[0].shape) == (
        (),
        (8,),
    )


def test_litert_has_fixed_outputs_and_one_grid_through_pools():
    file = File(compiled(branches(), "litert").model)
    assert file.after(file.node("Sigmoid")) == (1 / 256, -128)
    assert file.after(file.node("Tanh")) == (1 / 128, 0)
    grids = [file.before(file.node("Concat"), index) for index in range(3)]
    assert grids == [file.after(file.node(op)) for op in ("Concat", "AveragePool", "Resize")]
    assert grids[0][0] > 1 / 64  # wide enough for the Conv's output, not the Sigmoid's
    conv = file.node("Conv")
    np.testing.assert_allclose(file.before(conv, 2)[0], file.before(conv)[0] * file.before(conv, 1)[0], rtol=1e-6)
    assert file.integers(conv, 2).dtype == np.int32


def test_a_fixed_grid_does_not_clip_what_is_joined_to_it():
    file = File(compiled(joined(), "litert").model)
    scale, zero_point = file.after(file.node("Pad"))
    assert scale * (-128 - int(zero_point)) < -1.4


def test_qnn_fixes_sigmoid_and_tanh_at_16_bits_only():
    wide, narrow = (File(compiled(branches(), "qnn-htp", activation_bits=bits).model) for bits in (16, 8))
    assert wide.after(wide.node("Sigmoid")) == (1 / 65536, 0)
    assert wide.after(wide.node("Tanh")) == (1 / 32768, 32768)
    assert wide.after(wide.node("Conv"))[1].dtype == np.uint16
    assert narrow.after(narrow.node("Sigmoid"))[0] != 1 / 256


def test_qnn_keeps_attention_at_one_width():
    result = compiled(attention(), "qnn-htp", activation_bits=16)
    file = File(result.model)
    assert {file.parameters(node)[1].dtype.name for node in file.nodes if node.op_type == "QuantizeLinear"} == {
        "uint16"
    }
    assert result.report.violations == ()


def test_qnnpack_has_one_scale_for_a_weight():
    file = File(compiled(residual(), "qnnpack").model)
    assert file.before(file.node("Conv"), 1)[0].shape == ()
    assert file.before(file.node("Conv"))[1].dtype == np.uint8
    assert file.after(file.node("Conv")) is None
    assert file.after(file.node("Relu")) == file.after(file.node("MaxPool"))


def test_openvino_gives_the_inputs_of_a_concat_one_grid():
    file = File(compiled(branches(), "openvino").model)
    assert len({tuple(map(float, file.before(file.node("Concat"), index))) for index in range(3)}) == 1


@pytest.mark.parametrize("target", POWERS_OF_TWO)
def test_power_of_two_targets_choose_signs_and_leave_moving_ops_alone(target):
    file = File(compiled(residual(), target).model)
    scales = [file.parameters(node)[0] for node in file.nodes if node.op_type == "QuantizeLinear"]
    assert len(scales) == 8 and not np.any(np.log2(scales) % 1)
    assert file.before(file.node("Conv"))[1].dtype == np.int8
    assert file.after(file.node("Relu"))[1].dtype == np.uint8
    assert file.after(file.node("MaxPool")) is file.after(file.node("Flatten")) is None
    assert np.any(np.log2(file.before(file.node("Conv"), 1)[0]) % 1) == (target == "imx500")


@pytest.mark.parametrize(
    ("case", "target"), taken(["attention_inf_mask", "detection_head", "lstm_gru", "shared_weight"])
)
def test_awkward_models_conform(shared, case, target):
    folder = shared / "awkward" / case
    data = {key: array[:16] for key, array in np.load(folder / "calibration.npz").items()}
    result = qc.quantize(folder / "model.onnx", data, target=target, effort="fast", passes={"repair": False})
    assert result.report.violations == ()


@pytest.fixture(scope="module")
def resnet8(reference):
    folder = reference.prepare("resnet8")
    return qc.convert(folder / "model.h5"), {key: a[:16] for key, a in np.load(folder / "calibration.npz").items()}


@pytest.mark.parametrize("target", TARGETS)
def test_a_real_model_conforms(resnet8, target, tmp_path):
    output = tmp_path / "out.onnx"
    result = qc.quantize(*resnet8, target=target, effort="fast", passes={"repair": False}, output=output)
    assert qc.check(output, target) == []
    assert result.report.sqnr_db > 18
    assert bool(onnx.load(output).graph.input[0].type.tensor_type.shape.dim[0].dim_value) == (target in STATIC)


@pytest.mark.parametrize("target", POWERS_OF_TWO)
@pytest.mark.parametrize("options", [{"weight_bits": 4}, {"weight_bits": 2}], ids=str)
def test_signed_values_that_are_moved_load_in_a_default_session(target, options):
    """ONNX Runtime's optimizer fails on a bare DequantizeLinear → Transpose of int8, from opset 21."""
    text = """g (float[N,4,6] x) => (float[N,3] y, float[N,6,4] t) {
        n = Neg(x)
        t = Transpose<perm=[0,2,1]>(n)
        r = Reshape(t, shape)
        y = Gemm(r, w)
    }"""
    before = model(text, shape=np.array([-1, 24]), w=(24, 3))
    result, feeds = compiled(before, target, **options), samples(before, 4)
    assert result.report.opset >= 21 and result.report.violations == ()
    for exact, optimized in zip(run(result.model, feeds), run(result.model, feeds, optimized=True), strict=True):
        assert sqnr(exact, optimized) > 30

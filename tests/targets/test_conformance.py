"""Files that break each rule, written node by node or by ONNX Runtime's quantizer."""

import re

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime import quantization as theirs

import qcompiler as qc
from qcompiler.targets.conformance import RULES
from tests.graphs import model, samples
from tests.targets.networks import compiled, descriptor, residual

I8, U8 = np.int8, np.uint8


def qdq(body, header="(float[N,2,4,4] x) => (float[N,C,H,W] y)", opset=21, **given):
    """`b = QDQ(a, s, z)` stands for a pair. Scales and zero points that the text names have defaults."""
    pair = r"\1_q = QuantizeLinear(\2, \3)\n\1 = DequantizeLinear(\1_q, \3)"
    body = re.sub(r"(\w+) = QDQ\((\w+), ([^)]*)\)", pair, body)
    known = {
        "s": 0.5, "t": 0.25, "i0": I8(0), "u0": U8(0), "ws": np.full(2, 0.125, np.float32), "wz": np.zeros(2, I8),
        "wq": np.array([64, -64, 3, 5], I8).reshape(2, 2, 1, 1), "bq": np.array([7, -7], np.int32),
        "bs": np.full(2, 0.0625, np.float32), "bias": 2, **given,
    }  # fmt: skip
    used = set(re.findall(r"\w+", body))
    return model(f"g {header} {{ {body} }}", opset, **{name: item for name, item in known.items() if name in used})


WEIGHT = "w = DequantizeLinear<axis=0>(wq, ws, wz)\n"
BIAS = "b = DequantizeLinear<axis=0>(bq, bs)\n"
CONV = f"a = QDQ(x, s, z)\n{WEIGHT}{BIAS}c = Conv(a, w, b)\ny = QDQ(c, t, z)"
FLOAT_BIAS = f"a = QDQ(x, s, z)\n{WEIGHT}c = Conv(a, w, bias)\ny = QDQ(c, t, z)"


def found(proto, target):
    return [(each.node, each.rule) for each in qc.check(proto, target)]


@pytest.mark.parametrize(
    ("target", "body", "zero"),
    [
        *((target, CONV, U8(3)) for target in ("ort-cpu", "ort-vnni")),
        ("litert", CONV, I8(-3)),
        ("openvino", FLOAT_BIAS, I8(-3)),
        *((target, FLOAT_BIAS, I8(0)) for target in ("tensorrt", "imx500", "pot")),
    ],
)
def test_a_proper_convolution_passes(target, body, zero):
    assert qc.check(qdq(body, z=zero), target) == []


def weights(*values):
    return np.array(values, I8).reshape(2, 2, 1, 1)


BROKEN = [
    ("tensorrt", FLOAT_BIAS, {"z": I8(1)}, "activation_format", "zero point 1, not 0"),
    ("litert", CONV, {"z": U8(0)}, "activation_format", "is uint8, not int8"),
    ("imx500", FLOAT_BIAS, {"z": I8(0), "t": 0.3}, "activation_format", "scale 0.3, not a power of two"),
    ("ort-cpu", CONV, {"z": U8(0), "t": 0.0}, "activation_format", "not a positive number"),
    ("ort-cpu", "y = QDQ(x, ws, z)", {"z": np.zeros(2, U8)}, "activation_format", "per channel, not per tensor"),
    ("ort-cpu", "y = QDQ(x, s, z)", {"z": np.uint16(0)}, "activation_format", "is uint16, not uint8"),
    (
        "tensorrt",
        "q = QuantizeLinear(x, s, i0)\nk = Clip(q, i0, top)\ny = DequantizeLinear(k, s, i0)",
        {"top": I8(15)},
        "activation_format",
        "the range 0..15, not -128..127",
    ),
    ("ort-cpu", CONV, {"z": U8(0), "wq": weights(65, 0, 1, 2)}, "weight_format", "from 0 to 65, outside -64..64"),
    ("litert", CONV, {"z": I8(0), "wq": weights(-128, 0, 1, 2)}, "weight_format", "outside -127..127"),
    ("litert", CONV, {"z": I8(0), "wz": np.array([0, 2], I8)}, "weight_format", "zero point 2, not 0"),
    ("qnnpack", FLOAT_BIAS, {"z": U8(0)}, "weight_format", "per channel, not per tensor"),
    ("tensorrt", FLOAT_BIAS.replace("axis=0", "axis=1"), {"z": I8(0)}, "weight_format", "axis 1, not axis 0"),
    ("pot", FLOAT_BIAS, {"z": I8(0), "ws": np.float32([1, 3])}, "weight_format", "scale 3, not a power of two"),
    ("litert", "a = QDQ(x, s, i0)\nk = DequantizeLinear(u0, s)\ny = Add(a, k)", {}, "constant_format", "uint8"),
    ("tensorrt", CONV, {"z": I8(0)}, "bias", "must stay in float"),
    ("litert", FLOAT_BIAS, {"z": I8(0)}, "bias", "is not int32"),
    ("litert", CONV, {"z": I8(0), "bs": np.float32([0.0625, 0.07])}, "bias", "input's scale times the weight's"),
    (
        "litert",
        "a = QDQ(x, s, i0)\np = MaxPool<kernel_shape=[2,2]>(a)\ny = QDQ(p, t, i0)",
        {},
        "shared_grid",
        r"'x' \(scale 0.5, zero point 0\) and 'y' \(scale 0.25",
    ),
    (
        "openvino",
        f"n = Neg(x)\na = QDQ(x, s, u0)\nb = QDQ(n, t, u0)\nj = Concat<axis=2>(a, b)\n{WEIGHT}y = Conv(j, w)",
        {},
        "shared_grid",
        "must share",
    ),
    ("litert", "a = QDQ(x, s, i0)\ng = Sigmoid(a)\ny = QDQ(g, t, i0)", {}, "fixed_output", "zero point -128"),
    (
        "tensorrt",
        f"a = QDQ(x, s, i0)\n{WEIGHT}c = Conv(a, w)\nd = QDQ(c, t, i0)\ny = Add(d, a)",
        {},
        "fusion",
        "fusing with Add",
    ),
    ("ort-cpu", "a = QDQ(x, s, u0)\nc = Conv(a, f)\ny = QDQ(c, t, u0)", {"f": (2, 2, 1, 1)}, "float_layer", "itself"),
    ("imx500", f"a = QDQ(x, s, i0)\n{WEIGHT}y = Conv(a, w)", {}, "unquantized", "no quantizer on 'y'"),
    ("ort-cpu", "y = Conv(x, f)", {"f": (2, 2, 1, 1)}, "unquantized", "it is float"),
    (
        "litert",
        f"q, ds, dz = DynamicQuantizeLinear(x)\na = DequantizeLinear(q, ds, dz)\n{WEIGHT}y = Conv(a, w)",
        {},
        "dynamic_scale",
        "at run time",
    ),
    ("ort-cpu", "q = QuantizeLinear(x, s, u0)\ny = DequantizeLinear(q, t, u0)", {}, "qdq_form", "same constant"),
    ("tensorrt", "q = Cast<to=2>(x)\np = MatMulInteger(q, q)\ny = Cast<to=1>(p)", {}, "refused_op", "MatMulInteger"),
    ("qnn-htp", "y = QDQ(x, s, u0)", {}, "dynamic_shape", "input 'x'"),
    ("tensorrt", f"{WEIGHT}y = Conv(x, w)", {}, "weight_only", "only for a quantized input"),
    (
        "tensorrt",
        "w = DequantizeLinear<axis=0, block_size=64>(wq, ws)\ny = MatMul(x, w)",
        {"wq": np.ones((4, 2), "int4"), "ws": np.ones((1, 2), np.float32)},
        "partial_block",
        "blocks of 64 along 4 values",
    ),
    ("litert", "a = QDQ(x, s, z)\nn = Abs(a)\ny = QDQ(n, t, i0)", {"z": np.int16(0)}, "mixed_widths", "'x' has 16"),
    (
        "imx500",
        "a = QDQ(x, s, i0)\ne = Exp(a)\nb = QDQ(e, s, z)\nn = Abs(b)\ny = QDQ(n, t, i0)",
        {"z": np.int16(0)},
        "input_bits",
        "16 bits, not 8",
    ),
    ("imx500", "a = QDQ(x, s, i0)\nn = Mul(a, t)\ny = QDQ(n, s, i0)", {}, "unquantized", "no quantizer on 't'"),
    ("ort-cpu", "y = Add(x, i0)", {}, "invalid_onnx", "checker"),
]


@pytest.mark.parametrize(("target", "body", "given", "rule", "message"), BROKEN, ids=[f"{b[0]}-{b[3]}" for b in BROKEN])
def test_a_broken_rule_is_named_and_no_other(target, body, given, rule, message):
    violations = qc.check(qdq(body, **given), target)
    assert {each.rule for each in violations} == {rule}
    assert re.search(message, violations[0].message)


def test_a_refused_quantizer_is_found_although_it_is_lifted():
    proto = qdq("q, ds, dz = DynamicQuantizeLinear(x)\ny = DequantizeLinear(q, ds, dz)")
    assert ("q", "refused_op") in found(proto, "tensorrt")


def test_every_rule_has_a_file_that_breaks_it():
    assert set(RULES) - {case[3] for case in BROKEN} == set()


STATIC = "(float[1,2,4,4] x) => (float[1,2,4,4] y)"


def test_qnn_takes_any_widths_but_one_in_a_kernel():
    text = "a = QDQ(x, s, z)\np = MatMul(a, a)\ny = QDQ(p, t, zp)"
    for z, zp, expected in ((np.uint16(0), np.uint16(0), []), (U8(0), np.uint16(0), [("p", "mixed_widths")])):
        assert found(qdq(text, STATIC, z=z, zp=zp), "qnn-htp") == expected


def test_qnn_gathers_no_integers():
    ends, table = "(int64[1,4] x) => (float[1,4,64] y)", np.ones((32, 64), U8)
    early = qdq("rows = Gather(table, x)\ny = DequantizeLinear(rows, s, u0)", ends, table=table)
    late = qdq("w = DequantizeLinear(table, s, u0)\nrows = Gather(w, x)\ny = QDQ(rows, s, u0)", ends, table=table)
    assert (found(early, "qnn-htp"), found(late, "qnn-htp")) == ([("rows", "integer_gather")], [])


def test_qnn_fuses_a_relu_only_with_a_grid_that_implies_it():
    layer = f"a = QDQ(x, s, u0)\n{WEIGHT}{BIAS}c = Conv(a, w, b)\n"
    fused, parted = "r = Relu(c)\ny = QDQ(r, t, z)", "d = QDQ(c, t, z)\nr = Relu(d)\ny = QDQ(r, t, z)"
    for text, zero_point, broken in ((fused, 0, False), (fused, 9, True), (parted, 0, True), (parted, 9, False)):
        assert found(qdq(layer + text, STATIC, z=U8(zero_point)), "qnn-htp") == [("c", "fusion")] * broken


def test_qnn_takes_no_wide_gain():
    text = "a = QDQ(x, s, z)\ng = DequantizeLinear(gain, t)\nn = LayerNormalization(a, g)\ny = QDQ(n, s, z)"
    for dtype, expected in ((U8, []), (np.uint16, [("n", "constant_format")])):
        assert found(qdq(text, STATIC, z=np.uint16(0), gain=np.ones(4, dtype)), "qnn-htp") == expected


def test_tensorrt_ends_at_opset_24():
    assert [found(qdq(FLOAT_BIAS, opset=opset, z=I8(0)), "tensorrt") for opset in (24, 25)] == [[], [("", "opset")]]


def test_the_least_range():
    (tiny,) = qc.check(qdq("y = QDQ(x, s, u0)", STATIC, s=1e-7), "qnn-htp")
    assert "under the least range of 0.0001" in tiny.message


def test_opsets_and_ops_in_no_set(tmp_path):
    body = "a = QDQ(x, s, u0)\ny = Abs(a)"
    npu = descriptor(tmp_path, 'extends = "qnnpack"\n[runtime]\nmin_opset = 14\nmax_opset = 17\nfloat_fallback = false')
    assert found(qdq(body, opset=17), npu) == [("y", "unsupported_op")]
    assert found(qdq(body, opset=13), npu)[0] == found(qdq(body, opset=21), npu)[0] == ("", "opset")


def test_packed_weights_need_their_cast_and_codebooks_their_target():
    before = residual()
    packed = compiled(before, "ort-cpu", weight_bits=4).model
    assert {each.message.split("' ")[1] for each in qc.check(packed, "qnnpack") if each.rule == "weight_format"} == {
        "is int4, not int8; has a scale per channel, not per tensor"
    }
    table = compiled(before, "imx500", weight_bits=4, weight_method="symmetric_codebook").model
    assert "is a codebook" in qc.check(table, "openvino")[0].message
    int4 = {"wq": weights(1, 2, 3, 4).astype("int4"), "wz": np.zeros(2, "int4")}
    assert "must be cast" in qc.check(qdq(CONV, z=U8(0), **int4), "ort-cpu")[0].message


def test_integer_inputs_and_outputs_are_judged_too():
    body = f"a = DequantizeLinear(x, s, u0)\n{WEIGHT}c = Conv(a, w)\ny = QuantizeLinear(c, t, u0)"
    proto = qdq(body, "(uint8[N,2,4,4] x) => (uint8[N,2,4,4] y)")
    assert found(proto, "ort-cpu") == found(proto, "imx500") == []
    assert [rule for _, rule in found(proto, "litert")] == ["activation_format"] * 2


def test_metadata_is_not_believed():
    proto = compiled(residual(), "ort-cpu").model
    weight = next(tensor for tensor in proto.graph.initializer if tensor.name == "w1_q")
    weight.CopyFrom(numpy_helper.from_array(np.full(weight.dims, 100, I8), weight.name))
    assert found(proto, "ort-cpu") == [("c1", "weight_format")]
    proto.metadata_props[0].value = "damaged"
    given = proto.SerializeToString()
    assert found(proto, "ort-cpu") == [("c1", "weight_format")]
    assert found(proto, "ort-vnni") == []
    assert proto.SerializeToString() == given


def test_quantize_reports_what_a_model_came_with():
    before = qdq(f"a = QDQ(x, s, u0)\n{WEIGHT}y = Conv(a, w)", "(float[N,2,4,4] x) => (float[N,2,4,4] y)")
    report = compiled(before, "tensorrt").report
    assert [each.rule for each in report.violations] == ["activation_format"]
    assert "y: [activation_format] 'x' is uint8, not int8" in str(report)
    assert qc.Report.model_validate_json(report.model_dump_json()).violations == report.violations


class Reader(theirs.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([samples(residual(), 8)])

    def get_next(self):
        return next(self.batches, None)


def by_onnx_runtime(folder, **options):
    onnx.save(residual(), folder / "float.onnx")
    options = {"activation_type": theirs.QuantType.QUInt8, "per_channel": True, **options}
    theirs.quantize_static(folder / "float.onnx", folder / "theirs.onnx", Reader(), **options)
    return folder / "theirs.onnx"


def test_onnx_runtimes_file_fails_tensorrt_for_its_types_biases_and_placement(tmp_path):
    violations = qc.check(by_onnx_runtime(tmp_path), "tensorrt")
    assert {each.rule for each in violations} == {"activation_format", "bias", "fusion"}
    assert "is uint8, not int8; has zero point" in violations[0].message
    assert sum(each.rule == "bias" for each in violations) == 4
    assert ["fusing with Add" in each.message for each in violations if each.rule == "fusion"] == [True]


def test_onnx_runtimes_file_fails_ort_cpu_only_for_its_full_range(tmp_path):
    path = by_onnx_runtime(tmp_path)
    assert [each.rule for each in qc.check(path, "ort-cpu")] == ["weight_format"] * 4  # all but the depthwise one
    assert qc.check(path, "ort-vnni") == []
    assert qc.check(by_onnx_runtime(tmp_path, reduce_range=True), "ort-cpu") == []


def test_onnx_runtimes_other_forms(tmp_path):
    operators = by_onnx_runtime(tmp_path, quant_format=theirs.QuantFormat.QOperator)
    assert {"refused_op", "qdq_form"} <= {each.rule for each in qc.check(operators, "tensorrt")}
    options = {"activation_type": theirs.QuantType.QUInt16, "weight_type": theirs.QuantType.QUInt8}
    wide = by_onnx_runtime(tmp_path, **options, per_channel=False, extra_options={"UseQDQContribOps": True})
    assert found(wide, "qnn-htp") == [("", "dynamic_shape")]

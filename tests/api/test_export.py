"""`export`, and the other ways to a .tflite file."""

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter
from onnx import numpy_helper
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler import extras
from qcompiler.cli import app
from qcompiler.exporters.litert import writers
from tests.exporters.tflite import quantized
from tests.graphs import model, samples
from tests.networks import compiled, residual


def types(path):
    interpreter = Interpreter(str(path))
    return [each["dtype"] for each in (*interpreter.get_input_details(), *interpreter.get_output_details())]


def unwritable():
    return model("g (float[N,4] x) => (float[N,4] y) { m = MatMul(x, w)  [odd] y = Atan(m) }", w=(4, 4))


def any_size():
    return model("g (float[N,3,H,W] x) => (float[N,2,H,W] y) { y = Conv(x, w) }", w=(2, 3, 1, 1))


@pytest.fixture(scope="module")
def qdq():
    return quantized(residual(), "litert")


@pytest.fixture
def miswritten(monkeypatch):
    monkeypatch.setitem(writers.WRITERS, "Add", lambda b, site: b.apply("SUB", *site.operands))


def test_the_command_says_what_it_checked_and_how_to_feed_the_file(qdq, tmp_path):
    onnx.save(qdq, tmp_path / "in.onnx")
    done = CliRunner().invoke(
        app, ["export", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "a.tflite"), "--io", "UINT8"]
    )
    assert done.exit_code == 0, done.output
    scale, zero_point = Interpreter(str(tmp_path / "a.tflite")).get_input_details()[0]["quantization"]
    assert f"'x': uint8 [1, 8, 8, 3], channels moved last, scale {scale:.9g}, zero point {zero_point}" in done.output
    assert all(text in done.output for text in ("LiteRT", "8 made-up samples", "no op computes in float", "Latency"))


def test_a_file_for_microcontrollers_gets_int8_ends_and_their_interpreter(tmp_path):
    report = qc.export(quantized(residual()), tmp_path / "a.tflite", data=samples(residual(), 5))
    assert (report.runtime, report.samples, report.made_up) == ("LiteRT for Microcontrollers", 5, False)
    assert report.arena_bytes > 8 * 8 * 16
    assert types(tmp_path / "a.tflite") == [np.int8, np.int8]


def test_free_sizes_come_from_the_data(tmp_path):
    with pytest.raises(qc.DataError, match=r"input 'x' takes \(N, 3, H, W\).*--data"):
        qc.export(any_size(), tmp_path / "a.tflite")
    report = qc.export(any_size(), tmp_path / "a.tflite", data=np.ones((2, 3, 5, 7), np.float32))
    assert report.input_tensors[0].shape == (1, 5, 7, 3)
    assert "fixes 'x' to (1, 3, 5, 7)" in report.notes[0]


@pytest.mark.parametrize("kind", ["float", "quantized", "classes"])
def test_a_wrong_file_is_not_handed_over(kind, qdq, miswritten, tmp_path):
    classes = model(
        "g (float[N,64,2] x) => (int64[N,64] y) { a = Add(k, x)  y = ArgMax<axis=2, keepdims=0>(a) }", k=1.0
    )
    (path := tmp_path / "a.tflite").write_text("earlier")
    with pytest.raises(qc.VerificationError, match="more than rounding explains: 'y'"):
        qc.export({"float": residual(), "quantized": qdq, "classes": classes}[kind], path)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


def test_weights_outside_the_specification_give_a_warning(tmp_path):
    text = """g (float[1,2] x) => (float[1,1] y) { a = QuantizeLinear(x, s, z)  r = DequantizeLinear(a, s, z)
        v = DequantizeLinear(w, s, z)  m = MatMul(r, v)  b = QuantizeLinear(m, s, z)  y = DequantizeLinear(b, s, z) }"""
    for weight, count in ((-127, 0), (-128, 1)):
        proto = model(text, s=0.01, z=np.int8(0), w=np.array([[weight], [1]], np.int8))
        assert len(qc.export(proto, tmp_path / "a.tflite").warnings) == count


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.tflite", {"format": "litret"}, "no format 'litret'. Did you mean 'litert'"),
        ("a.tflite", {"io": "int4"}, "io"),
        ("a.onnx", {}, "is no .onnx file. Name it .tflite"),
        ("missing/a.tflite", {}, "there is no folder"),
    ],
)
def test_bad_options_are_refused(name, options, message, qdq, tmp_path):
    with pytest.raises(qc.QCompilerError, match=message):
        qc.export(qdq, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_without_the_package_the_error_has_the_command(qdq, monkeypatch, tmp_path):
    monkeypatch.setitem(extras._MODULES, "litert", ("no_such_module",))
    with pytest.raises(qc.ConfigError, match=r'pip install "\.\[litert\]"'):
        qc.export(qdq, tmp_path / "a.tflite")


def test_quantize_writes_what_it_verified(tmp_path):
    result = compiled(residual(), effort="fast", output=tmp_path / "a.tflite", io="int8", report=tmp_path / "report")
    report = result.report
    assert (report.target, report.session.split()[0], report.deployment.float_ops) == ("litert", "LiteRT", {})
    assert report.deployment.file_bytes == (tmp_path / "a.tflite").stat().st_size
    assert report.latency_ms > 0 and report.float_latency_ms > 0
    assert types(tmp_path / "a.tflite") == [np.int8, np.int8]
    assert qc.Report.model_validate_json(report.model_dump_json()) == report
    assert "channels moved last" in (tmp_path / "report" / "index.html").read_text(encoding="utf-8")

    result.save(tmp_path / "b.tflite")
    assert (tmp_path / "b.tflite").read_bytes() == (tmp_path / "a.tflite").read_bytes()
    bias = next(each for each in result.model.graph.initializer if each.name == "b1_q")
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) + 1, bias.name))
    result.save(tmp_path / "c.tflite")
    assert (tmp_path / "c.tflite").read_bytes() != (tmp_path / "a.tflite").read_bytes()
    assert types(tmp_path / "c.tflite") == [np.int8, np.int8]


@pytest.mark.parametrize(
    ("proto", "data", "message"),
    [
        (unwritable(), samples(unwritable()), r"Atan \(node 'odd'\)"),
        (any_size(), [np.ones((1, 3, n, n), np.float32) * n for n in (4, 5, 6)], "fixed sizes"),
    ],
)
def test_quantize_refuses_before_it_calibrates(proto, data, message, tmp_path):
    stages = []
    with pytest.raises(qc.QCompilerError, match=message):
        qc.quantize(proto, data, output=tmp_path / "a.tflite", progress=lambda stage, *_: stages.append(stage))
    assert "canonicalize" in stages and "calibrate" not in stages
    assert not list(tmp_path.iterdir())


def test_quantize_hands_over_no_wrong_tflite_and_doubts_the_onnx(miswritten, tmp_path):
    with pytest.raises(qc.VerificationError, match="does worse than the QDQ model's own arithmetic"):
        compiled(residual(), effort="fast", output=tmp_path / "a.tflite")
    assert not list(tmp_path.iterdir())
    assert compiled(residual(), effort="fast", target="litert").report.verdict.level == "poor"


def test_io_needs_a_tflite_output(tmp_path):
    with pytest.raises(qc.ConfigError, match=r"--io is for a \.tflite file"):
        compiled(residual(), io="int8", output=tmp_path / "a.onnx")


def test_commands_that_write_only_onnx_say_so_at_once(tmp_path):
    with pytest.raises(qc.OutputError, match="give that to `qcompiler export`"):
        qc.convert(residual(), output=tmp_path / "a.tflite")

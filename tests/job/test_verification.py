from dataclasses import dataclass

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.job import verification
from tests.graphs import model, run, samples, sqnr


def network():
    return model(
        """g (float[N,16,8,8] x) => (float[N,64,64] y) {
            c = Conv(x, w)
            r = Relu(c)
            u = ConvTranspose(r, t)
            f = Reshape(u, shape)
            y = MatMul(f, f)
        }""",
        w=(128, 16, 1, 1),
        t=(128, 64, 1, 1),
        shape=np.array([0, 64, 64]),
    )


def test_reports_what_an_outside_judge_finds(tmp_path):
    proto, data = network(), samples(network())
    report = qc.quantize(proto, data, output=tmp_path / "out.onnx").report
    written = onnx.load(tmp_path / "out.onnx")
    assert report.sqnr_db == pytest.approx(sqnr(run(proto, data)[0], run(written, data, True)[0]), abs=0.1)
    assert report.size_bytes == pytest.approx((tmp_path / "out.onnx").stat().st_size, rel=0.01)
    assert report.float_size_bytes == pytest.approx(proto.ByteSize(), rel=0.01)
    assert {layer.name: layer.integer_kernel for layer in report.layers} == {"c": True, "u": False, "y": False}
    assert "both operands are activations): 'y'" in str(report)
    assert qc.Report.model_validate_json(report.model_dump_json()) == report


def test_says_when_the_result_is_slower(monkeypatch):
    monkeypatch.setattr(verification, "latencies_ms", lambda *arguments: [2.0, 1.0])
    assert any("slower than float" in text for text in qc.quantize(network(), samples(network())).report.warnings)


def test_says_when_the_result_is_no_smaller():
    proto = model("g (float[N,2] x) => (float[N,2] y) { y = MatMul(x, w) }", w=(2, 2))
    assert any("no smaller" in text for text in qc.quantize(proto, samples(proto)).report.warnings)


@dataclass(frozen=True)
class Sabotage(qc.Pass):
    def run(self, program, context):
        slot = program.plan.of("weight")[0]
        slot.integers = -slot.integers


def test_a_wrong_result_is_not_passed_off_as_good():
    result = qc.quantize(network(), samples(network()), pipeline=[*qc.default_pipeline(), Sabotage()])
    assert result.report.sqnr_db < 10
    assert any("far from the float model" in text for text in result.report.warnings)

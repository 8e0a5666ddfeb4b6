"""A compile is verified on the runtime that its target names."""

import pytest

import qcompiler as qc
from qcompiler import extras
from qcompiler.runtime.adapters.openvino import OpenVino
from tests.graphs import model
from tests.networks import compiled, residual


def report_for(target, proto=None, **options):
    return compiled(proto or residual(), target=target, effort="fast", **options).report


def test_on_the_microcontroller_interpreter():
    report = report_for("litert-micro")
    assert report.session == report.deployment.runtime == "LiteRT for Microcontrollers"
    assert report.latency_ms is None
    assert f"({report.deployment.arena_bytes} bytes)" in str(report)
    assert "'x': int8" in str(report)


def test_on_openvino():
    report = report_for("openvino")
    assert report.session.startswith("OpenVINO")
    assert report.sqnr_db > 25
    assert report.latency_ms > 0 and report.float_latency_ms > 0


def test_a_simulator_runs_a_few_samples_on_the_chip_that_is_named():
    report = report_for("qnn-htp", chip="SM8550")
    deployment = report.deployment
    assert "v73" in deployment.runtime and "exact" in report.session
    assert deployment.samples == 4 < report.samples
    assert deployment.outputs[0].sqnr_db > 25
    assert "1 partition on the NPU; nothing is left to the CPU" in str(report)


@pytest.mark.parametrize(
    ("target", "chip", "message"), [("qnn-htp", "v1", "no Qualcomm chip"), ("litert", "v73", "not for")]
)
def test_a_wrong_chip_is_refused(target, chip, message):
    with pytest.raises(qc.ConfigError, match=message):
        report_for(target, chip=chip)


@pytest.mark.parametrize(("target", "extra", "ran"), [("qnn-htp", "qnn", None), ("litert-micro", "micro", "LiteRT")])
def test_without_the_package_one_line_says_how_to_get_it(target, extra, ran, monkeypatch):
    monkeypatch.setitem(extras._MODULES, extra, ("no_such_module",))
    report = report_for(target)
    (line,) = (note for note in report.notes if "was not run on" in note)
    assert f'pip install ".[{extra}]"' in line
    assert (report.deployment and report.deployment.runtime.split()[0]) == ran


def test_a_result_that_its_runtime_cannot_take_is_not_called_good():
    proto = model("g (float[N,4] x) => (float[N,4] y) { m = MatMul(x, w)  [odd] y = Atan(m) }", w=(4, 4))
    report = report_for("litert", proto)
    assert (report.verdict.level, report.deployment) == ("check it", None)
    assert any("could not be run on LiteRT" in warning and "'odd'" in warning for warning in report.warnings)


def test_a_floor_that_only_the_runtime_misses_is_doubted(monkeypatch):
    run = OpenVino.run
    monkeypatch.setattr(OpenVino, "run", lambda self, feeds: [1.1 * each for each in run(self, feeds)])
    report = report_for("openvino", min_sqnr=25)
    assert report.sqnr_db < 25
    assert any("it misses the quality floor" in warning for warning in report.warnings)

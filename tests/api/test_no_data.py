import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.cli import app
from tests.graphs import run, samples, sqnr
from tests.networks import residual


@pytest.mark.parametrize(("bits", "least_db"), [(8, 35), (4, 12)])
def test_weights_alone_need_no_data(bits, least_db):
    before = residual()
    result = qc.quantize(before, activation_bits="float", weight_bits=bits)
    feeds, report = samples(before), result.report
    assert sqnr(run(before, feeds)[0], run(result.model, feeds)[0]) > least_db
    assert all(layer.weights and layer.input is None for layer in report.layers)
    assert (report.samples, report.sqnr_db, report.verdict.level) == (0, None, "check it")
    assert "accuracy was not measured" in str(report) and "accuracy was not measured" in report._repr_html_()
    assert qc.Report.model_validate_json(report.model_dump_json()) == report


@pytest.mark.parametrize(("target", "bits"), [("ort-cpu", 4), ("pot", 4), ("openvino", 8)])
def test_nothing_is_learnt_from_the_made_up_input(target, bits, monkeypatch):
    first = qc.quantize(before := residual(), activation_bits="float", weight_bits=bits, target=target).model
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None, real=np.random.default_rng: real(77))
    assert qc.quantize(before, activation_bits="float", weight_bits=bits, target=target).model == first


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"activation_bits": None}, "--activation-bits float"),
        ({"min_sqnr": 20}, "a quality floor needs data"),
        ({"budget": "weights=4bits"}, "a search for widths needs data"),
        ({"effort": "max"}, "--effort max needs data"),
        ({"report": "page"}, "a report needs data"),
        ({"rules": [{"select": "wide", "activation_bits": 8}]}, "the activations '.*' needs data"),
    ],
)
def test_what_needs_data_says_so(options, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(qc.DataError, match=cause):
        qc.quantize(residual(), output="out.onnx", **{"activation_bits": "float"} | options)
    assert not list(tmp_path.iterdir())


def test_on_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(residual(), "m.onnx")
    assert CliRunner().invoke(app, "quantize m.onnx -o out.onnx").exit_code == 2
    done = CliRunner().invoke(app, "quantize m.onnx --activation-bits float -o out.onnx")
    assert done.exit_code == 0 and "on made-up input" in done.output
    assert qc.check("out.onnx") == []

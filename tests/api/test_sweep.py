import json

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.cli import app
from qcompiler.job import job as base
from qcompiler.search import search_space
from tests.graphs import samples
from tests.networks import QUICK, branches, compiled, residual


def test_one_calibration_gives_the_models_that_quantize_would(tmp_path, monkeypatch):
    calls = []
    for module, name in ((base, "observe"), (search_space, "measured_costs")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, f=real, name=name, **k: calls.append(name) or f(*a, **k))
    options = {"weight_bits": (2, 4, 8), **QUICK}
    found = qc.sweep(branches(), samples(branches()), points=5, models=tmp_path, **options)
    swept, calls[:] = list(calls), []
    assert [list(point.widths.values()) for point in found.points] == [
        [2, 2, 2], [2, 4, 2], [2, 8, 2], [4, 8, 4], [8, 8, 8],
    ]  # fmt: skip
    assert np.all(np.diff([point.sqnr_db for point in found.points]) > 0)
    point = found.points[3]
    assert onnx.load(point.file) == compiled(branches(), budget=point.budget, **options).model
    assert swept == calls


def test_activation_candidates_sweep_their_own_budget():
    found = qc.sweep(residual(), samples(residual()), points=2, target="pot", activation_bits=(4, 8), **QUICK)
    assert [point.budget for point in found.points] == ["activations=1024B", "activations=2048B"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"weight_bits": 4}, "widths to choose from"), ({"min_sqnr": 20}, "its own budgets"), ({"points": 1}, "2 to 99")],
)
def test_options_that_leave_nothing_to_sweep_are_refused(options, message):
    with pytest.raises(qc.ConfigError, match=message):
        qc.sweep(branches(), samples(branches()), **options)


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(branches(), "model.onnx")
    np.savez("data.npz", **samples(branches()))
    return lambda name, line: CliRunner().invoke(app, [name, "model.onnx", "--data", "data.npz", *line.split()])


def test_the_sweep_command(command, tmp_path):
    run = command("sweep", "--weight-bits 2,4,8 --points 3 --sensitivity measured --effort fast --json --report out")
    table = json.loads(run.stdout)
    assert [point["usage"]["weight_bytes"] for point in table["points"]] == [768, 1536, 3072]
    assert json.loads((tmp_path / "out/report.json").read_text()) == table
    assert "weights=1536B" in (tmp_path / "out/index.html").read_text()


def test_budgets_on_the_command_line(command, tmp_path):
    line = "--weight-bits 2,4,8 --budget weights=4.7bits --budget total=90% --sensitivity measured --effort fast"
    run = command("quantize", f"{line} -o a.onnx --save-config widths.toml")
    assert "weights=4.7bits holds: 4.667 bits of 4.7 bits" in run.stdout
    assert command("quantize", "--config widths.toml -o b.onnx").exit_code == 0
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert command("quantize", "--budget weights=1bit -o c.onnx").exit_code == 3
    assert command("quantize", f"{line} -o c.onnx --save-config model.onnx").exit_code == 2
    assert not (tmp_path / "c.onnx").exists()

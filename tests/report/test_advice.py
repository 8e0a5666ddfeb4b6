"""Each warning comes from a real run, so that none can lose its kind, and so its remedy, unseen."""

import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from qcompiler.cli import app
from qcompiler.report.advice import Situation, advised
from qcompiler.report.records import Paged
from tests.graphs import model, samples
from tests.networks import branches, residual


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(proto, command, options):
        onnx.save(proto, "my model.onnx")
        np.savez("data.npz", **samples(proto))
        line = f"{command} 'my model.onnx' --data data.npz -o out.onnx --report report {options}"
        done = CliRunner().invoke(app, shlex.split(line))
        assert done.exit_code == 0, done.output
        return json.loads(Path("report/report.json").read_text())

    return call


def pasted(report, words):
    return next((each["paste"] for each in report["advice"] if words in each["problem"]), None)


@pytest.mark.parametrize(
    ("options", "words"),
    [("--weight-bits 2,4,8 --min-sqnr 1 --sensitivity measured", "far from the float"), ("--config c.toml", "effect")],
)
def test_the_option_ends_its_warning(run, options, words):
    Path("c.toml").write_text("[refinement]\nepochs = 1")
    option = pasted(run(branches(), "quantize", options), words)
    assert option.startswith("--")
    assert pasted(run(branches(), "quantize", f"{options} {option}"), words) is None


def test_the_rule_of_the_first_finding_wins_back_accuracy(run):
    first = run(branches(), "quantize", "--weight-bits 4")
    finding = first["comparison"]["findings"][0]
    assert finding["layer"] == "layer1"
    Path("fix.toml").write_text(finding["paste"])
    second = run(branches(), "quantize", "--weight-bits 4 --config fix.toml")
    assert second["outputs"][0]["sqnr_db"] > first["outputs"][0]["sqnr_db"] + 6


@pytest.mark.parametrize(
    ("text", "constants", "words"),
    [("y = Sin(x)", {}, "Nothing was quantized"), ("y = MatMul(x, w)", {"w": (2, 2)}, "no smaller")],
)
def test_a_command_runs_as_it_is_given(run, text, constants, words):
    report = run(model(f"g (float[N,2] x) => (float[N,2] y) {{ {text} }}", **constants), "quantize", "")
    assert CliRunner().invoke(app, shlex.split(pasted(report, words))[1:]).exit_code == 0


def test_time_limits(run):
    report = run(residual(), "quantize", "--effort max --time-limit 0.01")
    assert pasted(report, "no time to refine").startswith("--time-limit")
    assert pasted(report, "over its time limit") == "--effort fast"
    report = run(residual(), "finetune", "--teacher 'my model.onnx' --time-limit 0.01")
    assert pasted(report, "did not improve") == "--time-limit 60"


def test_a_name_cannot_choose_the_advice():
    (advice,) = advised(Paged(warnings=["No sample gave 'Nothing was quantized' a value."]), Situation())
    assert not advice.paste

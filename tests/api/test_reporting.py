import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import tomlkit
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.cli import app
from qcompiler.comparison import detailing
from tests.graphs import samples
from tests.networks import compiled, residual

DOCS = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(residual(), "model.onnx")
    np.savez("calibration.npz", **samples(residual(), 32))
    return lambda line: CliRunner().invoke(app, shlex.split(line) if isinstance(line, str) else line)


def written(folder="report"):
    return json.loads(Path(folder, "report.json").read_text())


def test_a_report_changes_neither_the_model_nor_its_figures(tmp_path):
    plain, reported = compiled(residual()), compiled(residual(), report=tmp_path / "a" / "b")
    assert plain.model == reported.model and plain.report.outputs == reported.report.outputs
    assert qc.Report.model_validate_json((tmp_path / "a/b/report.json").read_text()) == reported.report
    table = written(tmp_path / "a/b")
    assert [each["name"] for each in table["layer_usage"]] == ["stem", "wide", "back", "head"]
    assert {"stem", "wide", "back", "head"} <= {each["name"] for each in table["comparison"]["layers"]}
    assert reported.report.sqnr_db > 30 and not table["comparison"]["findings"]
    assert table["run"]["versions"]["onnx"] == onnx.__version__


def test_a_plain_compile_imports_nothing_of_the_page(command):
    code = "import sys, qcompiler as qc; qc.quantize('model.onnx', 'calibration.npz'); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    extra = r"jinja2|plotly|tensorboard|qcompiler\.(page|comparison|api\.(detailing|runs)|report\.(comparison|run))$"
    assert "qcompiler.api.quantize" in modules and not [name for name in modules if re.match(extra, name)]


@pytest.mark.parametrize(
    "line",
    [
        "quantize model.onnx --config mine.toml --target pot --seed 3",
        "finetune model.onnx --teacher model.onnx --epochs 2 --batch-size 8 --augment none --seed 5",
        "prune model.onnx --keep weights=80% --keep macs=70% --score magnitude --no-repair --channel-group 2",
    ],
)
def test_the_recorded_command_makes_the_same_file(command, line):
    Path("mine.toml").write_text('[[rules]]\nselect = { regex = "^w", not = { op = "Gemm" } }\nweight_bits = 3')
    first = command(f"{line} --data calibration.npz -o 'my model.onnx' --report report")
    assert first.exit_code == 0, first.output
    run, made = written()["run"], Path("my model.onnx").read_bytes()
    Path("my model.onnx").unlink()
    Path("settings.toml").write_text(tomlkit.dumps(run["settings"]))
    assert command(run["command"][1:]).exit_code == 0
    assert Path("my model.onnx").read_bytes() == made


def test_settings_that_only_python_can_give_are_named(tmp_path):
    compiled(residual(), report=tmp_path, weight_search=lambda values, quantized, counts: abs(values - quantized).max())
    run = written(tmp_path)["run"]
    assert run["left_out"] == ["weight_search"] and run["command"][2:5] == ["MODEL", "--data", "DATA"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("-o out.onnx --report model.onnx", "also an input"),
        ("-o out.onnx --report model.onnx/inside", "cannot make the folder"),
        ("-o out --report out", "both the output and the report"),
        ("-o kept/index.html --report kept", "both the output and the report"),
        ("-o out.onnx --report kept --config kept/report.json", "also an input"),
        ("-o out.onnx --report kept --save-config kept/report.json", "both the saved config and the report"),
        ("-o out.onnx --save-config out.onnx", "both the saved config and the output"),
        ("-o out --cache out/deep", "both the cache and the output"),
        ("-o out.onnx --report new/deep --save-config calibration.npz", "also an input"),
        ("-o out.onnx --tensorboard calibration.npz", "also an input"),
    ],
)
def test_a_folder_that_would_do_harm_is_refused_before_any_work(command, options, message):
    Path("kept").mkdir()
    Path("kept/report.json").write_text('{"seed": 1}')
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    run = command(f"quantize model.onnx --data calibration.npz {options}")
    assert run.exit_code == 2 and message in run.stderr and "calibrate" not in run.stderr
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.parametrize("folder", [True, ""])
def test_what_is_no_path_is_refused(folder):
    with pytest.raises(qc.OutputError, match="not the path of a folder"):
        compiled(residual(), report=folder)


def test_a_failed_run_leaves_the_earlier_report(command):
    assert command("quantize model.onnx --data calibration.npz -o report/out.onnx --report report").exit_code == 0
    before = {path: path.read_bytes() for path in Path("report").iterdir()}
    assert command("quantize model.onnx --data calibration.npz -o b --report report --budget weights=9B").exit_code == 3
    assert len(before) == 3 and {path: path.read_bytes() for path in Path("report").iterdir()} == before


def test_layers_that_cannot_be_measured_do_not_cost_the_model(tmp_path, monkeypatch):
    def fail(*given, **more):
        raise qc.ModelError("no kernel")

    monkeypatch.setattr(detailing, "compare_models", fail)
    compiled(residual(), output=tmp_path / "out.onnx", report=tmp_path)
    onnx.checker.check_model(tmp_path / "out.onnx")
    assert "were not measured: no kernel" in (tmp_path / "index.html").read_text(encoding="utf-8")


def test_paths_that_are_not_text(command):
    name = os.fsdecode(b"caf\xe9")
    Path("model.onnx").rename(f"{name}.onnx")
    options = {"weight_bits": (4, 8), "sensitivity": "measured", "effort": "fast"}
    qc.sweep(f"{name}.onnx", "calibration.npz", points=2, models=name, report=name, **options)
    assert written(name)["run"]["model"] == r"caf\xe9.onnx"


def test_the_commands_in_the_docs(command):
    for line in re.findall(r"^qcompiler (.*)", DOCS, re.MULTILINE):
        assert command(line).exit_code == 0
    assert Path("report/index.html").exists() and list(Path("runs/first").glob("*tfevents*"))
    assert not [key for key in detailing.DetailedReport.model_fields.keys() - qc.Report.model_fields if key not in DOCS]


@pytest.mark.parametrize(("number", "layer"), [(0, "0"), (1, "conv2d")], ids=["pytorch", "keras"])
def test_five_lines_reach_a_quantized_file_and_its_report(number, layer, tmp_path, monkeypatch):
    code = re.findall(r"```python\n(.*?)```", DOCS, re.DOTALL)[number]
    assert len(code.splitlines()) <= 5
    monkeypatch.chdir(tmp_path)
    exec(code, {})
    assert "QuantizeLinear" in {node.op_type for node in onnx.load("model.qdq.onnx").graph.node}
    assert any(each["scope"].startswith(layer) and each["weights"] for each in written()["comparison"]["layers"])
    assert Path("report/index.html").exists()

"""A run's outputs take their places together or not at all, whichever command writes them."""

import errno
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.files import Files
from qcompiler.report.page import document
from tests.graphs import model, samples

NET = model(
    "g (float[N,3,8,8] x) => (float[N,4,4,4] y) { c = Conv(x, w) r = Relu(c) y = Conv(r, k) }",
    w=(16, 3, 3, 3),
    k=(4, 16, 3, 3),
)
GIVEN = "model.onnx", "data.npz"
RUNS = {
    "quantize": lambda: qc.quantize(*GIVEN, output="a", save_config="b", report="r", effort="fast"),
    "tflite": lambda: qc.quantize(*GIVEN, output="a.tflite", target="litert", report="r", effort="fast"),
    "prune": lambda: qc.prune(*GIVEN, keep="weights=60%", score="magnitude", output="a", report="r"),
    "finetune": lambda: qc.finetune(*GIVEN, teacher=GIVEN[0], epochs=0.5, output="a", report="r"),
    "sweep": lambda: qc.sweep(*GIVEN, points=2, models="r", report="r", sensitivity="measured", effort="fast"),
    "compare": lambda: qc.compare(GIVEN[0], *GIVEN, report="r"),
    "synthesize": lambda: qc.synthesize(GIVEN[0], 2, epochs=1, output="a.npz", contact_sheet="a.png"),
}


@pytest.fixture(autouse=True)
def earlier(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(NET, "model.onnx")
    np.savez("data.npz", **samples(NET, 40))
    Path("r").mkdir()
    for name in ("a", "b", "a.npz", "a.png", "a.tflite", "r/01.onnx", "r/report.json"):
        Path(name).write_text("earlier")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*") if path.suffix != ".checkpoint"}


@pytest.mark.parametrize(
    ("command", "last"),
    [("quantize", "a"), ("prune", "a"), ("finetune", "a"), ("synthesize", "a.npz"), ("tflite", "a.tflite")]
    + [(command, "index.html") for command in ("quantize", "sweep", "compare")],
)
def test_one_output_that_cannot_take_its_place_keeps_the_others_from_theirs(command, last, monkeypatch):
    def replace(self, target):
        if target.name == last and not failed:
            failed.append(target)
            raise OSError(errno.EIO, "Input/output error")
        return real(self, target)

    real, before, failed = Path.replace, contents(), []
    monkeypatch.setattr(Path, "replace", replace)
    monkeypatch.setattr(document, "render", lambda record: "page")
    with pytest.raises(qc.OutputError, match="Input/output error"):
        RUNS[command]()
    assert contents() == before


@pytest.mark.parametrize("files_that_fit", range(3))
def test_a_disk_that_fills_up_leaves_no_trace(files_that_fit, monkeypatch):
    def sync(descriptor):
        if not next(room):
            raise OSError(errno.ENOSPC, "No space left on device")

    before, room = contents(), iter(range(files_that_fit, -1, -1))
    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(qc.OutputError, match="Free some space"), Files() as files:
        for path in ("a", *files.writes_in("new/deep", "a model", ["c"]), "b"):
            with files.open(path) as file:
                file.write(b"new")
    assert contents() == before


@pytest.mark.parametrize("role", ["output", "save_config"])
def test_every_descriptor_that_the_target_extends_is_an_input(role):
    for name, parent in (("r/top", "litert"), ("r/middle", "top.toml"), ("mine", "r/middle.toml")):
        Path(f"{name}.toml").write_text(f'extends = "{parent}"')
    Path("config.toml").write_text('target = "mine.toml"')
    stages = []
    for name in ("r/top.toml", "r/middle.toml", "mine.toml", "config.toml"):
        with pytest.raises(qc.OutputError, match="also an input"):
            qc.quantize(*GIVEN, config="config.toml", progress=lambda *stage: stages.append(stage), **{role: name})
    assert not stages


def test_a_config_that_no_file_can_hold_is_refused_before_the_work():
    with pytest.raises(qc.ConfigError, match="cannot hold a Target"):
        qc.quantize(*GIVEN, target=qc.targets.load("litert"), save_config="b", progress=pytest.fail)

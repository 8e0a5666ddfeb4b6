"""`qnn-htp` results on Qualcomm's simulator."""

import subprocess
import sys

import onnx
import pytest

import qcompiler as qc
from qcompiler.extras import lacking
from qcompiler.ir.model import Model
from qcompiler.runtime.adapters.qnn import Htp, chip_options
from tests.conftest import unavailable
from tests.graphs import model, run, samples, sqnr
from tests.targets.networks import compiled, residual


@pytest.fixture(autouse=True)
def simulator():
    if needed := lacking("qnn"):
        unavailable(f"needs {needed}")


def on_npu(before, after, chip=None, feeds=None):
    """The SQNR of a result that the NPU takes whole."""
    npu, feeds = Htp(Model.from_proto(after), chip), feeds or samples(before, 3, seed=5)
    placement = npu.placement(feeds)
    assert (placement.partitions, placement.cpu_ops) == (1, {})
    return sqnr(run(before, feeds)[0], npu.run(feeds)[0])


def test_a_chip_goes_by_its_part_number_or_its_version():
    assert chip_options("SM8650") == chip_options("v75") == chip_options(None) == {"soc_model": "57", "htp_arch": "75"}
    assert chip_options("v73") == {"soc_model": "43", "htp_arch": "73"}
    with pytest.raises(qc.ConfigError, match=r"no Qualcomm chip 'v1'.*sm8650.*v75"):
        chip_options("v1")


@pytest.mark.parametrize("chip", ["v68", "v69", "v73", "v75", "v79", "v81"])
def test_each_chip_takes_a_cnn_whole(chip):
    assert on_npu(residual(), compiled(residual(), "qnn-htp").model, chip) > 30


def test_what_is_left_to_the_cpu_is_counted():
    text = "g (float[N,4] x) => (float[N,4] y) { a = Gemm(x, w1)\n h = Hardmax(a)\n y = Gemm(h, w2) }"
    before = model(text, w1=(4, 4), w2=(4, 4))
    placement = Htp(Model.from_proto(compiled(before, "qnn-htp").model)).placement(samples(before, 1))
    assert placement.partitions == 2 and placement.cpu_ops["Hardmax"] == 1


def test_the_simulator_prints_nothing(tmp_path):
    onnx.save(compiled(residual(), "qnn-htp").model, tmp_path / "m.onnx")
    code = """import numpy, onnx
from qcompiler.ir.model import Model
from qcompiler.runtime.adapters.qnn import Htp
print(Htp(Model.from_proto(onnx.load("m.onnx"))).run({"x": numpy.ones((2, 3, 8, 8), "f")})[0].shape)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(2, 10)\n", "")
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]

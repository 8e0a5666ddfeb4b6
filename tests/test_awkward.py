"""The awkward models beside the checkout, held to their own judge. tests/awkward/ has more of the same kinds."""

import json

import onnx
import pytest

import qcompiler as qc
from tests.conftest import SHARED, load_script

CASES = sorted(path.name for path in (SHARED / "awkward").glob("*")) or ["missing"]


@pytest.fixture(scope="module")
def awkward(shared):
    return load_script(shared / "awkward.py")


def test_no_case_is_missing(shared):
    assert len(CASES) >= 40


@pytest.mark.parametrize("name", CASES)
def test_passes_the_judge_with_no_options(name, shared, awkward, tmp_path):
    case, result = shared / "awkward" / name, tmp_path / "quantized.onnx"
    limits = json.loads((case / "case.json").read_text())
    qc.quantize(case / "model.onnx", case / "calibration.npz", output=result)
    onnx.checker.check_model(result, full_check=True)
    assert awkward.integer_weight_nodes(result) >= limits["min_quantized"]
    want = awkward.outputs(case / "model.onnx", case / "test.npz", limits["batch"], optimized=False)
    for optimized in (False, True):
        got = awkward.outputs(result, case / "test.npz", limits["batch"], optimized)
        assert awkward.difference(want, got, limits) is None

"""Files as format 1 wrote them. They are never written again: every later release must open them as they are."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import qcompiler as qc
from qcompiler.qdq import metadata
from tests.graphs import run, samples

FIXTURES = Path(__file__).parents[1] / "fixtures"
FILES = {"qdq_v1_mixed.onnx": "ort-cpu", "qdq_v1_fixed.onnx": "litert"}


def test_the_metadata_is_read_whole():
    mixed, fixed = (metadata.read(onnx.load(FIXTURES / name)) for name in FILES)
    assert (mixed.target, mixed.target_version, fixed.target) == ("ort-cpu", 1, "litert")
    assert {format.bits for format in mixed.formats.values()} == {4, 8}
    assert len(mixed.schedule.steps) == len(mixed.schedule.cuts) > 3 and mixed.schedule.shapes == {"x": (1, 3, 8, 8)}
    assert any(len(group) > 1 for group in mixed.groups)
    assert fixed.fixed and set(fixed.fixed) <= set(fixed.formats)


def test_a_schedule_that_lists_no_tensors_is_kept_and_can_be_counted_again():
    path = FIXTURES / "qdq_v1_mixed.onnx"
    stored, counted = metadata.read(onnx.load(path)).schedule, qc.inspect(path).schedule
    assert stored.tensors == () and metadata.read(qc.to_onnx(qc.to_torch(path))).schedule == stored
    assert counted.cuts == stored.cuts and len(counted.tensors) == len(stored.cuts) and all(counted.tensors)


@pytest.mark.parametrize(("name", "target"), FILES.items())
def test_a_file_is_checked_and_comes_back_from_torch_unchanged(name, target):
    stored = onnx.load(FIXTURES / name)
    assert not qc.check(FIXTURES / name, target=target)
    again, feeds = qc.to_onnx(qc.to_torch(FIXTURES / name)), samples(stored, 4)
    for want, got in zip(run(stored, feeds), run(again, feeds), strict=True):
        np.testing.assert_array_equal(got, want)
    assert sorted(map(str, metadata.read(again).formats.values())) == sorted(
        map(str, metadata.read(stored).formats.values())
    )

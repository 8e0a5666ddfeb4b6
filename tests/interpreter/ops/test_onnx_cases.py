"""ONNX's own node cases, for every op that the registry claims."""

import re
import warnings
from collections import defaultdict

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, numpy_helper, version_converter
from onnx.backend.test.case.node import collect_testcases

from qcompiler.errors import ModelError
from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.interpreter.ops import registered_ops
from qcompiler.interpreter.ops.dtypes import DTYPES

# Cases that must be refused at construction, and why.
REFUSED = {
    r"(?i)float8|float6e|float4|e4m3|e5m2|e8m0": "floats of 8 bits or fewer",
    r"string": "strings",
    r"batchnorm_.*_training_mode": "BatchNormalization always uses its stored statistics",
    r"roialign_mode_max": "RoiAlign averages only",
}
# Cases that run, but cannot give the stored result.
EXCLUDED = {
    r"training_dropout(_default)?(_mask)?$": "the mask comes from numpy's generator",
    r"test_scan_sum$": "opset 8, whose Scan has a batch axis",
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "it counts the overhang of ceil_mode as padding, which ONNX Runtime and torch do not"
    ),
}
# ONNX has no case for these. test_against_runtime.py covers them.
WITHOUT_CASES = {
    "ConcatFromSequence", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "SequenceAt",
    "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceLength", "Optional",
}  # fmt: skip


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        collected = collect_testcases()
    by_op = defaultdict(list)
    for case in collected:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            by_op[case.model.graph.node[0].op_type].append(case)
    return by_op


def plain(value):
    if isinstance(value, list):
        return [plain(item) for item in value]
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else value


def assert_matches(actual, expected, case):
    if expected is None or isinstance(expected, list):
        assert (actual is None) == (expected is None), case.name
        for pair in zip(actual or [], expected or [], strict=True):
            assert_matches(*pair, case)
        return
    expected = np.asarray(expected)
    dtype = DTYPES[onnx.helper.np_dtype_to_tensor_dtype(expected.dtype)]
    assert (actual.dtype, actual.shape) == (dtype, expected.shape), case.name
    if not dtype.is_floating_point:
        np.testing.assert_array_equal(actual.numpy(), expected.astype(actual.numpy().dtype), case.name)
        return
    slack = 2 * torch.finfo(dtype).eps  # half-precision results depend on where a kernel rounds
    rtol, atol = max(case.rtol, slack), max(case.atol, slack, 1e-6)
    np.testing.assert_allclose(actual.detach().double(), expected.astype(float), rtol, atol, err_msg=case.name)


def check(case):
    model = case.model
    if model.opset_import[0].version < 13:
        model = version_converter.convert_version(model, 13)
    if any(re.search(pattern, case.name) for pattern in REFUSED):
        with pytest.raises(ModelError, match="Not supported"):
            Interpreter(model)
        return
    module = Interpreter(model)
    for inputs, outputs in case.data_sets:
        results = module.run(dict(zip(module.input_names, plain(list(inputs)), strict=True)), module.output_names)
        assert_matches(list(results.values()), plain(list(outputs)), case)


@pytest.mark.parametrize("op_type", sorted({"Constant", *registered_ops()} - WITHOUT_CASES))
def test_op_passes_onnx_cases(op_type, cases):
    chosen = [case for case in cases[op_type] if not any(re.search(pattern, case.name) for pattern in EXCLUDED)]
    assert chosen
    failures = []
    for case in chosen:
        try:
            check(case)
        except (AssertionError, ModelError) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:400]}")
    assert not failures, "\n".join(failures)

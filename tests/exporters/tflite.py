"""Writing small models as .tflite, and reading what is in the file."""

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as schema

import qcompiler as qc
from qcompiler.exporters.litert.writing import write
from qcompiler.ir.model import Model
from qcompiler.runtime.adapters.litert import LiteRt
from tests.graphs import run, samples

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items()}


def parsed(content):
    return schema.ModelT.InitFromPackedBuf(content, 0)


def versioned_ops(content):
    model = parsed(content)
    codes = [(_NAMES[code.builtinCode], code.version) for code in model.operatorCodes]
    return [codes[op.opcodeIndex] for op in model.subgraphs[0].operators]


def ops(content):
    return [name for name, _ in versioned_ops(content)]


def sample(proto):
    """One, unlike those that `quantized` calibrates on."""
    random, feeds = np.random.default_rng(0), {}
    for info in proto.graph.input:
        declared = info.type.tensor_type
        values = random.normal(size=[dim.dim_value or 1 for dim in declared.shape.dim])
        feeds[info.name] = np.asarray(values, onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type))
    return feeds


def typed(proto):
    return onnx.shape_inference.infer_shapes(proto)


def quantized(proto, target="litert-micro", **options):
    """Quickly: nothing is repaired or verified."""
    options |= {"target": target, "effort": "fast"}
    steps = [step for step in qc.default_pipeline(**options) if step.name not in ("repair", "balance_channels")]
    return qc.run_passes(steps, typed(proto), samples(proto, 4), **options)


def written(proto, feeds, io="float", **options):
    return write(Model.from_proto(proto), feeds, io, **options)


def assert_as_onnx(proto, feeds, file, runtime=LiteRt, steps=1):
    """Floats agree closely, and integers to within a kernel's rounding."""
    for end, want, got in zip(file.outputs, run(proto, feeds), runtime(file).run(feeds), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        tolerance = 1e-5 * max(1.0, float(np.abs(want).max())) if end.scale is None else (steps + 0.01) * end.scale
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=tolerance, err_msg=end.name)

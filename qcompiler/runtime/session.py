"""ONNX Runtime sessions, with its errors turned into ours."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Protocol

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

from qcompiler import interrupts
from qcompiler.errors import ModelError, OutputError, brief
from qcompiler.ir import ops
from qcompiler.ir.model import Array, Model, graphs
from qcompiler.runtime import heap
from qcompiler.threads import cores

# default: as users run it. wide: the same, but with sums that never clip. exact: Q and DQ nodes run as written.
Mode = Literal["default", "wide", "exact", "unoptimized"]

SURE_OPSET = 21
_LARGE_BYTES = 4 << 20
_RUN = ort.RunOptions()
interrupts.stoppers.append(lambda: setattr(_RUN, "terminate", True))
SESSIONS = {
    "default": "an optimized ONNX Runtime session",
    "wide": "an optimized ONNX Runtime session with unclipped sums",
    "exact": "ONNX Runtime with exact Q/DQ arithmetic",
}


class LoadError(ModelError):
    """ONNX Runtime refuses the model, whatever the data."""


class Runner(Protocol):
    """A session, or a model on another runtime."""

    outputs: list[str]

    def run(self, feeds: Mapping[str, Array]) -> Sequence[Any]: ...


class Session:
    def __init__(
        self,
        model: Model | Path | bytes,
        mode: Mode = "default",
        optimized_to: Path | None = None,
        lean: bool = False,
        profile_to: Path | None = None,
        device: str = "cpu",
    ) -> None:
        """A `lean` session makes no packed copy of the weights. Huge models always get one."""
        self._fed: dict[str, Array] = {}
        if is_large := isinstance(model, Model) and model.nbytes > _LARGE_BYTES:
            heap.trim()
        if isinstance(model, Model) and model.is_huge:
            lean, (model, self._fed) = True, _with_weights_as_inputs(model, integers=mode == "exact")
        options = _options(mode, optimized_to)
        if profile_to is not None:
            options.enable_profiling, options.profile_file_prefix = True, os.fspath(profile_to)
        if lean:
            options.add_session_config_entry("session.disable_prepacking", "1")
        source: bytes | str
        if isinstance(model, Model):
            self._held = [ort.OrtValue.ortvalue_from_numpy(np.ascontiguousarray(a)) for a in model.weights.values()]
            if self._held:
                options.add_external_initializers(list(model.weights), self._held)
            source = _seeded(model).proto.SerializeToString()
        else:
            source = model if isinstance(model, bytes) else os.fspath(model)
        try:
            self._session = ort.InferenceSession(source, options, providers=_providers(device), enable_fallback=0)
        except Exception as error:  # the runtime's errors have no common base
            if optimized_to is not None and optimized_to.exists():
                raise OutputError(
                    f"cannot write a temporary copy of the model in '{optimized_to.parent.parent}'. "
                    "Free some space, or set TMPDIR."
                ) from error
            raise LoadError(f"ONNX Runtime cannot load the model: {brief(error)}") from error
        if is_large:
            heap.trim()
        self.outputs: list[str] = [output.name for output in self._session.get_outputs()]
        self._inputs: list[str] = [each.name for each in self._session.get_inputs() if each.name not in self._fed]
        ends = (*self._session.get_inputs(), *self._session.get_outputs())
        self._has_bfloat16 = any(each.type == "tensor(bfloat16)" for each in ends)

    def end_profiling(self) -> Path:
        """The file of events, as JSON."""
        return Path(self._session.end_profiling())

    def run(self, feeds: Mapping[str, Array], outputs: Sequence[str] | None = None) -> list[Any]:
        try:
            given = {**{name: feeds[name] for name in self._inputs}, **self._fed}
            if self._has_bfloat16:
                given = {name: _to_runtime(array) for name, array in given.items()}
                return [_from_runtime(each) for each in self._session.run_with_ort_values(outputs, given, _RUN)]
            return list(self._session.run(outputs, given, _RUN))
        except Exception as error:
            shapes = ", ".join(f"'{name}' {array.shape}" for name, array in feeds.items())
            raise ModelError(f"the model fails on the data ({shapes}): {brief(error)}") from error


def _with_weights_as_inputs(model: Model, integers: bool) -> tuple[Model, dict[str, Array]]:
    """The runtime copies initializers, but reads inputs where they lie. Integer kernels need theirs constant."""
    graph = model.proto.graph
    quantized = {name for g in graphs(graph) for n in g.node if n.op_type in ops.QUANTIZERS for name in n.input}
    fed = {
        name: np.ascontiguousarray(array)
        for name, array in model.weights.items()
        if array.ndim > 1 and (integers or (array.dtype.kind == "f" and name not in quantized))
    }
    return model.with_inputs(fed), fed


def _to_runtime(array: Array) -> Any:
    """The runtime does not know numpy's bfloat16."""
    if array.dtype != ml_dtypes.bfloat16:
        return ort.OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))
    bits = np.asarray(array, order="C").view(np.uint16)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx.TensorProto.BFLOAT16)


def _from_runtime(result: Any) -> Array:
    """bfloat16 comes back as float32."""
    if result.element_type() != onnx.TensorProto.BFLOAT16:
        return np.array(result.numpy())
    raw = ctypes.string_at(result.data_ptr(), result.tensor_size_in_bytes())
    return np.frombuffer(raw, ml_dtypes.bfloat16).reshape(result.shape()).astype(np.float32)


def has_cuda() -> bool:
    return "CUDAExecutionProvider" in ort.get_available_providers()


def _providers(device: str) -> list[Any]:
    """Under torchrun, "cuda" is the GPU of the local rank. TF32 is off, as it has only 10 bits of precision."""
    if device == "cpu" or not has_cuda():
        return ["CPUExecutionProvider"]
    index = int(device.partition(":")[2] or os.environ.get("LOCAL_RANK", "0"))
    return [("CUDAExecutionProvider", {"device_id": index, "use_tf32": 0}), "CPUExecutionProvider"]


def _options(mode: Mode, optimized_to: Path | None) -> Any:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # numpy works between runs
    if cores() < (os.cpu_count() or 1):
        options.intra_op_num_threads = cores()  # the runtime would count cores that a container may not use
    if mode == "wide":
        options.add_session_config_entry("session.x64quantprecision", "1")
    elif mode == "exact":
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    elif mode == "unoptimized":
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimized_to is not None:
        options.optimized_model_filepath = os.fspath(optimized_to)
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")
    return options


def is_random(model: Model) -> bool:
    return any(node.op_type in ops.RANDOM for graph in graphs(model.proto.graph) for node in graph.node)


def _seeded(model: Model) -> Model:
    """With seeds, every new session draws the same noise, so that runs repeat and two models can be compared."""
    if not is_random(model):
        return model
    model = model.copy()
    for node in (node for graph in graphs(model.proto.graph) for node in graph.node if node.op_type in ops.RANDOM):
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(onnx.helper.make_attribute("seed", float(sum(node.output[0].encode()))))
    return model


@functools.cache
def newest_opset() -> int:
    """The last at which the runtime has kernels for Q and DQ. onnx's own default is often later."""
    opset = onnx.defs.onnx_opset_version()
    while opset > SURE_OPSET:
        text = f"""<ir_version: 10, opset_import: ["": {opset}]> probe (float x) => (float y) {{
            q = QuantizeLinear(x, x)  c = Cast<to=3>(q)  y = DequantizeLinear(c, x) }}"""
        with contextlib.suppress(LoadError):
            Session(Model(onnx.parser.parse_model(text)), "unoptimized")
            break
        opset -= 1
    return opset


@functools.cache
def sums_clip() -> bool:
    """Whether this CPU's uint8 × int8 kernels saturate their 16-bit partial sums."""
    text = """<ir_version: 7, opset_import: ["": 13]>
        probe (uint8[16,64] a, int8[64,16] b) => (int32[16,16] y) { y = MatMulInteger(a, b) }"""
    feeds = {"a": np.full((16, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)}
    return bool(Session(Model(onnx.parser.parse_model(text))).run(feeds)[0].min() != 64 * 255 * 127)

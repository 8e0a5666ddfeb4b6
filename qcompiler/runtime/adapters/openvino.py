"""OpenVINO's CPU plugin."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping
from typing import Any

from qcompiler.errors import ModelError, brief
from qcompiler.ir.model import Array, Model
from qcompiler.runtime.adapters.base import Adapter, Placement

_REPORTING = ("openvino.tools.ovc", "openvino_telemetry")
_LAYERS = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
_NO_ARITHMETIC = ("Input", "Output", "Const", "Reorder", "Reshape", "Convert", "FakeQuantize")


class OpenVino(Adapter):
    extra = "openvino"
    title = "OpenVINO"
    timed = True

    def __init__(self, model: Model, chip: str | None = None) -> None:
        openvino = _imported()
        self.name = f"{self.title} {openvino.__version__.partition('-')[0]}"
        self.outputs = [info.name for info in model.proto.graph.output]
        # What is not integer runs in float32 as written: some CPUs would take bfloat16, or quantize it as they go.
        exactly = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
        try:
            core = openvino.Core()
            self._compiled = core.compile_model(core.read_model(model.to_proto().SerializeToString()), "CPU", exactly)
        except Exception as error:  # its front ends raise types of their own
            raise ModelError(f"{self.name} cannot load the model: {brief(error)}") from error
        self._inputs = [info.name for info in model.inputs]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        # By position: a tensor that is an input and an output, or two outputs, keeps only one of its names.
        try:
            return list(self._compiled([feeds[name] for name in self._inputs]).to_tuple())
        except RuntimeError as error:
            raise ModelError(f"the model fails on {self.name}: {brief(error)}") from error

    def placement(self, feeds: Mapping[str, Array]) -> Placement:
        floats = (op for op, precision in self._kernels() if "f" in precision and op not in _NO_ARITHMETIC)
        return Placement(float_ops=dict(Counter(floats)))

    def integer_layers(self) -> tuple[int, int]:
        """How many of its convolutions and matrix products run on 8-bit inputs, and how many there are."""
        precisions = [precision for op, precision in self._kernels() if op in _LAYERS]
        return sum(each in ("u8", "i8") for each in precisions), len(precisions)

    def _kernels(self) -> list[tuple[str, str]]:
        facts = [op.get_rt_info() for op in self._compiled.get_runtime_model().get_ordered_ops()]
        return [(each["layerType"].astype(str), each["runtimePrecision"].astype(str).lower()) for each in facts]


def _imported() -> Any:
    """Importing OpenVINO would import its model converter too, which sends telemetry. The runtime needs neither."""
    hidden = [name for name in _REPORTING if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        import openvino
    finally:
        for name in hidden:
            del sys.modules[name]
    return openvino

"""Qualcomm's NPU, the HTP, through ONNX Runtime's QNN provider. On x86 that is Qualcomm's simulator."""

from __future__ import annotations

import json
import tempfile
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from qcompiler.errors import ConfigError, ModelError, brief
from qcompiler.ir.model import Array, Model
from qcompiler.runtime.adapters.base import Adapter, Placement, muted

DEFAULT_CHIP = "sm8650"
# By part number: QNN's number for the chip, and the version of its HTP. A version stands for its first chip here.
_CHIPS = {
    "sm8350": (30, 68),
    "sm8450": (36, 69),
    "sm8475": (42, 69),
    "sm8550": (43, 73),
    "sc8380xp": (60, 73),
    "sm8650": (57, 75),
    "sm8750": (69, 79),
    "sm8850": (87, 81),
}


def chip_options(chip: str | None) -> dict[str, str]:
    """The provider's options for a part number, such as SM8650, or for a version of the HTP, such as v75."""
    versions = {f"v{version}": (number, version) for number, version in reversed(_CHIPS.values())}
    if (found := {**_CHIPS, **versions}.get((DEFAULT_CHIP if chip is None else chip).strip().lower())) is None:
        known = ", ".join([*_CHIPS, *sorted(versions)])
        raise ConfigError(f"there is no Qualcomm chip '{chip}' here. Name yours, or its HTP's version: {known}.")
    return {"soc_model": str(found[0]), "htp_arch": str(found[1])}


class Htp(Adapter):
    extra = "qnn"
    title = "Qualcomm's HTP"
    most_samples = 4

    def __init__(self, model: Model, chip: str | None = None) -> None:
        import onnxruntime_qnn as plugin

        settings = chip_options(chip)
        self._provider = plugin.EP_NAME
        self.name = f"{self.title} v{settings['htp_arch']} (onnxruntime-qnn {plugin.__version__})"
        self._scratch = tempfile.TemporaryDirectory(prefix="qcompiler-")
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.enable_profiling, options.profile_file_prefix = True, str(Path(self._scratch.name) / "run")
        # Unless told, the provider leaves the first Q and the last DQ to the CPU.
        settings |= {"backend_path": plugin.get_qnn_htp_path(), "offload_graph_io_quantization": "0"}
        try:
            with muted():
                options.add_provider_for_devices(_devices(plugin), settings)
                self._session = ort.InferenceSession(model.to_proto().SerializeToString(), options, enable_fallback=0)
        except Exception as error:  # the runtime's errors have no common base
            raise ModelError(f"{self.name} cannot load the model: {brief(error)}") from error
        self.outputs = [output.name for output in self._session.get_outputs()]
        self._shapes = {each.name: tuple(each.shape) for each in self._session.get_inputs()}
        self._ran: list[dict[str, Any]] | None = None  # the kernels of the first run

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        runs = [self._run_once(part) for part in _parts(feeds, self._shapes)]
        return runs[0] if len(runs) == 1 else [np.concatenate(each) for each in zip(*runs, strict=True)]

    def _run_once(self, feeds: Mapping[str, Array]) -> list[Array]:
        try:
            with muted():
                outputs = list(self._session.run(None, feeds))
        except Exception as error:
            raise ModelError(f"the model fails on {self.name}: {brief(error)}") from error
        if self._ran is None:
            events = json.loads(Path(self._session.end_profiling()).read_text(encoding="utf-8", errors="replace"))
            self._ran = [event["args"] for event in events if "provider" in event.get("args", ())]
            self._scratch.cleanup()
        return outputs

    def placement(self, feeds: Mapping[str, Array]) -> Placement:
        if self._ran is None:
            self.run(feeds)
        ran = self._ran or []
        left = Counter(kernel["op_name"] for kernel in ran if kernel["provider"] != self._provider)
        return Placement(cpu_ops=dict(left), partitions=len(ran) - left.total())


def _devices(plugin: Any) -> list[Any]:
    """A library can be registered only once in a process."""
    if not any(device.ep_name == plugin.EP_NAME for device in ort.get_ep_devices()):
        ort.register_execution_provider_library(plugin.EP_NAME, plugin.get_library_path())
    return [device for device in ort.get_ep_devices() if device.ep_name == plugin.EP_NAME]


def _parts(feeds: Mapping[str, Array], shapes: dict[str, tuple[Any, ...]]) -> list[dict[str, Array]]:
    """The feeds, cut into batches of the size that the model is fixed to."""
    times = {
        name: len(feeds[name]) // shape[0] if shape and isinstance(shape[0], int) and shape[0] else 1
        for name, shape in shapes.items()
    }
    count = max([1, *times.values()])
    cut = {name: np.array_split(feeds[name], count) if times[name] > 1 else [feeds[name]] * count for name in shapes}
    return [{name: pieces[index] for name, pieces in cut.items()} for index in range(count)]

"""Compile reference workloads for `openvino`, and run them on OpenVINO beside their float models.

    python benchmarks/on_openvino.py resnet18 efficientnet_lite0

Needs the ../shared folder. Prints a line of JSON for each workload.
"""

from __future__ import annotations

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx

import qcompiler as qc
from qcompiler.ir.model import Model
from qcompiler.runtime.adapters.openvino import OpenVino

_REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference.py"
_ROUNDS = 100


def measure(name: str) -> dict[str, object]:
    prepared = subprocess.run([sys.executable, _REFERENCE, "prepare", name], capture_output=True, text=True, check=True)
    folder = Path(prepared.stdout.strip())
    source = next(folder.glob("model.*"))
    result = qc.quantize(source, folder / "calibration.npz", target="openvino")
    protos = onnx.load(source) if source.suffix == ".onnx" else qc.convert(source), result.model
    models = [OpenVino(Model.from_proto(proto)) for proto in protos]
    data = dict(np.load(folder / "eval.npz"))
    labels = data.pop("labels")
    feeds = [{key: array[index : index + 1] for key, array in data.items()} for index in range(len(labels))]
    want, got = (np.concatenate([model.run(feed)[0] for feed in feeds]).astype(np.float64) for model in models)
    seconds: list[list[float]] = [[], []]
    for _ in range(_ROUNDS):  # in turns, so that both see the same load
        for model, times in zip(models, seconds, strict=True):
            start = time.perf_counter()
            model.run(feeds[0])
            times.append(time.perf_counter() - start)
    float_ms, quantized_ms = (round(1000 * float(np.median(times)), 2) for times in seconds)
    return {
        "workload": name,
        "agreement": round(100 * float(np.mean(want.argmax(1) == got.argmax(1))), 1),
        "top1": round(100 * float(np.mean(got.argmax(1) == labels)), 2),
        "sqnr_db": round(10 * float(np.log10(np.sum(want**2) / np.sum((want - got) ** 2))), 1),
        "integer_layers": models[1].integer_layers(),
        "latency_ms": quantized_ms,
        "float_latency_ms": float_ms,
    }


if __name__ == "__main__":
    for workload in sys.argv[1:] or ["resnet18", "efficientnet_lite0"]:
        print(json.dumps(measure(workload)), flush=True)

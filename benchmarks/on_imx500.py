"""Compile reference workloads for `imx500`, export them, and give them to Sony's converter.

    python -m venv sony && sony/bin/pip install "imx500-converter[pt]"
    python benchmarks/on_imx500.py sony resnet8 efficientnet_lite0

The converter is proprietary, needs Java 17, and pins old packages, so it has a venv of its own. There, the export also
runs on Sony's own quantizer ops, beside the QDQ file. Needs the ../shared folder. Prints a line of JSON a workload.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import qcompiler as qc
from qcompiler.runtime.session import Session

_REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference.py"
_SAMPLES = 8
_RUN = """
import numpy, onnxruntime
from mct_quantizers import get_ort_session_options
options = get_ort_session_options()
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
options.intra_op_num_threads, options.log_severity_level = 1, 3
session = onnxruntime.InferenceSession("model.imx.onnx", options)
name = session.get_inputs()[0].name
numpy.save("outputs.npy", numpy.concatenate([session.run(None, {name: x[None]})[0] for x in numpy.load("inputs.npy")]))
"""


def measure(tools: Path, name: str, work: Path) -> dict[str, object]:
    prepared = subprocess.run([sys.executable, _REFERENCE, "prepare", name], capture_output=True, text=True, check=True)
    folder, qdq = Path(prepared.stdout.strip()), work / "model.qdq.onnx"
    qc.quantize(next(folder.glob("model.*")), folder / "calibration.npz", target="imx500", output=qdq)
    qc.export(qdq, work / "model.imx.onnx", format="imx500")
    return {"workload": name, **compared(tools, folder, work), **converted(tools, work)}


def compared(tools: Path, folder: Path, work: Path) -> dict[str, object]:
    """Both run unoptimized: another order of summing tips a few roundings, and later layers spread that."""
    ((key, images),) = ((key, array) for key, array in np.load(folder / "eval.npz").items() if key != "labels")
    np.save(work / "inputs.npy", inputs := images[:_SAMPLES].astype(np.float32))
    subprocess.run([tools / "python", "-c", _RUN], cwd=work, check=True)
    session, got = Session(work / "model.qdq.onnx", "unoptimized"), np.load(work / "outputs.npy")
    want = np.concatenate([session.run({key: x[None]})[0] for x in inputs])
    return {"equal_outputs": float(np.mean(want == got)), "largest_difference": float(np.abs(want - got).max())}


def converted(tools: Path, work: Path) -> dict[str, object]:
    start, path = time.perf_counter(), f"{tools}{os.pathsep}{os.environ['PATH']}"  # it calls its parts by name
    command = [str(tools / "imxconv-pt"), "-i", "model.imx.onnx", "-o", "converted"]
    done = subprocess.run(command, cwd=work, env={**os.environ, "PATH": path}, stdout=sys.stderr)
    reports = [json.loads(each.read_text()) for each in work.glob("converted/*MemoryReport.json")]
    return {
        "converted": done.returncode == 0 and (work / "converted" / "packerOut.zip").exists(),
        "seconds": round(time.perf_counter() - start),
        "memory": reports[0]["Memory Report"] if reports else None,
    }


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for workload in sys.argv[2:] or ["resnet8", "efficientnet_lite0"]:
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(measure(Path(sys.argv[1]).resolve() / "bin", workload, Path(scratch))), flush=True)

"""Compile reference workloads to 8 bits on synthetic data, on Gaussian noise and on real data, and score each.

    OMP_NUM_THREADS=1 python benchmarks/synthesis.py resnet8 efficientnet_lite0 resnet18

Needs the ../shared folder. Prints the rows of the table in docs/benchmarks.md. Synthesis is told nothing about the
inputs. The noise is given the real data's mean and deviation, which a user without data might not know.
"""

from __future__ import annotations

import argparse
import runpy
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import qcompiler as qc

_REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference.py"
_BATCH = 8
DATA = ("synthetic", "noise", "real")


def predict(model: onnx.ModelProto, images: np.ndarray) -> np.ndarray:
    options = ort.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    name, starts = session.get_inputs()[0].name, range(0, len(images), _BATCH)
    return np.concatenate([session.run(None, {name: images[at : at + _BATCH]})[0] for at in starts])


def measure(name: str, folder: Path, options: argparse.Namespace) -> None:
    source = next(folder.glob("model.*"))
    model = onnx.load(source) if source.suffix == ".onnx" else qc.convert(source)
    (real,) = np.load(folder / "calibration.npz").values()
    scored = dict(np.load(folder / "eval.npz"))
    labels, (images,) = scored.pop("labels"), scored.values()
    want = predict(model, images).astype(np.float64)
    print(f"| {name} | none: float | | {100 * np.mean(want.argmax(1) == labels):.2f} | | |", flush=True)
    for kind in options.data:
        began, data, seconds = time.process_time(), real[: options.samples], ""
        if kind == "synthetic":
            data = qc.synthesize(model, options.samples, time_limit=options.time_limit, epochs=options.epochs)
            seconds = f"{time.process_time() - began:.0f}"
        elif kind == "noise":
            data = np.random.default_rng(0).normal(real.mean(), real.std(), data.shape).astype(np.float32)
        got = predict(qc.quantize(model, data).model, images)
        top1, agreement = (100 * np.mean(got.argmax(1) == each) for each in (labels, want.argmax(1)))
        sqnr = 10 * np.log10(np.sum(want**2) / np.sum((got - want) ** 2))
        print(f"| | {kind} | {seconds} | {top1:.2f} | {agreement:.1f} | {sqnr:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=["resnet8", "efficientnet_lite0", "resnet18", "resnet50"])
    parser.add_argument("--data", nargs="+", choices=DATA, default=DATA)
    parser.add_argument("--samples", type=int, default=32, help="of each kind of data")
    parser.add_argument("--time-limit", type=float)
    parser.add_argument("--epochs", type=int)
    options = parser.parse_args()
    prepare = runpy.run_path(str(_REFERENCE))["prepare"]
    print("| Model | Calibrated on | CPU s to synthesize | Top-1 | Agreement | SQNR dB |\n|---|---|---|---|---|---|")
    for name in options.names:
        measure(name, prepare(name), options)


if __name__ == "__main__":
    main()

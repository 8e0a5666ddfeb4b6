"""Compare the ways to round and refine `resnet8`: accuracy against time, on images that no compile has seen.

    OMP_NUM_THREADS=1 python benchmarks/refinement.py W2 W4A4 W4

Needs the ../shared folder. Prints a table in Markdown. The images are training images that
follow the calibration set, so that no default is chosen on the test set.
"""

from __future__ import annotations

import argparse
import runpy
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

import qcompiler as qc

_REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference.py"
_CALIBRATION, _SCORED = 256, 2000

WIDTHS = {"W4": {"weight_bits": 4}, "W2": {"weight_bits": 2}, "W4A4": {"weight_bits": 4, "activation_bits": 4}}
# The name, the widths that it is run at, and the options: of the closed form, and of refinement if there is any.
METHODS: list[tuple[str, str, dict[str, Any], dict[str, Any] | None]] = [
    ("closed form", "W4 W2 W4A4", {}, None),
    ("the start of `--effort max`", "W4 W2 W4A4", {"passes": {"refine": False}}, {}),
    ("default", "W4 W2 W4A4", {}, {}),
    ('`augment = "flip,shift"`', "W2 W4A4", {}, {"augment": "flip,shift"}),
    ('`rounding = "fixed"`', "W2 W4A4", {}, {"rounding": "fixed"}),
    ('`rounding = "soft"`', "W2 W4A4", {}, {"rounding": "soft"}),
    ('`rounding = "soft"`, `scope = "blocks"`', "W2", {}, {"rounding": "soft", "scope": "blocks"}),
    ('`weighting = "sample"`', "W2", {}, {"weighting": "sample"}),
    ('`weighting = "outputs"`', "W2", {}, {"weighting": "outputs"}),
    ('`activations = "gradual"`', "W4A4", {}, {"activations": "gradual"}),
    ('`activations = "drop"`', "W4A4", {}, {"activations": "drop"}),
]


def predict(model: Any, feeds: dict[str, np.ndarray]) -> np.ndarray:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    ((name, images),) = feeds.items()
    return np.concatenate([session.run(None, {name: part})[0] for part in np.array_split(images, len(images) // 50)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("widths", nargs="+", choices=list(WIDTHS))
    parser.add_argument("--time-limit", type=float, default=45)
    parser.add_argument("--only", help="Run only the methods whose name holds this.", default="")
    arguments = parser.parse_args()
    reference = runpy.run_path(str(_REFERENCE))
    model = qc.convert(reference["prepare"]("resnet8") / "model.h5")
    feeds, labels = reference["samples"]("resnet8", "calibration", _CALIBRATION + _SCORED)
    data = {name: images[:_CALIBRATION] for name, images in feeds.items()}
    scored, labels = {name: images[_CALIBRATION:] for name, images in feeds.items()}, labels[_CALIBRATION:]
    wanted = predict(model, scored)
    print(f"Float top-1: {100 * np.mean(wanted.argmax(1) == labels):.1f}\n")
    print("| Widths | Method | CPU s | Top-1 | Agreement | KL from float |\n|---|---|---|---|---|---|")
    for widths in arguments.widths:
        for name, _, options, refinement in (m for m in METHODS if widths in m[1].split() and arguments.only in m[0]):
            more = (
                {}
                if refinement is None
                else {"effort": "max", "time_limit": arguments.time_limit, "refinement": refinement}
            )
            began = time.process_time()
            result = qc.quantize(model, data, **WIDTHS[widths], **options, **more)
            seconds, got = time.process_time() - began, predict(result.model, scored)
            top1, agreement = (100 * np.mean(got.argmax(1) == each) for each in (labels, wanted.argmax(1)))
            divergence = np.mean(np.sum(wanted * (np.log(wanted + 1e-6) - np.log(got + 1e-6)), 1))
            name += " (not kept)" * any("did no better" in warning for warning in result.report.warnings)
            print(
                f"| {widths} | {name} | {seconds:.0f} | {top1:.1f} | {agreement:.1f} | {divergence:.4f} |", flush=True
            )


if __name__ == "__main__":
    main()

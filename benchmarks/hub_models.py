"""Quantize DETR, Whisper's encoder and a piper voice, and judge each on samples that calibration did not see.

    python benchmarks/hub_models.py detr whisper piper --images PHOTOS

Needs the `dev` extra, and espeak-ng for the two speech models. docs/benchmarks.md has the method and the figures.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path

from hub_workloads import WORKLOADS, Outputs, Workload, session

import qcompiler as qc


def measure(workload: Workload, result: Path) -> dict[str, str]:
    """In stock ONNX Runtime sessions, which take turns so that noise hits them alike."""
    sessions = [session(workload.model), session(result)]
    outputs: list[Outputs] = [[], []]
    seconds: list[list[float]] = [[], []]
    for feeds in workload.test:
        for each, found, times in zip(sessions, outputs, seconds, strict=True):
            start = time.perf_counter()
            found.append(each.run(None, feeds))
            times.append(time.perf_counter() - start)
    before, after = (1e3 * statistics.median(times) for times in seconds)
    return {
        **workload.judge(*outputs),
        "size": f"{workload.model.stat().st_size / 1e6:.1f} MB → {result.stat().st_size / 1e6:.1f} MB",
        "latency": f"{before:.0f} ms → {after:.0f} ms ({before / after:.2f}× the speed)",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+", choices=list(WORKLOADS))
    parser.add_argument("--images", type=Path, help="a folder of .jpg photographs, for detr")
    parser.add_argument("--folder", type=Path, default=Path.home() / ".cache/qcompiler-hub", help="for the models")
    parser.add_argument("--min-sqnr", type=float, help="compile with this floor")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.names:
        workload, result = WORKLOADS[name](options.folder, options.images), options.folder / f"{name}.qdq.onnx"
        start = time.perf_counter()
        compiled = qc.quantize(workload.model, workload.calibration, output=result, min_sqnr=options.min_sqnr)
        print(f"{name}, compiled in {time.perf_counter() - start:.0f} s\n{compiled.report}", flush=True)
        print(f"On {len(workload.test)} other samples:")
        for measure_name, figure in measure(workload, result).items():
            print(f"  {measure_name}: {figure}", flush=True)


if __name__ == "__main__":
    main()

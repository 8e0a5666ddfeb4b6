"""A small language model at 8 and 4 bits, beside ONNX Runtime's nearest, k-quant and HQQ.

    python benchmarks/decoders.py [--only ROW...] [--keep FOLDER]

Needs the ../shared folder, and the model hub. Prints rows for docs/benchmarks.md. Each compile has its own process.
"""

from __future__ import annotations

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

_SHARED = Path(__file__).resolve().parents[2] / "shared"
_MODEL = "smollm2"


def ours(folder: Path, output: Path, text: str | None = "own", **options: Any) -> None:
    import qcompiler as qc

    data = text and folder / "calibration.txt"
    if text == "foreign":
        lines = (_SHARED / "data/sst2/calibration.tsv").read_text(encoding="utf-8").splitlines()
        (data := output.with_suffix(".txt")).write_text("\n".join(line.split("\t")[1] for line in lines), "utf-8")
    print(qc.quantize(folder / "model.onnx", data, output=output, progress=False, **options), file=sys.stderr)


def theirs(folder: Path, output: Path, method: str) -> None:
    """With blocks of 32. Only nearest takes the embedding too."""
    import onnx
    from onnxruntime.quantization import matmul_nbits_quantizer as nbits

    configs = {
        "nearest": lambda: nbits.DefaultWeightOnlyQuantConfig(32, False, 4, op_types_to_quantize=("MatMul", "Gather")),
        "k-quant": nbits.KQuantWeightOnlyQuantConfig,
        "hqq": lambda: nbits.HQQWeightOnlyQuantConfig(32),
    }
    model = onnx.load(folder / "model.onnx")
    if method == "nearest":  # which would raise the opset's number, and leave the nodes as they are
        model = onnx.version_converter.convert_version(model, 21)
    quantizer = nbits.MatMulNBitsQuantizer(model, block_size=32, accuracy_level=4, algo_config=configs[method]())
    quantizer.process()
    onnx.save(quantizer.model.model, output)


ROWS: dict[str, Callable[[Path, Path], None]] = {
    "qcompiler, no options": ours,
    "qcompiler, 4 bits": partial(ours, weight_bits=4),
    "qcompiler, 4 bits, on film reviews": partial(ours, text="foreign", weight_bits=4),
    "qcompiler, 4 bits, no data": partial(ours, text=None, weight_bits=4),
    "ORT nearest, 4 bits": partial(theirs, method="nearest"),
    "ORT k-quant, 4 bits": partial(theirs, method="k-quant"),
    "ORT HQQ, 4 bits": partial(theirs, method="hqq"),
}


def printed(*words: object) -> str:
    return subprocess.run([sys.executable, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(ROWS), default=list(ROWS), metavar="ROW")
    parser.add_argument("--keep", type=Path, help="A folder for the models.")
    parser.add_argument("--compile", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.compile:
        (name, folder, output), began = arguments.compile, time.perf_counter()
        ROWS[name](Path(folder), Path(output))
        print(f"\n{time.perf_counter() - began:.0f} | {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f}")
        return
    judge = _SHARED / "language.py"
    folder = printed(judge, "prepare", _MODEL).strip()
    print("| Tool | Perplexity | Agreement | MB | Prompt | Decoding | Compile s | Peak GB |\n|---" + "|---:" * 7 + "|")
    with tempfile.TemporaryDirectory() as temporary:
        for name in arguments.only:
            output = Path(arguments.keep or temporary) / f"{list(ROWS).index(name)}.onnx"
            cost = printed(__file__, "--compile", name, folder, output).splitlines()[-1]
            got = json.loads(printed(judge, "score", _MODEL, output))
            quality = f"{got['rise_percent']:+.1f}% | {got['agreement']:.1f} | {got['file_mb']:.0f}"
            speeds = f"{got['prompt_speedup']:.2f}× | {got['decode_speedup']:.2f}×"
            print(f"| {name} | {quality} | {speeds} | {cost} |", flush=True)


if __name__ == "__main__":
    main()

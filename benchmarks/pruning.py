"""Accuracy and speed against what is kept, with no training.

    OMP_NUM_THREADS=1 python benchmarks/pruning.py resnet50 weights=75% weights=50% --methods hessian magnitude-alone

Needs the ../shared folder. Prints rows for docs/benchmarks.md. Each model is the one that `prune` gives,
but the scores are worked out once for all budgets. With --tuning, the samples are those that follow the calibration
set, so that no default is chosen on the test set.
"""

from __future__ import annotations

import argparse
import runpy
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

import qcompiler as qc
from qcompiler.api.prune import open_pruner
from qcompiler.ir import serialize
from qcompiler.pruning.costs import counted
from qcompiler.pruning.options import Keep, Options
from qcompiler.pruning.pruner import Pruner
from qcompiler.runtime.sizes import sizes

_REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference.py"
_CALIBRATION, _TUNING = 256, {"resnet8": 2000}

METHODS: dict[str, dict[str, Any]] = {
    "hessian": {},
    "uniform": {},
    "hessian-alone": {"repair": False},
    "magnitude": {"score": "magnitude"},
    "magnitude-alone": {"score": "magnitude", "repair": False},
}


def session_of(model: onnx.ModelProto) -> Any:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def predict(session: Any, feeds: dict[str, np.ndarray]) -> np.ndarray:
    starts = range(0, len(next(iter(feeds.values()))), 8)
    return np.concatenate([session.run(None, {key: x[i : i + 8] for key, x in feeds.items()})[0] for i in starts])


def speed(original: Any, pruned: Any, feeds: dict[str, np.ndarray]) -> float:
    """The median ratio of CPU times for one sample, with the two taking turns."""
    one, times = {key: x[:1] for key, x in feeds.items()}, np.zeros((15, 2))
    for row in times:
        for column, session in enumerate((original, pruned)):
            session.run(None, one)
            began = time.process_time()
            session.run(None, one)
            row[column] = time.process_time() - began
    return float(np.median(times[:, 0] / times[:, 1]))


def uniformly(pruner: Pruner, keep: Keep) -> np.ndarray:
    """The same share of every group that one layer makes, by the same scores. Residual streams stay whole."""
    structure, limits = pruner.structure, keep.limits(pruner.whole)
    makers = Counter(group for units in structure.made.values() for group in structure.groups_in(units))
    for share in np.linspace(1, 0, 201):
        wanted = (own[-1] * (share if makers[group] == 1 else 1) for group, own in enumerate(pruner.offered))
        counts = np.array(
            [own[np.abs(own - count).argmin()] for own, count in zip(pruner.offered, wanted, strict=True)]
        )
        if all(pruner.costs[key].of(counts) <= limit for key, limit in limits.items()):
            break
    kept = np.ones(len(structure.group_of), bool)
    for ranking, count in zip(pruner.rankings, counts, strict=True):
        kept[ranking.order[:-count]] = False
    return kept


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name")
    parser.add_argument("keep", nargs="+")
    parser.add_argument("--methods", nargs="+", choices=list(METHODS), default=["hessian"])
    parser.add_argument("--tuning", action="store_true")
    arguments = parser.parse_args()
    reference = runpy.run_path(str(_REFERENCE))
    folder = reference["prepare"](arguments.name)
    path = next(folder.glob("model.*"))
    model = onnx.load(path) if path.suffix == ".onnx" else qc.convert(path)
    if arguments.tuning:
        feeds, labels = reference["samples"](arguments.name, "calibration", 256 + _TUNING.get(arguments.name, 256))
        feeds, labels = {key: x[_CALIBRATION:] for key, x in feeds.items()}, labels[_CALIBRATION:]
    else:
        feeds = dict(np.load(folder / "eval.npz"))
        labels = feeds.pop("labels")

    def top1(outputs: np.ndarray) -> str:
        return f"{100 * np.mean(outputs.argmax(1) == labels):.1f}" if len(labels) else ""

    wanted = predict(original := session_of(model), feeds)
    print(f"Float top-1: {top1(wanted)}\n")
    print("| Keep | Method | Weights | MACs | Top-1 | Agreement | SQNR dB | Speed | CPU s |\n" + "|---" * 9 + "|")
    for method in arguments.methods:
        began = time.process_time()
        pruner = open_pruner(model, folder / "calibration.npz", Options(keep=arguments.keep[0], **METHODS[method]), {})
        pruner.rankings  # noqa: B018 - counted in every row's time
        shared = time.process_time() - began
        for keep in arguments.keep:
            began = time.process_time()
            program = pruner.pruned(
                (uniformly if method == "uniform" else Pruner.choose)(pruner, Options(keep=keep).keep)
            )
            seconds, used = shared + time.process_time() - began, counted(program, sizes(program, pruner.job.example))
            got = predict(session := session_of(serialize.write(program).to_proto()), feeds)
            shares = " | ".join(f"{used[key] / pruner.whole[key]:.0%}" for key in used)
            agreement = 100 * np.mean(got.argmax(1) == wanted.argmax(1))
            sqnr = 10 * np.log10(np.sum(wanted**2) / np.sum((got - wanted) ** 2))
            figures = f"{top1(got)} | {agreement:.1f} | {sqnr:.1f} | {speed(original, session, feeds):.2f}×"
            print(f"| `{keep}` | {method} | {shares} | {figures} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()

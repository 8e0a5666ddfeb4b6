"""How a compile's time and memory grow with the samples and the nodes, and what sharding has to send.

    python benchmarks/growth.py nodes                        2,000 nodes against 20,000
    python benchmarks/growth.py samples MODEL.onnx IMAGES    a tenth of a folder's images against all of them
    python benchmarks/growth.py merges MODEL.onnx DATA       the bytes and seconds of each sharded step

Times are CPU seconds of a process of their own. Linux only.
"""

from __future__ import annotations

import argparse
import copy
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_WIDTH = 16


def compiled(model: Path, data: Path, folder: Path, *options: str) -> tuple[float, float]:
    """CPU seconds and peak megabytes."""
    command = ["qcompiler", "quantize", model, "--data", data, "-o", folder / "out.onnx", *options]
    process = subprocess.Popen([sys.executable, "-m", *command], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"the compile of {model} failed with status {os.waitstatus_to_exitcode(status)}.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare(what: str, runs: dict[int, tuple[float, float]]) -> None:
    for count, (seconds, megabytes) in runs.items():
        print(f"{count:,} {what}: {seconds:.1f} s, {megabytes:.0f} MB")
    few, many = runs.values()
    print(f"{many[0] / few[0]:.1f}× the time, {many[1] / few[1]:.2f}× the memory")


def chain(count: int) -> onnx.ModelProto:
    """Residual blocks of four nodes."""
    random, nodes, constants, blocks = np.random.default_rng(0), [], [], count // 4
    for n in range(blocks):
        for name in (f"a{n}", f"b{n}"):
            weight = random.standard_normal((_WIDTH, _WIDTH), np.float32) / np.float32(_WIDTH**0.5 * blocks**0.25)
            constants.append(numpy_helper.from_array(weight, name))
        nodes += [
            helper.make_node("Gemm", [f"x{n}", f"a{n}"], [f"u{n}"]),
            helper.make_node("Relu", [f"u{n}"], [f"r{n}"]),
            helper.make_node("Gemm", [f"r{n}", f"b{n}"], [f"v{n}"]),
            helper.make_node("Add", [f"x{n}", f"v{n}"], [f"x{n + 1}"]),
        ]
    ends = [helper.make_tensor_value_info(f"x{n}", TensorProto.FLOAT, ["batch", _WIDTH]) for n in (0, blocks)]
    graph = helper.make_graph(nodes, "chain", ends[:1], ends[1:], constants)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def by_nodes(folder: Path, most: int) -> None:
    np.save(folder / "data.npy", np.random.default_rng(1).standard_normal((64, _WIDTH), np.float32))
    runs = {}
    for count in (most // 10, most):
        onnx.save(chain(count), folder / "chain.onnx")
        runs[count] = compiled(folder / "chain.onnx", folder / "data.npy", folder)
    compare("nodes", runs)


def by_samples(folder: Path, model: Path, images: Path) -> None:
    files, runs = sorted(images.iterdir()), {}
    for count in (len(files) // 10, len(files) // 10 * 10):
        (links := folder / str(count)).mkdir()
        for file in files[:count]:
            (links / file.name).symlink_to(file.resolve())
        runs[count] = compiled(model, links, folder, "--preprocess", "imagenet")
    compare("samples", runs)


def merges(model: Path, data: Path) -> None:
    """One process, whose every run over the data is packed and merged as if it had been another's."""
    import qcompiler as qc
    from qcompiler.job import job as base

    observe, spent = base.observe, {"shared": 0.0, "measuring": 0.0}

    def measured(program: Any, samples: Any, wanted: Any, *arguments: Any, **options: Any) -> None:
        began = time.process_time()
        observe(program, samples, wanted, *arguments, **options)
        ended, collectors = time.process_time(), [collector for _, collector in wanted]
        twins, start = copy.deepcopy(collectors), time.process_time()
        for own, other in zip(twins, pickle.loads(packed := pickle.dumps(collectors)), strict=True):
            own.merge(other)
        print(
            f"{len(samples)} samples in {ended - began:.1f} s; "
            f"a merge takes {len(packed) / 1e6:.0f} MB and {time.process_time() - start:.2f} s"
        )
        spent["shared"] += ended - began
        spent["measuring"] += time.process_time() - ended

    base.observe, began = measured, time.process_time()
    qc.quantize(model, data)
    whole = time.process_time() - began - spent["measuring"]
    print(
        f"{spent['shared']:.1f} of {whole:.1f} s can be shared; each step sends the model, {model.stat().st_size:,} B"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    kinds = parser.add_subparsers(dest="kind", required=True)
    kinds.add_parser("nodes").add_argument("--most", type=int, default=20_000)
    for kind in map(kinds.add_parser, ("samples", "merges")):
        kind.add_argument("model", type=Path)
        kind.add_argument("data", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="qcompiler-growth-") as folder:
        if options.kind == "nodes":
            by_nodes(Path(folder), options.most)
        elif options.kind == "samples":
            by_samples(Path(folder), options.model, options.data)
        else:
            merges(options.model, options.data)


if __name__ == "__main__":
    main()

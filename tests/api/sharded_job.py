"""What each process of test_sharding.py runs."""

import json
import os
import sys

import numpy as np
import torch.distributed

import qcompiler as qc
from qcompiler.runtime.session import Session

RANK = int(os.environ.get("RANK", 0))
BUDGET = {"weight_bits": (2, 4, 8), "budget": "weights=4bits", "effort": "fast"}
CASES = {
    "plain": {},
    "pot": {"target": "imx500", "passes": {"correct_activation_biases": True}},
    "hessian": BUDGET | {"weight_search": lambda values, quantized, counts: np.abs(values - quantized) @ counts},
    "measured": BUDGET | {"sensitivity": "measured", "activation_bits": (4, 8), "budget": "bops=30%"},
}


def failure(**options):
    try:
        qc.quantize("net.onnx", options.pop("data", "data.npz"), output="never.onnx", **options)
    except qc.QCompilerError as error:
        return f"{type(error).__name__}: {error}"
    return None


def main():
    torch.distributed.init_process_group("gloo")
    run, runs, found = Session.run, [], {}
    Session.run = lambda *arguments: runs.append(None) or run(*arguments)
    for name, options in CASES.items():
        runs.clear()
        result = qc.quantize("net.onnx", "data.npz", output=f"{name}.{RANK}.onnx", **options)
        found[name] = {"widths": result.config.widths, "nodes": len(result.model.graph.node), "runs": len(runs)}
    found["took gradients"] = "qcompiler.interpreter.hessian" in sys.modules
    own = {"x": np.load("data.npz")["x"][RANK::3]}
    found["own data"] = failure(data=own)
    found["floor"] = failure(min_sqnr=140, target="litert")
    if RANK == 1:
        qc.quantize("net.onnx", own, output="alone.onnx", shard=False)
    with open(f"{RANK}.json", "w") as file:  # noqa: PTH123
        json.dump(found, file)
    torch.distributed.barrier()


def die():
    """Rank 1 ends at its first job."""
    from qcompiler.__main__ import main
    from qcompiler.job import job as base

    if RANK:
        base.observe = lambda *arguments, **options: os._exit(9)
    sys.argv[1:] = ["quantize", "net.onnx", "--data", "data.npz", "-o", "out.onnx"]
    main()


if __name__ == "__main__":
    die() if sys.argv[1:] else main()

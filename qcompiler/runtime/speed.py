"""What ONNX Runtime makes of a model: which layers run on integer kernels, and how fast."""

from __future__ import annotations

import re
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from qcompiler.ir.layers import LINEAR
from qcompiler.ir.model import Array, Model, graphs
from qcompiler.runtime.session import Mode, Runner, Session

SLOWER = 1.05  # less is within the noise of timing
INTEGER_KERNELS = frozenset(
    {
        "QLinearConv", "QLinearConvTranspose", "ConvInteger", "QGemm", "QLinearMatMul", "MatMulInteger",
        "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits",
    }
)  # fmt: skip


def integer_layers(model: Model, mode: Mode = "default") -> set[str]:
    """The Conv, ConvTranspose, Gemm and MatMul nodes that became integer kernels in the optimized graph."""
    tagged, names = model.copy(), []
    for node in (node for graph in graphs(tagged.proto.graph) for node in graph.node):
        names.append(node.name)
        # The runtime keeps a node's name as a part of its replacement's.
        node.name = f"<{len(names) - 1}>" if node.op_type in LINEAR else f"n{len(names)}"
    with tempfile.TemporaryDirectory(prefix="qcompiler-") as folder:
        Session(tagged, mode, optimized_to=(path := Path(folder) / "optimized.onnx"))
        optimized = onnx.load(path, load_external_data=False)
    kernels = (node for graph in graphs(optimized.graph) for node in graph.node if node.op_type in INTEGER_KERNELS)
    return {names[int(number)] for node in kernels for number in re.findall(r"<(\d+)>", node.name)}


def latencies_ms(sessions: Sequence[Runner], feeds: Mapping[str, Array], seconds: float = 1.0) -> list[float]:
    """Median latencies. The sessions take turns, so that noise hits them alike; each timed run follows a warm one."""
    times: list[list[float]] = [[] for _ in sessions]
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 3 or (len(times[0]) < 40 and time.perf_counter() < deadline):
        for session, own in zip(sessions, times, strict=True):
            session.run(feeds)
            start = time.perf_counter()
            session.run(feeds)
            own.append(time.perf_counter() - start)
    return [1e3 * statistics.median(own) for own in times]

"""What each node takes on the ONNX Runtime of this machine."""

from __future__ import annotations

import json
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from qcompiler.ir.model import Array, Model, graphs, rename_tensors
from qcompiler.runtime.session import Session

_RUNS = 12


def node_times_ms(
    model: Model, feeds: Mapping[str, Array], owners: Mapping[str, str], whole: bool = False
) -> dict[str, float]:
    """The time of the nodes named in `owners`, summed for each owner.

    The runtime names a fused kernel after one of its nodes or after its output, so both carry a tag. For the `whole`
    time, each other kernel, such as a conversion or a change of layout, counts for the owner that ran before it.
    """
    tagged, names = model.copy(), list(dict.fromkeys(owners.values()))
    numbers = {name: number for number, name in enumerate(names)}
    nodes, renamed = [node for graph in graphs(tagged.proto.graph) for node in graph.node], {}
    for index, node in enumerate(nodes):
        tag = f"<{numbers[owners[node.name]]}>" if node.name in owners else ""
        node.name = f"{tag}n{index}"
        renamed.update({name: f"{tag}t{index}#{i}" for i, name in enumerate(node.output) if name})
    rename_tensors(tagged.proto.graph, renamed)
    with tempfile.TemporaryDirectory(prefix="qcompiler-") as folder:
        session = Session(tagged, profile_to=Path(folder) / "profile")
        for _ in range(_RUNS):
            session.run(feeds)
        events = json.loads(session.end_profiling().read_text(errors="replace"))
    kernels = defaultdict(list)
    for event in events:
        if event.get("cat") == "Node" and event["name"].endswith("_kernel_time"):
            kernels[event["name"]].append(event["dur"] / 1e3)
    times, owner = dict.fromkeys(names, 0.0), 0
    for kernel, durations in kernels.items():
        if found := re.search(r"<(\d+)>", kernel):
            owner = int(found[1])
        if found or whole:
            times[names[owner]] += statistics.median(durations) * len(durations) / _RUNS
    return times

"""TensorBoard's event files, written with its own protos and record writer."""

from __future__ import annotations

import io
import os
import re
import textwrap
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.graph_pb2 import GraphDef
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from qcompiler.errors import OutputError, printable
from qcompiler.ir.model import Array
from qcompiler.ir.program import Names, Program, is_constant, kind, producer, subgraphs
from qcompiler.log import Curve
from qcompiler.report.comparison import Distribution, LayerComparison
from qcompiler.report.tables import table
from qcompiler.resources.ledger import LayerUsage

_BINS = 64
_MOST_VALUES = 1 << 18  # of a weight, that its histogram counts


class Board:
    """One run's events. Each write is appended at once, so that TensorBoard can follow."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._name = folder, f"events.out.tfevents.{time.time_ns()}.qcompiler.{os.getpid()}"
        self._stages, self._written = 0, dict[str, int]()

    def stage(self, name: str, program: Program) -> None:
        """TensorBoard shows one graph a run, so each stage is a run of its own."""
        self._stages += 1
        self.graph(program, Path("stages", f"{self._stages:02}_{_plain(name).replace('/', '_')}"))

    def graph(self, program: Program, run: Path = Path()) -> None:
        self._append([Event(graph_def=_graph(program).SerializeToString())], run)

    def curves(self, curves: Sequence[Curve]) -> None:
        """The points that are new."""
        for curve in curves:
            points = list(zip(curve.steps, curve.values, strict=True))[self._written.get(curve.name, 0) :]
            tag = "training/" + re.sub(r"\W+", "_", curve.name.removeprefix("training ").lower()).strip("_")
            self._append(_scalars(tag, points))
            self._written[curve.name] = len(curve.steps)

    def weights(self, program: Program) -> None:
        tensors = program.tensors()
        for slot in program.plan.of("weight"):
            self._append([_histogram(f"weights/{slot.tensor}", _distribution(tensors[slot.tensor].values))])
            if slot.quantizer is not None and slot.quantizer.scale.size > 1:
                self._append([_histogram(f"scales/{slot.tensor}", _distribution(slot.quantizer.scale))])

    def widths(self, layers: Sequence[LayerUsage]) -> None:
        """The step counts layers."""
        for key in ("weight_bits", "input_bits", "weight_bytes"):
            self._append(_scalars(f"widths/{key}", enumerate((getattr(layer, key) for layer in layers), 1)))
        self._legend("widths", [(layer.name, layer.op) for layer in layers])

    def similarity(self, layers: Sequence[LayerComparison]) -> None:
        """The step counts layers."""
        figures = [
            {key: getattr(layer.similarity, key) for key in ("sqnr_db", "cosine", "mse", "mae", "kl")}
            | {"own_db": layer.own_db, "clipped": layer.activation.clipped if layer.activation else None}
            for layer in layers
        ]
        for key in figures[0] if figures else ():
            self._append(_scalars(f"similarity/{key}", enumerate((each[key] for each in figures), 1)))
        self._legend("similarity", [(layer.scope or layer.name, layer.op) for layer in layers])
        for layer in layers:
            if layer.activation is not None and layer.activation.histogram is not None:
                self._append([_histogram(f"activations/{layer.tensor}", layer.activation.histogram)])

    def text(self, tag: str, text: str) -> None:
        """Indented, it is code to Markdown, and so stays as it is."""
        self._append([Event(summary=text_pb(tag, textwrap.indent(text, "    ")))])

    def _legend(self, group: str, layers: Sequence[tuple[str, str]]) -> None:
        rows = [[str(step), *layer] for step, layer in enumerate(layers, 1)]
        self.text(f"{group}/layers", table(["Step", "Layer", "Op"], rows, left=3))

    def _append(self, events: Iterable[Any], run: Path = Path()) -> None:
        path, records = self.folder / run / self._name, io.BytesIO()
        # A start tells TensorBoard to forget the points of an earlier run in this folder.
        start = [Event(file_version="brain.Event:2"), Event(session_log=SessionLog(status=SessionLog.START))]
        try:
            for event in [*([] if path.exists() else start), *events]:
                event.wall_time = time.time()
                RecordWriter(records).write(event.SerializeToString())
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(records.getvalue())
        except OSError as error:
            raise OutputError(f"cannot write '{path}': {error.strerror}. Give --tensorboard another folder.") from error


def _scalars(tag: str, points: Iterable[tuple[int, float | None]]) -> Iterator[Any]:
    for step, value in points:
        if value is not None:
            yield Event(step=step, summary=Summary(value=[Summary.Value(tag=tag, simple_value=value)]))


def _distribution(values: Array) -> Distribution:
    flat = values.reshape(-1)
    low, high = float(flat.min()), float(flat.max())
    if flat.size > _MOST_VALUES:
        flat = np.random.default_rng(0).choice(flat, _MOST_VALUES)
    counts, edges = np.histogram(flat.astype(np.float64), _BINS, (low, high))
    return Distribution(low=edges[0], high=edges[-1], counts=tuple(counts.tolist()))


def _histogram(tag: str, seen: Distribution) -> Any:
    edges, counts = np.linspace(seen.low, seen.high, len(seen.counts) + 1), np.array(seen.counts, np.float64)
    middles = edges[1:] / 2 + edges[:-1] / 2
    sums = {"num": counts.sum(), "sum": counts @ middles, "sum_squares": counts @ middles**2}
    proto = HistogramProto(min=seen.low, max=seen.high, bucket_limit=edges[1:], bucket=counts, **sums)
    return Event(summary=Summary(value=[Summary.Value(tag=printable(tag), histo=proto)]))


def _plain(name: str) -> str:
    """In a GraphDef, a colon or a caret in a name has a meaning, and a slash opens a group."""
    return "/".join(filter(None, re.sub(r"[^\w./-]", "_", name).split("/"))) or "_"


def _graph(program: Program) -> Any:
    """Nodes are grouped by their modules, and say how the plan quantizes what they make."""
    graph, names, sources = GraphDef(), Names(), dict[str, str]()

    def add(wanted: str, name: str, op: str, outputs: Sequence[Any]) -> Any:
        made = graph.node.add(name=names.fresh(_plain(wanted)), op=printable(op))
        made.attr["onnx_name"].s = printable(name).encode()
        for index, tensor in enumerate(outputs):
            sources[tensor.name] = f"{made.name}:{index}" if index else made.name
            shape = made.attr["_output_shapes"].list.shape.add(unknown_rank=tensor.shape is None)
            for length in () if tensor.shape is None else tensor.shape:
                shape.dim.add(size=length if isinstance(length, int) else -1)
            if (slot := program.plan.slots.get(tensor.name)) is not None:
                made.attr["format"].s = str(slot.format).encode()
                if slot.quantizer is not None and slot.quantizer.scale.size == 1:
                    made.attr["scale"].f = slot.quantizer.scale.item()
        return made

    nodes = list(program.nodes())
    wanted = [f"{node.scope.replace('.', '/')}/{node.op}" if node.scope else node.name for node in nodes]
    added = [add(name, node.name, kind(node), node.outputs) for name, node in zip(wanted, nodes, strict=True)]
    for node, made in zip(nodes, added, strict=True):
        for tensor in [*node.inputs, *(output for inner in subgraphs(node) for output in inner.outputs)]:
            if tensor.name and producer(tensor) is None and tensor.name not in sources:
                constant = is_constant(tensor)
                name = f"{made.name}_{tensor.name.replace('/', '_')}" if constant else tensor.name
                add(name, tensor.name, "Const" if constant else "Placeholder", [tensor])
            made.input.extend([sources[tensor.name]] if tensor.name else [])
    return graph

"""Changing a tensor of a float model, and running again only what follows it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from qcompiler.data import Dataset
from qcompiler.ir.model import Array, Model, graphs
from qcompiler.runtime.session import Session

Values = dict[str, Any]
# For each tensor that changes, its new values: given, for a constant, or as a function of the old ones.
Change = Mapping[str, Array | Callable[[Array], Array]]

_KEPT_BYTES = 384 << 20  # of float tensors at one time


class Reruns:
    """Each of the `experiments` lists changes to the same tensors. Their effect is read at the tensors `points`."""

    def __init__(self, model: Model, points: Sequence[str], experiments: Sequence[Collection[str]]) -> None:
        self.model, self.points, self.nodes = model, points, list(model.proto.graph.node)
        self.constants = {tensor.name: tensor for tensor in model.proto.graph.initializer}
        self.makers = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        known = {*self.makers, *self.constants, *(info.name for info in model.inputs)}
        self.reads = [[name for name in _reads(node) if name in known] for node in self.nodes]
        self.tails = [self._following(roots) for roots in experiments]
        entries = (name for tail in self.tails for name in self._entries(tail))
        roots = (name for roots in experiments for name in roots if name not in self.constants)
        self.watched = [name for name in dict.fromkeys([*points, *roots, *entries]) if name in self.makers]

    def _following(self, roots: Collection[str]) -> list[int]:
        changed, found = set(roots), []
        for index, node in enumerate(self.nodes):
            if not changed.isdisjoint(self.reads[index]):
                found.append(index)
                changed.update(node.output)
        return found

    def _entries(self, tail: Collection[int]) -> list[str]:
        """The variables that these nodes read and do not make."""
        inside = set(tail)
        read = dict.fromkeys(name for index in tail for name in self.reads[index] if name not in self.constants)
        return [name for name in read if self.makers.get(name) not in inside]

    def float_runs(self, data: Dataset, batch_size: int) -> Iterator[list[Values]]:
        """The float values, for as many batches at a time as memory allows."""
        whole = self.model.copy()
        del whole.proto.graph.output[:]
        whole.proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.watched)
        session, kept = Session(whole), list[Values]()
        for batch in data.batches(batch_size):
            kept.append({**batch.feeds, **dict(zip(session.outputs, session.run(batch.feeds), strict=True))})
            if len(kept) * sum(getattr(each, "nbytes", 0) for each in kept[0].values()) > _KEPT_BYTES:
                yield kept
                kept = []
        if kept:
            yield kept

    def rerun(
        self, experiment: int, changes: Iterable[Change], batches: list[Values]
    ) -> Iterator[Iterator[tuple[Values, Values]]]:
        """For each change and batch, the float values and the points that have moved."""
        session = None
        for change in changes:
            if session is None and self.tails[experiment]:
                session = self._session(self.tails[experiment], change, batches[0])
            yield ((values, self._moved(session, change, values)) for values in batches)

    def _moved(self, session: Session | None, change: Change, values: Values) -> Values:
        new = {name: how(values[name]) if callable(how) else how for name, how in change.items()}
        results = {} if session is None else dict(zip(session.outputs, session.run(values | new), strict=True))
        return {name: each for name, each in (new | results).items() if name in self.points}

    def _session(self, tail: list[int], change: Change, values: Values) -> Session | None:
        """Only arrays can be fed, so a sequence or a map is made again."""
        while odd := [name for name in self._entries(tail) if not isinstance(values.get(name), np.ndarray)]:
            tail = sorted({*tail, *(self.makers[name] for name in odd)})
        part = Model(
            onnx.ModelProto(ir_version=self.model.proto.ir_version, opset_import=self.model.proto.opset_import)
        )
        graph = part.proto.graph
        graph.name = "tail"
        graph.node.extend(self.nodes[index] for index in tail)
        types = {name: values[name].dtype for name in self._entries(tail)}
        for name in dict.fromkeys(name for index in tail for name in self.reads[index] if name in self.constants):
            if name in change:
                types[name] = np.dtype(np.float32)
            else:
                graph.initializer.append(self.constants[name])
        part.weights.update(
            {t.name: self.model.weights[t.name] for t in graph.initializer if t.name in self.model.weights}
        )
        for name, dtype in types.items():
            code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, code, None))
        made = {name for node in graph.node for name in node.output}
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.points if name in made)
        return Session(part) if graph.output else None


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in (attribute for attribute in node.attribute if attribute.HasField("g")):
        yield from (name for graph in graphs(attribute.g) for inner in graph.node for name in inner.input)

"""Computing at compile time what depends on no input."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

import numpy as np
from onnx import AttributeProto, NodeProto, ValueInfoProto, helper

from qcompiler.errors import ModelError
from qcompiler.ir import ops
from qcompiler.ir.exact import upstream
from qcompiler.ir.model import Array, Model
from qcompiler.ir.program import Node, Program, is_constant, kind, producer, subgraphs
from qcompiler.job.context import Context, Pass
from qcompiler.runtime.session import Session

_FREE_GROWTH = 1 << 16  # elements; a larger result must be no larger than what it is made from
_MOST_BYTES = 64 << 20  # of constants in one session

Feeds = dict[str, Array]


@dataclass(frozen=True)
class FoldConstants(Pass):
    """Replace each node whose inputs are constants, and each Shape of known sizes, with its result."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        quantized = [node.inputs[0] for node in program.nodes("DequantizeLinear")]
        packed = upstream(quantized, lambda node: kind(node) in ("Cast", "Gather"))
        pending = [node for node in program.nodes() if not (node.domain or node.name in packed or subgraphs(node))]
        pending = [node for node in pending if node.op not in (*ops.RANDOM, *ops.QUANTIZERS)]
        while pending:  # all that can be computed by now shares one session
            ready, waiting = [], []
            for node in pending:
                if kind(node) == "Identity" and is_constant(node.inputs[0]):
                    program.redirect(node.outputs[0], node.inputs[0])
                elif kind(node) == "Identity":
                    waiting.append(node)
                elif (sizes := _known_sizes(node)) is not None and kind(node) == "Shape":
                    if (sizes >= 0).all():
                        _replace(program, node, [sizes], context)
                elif (feeds := _feeds(node, {} if sizes is None else {node.inputs[0].name: sizes})) is not None:
                    ready.append((node, feeds))
                else:
                    waiting.append(node)
            for (node, feeds), results in zip(ready, _evaluated(ready, program.opset), strict=True):
                is_free = results and producer(node.inputs[0], "Shape") and (results[0] < 0).any()
                if results and not is_free and all(each.size <= _budget(feeds) for each in results):
                    _replace(program, node, results, context)
            pending = waiting if ready else []


def _replace(program: Program, node: Node, results: list[Array], context: Context) -> None:
    outputs = [tensor for tensor in node.outputs if tensor.name]
    context.log.changed(node.name, "folded into a constant")
    program.remove(node)
    for tensor, values in zip(outputs, results, strict=True):
        if program.is_output(tensor):
            program.redirect(tensor, constant := program.constant(tensor.name, values))
            program.add("Identity", [constant], tensor, node)
        else:
            tensor.to_constant(values)


def _known_sizes(node: Node) -> Array | None:
    """The result of a Shape, or of the one that a Gather or Slice reads, with −1 for each free size."""
    shape = producer(node.inputs[0], "Shape") if kind(node) in ("Gather", "Slice") else node
    if shape is None or kind(shape) != "Shape" or shape.inputs[0].shape is None:
        return None
    dims = list(shape.inputs[0].shape)[shape.attrs.get("start", 0) : shape.attrs.get("end")]
    sizes = np.array([size if isinstance(size, int) else -1 for size in dims], np.int64)
    return sizes if (sizes >= 0).any() or is_constant(shape.inputs[0]) else None


def _budget(feeds: Feeds) -> int:
    return max(_FREE_GROWTH, sum(array.size for array in feeds.values()))


def _feeds(node: Node, known: Feeds) -> Feeds | None:
    """None unless the node can be computed now, and is worth it."""
    inputs = [tensor for tensor in node.inputs if tensor.name]
    if not inputs or not all(is_constant(tensor) or tensor.name in known for tensor in inputs):
        return None
    feeds = {t.name: np.asarray(t.values, order="C") for t in inputs if is_constant(t)} | known
    if (kind(node) == "Dropout" and len(inputs) > 2) or any(array.dtype.kind not in "fiub" for array in feeds.values()):
        return None
    sizes = [np.prod(t.shape) for t in node.outputs if t.shape and all(isinstance(n, int) for n in t.shape)]
    return None if max(sizes, default=0) > _budget(feeds) else feeds


def _evaluated(ready: list[tuple[Node, Feeds]], opset: int) -> list[list[Array]]:
    """Each node's results; none for one that the runtime has no kernel for, which can stay."""
    feeds = {name: array for _, own in ready for name, array in own.items()}
    if len(ready) == 1 or 0 < sum(array.nbytes for array in feeds.values()) < _MOST_BYTES:
        protos = [_proto(node) for node, _ in ready]
        typed = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None) for n, a in feeds.items()
        ]
        names = [name for proto in protos for name in proto.output if name]
        graph = helper.make_graph(protos, "fold", typed, [ValueInfoProto(name=name) for name in names])
        with contextlib.suppress(ModelError):
            model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
            found = dict(zip(names, Session(Model(model), "unoptimized").run(feeds), strict=True))
            results = ([found[name] for name in proto.output if name] for proto in protos)
            return [own if all(isinstance(each, np.ndarray) for each in own) else [] for own in results]
    if len(ready) < 2:
        return [[] for _ in ready]
    return _evaluated(ready[: len(ready) // 2], opset) + _evaluated(ready[len(ready) // 2 :], opset)


def _proto(node: Node) -> NodeProto:
    proto = helper.make_node(node.op, [t.name for t in node.inputs], [t.name for t in node.outputs])
    for key, given in node.attrs.items():
        proto.attribute.append(given if isinstance(given, AttributeProto) else helper.make_attribute(key, given))
    return proto

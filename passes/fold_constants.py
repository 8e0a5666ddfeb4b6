"""Computing at compile time what depends on no input."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from onnx import AttributeProto, ValueInfoProto, helper

from qcompiler.errors import ModelError
from qcompiler.ir import ops
from qcompiler.ir.exact import upstream
from qcompiler.ir.model import Array, Model
from qcompiler.ir.program import Node, Program, is_constant, kind, producer, subgraphs
from qcompiler.job.context import Context, Pass
from qcompiler.runtime.session import Session

_FREE_GROWTH = 1 << 16  # elements; a larger result must be no larger than what it is made from


@dataclass(frozen=True)
class FoldConstants(Pass):
    """Replace each node whose inputs are constants, and each Shape of known sizes, with its result."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        quantized = [node.inputs[0] for node in program.nodes("DequantizeLinear")]
        packed = upstream(quantized, lambda node: kind(node) in ("Cast", "Gather"))
        for node in program.nodes():
            if node.domain or node.name in packed or node.op in (*ops.RANDOM, *ops.QUANTIZERS) or subgraphs(node):
                continue
            if kind(node) == "Identity":
                if is_constant(node.inputs[0]):
                    program.redirect(node.outputs[0], node.inputs[0])
                continue
            results = _known_sizes(node, program.opset) or _evaluate(node, program.opset)
            if results is None:
                continue
            outputs = [tensor for tensor in node.outputs if tensor.name]
            context.log.changed(node.name, "folded into a constant")
            program.remove(node)
            for tensor, values in zip(outputs, results, strict=True):
                if program.is_output(tensor):
                    program.redirect(tensor, constant := program.constant(tensor.name, values))
                    program.add("Identity", [constant], tensor, node)
                else:
                    tensor.to_constant(values)


def _known_sizes(node: Node, opset: int) -> list[Array] | None:
    """The result of a Shape, or of a Gather or Slice of one, that holds no free size."""
    shape = producer(node.inputs[0], "Shape") if kind(node) in ("Gather", "Slice") else node
    if shape is None or kind(shape) != "Shape" or shape.inputs[0].shape is None:
        return None
    dims = list(shape.inputs[0].shape)[shape.attrs.get("start", 0) : shape.attrs.get("end")]
    sizes = np.array([size if isinstance(size, int) else -1 for size in dims], np.int64)
    if not (sizes >= 0).any():
        return None
    results = [sizes] if shape is node else _evaluate(node, opset, {shape.outputs[0].name: sizes})
    return results if results and (results[0] >= 0).all() else None


def _evaluate(node: Node, opset: int, known: dict[str, Array] | None = None) -> list[Array] | None:
    known, inputs = known or {}, [tensor for tensor in node.inputs if tensor.name]
    if not all(is_constant(tensor) or tensor.name in known for tensor in inputs):
        return None
    if not inputs or (kind(node) == "Dropout" and len(inputs) > 2):
        return None
    feeds = {t.name: np.asarray(t.values, order="C") for t in inputs if is_constant(t)} | known
    if any(array.dtype.kind not in "fiub" for array in feeds.values()):
        return None
    budget = max(_FREE_GROWTH, sum(array.size for array in feeds.values()))
    if any(t.shape and all(isinstance(n, int) for n in t.shape) and np.prod(t.shape) > budget for t in node.outputs):
        return None
    proto = helper.make_node(node.op, [t.name for t in node.inputs], [t.name for t in node.outputs])
    for key, attribute in node.attrs.items():
        proto.attribute.append(
            attribute if isinstance(attribute, AttributeProto) else helper.make_attribute(key, attribute)
        )
    typed = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), None) for n, a in feeds.items()]
    graph = helper.make_graph([proto], "fold", typed, [ValueInfoProto(name=name) for name in proto.output if name])
    try:
        model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", opset)])
        results = Session(Model(model), "unoptimized").run(feeds)
    except ModelError:  # no kernel for these types; the node can stay
        return None
    return results if all(isinstance(each, np.ndarray) and each.size <= budget for each in results) else None

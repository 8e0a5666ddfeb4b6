"""Removing the Transposes that a channels-last export puts around each convolution."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.composites import reduced_axes
from qcompiler.ir.program import Node, Program, Tensor, given, is_constant, kind, producer, rank, rewrite, value
from qcompiler.job.context import Context, Pass

_CHANNELS_FIRST = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "BatchNormalization", "InstanceNormalization")


@dataclass(frozen=True)
class SinkTransposes(Pass):
    """Move each Transpose that follows a convolution past the ops that work in any layout; merge those that meet."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        spatial: set[str] = set()  # tensors in a convolution's layout
        for node in program.nodes():
            if kind(node) == "Transpose" and (first := producer(node.inputs[0], "Transpose")) is not None:
                if (inner := _permutation(first)) and (outer := _permutation(node)):
                    rewrite(node, "Transpose", [first.inputs[0]], perm=[inner[axis] for axis in outer])
                    context.log.changed(node.name, "merged with the Transpose before it")
                    if node.attrs["perm"] == sorted(node.attrs["perm"]):
                        program.bypass(node)
                continue
            if _sink(program, node, spatial):
                context.log.changed(node.name, "moved in front of its Transpose")
            any_layout = ops.op(node).elementwise or kind(node) in ("Pad", "Concat")
            if kind(node) in _CHANNELS_FIRST or (any_layout and any(t.name in spatial for t in node.inputs)):
                spatial.add(node.outputs[0].name)


def _permutation(transpose: Node) -> list[int] | None:
    dims = rank(transpose.inputs[0])
    return list(transpose.attrs.get("perm") or (range(dims - 1, -1, -1) if dims else ())) or None


def _sink(program: Program, node: Node, spatial: set[str]) -> bool:
    if not (ops.op(node).elementwise or kind(node) in ("Pad", "Concat", "ReduceMean")):
        return False
    operands = list(node.inputs) if ops.op(node).elementwise else ops.data_inputs(node)
    transposes: list[Node] = [producer(t, "Transpose") for t in operands if t.name and not is_constant(t)]
    if not transposes or any(each is None for each in transposes):
        return False
    order = _permutation(transposes[0])
    if order is None or any(_permutation(each) != order for each in transposes):
        return False
    if not any(each.inputs[0].name in spatial for each in transposes):
        return False
    if any(is_constant(t) and t.values.ndim > len(order) for t in operands) or not _move_axes(program, node, order):
        return False
    for index, tensor in enumerate(operands):
        if is_constant(tensor) and (tensor.values.size > 1 or kind(node) == "Concat"):
            full = tensor.values.reshape((1,) * (len(order) - tensor.values.ndim) + tensor.values.shape)
            program.set_input(node, index, np.ascontiguousarray(full.transpose(np.argsort(order))))
        elif tensor.name and not is_constant(tensor):
            node.inputs[index] = tensor.inputs[0].inputs[0]
    if kind(node) != "ReduceMean" or node.attrs.get("keepdims", 1):
        _transpose_output(program, node, order)
    return True


def _transpose_output(program: Program, node: Node, order: list[int]) -> Tensor:
    inner, output = program.detach_output(node, f"{node.outputs[0].name}_channels_first")
    inner.shape = None
    return program.add("Transpose", [inner], output, node, perm=order)


def _move_axes(program: Program, node: Node, order: list[int]) -> bool:
    """Restate the node's axes for the layout before the Transpose, if that can be done."""
    if kind(node) == "Concat":
        node.attrs["axis"] = order[node.attrs["axis"]]
    elif kind(node) == "Pad":
        if (pads := value(node, 1)) is None or given(node, 3) is not None:
            return False
        program.set_input(node, 1, pads.reshape(2, -1)[:, np.argsort(order)].ravel())
    elif kind(node) == "ReduceMean":
        axes = sorted(order[axis] for axis in reduced_axes(node) or ())
        kept = [axis for axis in order if axis not in axes]
        if not axes or (kept != sorted(kept) and not node.attrs.get("keepdims", 1)):
            return False
        if "axes" in node.attrs:
            node.attrs["axes"] = axes
        else:
            program.set_input(node, 1, np.array(axes, np.int64))
    return True

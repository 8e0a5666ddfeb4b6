"""Removing nodes that change nothing, and naming plainly those that do something simple."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from onnx import helper

from qcompiler.ir.composites import reduced_axes
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, given, is_float, kind, producer, rank, rewrite, scalar, value
from qcompiler.ir.serialize import element_type
from qcompiler.job.context import Context, Pass


def _neutral(number: float) -> Callable[[Node], bool]:
    return lambda node: scalar(node, 1) == number and node.inputs[1].values.ndim <= (rank(node.inputs[0]) or 0)


def _same_shape(node: Node) -> bool:
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if before is None or after is None or list(before) != list(after):
        return False
    free = [size for size in before if not isinstance(size, int)]
    return None not in free and len(set(free)) == len(free)  # some exporters give every free axis one name


def _keeps_size(resize: Node, scales: Array) -> bool:
    plain = resize.attrs.get("coordinate_transformation_mode") == "asymmetric"
    return bool(plain and scales.size and (scales == 1).all())


_CHANGES_NOTHING: dict[str, Callable[[Node], bool]] = {
    "Identity": lambda node: True,
    "Dropout": lambda node: given(node, 2) is None or scalar(node, 2) == 0,
    "Cast": lambda node: node.inputs[0].dtype is not None and node.inputs[0].dtype == element_type(node.attrs["to"]),
    "Transpose": lambda node: "perm" in node.attrs and node.attrs["perm"] == sorted(node.attrs["perm"]),
    "Pad": lambda node: (pads := value(node, 1)) is not None and not pads.any(),
    "Resize": lambda node: (scales := value(node, 2)) is not None and _keeps_size(node, scales),
    "Concat": lambda node: len(node.inputs) == 1,
    **dict.fromkeys(("Reshape", "Flatten"), _same_shape),
    **dict.fromkeys(("Add", "Sub"), _neutral(0)),
    **dict.fromkeys(("Mul", "Div"), _neutral(1)),
}


@dataclass(frozen=True)
class RemoveNoOps(Pass):
    """Bypass no-ops; write a mean over the image as GlobalAveragePool, and a Reshape that flattens as Flatten."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        for node in program.nodes(*_CHANGES_NOTHING):
            unused = not any(extra.outputs or program.is_output(extra) for extra in node.outputs[1:] if extra.name)
            if unused and _CHANGES_NOTHING[kind(node)](node) and program.bypass(node):
                context.log.changed(node.name, "removed, as it changes nothing")
        for node in program.nodes(*_RENAMES):
            if _RENAMES[kind(node)](program, node):
                context.log.changed(node.name, f"written as {node.op}")


def _as_pool(program: Program, node: Node) -> bool:
    x = node.inputs[0]
    if not is_float(x) or rank(x) not in (4, 5) or reduced_axes(node) != list(range(2 - len(x.shape), 0)):
        return False
    keeps_rank = node.attrs.get("keepdims", 1)
    rewrite(node, "GlobalAveragePool", [x])
    if not keeps_rank:
        pooled, output = program.detach_output(node, f"{node.outputs[0].name}_pooled")
        pooled.shape = None
        program.add("Flatten", [pooled], output, node, axis=1)
    return True


def _as_flatten(program: Program, node: Node) -> bool:
    before, after = node.inputs[0].shape, node.outputs[0].shape
    if not is_float(node.inputs[0]) or before is None or after is None or len(before) < 3 or len(after) != 2:
        return False
    if not all(isinstance(size, int) and size for size in before[1:]) or math.prod(before[1:]) != after[1]:
        return False
    rewrite(node, "Flatten", [node.inputs[0]], axis=1)
    return True


def _as_add(program: Program, node: Node) -> bool:
    if len(node.inputs) == 2 and is_float(node.inputs[0]):
        node.op = "Add"
    return bool(node.op == "Add")


def _as_cast(program: Program, node: Node) -> bool:
    if (dtype := node.inputs[1].dtype) is not None:
        rewrite(node, "Cast", node.inputs[:1], **node.attrs, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    return dtype is not None


def _as_item(program: Program, node: Node) -> bool:
    items, index = producer(node.inputs[0], "SequenceConstruct"), scalar(node, 1)
    if items is None or index is None or not -len(items.inputs) <= index < len(items.inputs):
        return False
    rewrite(node, "Identity", [items.inputs[int(index)]])
    return True


_RENAMES = {
    "ReduceMean": _as_pool,
    "Reshape": _as_flatten,
    "Squeeze": _as_flatten,
    "Sum": _as_add,
    "CastLike": _as_cast,
    "SequenceAt": _as_item,
}

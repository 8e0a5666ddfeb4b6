"""The conditions that a descriptor's sets can put on a node."""

from __future__ import annotations

from collections.abc import Callable

from qcompiler.ir import ops
from qcompiler.ir.layers import weight_indices
from qcompiler.ir.program import Node, is_constant, kind, producer, rank, scalar, value


def _depthwise(node: Node) -> bool:
    """A Conv with one filter for each input channel."""
    weight = value(node, 1) if kind(node) == "Conv" else None
    return weight is not None and weight.shape[1] == 1 and weight.shape[0] == node.attrs.get("group", 1) > 1


def _keeps_zero(node: Node) -> bool:
    """A grid always holds zero, so only such a Clip can be replaced by one."""
    low, high = ops.bounds(node)
    return (kind(node) != "Clip" or ops.has_constant_bounds(node)) and low <= 0 < high


def _shift(node: Node) -> bool:
    """An Add of one positive number to an activation that dips under zero."""
    return kind(node) == "Add" and producer(node.inputs[0], *ops.DIPPING) is not None and (scalar(node, 1) or 0) > 0


def _shifted_padding(node: Node) -> bool:
    """A Pad with the value that such a shift turned zero into."""
    add = producer(node.inputs[0]) if kind(node) == "Pad" else None
    return add is not None and _shift(add) and scalar(node, 2) == scalar(add, 1)


def _input_gain(node: Node) -> bool:
    """A Mul that stretches a model's input over a power-of-two grid, and so by less than 2."""
    return kind(node) == "Mul" and producer(node.inputs[0]) is None and 1 < (scalar(node, 1) or 0) < 2


def _whole_input(node: Node) -> bool:
    """A pool whose one window is all of its input."""
    shape, attrs = node.inputs[0].shape, node.attrs
    padded = any(attrs.get("pads", ())) or attrs.get("auto_pad", "").startswith("SAME")
    return shape is not None and not padded and list(shape[2:]) == attrs.get("kernel_shape")


def _normalized(node: Node, steps: int = 3) -> bool:
    """A node whose result a LayerNorm reads, perhaps after its bias and a residual sum, as in a transformer."""
    readers = node.outputs[0].outputs
    if any(kind(reader) in ("LayerNormalization", "RMSNormalization") for reader in readers):
        return True
    return steps > 0 and any(kind(each) in ("Add", "Reshape") and _normalized(each, steps - 1) for each in readers)


PREDICATES: dict[str, Callable[[Node], bool]] = {
    "depthwise": _depthwise,
    "weighted": lambda node: bool(weight_indices(node)),
    "constant_operand": lambda node: any(map(is_constant, ops.data_inputs(node))),
    "by_number": lambda node: scalar(node, 1) is not None,
    "relu6": lambda node: ops.bounds(node) == (0, 6),
    "keeps_zero": _keeps_zero,
    "zero_padding": lambda node: kind(node) == "Pad" and ops.pads_with_zero(node),
    "whole_input": _whole_input,
    "constant_padding": lambda node: kind(node) == "Pad" and node.attrs.get("mode", "constant") == "constant",
    "feature_map": lambda node: rank(node.inputs[0]) in (3, 4) and producer(node.inputs[0]) is not None,
    "normalized": _normalized,
    "input_gain": _input_gain,
    "shift": _shift,
    "shifted_padding": _shifted_padding,
    "nearest": lambda node: bool(node.attrs.get("mode", "nearest") == "nearest"),
}


def holds(predicate: str, node: Node) -> bool:
    return PREDICATES[predicate.removeprefix("not_")](node) != predicate.startswith("not_")

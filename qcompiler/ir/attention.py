"""Finding a decoder's attention with its cache, and its rotary positions, however an exporter spelled them out.

Exporters differ in how they move values, so the ops between two steps are judged by the shapes of one run.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from qcompiler.ir.exact import upstream
from qcompiler.ir.program import Node, Program, Tensor, kind, producer, scalar, value

Shapes = Mapping[str, tuple[int, ...]]

HEADS_FIRST = [0, 2, 1, 3]
_IN_ORDER = ("Reshape", "Unsqueeze", "Squeeze", "Identity", "Slice", "Expand")  # if they keep the number of values


@dataclass(frozen=True)
class Attention:
    """softmax(scale · query · keysᵀ + mask) · values, where the keys and values are each a cache and what is new."""

    query: Tensor  # (batch, heads, tokens, size)
    keys: Node  # the Concat
    values: Node
    mask: Tensor
    scale: float
    last: Node  # the Transpose that puts the tokens before the heads again


@dataclass(frozen=True)
class Rotary:
    """x · cos + (−second half, first half) · sin."""

    x: Tensor
    cos: Tensor
    sin: Tensor


def attention_at(program: Program, softmax: Node, shapes: Shapes) -> Attention | None:
    add, weights = producer(softmax.inputs[0], "Add"), softmax.outputs[0]
    if add is None or len(shapes[weights.name]) != 4 or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    if sorted(map(kind, weights.outputs)) == ["IsNaN", "Where"]:  # zeros for a row that is all masked
        weights = next(node for node in weights.outputs if kind(node) == "Where").outputs[0]
    mix = program.sole_reader(weights, "MatMul")
    last = mix and program.sole_reader(mix.outputs[0], "Transpose")
    if mix is None or last is None or last.attrs.get("perm") != HEADS_FIRST:
        return None
    for scores, mask in (add.inputs, add.inputs[::-1]):
        scores, scale = _unscaled(scores)
        if (product := producer(scores, "MatMul")) is None:
            continue
        (query, own), (turned, other) = map(_unscaled, product.inputs)
        keys, values, mask = _cache(turned, shapes, True), _cache(mix.inputs[1], shapes, False), _whole(mask, shapes)
        if keys is None or values is None or len(shapes[query.name]) != 4:
            return None
        fits = len(shapes[mask.name]) == 4 and shapes[mask.name][2:] == shapes[weights.name][2:]
        before = upstream([query, mask, *keys.inputs, *values.inputs], lambda _: True)
        if fits and scale * own * other > 0 and not {keys.name, values.name} & before.keys():
            return Attention(query, keys, values, mask, scale * own * other, last)
    return None


def _unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """What it is a constant multiple of, and the factor."""
    if (node := producer(tensor, "Mul", "Div")) is not None:
        for at in (1, 0) if kind(node) == "Mul" else (1,):
            if factor := scalar(node, at):
                source, earlier = _unscaled(node.inputs[1 - at])
                return source, earlier * (factor if kind(node) == "Mul" else 1 / factor)
    return tensor, 1.0


def _whole(mask: Tensor, shapes: Shapes) -> Tensor:
    """Models cut the mask to the length of the keys, which it has."""
    while (node := producer(mask, "Slice")) is not None and shapes[node.inputs[0].name] == shapes[mask.name]:
        mask = node.inputs[0]
    return mask


def _cache(tensor: Tensor, shapes: Shapes, is_turned: bool) -> Node | None:
    """The Concat of a cache and new rows, if `tensor` is that with each head repeated, and perhaps transposed."""
    while (node := producer(tensor)) is not None and kind(node) != "Concat":
        after, before = shapes[tensor.name], shapes[(tensor := node.inputs[0]).name]
        swap = [*range(len(after) - 2), len(after) - 1, len(after) - 2]
        repeats = kind(node) == "Expand" and len(after) == 5 and before == (*after[:2], 1, *after[3:])
        is_as_large = math.prod(before) == math.prod(after)
        if is_turned and kind(node) == "Transpose" and node.attrs.get("perm") == swap:
            is_turned = False
        elif kind(node) not in _IN_ORDER or before[-2:] != after[-2:] or not (repeats or is_as_large):
            return None
    if node is None or is_turned or len(node.inputs) != 2 or node.attrs["axis"] not in (2, -2):
        return None
    return node if len(shapes[tensor.name]) == 4 else None


def rotary_at(tensor: Tensor, shapes: Shapes) -> Rotary | None:
    add = producer(tensor, "Add")
    products = [] if add is None else [node for each in add.inputs if (node := producer(each, "Mul")) is not None]
    for plain, crossed in (products, products[::-1]) if len(products) == 2 else ():
        for swapped, sin in (crossed.inputs, crossed.inputs[::-1]):
            x = _swapped(swapped, shapes)
            if x is not None and (others := [each for each in plain.inputs if each is not x]) and len(others) == 1:
                return Rotary(x, others[0], sin)
    return None


def _swapped(tensor: Tensor, shapes: Shapes) -> Tensor | None:
    """The x whose (−second half, first half) it is."""
    concat = producer(tensor, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.attrs["axis"] not in (-1, 3):
        return None
    negated = producer(concat.inputs[0], "Neg")
    second, first = negated and producer(negated.inputs[0], "Slice"), producer(concat.inputs[1], "Slice")
    if first is None or second is None or first.inputs[0] is not second.inputs[0]:
        return None
    *lead, size = shapes[first.inputs[0].name]
    are_halves = all(shapes[node.outputs[0].name] == (*lead, size / 2) for node in (first, second))
    steps = (value(node, 4) for node in (first, second))
    is_plain = all(step is None or (step == 1).all() for step in steps) and scalar(first, 1) == 0 != scalar(second, 1)
    return first.inputs[0] if are_halves and is_plain else None

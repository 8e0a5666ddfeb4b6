"""Ops that exporters spell out: recognising them, and spelling them out again for an opset that lacks them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.program import (
    Node,
    Program,
    Tensor,
    given,
    is_constant,
    is_float,
    kind,
    producer,
    rank,
    rewrite,
    value,
)

# A pattern is a name (any tensor, the same at each mention), a number (a constant), or (op, *operands).
Pattern = str | float | tuple[Any, ...]
Found = dict[str, Any]

_ROOT_2 = math.sqrt(2)
_RELU6 = ("Clip", ("Add", "x", 3.0), 0.0, 6.0)
_CUBES = [("Pow", "x", 3.0), ("Mul", "x", ("Mul", "x", "x"))]
_ERFS = [("Erf", ("Div", "x", _ROOT_2)), ("Erf", ("Mul", "x", 1 / _ROOT_2))]
_TANHS = [("Tanh", ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi))) for cube in _CUBES]


def _products(a: Pattern, b: Pattern, c: Pattern) -> list[Pattern]:
    return [("Mul", ("Mul", a, b), c), ("Mul", ("Mul", a, c), b), ("Mul", ("Mul", b, c), a)]


_ACTIVATIONS: list[tuple[str, dict[str, Any], list[Pattern]]] = [
    ("Swish", {}, [("Mul", "x", ("Sigmoid", "x"))]),
    (
        "HardSwish",
        {},
        [
            ("Mul", "x", ("HardSigmoid", "x")),
            ("Div", ("Mul", "x", _RELU6), 6.0),
            ("Mul", "x", ("Div", _RELU6, 6.0)),
            *_products("x", _RELU6, 1 / 6),
        ],
    ),
    ("Gelu", {}, [p for erf in _ERFS for p in _products("x", ("Add", erf, 1.0), 0.5)]),
    ("Gelu", {"approximate": "tanh"}, [p for tanh in _TANHS for p in _products("x", ("Add", tanh, 1.0), 0.5)]),
]
_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_NORMALIZED = [
    ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", square), "epsilon")))
    for square in (("Pow", _CENTRED, 2.0), ("Mul", _CENTRED, _CENTRED))
]
_LAYER_NORMS: list[Pattern] = [("Add", ("Mul", normalized, "gain"), "offset") for normalized in _NORMALIZED]
_ROOTS = [("Sqrt", ("Add", ("ReduceMean", square), "epsilon")) for square in (("Pow", "x", 2.0), ("Mul", "x", "x"))]
_DIVIDED = [
    (("Div", "x", root), ("Mul", "x", ("Div", 1.0, root)), ("Mul", "x", ("Reciprocal", root))) for root in _ROOTS
]
_RMS_NORMS: list[Pattern] = [("Mul", each, "gain") for forms in _DIVIDED for each in forms]

SINCE = {"HardSwish": 14, "LayerNormalization": 17, "Gelu": 20, "Swish": math.inf}  # few runtimes have ONNX's Swish


def recognise(program: Program, wanted: Collection[str] = tuple(SINCE)) -> list[Node]:
    """Replace each spelled-out op of the `wanted` kinds with one node. Returns those nodes.

    RMSNormalization is never spelled out again, so it is for a program at opset 23 or later.
    """
    made = []
    for node in reversed(list(program.nodes("Mul", "Div", "Add"))):
        if node.outputs and is_float(node.outputs[0]) and _recognise(program, node, wanted):
            made.append(node)
    program.tidy()
    return made


def _recognise(program: Program, node: Node, wanted: Collection[str]) -> bool:
    for name, attributes, patterns in _ACTIVATIONS:
        if name in wanted and (found := next(_matches(program, node, patterns), None)):
            return _replace(program, node, found, name, [found["x"]], attributes)
    for name, patterns in (("LayerNormalization", _LAYER_NORMS), ("RMSNormalization", _RMS_NORMS)):
        for found in _matches(program, node, patterns if name in wanted else []):
            x, epsilon, vectors = (
                found["x"],
                found["epsilon"],
                [found[key] for key in ("gain", "offset") if key in found],
            )
            if all(map(is_constant, (*vectors, epsilon))) and epsilon.values.size == 1:
                width = x.shape[-1] if x.shape else None
                if all(tuple(each.shape) == (width,) for each in vectors):
                    attributes = {"axis": -1, "epsilon": float(epsilon.values.item())}
                    return _replace(program, node, found, name, [x, *vectors], attributes)
    return False


def _replace(program: Program, node: Node, found: Found, op: str, inputs: list[Tensor], attrs: dict[str, Any]) -> bool:
    rewrite(node, op, inputs, **attrs)
    for inner in found["nodes"]:
        if inner is not node:
            program.remove(inner)
    return True


def _matches(program: Program, root: Node, patterns: list[Pattern]) -> Iterator[Found]:
    """The matches that end at `root` and whose inner tensors nothing else sees."""
    for pattern in patterns:
        for found in _match(pattern, root.outputs[0], {"nodes": ()}):
            members = {id(node) for node in found["nodes"]}
            inner = [node.outputs[0] for node in found["nodes"] if node is not root]
            if any(node.owner is not root.owner for node in found["nodes"]):
                continue
            if all(not program.is_output(t) and all(id(reader) in members for reader in t.outputs) for t in inner):
                yield found


def _match(pattern: Pattern, tensor: Tensor, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, tensor) is tensor:
            yield {**found, pattern: tensor}
    elif not isinstance(pattern, tuple):
        single = is_constant(tensor) and tensor.values.size == 1 and tensor.values.ndim <= 1
        if single and math.isclose(float(tensor.values.item()), pattern, rel_tol=1e-5):
            yield found
    elif (node := producer(tensor, pattern[0])) is not None and _CONDITIONS.get(pattern[0], bool)(node):
        operands = list(node.inputs)[: len(pattern) - 1]
        if len(operands) == len(pattern) - 1:
            for order in itertools.permutations(operands) if pattern[0] in ("Add", "Mul") else [tuple(operands)]:
                yield from _match_all(pattern[1:], order, {**found, "nodes": (*found["nodes"], node)})


def _match_all(patterns: tuple[Pattern, ...], tensors: tuple[Tensor, ...], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for partial in _match(patterns[0], tensors[0], found):
        yield from _match_all(patterns[1:], tensors[1:], partial)


def reduced_axes(node: Node) -> list[int] | None:
    """The axes of a Reduce op, in order and counted from the end, if they are known."""
    axes, dims = node.attrs.get("axes", value(node, 1)), rank(node.inputs[0])
    if not isinstance(axes, list | np.ndarray) or (dims is None and any(axis >= 0 for axis in axes)):
        return None
    return sorted(int(axis) if axis < 0 else int(axis) - (dims or 0) for axis in axes)


_CONDITIONS: dict[str, Callable[[Node], bool]] = {
    "HardSigmoid": lambda node: np.allclose([node.attrs.get("alpha", 0.2), node.attrs.get("beta", 0.5)], [1 / 6, 0.5]),
    "ReduceMean": lambda node: reduced_axes(node) == [-1] and bool(node.attrs.get("keepdims", 1)),
    "Clip": ops.has_constant_bounds,
}


def unwritable(program: Program) -> list[Node]:
    """The nodes whose op the program's opset lacks."""
    nodes = program.nodes(*(name for name, since in SINCE.items() if program.opset < since))
    # ONNX Runtime has a LayerNormalization of its own at every opset, and other forms of that stay as they came.
    return [node for node in nodes if node.attrs.get("axis", -1) == -1 and len(node.outputs) == 1 and _is_float32(node)]


def _is_float32(node: Node) -> bool:
    return node.inputs[0].dtype is None or is_float(node.inputs[0])


def lower(program: Program) -> dict[str, str]:
    """Spell those nodes out, in the forms that runtimes fuse. Returns the node that each new one is a part of."""
    parts = {}
    for node in unwritable(program):
        before = len(node.owner.nodes)
        _spell_out(program, node)
        parts.update({part.name: node.name for part in node.owner.nodes[before:]})
    program.tidy()
    return parts


def _spell_out(program: Program, node: Node) -> None:
    x, stem = node.inputs[0], node.outputs[0].name

    def step(op: str, *operands: Tensor | float, **attributes: Any) -> Tensor:
        inputs = [number(operand) if isinstance(operand, float) else operand for operand in operands]
        return program.add(op, inputs, f"{stem}_{op.lower()}", node, **attributes)

    def number(operand: float) -> Tensor:
        return program.constant(f"{stem}_constant", np.array(operand, np.float32))

    if kind(node) == "Swish":
        alpha = float(node.attrs.get("alpha", 1.0))
        rewrite(node, "Mul", [x, step("Sigmoid", x if alpha == 1 else step("Mul", x, alpha))])
    elif kind(node) == "HardSwish":
        rewrite(node, "Mul", [x, step("HardSigmoid", x, alpha=1 / 6, beta=0.5)])
    elif kind(node) == "Gelu" and node.attrs.get("approximate") == "tanh":
        inner = step("Add", x, step("Mul", step("Pow", x, 3.0), 0.044715))
        curve = step("Add", step("Tanh", step("Mul", inner, math.sqrt(2 / math.pi))), 1.0)
        rewrite(node, "Mul", [step("Mul", x, 0.5), curve])
    elif kind(node) == "Gelu":
        curve = step("Add", step("Erf", step("Div", x, _ROOT_2)), 1.0)
        rewrite(node, "Mul", [step("Mul", x, curve), number(0.5)])
    else:
        centred = step("Sub", x, step("ReduceMean", x, axes=[-1]))
        variance = step("ReduceMean", step("Pow", centred, 2.0), axes=[-1])
        normalized = step("Div", centred, step("Sqrt", step("Add", variance, float(node.attrs.get("epsilon", 1e-5)))))
        rewrite(node, "Add", [step("Mul", normalized, node.inputs[1]), given(node, 2) or number(0.0)])

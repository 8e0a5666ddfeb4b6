"""An Einsum with a constant operand is a layer like any other, once it is written as a MatMul."""

from __future__ import annotations

import math
import string
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from qcompiler.ir.expansion import Expansion
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, Tensor, is_constant, is_float, rank
from qcompiler.ir.serialize import infer_types
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class LowerEinsums(Pass):
    """Take each product with a weight out of its Einsum, as a MatMul between Transposes and Reshapes."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        while lowered := [node.name for node in program.nodes("Einsum") if _lower(program, node)]:
            for name in lowered:
                context.log.changed(name, "its product with a weight is now a MatMul")
            program.tidy()
            infer_types(program)


def _terms(node: Node) -> tuple[list[str], str] | None:
    """A letter for each axis of the operands and of the result. None where an ellipsis has no known length."""
    left, arrow, result = str(node.attrs["equation"]).replace(" ", "").partition("->")
    terms, letters = left.split(","), [each for each in left if each.isalpha()]
    if not arrow:
        result = "..." + "".join(sorted(each for each in letters if letters.count(each) == 1))
    spare, longest = "".join(each for each in string.ascii_letters if each not in letters), ""
    for index, (term, operand) in enumerate(zip(terms, node.inputs, strict=True)):
        if "..." in term:
            if (dims := rank(operand)) is None:
                return None
            axes = spare[: dims - len(term.replace("...", ""))][::-1]  # they broadcast, so they line up at the end
            terms[index], longest = term.replace("...", axes), max(longest, axes, key=len)
    return terms, result.replace("...", longest)


def _lower(program: Program, node: Node) -> bool:
    if (parsed := _terms(node)) is None:
        return False
    terms, result = parsed
    weights = [at for at, each in enumerate(node.inputs) if is_constant(each) and is_float(each) and each.values.size]
    signals = [at for at, each in enumerate(node.inputs) if not is_constant(each)]
    for w, x in ((w, x) for w in weights for x in signals):
        others = [at for at in range(len(terms)) if at not in (w, x)]
        needed = result + "".join(terms[at] for at in others)
        if _is_product(node.inputs[x], terms[x], node.inputs[w].values, terms[w], needed):
            add = Expansion(program, node)
            product, y, axes = _multiply(add, node.inputs[x], terms[x], node.inputs[w], terms[w], needed)
            if others:
                equation = f"{','.join([axes, *(terms[at] for at in others)])}->{result}"
                y = add("Einsum", y, *(node.inputs[at] for at in others), equation=equation)
            else:
                y = _arranged(add, y, axes, result)
            add.finish(product, y)
            return True
    return False


def _is_product(x: Tensor, x_axes: str, weight: Array, weight_axes: str, needed: str) -> bool:
    """Whether the two are summed over some axes, which neither broadcasts along."""
    sizes = dict(zip(x_axes, x.shape or (), strict=False))
    inner = set(x_axes) - set(needed)
    summed = [(sizes.get(axis), n) for axis, n in zip(weight_axes, weight.shape, strict=True) if axis in inner]
    agree = all(own == n if isinstance(own, int) else n > 1 for own, n in summed)
    return bool(summed) and agree and len(set(x_axes)) == len(x_axes)


def _multiply(
    add: Expansion, x: Tensor, x_axes: str, weight: Tensor, weight_axes: str, needed: str
) -> tuple[Tensor, Tensor, str]:
    """The MatMul's output; that with an axis for each letter that is needed; and those letters."""
    sizes = dict(zip(weight_axes, weight.shape, strict=True))
    if lone := [at for at, axis in enumerate(x_axes) if axis not in needed + weight_axes]:
        x, x_axes = add("ReduceSum", x, lone, keepdims=0), _among(x_axes, needed + weight_axes)
    rows = _among(x_axes, set(x_axes) - set(sizes))
    stacked = _among(_among(x_axes, sizes), needed)  # such as heads, which each have a matrix of their own
    summed = _among(x_axes, set(sizes) - set(needed))
    made = _among(dict.fromkeys(needed), set(sizes) - set(x_axes))
    lead = rows[:-1] + stacked + rows[-1:]
    spare_row = [1] * (not rows)

    x = _arranged(add, x, x_axes, lead + summed)
    depth = math.prod(sizes[axis] for axis in summed)
    if len(summed) > 1 or spare_row:
        x = add("Reshape", x, [0] * len(lead) + spare_row + [depth])
    matrix = np.einsum(f"{weight_axes}->{stacked}{summed}{made}", weight.values)
    matrix = np.ascontiguousarray(matrix).reshape(*(sizes[axis] for axis in stacked), depth, -1)
    y = product = add("MatMul", x, add.program.constant(weight.name, matrix))
    if len(made) != 1 or spare_row:
        y = add("Reshape", y, [0] * len(lead) + [sizes[axis] for axis in made])
    return product, y, lead + made


def _among(axes: Iterable[str], wanted: Iterable[str]) -> str:
    return "".join(filter(set(wanted).__contains__, axes))


def _arranged(add: Expansion, x: Tensor, axes: str, wanted: str) -> Tensor:
    return x if axes == wanted else add("Transpose", x, perm=[axes.index(axis) for axis in wanted])

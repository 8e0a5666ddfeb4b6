"""Matrix products."""

from __future__ import annotations

import math
import string

import numpy as np

from qcompiler.exporters.litert.builder import Builder, View
from qcompiler.exporters.litert.graph import FLOAT, Unwritable, constant
from qcompiler.exporters.litert.writers.table import Site, writes


def _swapped(view: View) -> View:
    return view.transposed([*range(view.rank - 2), view.rank - 1, view.rank - 2])


def product(b: Builder, left: View, right: View) -> View:
    """Of matrices, or stacks of them."""
    if left.is_constant and not right.is_constant and left.rank == 2:
        return _swapped(product(b, _swapped(right), _swapped(left)))
    if right.is_constant and right.rank == 2:
        x, weights = b.with_last(left, -1), b.arranged(right, (1, 0))
        inputs = [x.tensor, weights, constant("", np.zeros(right.shape[1], FLOAT))]
        shape = (*x.tensor.shape[:-1], right.shape[1])
        return View(b.op("FULLY_CONNECTED", inputs, shape, keepNumDims=x.rank > 2), x.order)
    batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    operands = [b.arranged(b.reshape(view, (1,) * (len(batch) + 2 - view.rank) + view.shape)) for view in (left, right)]
    if len(batch) > 2 and left.shape[:-2] == right.shape[:-2]:
        operands = [b.reshaped(tensor, (-1, *tensor.shape[-2:])) for tensor in operands]
    ends = left.shape[-2], right.shape[-1]
    result = b.op("BATCH_MATMUL", operands, (*np.broadcast_shapes(*(t.shape[:-2] for t in operands)), *ends))
    return View.plain(b.reshaped(result, (*batch, *ends)))


@writes("MatMul")
def matmul(b: Builder, site: Site) -> View:
    left, right = site[0], site[1]
    if not left.tensor.is_real:
        raise Unwritable("LiteRT multiplies no matrices of plain integers. Cast them to float")
    left = b.reshape(left, (1, *left.shape)) if left.rank == 1 else left
    right = b.reshape(right, (*right.shape, 1)) if right.rank == 1 else right
    return b.reshape(product(b, left, right), site.shape)


@writes("Gemm")
def gemm(b: Builder, site: Site) -> View:
    left, right = (
        _swapped(site[i]) if site.attribute(flag, 0) else site[i] for i, flag in enumerate(("transA", "transB"))
    )
    result, alpha, beta = product(b, left, right), site.attribute("alpha", 1.0), site.attribute("beta", 1.0)
    if alpha != 1:
        result = b.apply("MUL", result, alpha)
    if (bias := site.given(2)) is None or beta == 0:
        return result
    return b.apply("ADD", result, bias if beta == 1 else b.apply("MUL", bias, beta))


@writes("Einsum")
def einsum(b: Builder, site: Site) -> View:
    *terms, result = _terms(site)
    if len(terms) > 2 or any(len(set(term)) < len(term) for term in terms):
        raise Unwritable("it has more than two operands, or takes a diagonal. Export it as MatMuls")
    views = site.operands
    for index, term in enumerate(terms):
        others = result + "".join(terms[:index] + terms[index + 1 :])
        if summed := [axis for axis, letter in enumerate(term) if letter not in others]:
            views[index] = b.reduce("SUM", views[index], summed, keep=False)
            terms[index] = "".join(letter for letter in term if letter in others)
    view, letters = (views[0], terms[0]) if len(terms) == 1 else _contracted(b, views, terms, result)
    return view.transposed([letters.index(letter) for letter in result])


def _terms(site: Site) -> list[str]:
    """The letters of each operand and then of the result, with letters in place of an ellipsis."""
    given, arrow, result = site.attribute("equation").replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in given)
    if not arrow:
        result = "..." + "".join(sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1))
    ranks = [*(view.rank for view in site.operands), len(site.shape)]
    terms = zip([*given.split(","), result], ranks, strict=True)
    return [term.replace("...", spare[len(spare) - (rank - len(term) + 3) :]) for term, rank in terms]


def _contracted(b: Builder, views: list[View], terms: list[str], result: str) -> tuple[View, str]:
    shared = [letter for letter in terms[0] if letter in terms[1]]
    batch, inner = ([letter for letter in shared if (letter in result) == kept] for kept in (True, False))
    rows, columns = ([letter for letter in term if letter not in shared] for term in terms)
    matrices, sizes = [], dict[str, int]()
    for view, term, sides in zip(views, terms, ((rows, inner), (inner, columns)), strict=True):
        own = dict(zip(term, view.shape, strict=True))
        ordered = view.transposed([term.index(letter) for letter in (*batch, *sides[0], *sides[1])])
        shape = [*(own[letter] for letter in batch), *(math.prod(own[letter] for letter in side) for side in sides)]
        matrices.append(b.reshape(ordered, shape))
        sizes |= {letter: max(size, sizes.get(letter, 1)) for letter, size in own.items()}
    letters = "".join((*batch, *rows, *columns))
    return b.reshape(product(b, *matrices), [sizes[letter] for letter in letters]), letters

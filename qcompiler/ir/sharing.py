"""Weights that serve several layers, and weights that are the same numbers under two names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import TypeVar

import numpy as np

from qcompiler.ir.model import Array
from qcompiler.ir.program import Tensor

SMALL = 1024  # elements; a copy of so few costs no more than the nodes that would avoid it
_T = TypeVar("_T")


def is_shared(weight: Tensor) -> bool:
    """Whether a change to it for one reader's sake would leave the file with two copies, at a cost that counts."""
    return len(weight.outputs) > 1 and bool(weight.values.size > SMALL)


def fingerprint(array: Array) -> Hashable:
    """The same for equal arrays, and quick to take."""
    return array.shape, array.dtype, array.flat[:: array.size // 16 + 1].tobytes()


def equal_groups(items: Iterable[tuple[_T, Array]]) -> list[list[_T]]:
    """The items that have equal arrays, where two or more do and those are not small."""
    alike: dict[Hashable, list[tuple[Array, list[_T]]]] = defaultdict(list)
    for item, array in (pair for pair in items if pair[1].size > SMALL):
        known = alike[fingerprint(array)]
        group = next((members for first, members in known if np.array_equal(first, array)), None)
        if group is None:
            known.append((array, group := []))
        group.append(item)
    return [group for known in alike.values() for _, group in known if len(group) > 1]


def are_tied(a: Array, b: Array) -> bool:
    """Whether two matrices are equal, or each other's transpose."""
    return any(fingerprint(a) == fingerprint(each) and np.array_equal(a, each) for each in (b, b.T))

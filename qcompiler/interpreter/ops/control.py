"""Control flow, and the sequences (Python lists) and optionals (a value or None) that it carries."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from qcompiler.interpreter.ops.dtypes import ints
from qcompiler.interpreter.ops.registry import register_op

Subgraph = Callable[..., list[Any]]


@register_op("If")
def if_(condition: Tensor, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return tuple(then_branch() if condition.item() else else_branch())


@register_op("Loop")
def loop(
    trips: Tensor | None = None, condition: Tensor | None = None, *initial: Any, body: Subgraph, output_count: int
) -> tuple[Any, ...]:
    going, carried, rows = torch.tensor(True) if condition is None else condition, list(initial), []
    for trip in itertools.count() if trips is None else range(int(trips)):
        if not going.item():
            break
        going, *results = body(torch.tensor(trip), going, *carried)
        carried = results[: len(initial)]
        rows.append(results[len(initial) :])
    columns = [[row[index] for row in rows] for index in range(output_count - len(initial))]
    return *carried, *(torch.stack(column) if column else torch.empty(0) for column in columns)


@register_op("Scan")
def scan(
    *operands: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
    output_count: int,
) -> tuple[Tensor, ...]:
    states, rows, zeros = list(operands[:-num_scan_inputs]), [], itertools.repeat(0)
    inputs = zip(operands[len(states) :], scan_input_axes or zeros, scan_input_directions or zeros, strict=False)
    for slices in zip(*(x.unbind(axis)[:: -1 if back else 1] for x, axis, back in inputs), strict=True):
        results = body(*states, *slices)
        states = results[: len(states)]
        rows.append(results[len(states) :])
    columns = [[row[index] for row in rows] for index in range(output_count - len(states))]
    outputs = zip(columns, scan_output_axes or zeros, scan_output_directions or zeros, strict=False)
    return *states, *(torch.stack(c[:: -1 if back else 1], axis) if c else torch.empty(0) for c, axis, back in outputs)


@register_op("SequenceInsert")
def sequence_insert(sequence: list[Tensor], x: Tensor, position: Tensor | None = None) -> list[Tensor]:
    index = len(sequence) if position is None else int(position)
    return [*sequence[:index], x, *sequence[index:]]


@register_op("SequenceErase")
def sequence_erase(sequence: list[Tensor], position: Tensor | None = None) -> list[Tensor]:
    rest = list(sequence)
    del rest[-1 if position is None else int(position)]
    return rest


@register_op("SplitToSequence")
def split_to_sequence(x: Tensor, sizes: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if sizes is None:
        return list(torch.split(x, 1, axis) if keepdims else x.unbind(axis))
    return list(torch.split(x, ints(sizes) if sizes.ndim else int(sizes), axis))


_CONTAINERS: dict[str, Callable[..., Any]] = {
    "ConcatFromSequence": lambda parts, *, axis, new_axis=0: (torch.stack if new_axis else torch.cat)(parts, axis),
    "SequenceAt": lambda sequence, position: sequence[int(position)],
    "SequenceConstruct": lambda *parts: list(parts),
    "SequenceEmpty": lambda *, dtype=1: [],
    "SequenceLength": lambda sequence: torch.tensor(len(sequence)),
    "Optional": lambda value=None, *, type=None: value,
    "OptionalGetElement": lambda value: value,
    "OptionalHasElement": lambda value=None: torch.tensor(value is not None),
}
for _op_type, _function in _CONTAINERS.items():
    register_op(_op_type)(_function)

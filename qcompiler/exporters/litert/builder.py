"""What op writers build with. It keeps track of layouts, so that data is only moved where a kernel needs it moved."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qcompiler.exporters.litert.graph import FLOAT, Graph, Shape, Tensor, constant, indices
from qcompiler.ir.model import Array

_MOST_JOINED = 10  # the microcontroller kernel's limit


@dataclass(frozen=True)
class View:
    """An ONNX tensor, held as `tensor`, whose axis i is the ONNX tensor's axis `order[i]`."""

    tensor: Tensor
    order: Shape

    @classmethod
    def plain(cls, tensor: Tensor) -> View:
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def rank(self) -> int:
        return len(self.order)

    @property
    def shape(self) -> Shape:
        return tuple(self.tensor.shape[self.place(axis)] for axis in range(self.rank))

    @property
    def is_constant(self) -> bool:
        return self.tensor.data is not None

    def place(self, axis: int) -> int:
        return self.order.index(axis % self.rank)

    def held(self, by_axis: Sequence[Any]) -> tuple[Any, ...]:
        """Something for each ONNX axis, in the order of `tensor`'s."""
        return tuple(by_axis[axis] for axis in self.order)

    def transposed(self, permutation: Sequence[int]) -> View:
        return View(self.tensor, tuple(list(permutation).index(axis) for axis in self.order))


def channels_last(rank: int) -> Shape:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


class Builder:
    """Adds float ops to a graph. Methods named like `sliced` work on tensors, and those like `slice` on views."""

    def __init__(self) -> None:
        self.graph, self.name = Graph(), ""  # new tensors get the name
        self._arranged: dict[tuple[Tensor, Shape], Tensor] = {}

    def op(
        self, code: str, inputs: Sequence[Tensor], shape: Sequence[int], dtype: Any = None, **options: Any
    ) -> Tensor:
        if dtype is None:
            dtype = FLOAT if inputs[0].is_real else inputs[0].dtype
        return self.graph.add(code, inputs, Tensor(self.name, tuple(map(int, shape)), np.dtype(dtype)), **options)

    def reshaped(self, tensor: Tensor, shape: Sequence[int]) -> Tensor:
        known = -math.prod(shape)
        sizes = tuple(math.prod(tensor.shape) // known if size < 0 else int(size) for size in shape)
        return self.graph.reshaped(tensor, sizes)

    def arranged(self, view: View, order: Sequence[int] | None = None) -> Tensor:
        """The tensor with its axes in `order`, or in ONNX's."""
        permutation = tuple(map(view.place, range(view.rank) if order is None else order))
        if (key := (view.tensor, permutation)) not in self._arranged:
            self._arranged[key] = self._transposed(*key)
        return self._arranged[key]

    def _transposed(self, tensor: Tensor, permutation: Shape) -> Tensor:
        shape = [tensor.shape[axis] for axis in permutation]
        if tensor.data is not None:
            return tensor.rearranged(lambda array: array.transpose(permutation))
        long = [axis for axis, size in enumerate(tensor.shape) if size != 1]
        runs: list[list[int]] = []  # of axes that move together
        for axis in (axis for axis in permutation if axis in long):
            if runs and long.index(axis) == long.index(runs[-1][-1]) + 1:
                runs[-1].append(axis)
            else:
                runs.append([axis])
        if len(runs) <= 1:
            return self.reshaped(tensor, shape)
        if len(shape) <= 4:
            return self.op("TRANSPOSE", [tensor, indices(permutation)], shape)
        before = sorted(runs)  # fewer axes suit more kernels
        merged = self.reshaped(tensor, [math.prod(tensor.shape[axis] for axis in run) for run in before])
        moves = [before.index(run) for run in runs]
        return self.reshaped(self.op("TRANSPOSE", [merged, indices(moves)], [merged.shape[i] for i in moves]), shape)

    def with_last(self, view: View, *axes: int) -> View:
        """The same tensor, held with `axes` last."""
        last = [axis % view.rank for axis in axes]
        order = (*(axis for axis in view.order if axis not in last), *last)
        return View(self.arranged(view, order), order)

    def reshape(self, view: View, shape: Sequence[int]) -> View:
        """Axes that are split or merged stay where they are held, so a channels-last tensor remains so."""
        if tuple(shape) == view.shape:
            return view
        groups = sorted(_regrouping(view.shape, shape), key=lambda group: view.place(group[0][-1]))
        before, after = ([axis for group in groups for axis in group[side]] for side in (0, 1))
        tensor = self.arranged(view, _completed(before, view.order, view.shape))
        order = _completed(after, tuple(range(len(shape))), shape)
        return View(self.reshaped(tensor, [shape[axis] for axis in order]), order)

    def aligned(self, operands: Sequence[View]) -> tuple[list[Tensor], Shape]:
        """The operands at one rank and in one order, which is that of the largest."""
        rank = max(view.rank for view in operands)
        views = [self.reshape(view, (1,) * (rank - view.rank) + view.shape) for view in operands]

        def weight(view: View) -> tuple[bool, int, bool]:
            return not view.is_constant, math.prod(view.shape), view.order == channels_last(rank)

        order = max(views, key=weight).order
        return [self.arranged(view, order) for view in views], order

    def apply(self, code: str, *operands: View | float, dtype: Any = None, **options: Any) -> View:
        """An elementwise op, with broadcasting. A number takes the type of the last view."""
        like = [operand for operand in operands if isinstance(operand, View)][-1].tensor
        views = [each if isinstance(each, View) else View.plain(number(each, like)) for each in operands]
        tensors, order = self.aligned(views)
        shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
        if any(tensor.data is None for tensor in tensors):
            tensors = [self._without_leading_ones(t) if t.data is not None else t for t in tensors]
        return View(self.op(code, tensors, shape, dtype, **options), order)

    def _without_leading_ones(self, tensor: Tensor) -> Tensor:
        first = next((axis for axis, size in enumerate(tensor.shape) if size != 1), len(tensor.shape))
        return self.reshaped(tensor, tensor.shape[first:])

    def reduce(self, code: str, view: View, axes: Sequence[int], keep: bool = True) -> View:
        places = sorted({view.place(axis) for axis in axes})
        if keep or len(places) == view.rank:
            shape = [1 if place in places else size for place, size in enumerate(view.tensor.shape)]
            kept = self.op(code, [view.tensor, indices(places)], shape, keepDims=True)
            return View(kept, view.order) if keep else View.plain(self.reshaped(kept, ()))
        left = [axis for place, axis in enumerate(view.order) if place not in places]
        result = self.op(code, [view.tensor, indices(places)], [view.shape[axis] for axis in left], keepDims=False)
        return View(result, tuple(sorted(left).index(axis) for axis in left))

    def sliced(self, tensor: Tensor, spans: dict[int, range]) -> Tensor:
        """`spans` has the positions to keep along some axes."""
        every = [spans.get(axis, range(size)) for axis, size in enumerate(tensor.shape)]
        if all(span == range(size) for span, size in zip(every, tensor.shape, strict=True)):
            return tensor
        if tensor.data is not None:
            return tensor.rearranged(lambda array: array[np.ix_(*every)])
        starts, sizes = [span.start for span in every], [len(span) for span in every]
        if all(span.step == 1 or len(span) == 1 for span in every):
            return self.op("SLICE", [tensor, indices(starts), indices(sizes)], sizes)
        stops = [span[-1] + (1 if span.step > 0 else -1) for span in every]
        open_ends = sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)
        bounds = map(indices, (starts, stops, [span.step for span in every]))
        return self.op("STRIDED_SLICE", [tensor, *bounds], sizes, endMask=open_ends)

    def slice(self, view: View, spans: dict[int, range]) -> View:
        return View(self.sliced(view.tensor, {view.place(axis): span for axis, span in spans.items()}), view.order)

    def take(self, view: View, axis: int, positions: Array) -> View:
        """The given positions along an axis."""
        tensor, place, steps = view.tensor, view.place(axis), set(np.diff(positions).tolist()) or {1}
        if len(steps) == 1 and (step := steps.pop()):
            return self.slice(view, {axis: range(int(positions[0]), int(positions[-1]) + step, step)})
        if tensor.data is not None:
            return View(tensor.rearranged(lambda array: array.take(positions, place)), view.order)
        shape = (*tensor.shape[:place], len(positions), *tensor.shape[place + 1 :])
        return View(self.op("GATHER", [tensor, indices(positions)], shape, axis=place), view.order)

    def padded(self, tensor: Tensor, amounts: Sequence[Sequence[int]], fill: float = 0.0) -> Tensor:
        """`amounts` has a pair for each axis."""
        if not np.any(amounts):
            return tensor
        shape = np.add(tensor.shape, np.sum(amounts, axis=1)).tolist()
        extra = [number(fill, tensor)] if fill else []
        return self.op("PADV2" if fill else "PAD", [tensor, indices(amounts), *extra], shape)

    def joined(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        if len(tensors) > _MOST_JOINED:
            starts = range(0, len(tensors), _MOST_JOINED)
            return self.joined([self.joined(tensors[start : start + _MOST_JOINED], axis) for start in starts], axis)
        shape = list(tensors[0].shape)
        shape[axis] = sum(tensor.shape[axis] for tensor in tensors)
        return tensors[0] if len(tensors) == 1 else self.op("CONCATENATION", tensors, shape, axis=axis)

    def join(self, views: Sequence[View], axis: int) -> View:
        tensors, order = self.aligned(views)
        return View(self.joined(tensors, order.index(axis % len(order))), order)


def number(value: float, like: Tensor) -> Tensor:
    return constant("", np.array(value, FLOAT if like.is_real else like.dtype))


def _regrouping(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The smallest runs of axes, in each shape, that hold the same elements. Axes of size 1 are in none."""
    sources, targets = ([axis for axis, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while sources:
        before, after = [sources.pop(0)], [targets.pop(0)]
        while surplus := math.prod(old[axis] for axis in before) - math.prod(new[axis] for axis in after):
            if surplus > 0:
                after.append(targets.pop(0))
            else:
                before.append(sources.pop(0))
        groups.append((before, after))
    return groups


def _completed(long: list[int], liked: Shape, shape: Sequence[int]) -> Shape:
    """An order of all axes, in which those longer than 1 come as in `long`."""
    units = [axis for axis, size in enumerate(shape) if size == 1]
    orders = (liked, channels_last(len(shape)), (*units, *long))
    return next(order for order in orders if [axis for axis in order if axis not in units] == long)

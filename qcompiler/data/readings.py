"""Finding the samples in a record: which axis of each array counts them, given the shapes that the model takes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qcompiler.data.columns import Column
from qcompiler.data.spec import Array, InputSpec, fits, fixed, shape_text
from qcompiler.errors import DataError

Shape = tuple[int, ...]

_NOT_BATCH = re.compile(r"seq|time|frame|token|node|edge|length|height|width|^t$", re.IGNORECASE)
_UNNAMED = re.compile(r"unk__\d+|\?|")


@dataclass(frozen=True)
class Reading:
    """One way to take the samples of an input from an array.

    Attributes:
        kind: `rows` is a batch as the model takes it. `moved` has the samples first though the model has them
            elsewhere. `stack` is whole feeds along an extra first axis. `bare` is one sample without a batch axis.
            `whole` is one feed, which serves every sample of the record.
        count: The number of samples; None for `whole`.
        axis: The axis of a feed along which samples can be joined, if there is one.
        batch: The length that the model fixes for that axis.
    """

    kind: Literal["rows", "moved", "stack", "bare", "whole"]
    count: int | None
    axis: int | None = None
    batch: int | None = None

    def take(self, column: Column, start: int, stop: int) -> Array:
        """The feed for samples `start` to `stop`, which must be one sample if there is no `axis`."""
        axis = self.axis or 0
        if self.kind == "whole":
            return column.whole()
        if self.kind == "bare":
            return np.expand_dims(column.whole(), axis)
        if self.kind == "rows" and axis:
            return column.whole().take(range(start, stop), axis)
        rows = column.rows(start, stop)
        if self.kind == "stack":
            return rows[0, ...] if self.axis is None else np.moveaxis(rows.squeeze(axis + 1), 0, axis)
        return np.moveaxis(rows, 0, axis) if axis else rows

    def sample_shape(self, shape: Shape) -> Shape:
        """Equal for two arrays read this way if their samples can be joined."""
        if self.kind in ("whole", "bare"):
            return shape
        if self.kind == "rows":
            return _without(shape, self.axis or 0)
        return shape[1:] if self.kind == "moved" or self.axis is None else _without(shape[1:], self.axis)


_WHOLE = Reading("whole", None)


def read_as(
    origin: str, shapes: Sequence[Shape], specs: Sequence[InputSpec], *, lone: bool, single: bool
) -> tuple[int, list[Reading]]:
    """The number of samples in a record, and how to read each array.

    `lone` says that the record is all the data, and `single` that it is known to be one sample.
    """
    dynamic = any(map(_leads_with_batch, specs))
    owners = [_sizers(spec, specs) for spec in specs]
    options = []
    for shape, spec, sizers in zip(shapes, specs, owners, strict=True):
        found = [Reading("bare", 1, 0)] if single and spec.shape is None else list(_readings(shape, spec, dynamic))
        if sizers and (_is_feed(shape, spec) or fits(shape[1:], spec.shape or ())):
            found = [] if _is_feed(shape, spec) else [Reading("stack", shape[0])]
        if lone:  # where both fit, the first axis counts the samples of a whole dataset
            found.sort(key=lambda reading: reading.kind != "moved")
        if _is_feed(shape, spec) and (not found or not _leads_with_batch(spec)):
            found.append(_WHOLE)
        if not found:
            raise DataError(
                f"{origin} has shape {shape_text(shape)}, "
                f"but input {spec.name!r} takes {shape_text(spec.shape)}. {_hint(shape, spec)}"
            )
        options.append(found)
    plan = _agreed(options)
    if all(map(_is_feed, shapes, specs)):
        # A feed such as a graph's nodes and edges must stay in one piece.
        tables = [any(_named_batch_axis(other) is not None for other in sizers) for sizers in owners]
        free = [not (is_static(spec) or is_table) for spec, is_table in zip(specs, tables, strict=True)]
        tied = plan is None or any(r is _WHOLE and is_free for r, is_free in zip(plan[1], free, strict=True))
        uncounted = all(found == [_WHOLE] for found in options)
        if uncounted or (tied and not lone and not _share_an_axis(shapes, specs)):
            return 1, [_WHOLE] * len(specs)
    if plan is None:
        counts = [(found[0].count, spec.name) for spec, found in zip(specs, options, strict=True)]
        listed = ", ".join(f"{count} for {name!r}" for count, name in counts if count is not None)
        raise DataError(f"the arrays of {origin} hold different numbers of samples: {listed}. Give each input as many.")
    return plan


def is_static(spec: InputSpec) -> bool:
    return None not in map(fixed, spec.shape or ())


def _sizers(spec: InputSpec, specs: Sequence[InputSpec]) -> list[InputSpec]:
    """The inputs that have this one's first axis beside their batch. If any do, it counts positions, not samples."""
    symbol = spec.shape[0] if spec.shape else None
    if not isinstance(symbol, str) or _UNNAMED.fullmatch(symbol) or _named_batch_axis(spec) is not None:
        return []
    batched = ((other, _batch_axis(other, dynamic=False)) for other in specs if symbol in (other.shape or ()))
    return [other for other, axis in batched if axis is not None and other.shape and other.shape[axis] != symbol]


def _agreed(options: list[list[Reading]]) -> tuple[int, list[Reading]] | None:
    """A reading of each array such that all count the same samples, in the smallest fixed batch."""
    plans = [(reading.count, reading.batch) for found in options for reading in found if reading.count is not None]
    for count, batch in sorted(plans, key=lambda plan: plan[1] or 1):
        chosen = [next((r for r in found if _agrees(r, count, batch)), None) for found in options]
        if all(chosen):
            return count, [reading for reading in chosen if reading]
    return None


def can_read(shape: Shape, spec: InputSpec) -> bool:
    return _is_feed(shape, spec) or any(_readings(shape, spec, dynamic=False))


def _agrees(reading: Reading, count: int, batch: int | None) -> bool:
    return reading.count is None or (reading.count == count and reading.batch in (None, batch))


def _is_feed(shape: Shape, spec: InputSpec) -> bool:
    return spec.shape is None or fits(shape, spec.shape)


def _named_batch_axis(spec: InputSpec) -> int | None:
    names = [dim.lower() if isinstance(dim, str) else "" for dim in spec.shape or ()]
    named = [axis for axis, name in enumerate(names) if "batch" in name or name in ("b", "bs")]
    if not named and names[1:2] == ["n"] and _NOT_BATCH.search(names[0]):  # elsewhere an N counts points or tokens
        return 1
    return next(iter(named), None)


def _leads_with_batch(spec: InputSpec) -> bool:
    """Whether the input has a dynamic axis that counts samples."""
    if not spec.shape:
        return False
    first = spec.shape[0]
    return _named_batch_axis(spec) is not None or (fixed(first) is None and not _NOT_BATCH.search(str(first)))


def _batch_axis(spec: InputSpec, dynamic: bool) -> int | None:
    """The axis that may count samples. `dynamic` says that some input of the model has a dynamic batch."""
    if not spec.shape:
        return None
    if _leads_with_batch(spec):
        return _named_batch_axis(spec) or 0
    if fixed(spec.shape[0]) is None:
        return None
    if not dynamic or spec.shape[0] == 1:
        return 0
    # A recurrent state such as [2, ?, 128], beside an input with a dynamic batch.
    free = [axis for axis, dim in enumerate(spec.shape) if fixed(dim) is None]
    unnamed = len(free) == 1 and _UNNAMED.fullmatch(str(spec.shape[free[0]] or ""))
    return free[0] if unnamed and len(spec.shape) > 2 else None


def _readings(shape: Shape, spec: InputSpec, dynamic: bool) -> Iterator[Reading]:
    if spec.shape is None:
        if shape:
            yield Reading("rows", shape[0], 0)
        return
    axis, rank = _batch_axis(spec, dynamic), len(spec.shape)
    if axis is not None:
        batch, sample = fixed(spec.shape[axis]), spec.shape[:axis] + spec.shape[axis + 1 :]
        if len(shape) == rank and fits(_without(shape, axis), sample) and batch != 0:
            yield Reading("rows", shape[axis], axis, batch)
        if axis and len(shape) == rank and fits(shape[1:], sample):
            yield Reading("moved", shape[0], axis, batch)
        if fits(shape, sample) and batch != 0:
            yield Reading("bare", 1, axis, batch)
    if shape and fits(shape[1:], spec.shape):
        joinable = axis is not None and fixed(spec.shape[axis]) is None and shape[axis + 1] == 1
        yield Reading("stack", shape[0], axis if joinable else None)


def _share_an_axis(shapes: Sequence[Shape], specs: Sequence[InputSpec]) -> bool:
    """Whether two arrays differ on a batch axis that the model gives one name, or no name at all."""
    lengths: dict[object, int] = {}
    for shape, spec in zip(shapes, specs, strict=True):
        if spec.shape and _leads_with_batch(spec):
            axis = _named_batch_axis(spec) or 0
            symbol = None if _UNNAMED.fullmatch(str(spec.shape[axis] or "")) else spec.shape[axis]
            if lengths.setdefault(symbol, shape[axis]) != shape[axis]:
                return True
    return False


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _hint(shape: Shape, spec: InputSpec) -> str:
    if len(shape) >= 3:
        *lead, first, middle, last = shape
        images = len(spec.shape or ()) == 4
        if can_read((*lead, last, first, middle), spec) and images:
            return "The data looks channels-last: transpose it, or pass --layout nhwc."
        if can_read((*lead, middle, last, first), spec) and images:
            return "The data looks channels-first: transpose it, or pass --layout nchw."
    for axis in range(1, len(shape) + 1):
        if len(shape) + 1 == len(spec.shape or ()) and can_read((*shape[:axis], 1, *shape[axis:]), spec):
            return f"The data lacks an axis of length 1: add it with numpy.expand_dims(array, {axis})."
    return "Give arrays of that shape, with the samples along the first axis."

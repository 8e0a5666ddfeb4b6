"""Records bound to a model's inputs: numbered samples that can be read in any order."""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qcompiler.data.casting import BadValue, cast, check_type, is_numeric
from qcompiler.data.columns import Column, InMemory, Unusable
from qcompiler.data.loops import Loop
from qcompiler.data.pixels import preprocessed, scale_warnings
from qcompiler.data.preprocess import Preprocess
from qcompiler.data.readings import Reading, Shape, is_static, read_as
from qcompiler.data.records import Match, Record, match
from qcompiler.data.spec import Array, Batch, InputSpec, fits, shape_text
from qcompiler.errors import DataError

MAX_SAMPLES = 50_000_000
_SCAN_BYTES, _SCAN_STEP_BYTES, _SCAN_READS = 1 << 30, 4 << 20, 5_000


@dataclass(frozen=True)
class _Input:
    spec: InputSpec
    column: Column
    reading: Reading


@dataclass(frozen=True)
class _Part:
    """The samples of one record."""

    record: Record
    count: int
    inputs: list[_Input]
    labels: Column | None

    def read(self, one: _Input, start: int, stop: int) -> Array:
        try:
            return cast(one.reading.take(one.column, start, stop), one.spec)
        except BadValue as bad:
            row = start + (0 if one.reading.axis is None else bad.index[one.reading.axis])
            sample = f"sample {row} of " if self.count > 1 and one.reading.count else ""
            raise DataError(f"for input {one.spec.name!r}, {sample}{self.record.origin} holds {bad}") from None

    @functools.cached_property
    def batch(self) -> int | None:
        """The number of samples that one run must have, if it is not free."""
        if sizes := [one.reading.batch for one in self.inputs if one.reading.batch]:
            return sizes[0]
        apart = [one for one in self.inputs if one.reading.axis is None]
        return None if len(apart) < len(self.inputs) and all(map(_serves_any_batch, apart)) else 1

    @functools.cached_property
    def _form(self) -> Hashable:
        shapes = [(one.reading.axis, one.reading.sample_shape(one.column.shape)) for one in self.inputs]
        shared = [digest(self.read(one, 0, 1)) for one in self.inputs if one.reading.kind == "whole"]
        return *shapes, *shared, self.labels and self.labels.shape[1:]

    def key(self, row: int) -> Hashable:
        """Equal for samples that can share a run: their shapes agree, and so do their inputs without a batch."""
        own = [one for one in self.inputs if one.reading.kind == "stack" and one.reading.axis is None]
        return self._form, *(digest(self.read(one, row, row + 1)) for one in own)


def _serves_any_batch(one: _Input) -> bool:
    """Whether an input without a batch axis is a setting, such as a sample rate, and not the state of one sample."""
    return is_static(one.spec) and (one.reading.kind == "whole" or len(one.spec.shape or ()) <= 1)


def digest(values: Array) -> bytes:
    content = repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()
    return hashlib.blake2b(repr(values.shape).encode() + content).digest()


class Samples:
    """Every sample of some records, numbered from 0."""

    def __init__(self, records: Sequence[Record], specs: tuple[InputSpec, ...], preprocess: Preprocess) -> None:
        self._specs, self._preprocess, self._lone = specs, preprocess, len(records) == 1
        self._plans: dict[tuple[Shape, ...], tuple[int, list[Reading]]] = {}
        self._notes: dict[str, str] = {}
        self.loop: Loop | None = None  # where the samples are the steps of sequences
        self._parts = [part for part in map(self._bind, records) if part.count]
        self._starts = [0, *itertools.accumulate(part.count for part in self._parts)]
        if not self._parts:
            raise DataError(f"{records[0].origin if self._lone else 'the data'} holds no samples. Give at least one.")
        if self._starts[-1] > MAX_SAMPLES:
            raise DataError(f"the data has {self._starts[-1]:,} samples; the limit is {MAX_SAMPLES:,}. Pass fewer.")
        labelled = sum(part.labels is not None for part in self._parts)
        self.has_labels = labelled == len(self._parts)
        if labelled and not self.has_labels:
            self._notes.setdefault("labels", "Only some samples have labels, so none are used.")
        self.fixed_batch = max(part.batch or 1 for part in self._parts)
        if self.fixed_batch > 1 and any(part.batch != self.fixed_batch for part in self._parts):
            raise DataError("some items of the data are samples and others are stacks of batches. Give one kind.")
        first = self._parts[0].record
        columns = match(first, [spec.name for spec in specs]).columns
        self.warnings = [*self._notes.values(), *([] if first.ready else scale_warnings(columns, specs, preprocess))]

    def __len__(self) -> int:
        return self._starts[-1]

    def key(self, sample: int) -> Hashable:
        """Equal for samples that can share a run."""
        part, row = self._find(sample)
        return sample if part.batch == 1 else part.key(row)

    def can_repeat(self, sample: int) -> bool:
        return self._find(sample)[0].batch is None

    def batch(self, samples: Sequence[int]) -> Batch:
        """The feeds for samples that have one key. The arrays are new, so the caller may change them."""
        runs = list(self._runs(samples))
        first, row, _ = runs[0]
        feeds = {}
        for position, one in enumerate(first.inputs):
            if one.reading.axis is None:
                feeds[one.spec.name] = np.array(first.read(one, row, row + 1), order="C")
            else:
                pieces = [part.read(part.inputs[position], start, stop) for part, start, stop in runs]
                feeds[one.spec.name] = np.ascontiguousarray(np.concatenate(pieces, one.reading.axis))
        if not self.has_labels:
            return Batch(feeds, None, len(samples))
        labels = np.concatenate([part.labels.rows(start, stop) for part, start, stop in runs if part.labels])
        return Batch(feeds, labels.astype(np.int64) if labels.dtype.kind in "iu" else labels, len(samples))

    def identity(self) -> str:
        """A digest of every sample and label, however they are divided among records."""
        totals = [hashlib.sha256() for _ in range(len(self._specs) + 1)]
        for part in self._parts:
            for total, column in zip(totals, [*(one.column for one in part.inputs), part.labels], strict=True):
                for chunk in () if column is None else column.contents():
                    total.update(chunk)
        return hashlib.sha256(b"".join(total.digest() for total in totals)).hexdigest()

    def scan(self) -> None:
        """Find bad values now, as far as that is quick. Every later read checks them too."""
        bytes_left, reads_left = _SCAN_BYTES, _SCAN_READS
        for part in self._parts:
            for one in [] if part.record.ready else part.inputs:
                count = one.reading.count or 1
                row_bytes = max(1, one.column.nbytes // count)
                step = 1 if one.reading.axis is None else max(1, _SCAN_STEP_BYTES // row_bytes)
                for start in range(0, count, step):
                    bytes_left -= part.read(one, start, min(start + step, count)).nbytes
                    reads_left -= 1
                    if min(bytes_left, reads_left) < 0:
                        return

    def _find(self, sample: int) -> tuple[_Part, int]:
        index = bisect.bisect_right(self._starts, sample) - 1
        return self._parts[index], sample - self._starts[index]

    def _runs(self, samples: Sequence[int]) -> Iterator[tuple[_Part, int, int]]:
        """The samples as ranges of rows, so that neighbours take one read."""
        part, start = self._find(samples[0])
        stop = start + 1
        for other, row in map(self._find, samples[1:]):
            if other is not part or row != stop:
                yield part, start, stop
                part, start = other, row
            stop = row + 1
        yield part, start, stop

    def _bind(self, record: Record) -> _Part:
        found = match(record, [spec.name for spec in self._specs])
        if found.unused:
            unused = ", ".join(map(repr, found.unused[:8]))
            kind = "positions in" if record.ordered else "keys of"
            self._notes.setdefault("unused", f"The model has no input for these {kind} the data: {unused}.")
        if any(column.shape == (0,) for column in found.columns.values()) and len(self._specs) == 1:
            return _Part(record, 0, [], None)
        for spec in self._specs:
            check_type(record.origin, found.columns[spec.name].dtype, spec)
        columns = found.columns if record.ready else preprocessed(found.columns, self._specs, self._preprocess)
        ordered = [columns[spec.name] for spec in self._specs]
        shapes = tuple(column.shape for column in ordered)
        if shapes not in self._plans:
            self._plans[shapes] = read_as(record.origin, shapes, self._specs, lone=self._lone, single=record.single)
        count, readings = self._plans[shapes]
        inputs = list(map(_Input, self._specs, ordered, readings))
        for one in inputs:
            if one.reading.kind == "moved" and fits(one.column.shape, one.spec.shape or ()):
                self._notes["moved"] = (
                    f"Input {one.spec.name!r} has its batch on axis {one.reading.axis}, and the data's first axis is "
                    "taken to count samples. If the data is laid out as the model takes it, pass a list of batches."
                )
        return _Part(record, count, inputs, self._labels(record, found, count))

    def _labels(self, record: Record, found: Match, count: int) -> Column | None:
        labels = found.labels
        if labels is None:
            return None
        if isinstance(labels, Unusable) or not is_numeric(labels.dtype):
            self._notes.setdefault("labels", "The labels are not arrays of numbers, so they are not used.")
            return None
        if labels.shape[:1] == (count,):
            return labels
        if count == 1 or (not labels.shape and not found.sure):
            return InMemory(np.broadcast_to(labels.whole(), (count, *labels.shape)))
        if found.sure or math.prod(labels.shape[1:]) == 1:
            raise DataError(
                f"{record.origin} has {count} samples, but labels of shape {shape_text(labels.shape)}. "
                "Give one label per sample."
            )
        self._notes.setdefault("labels", "What follows the inputs is not one label per sample, so it is not used.")
        return None

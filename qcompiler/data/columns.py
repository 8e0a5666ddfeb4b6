"""Arrays that are read a few rows at a time, from memory, a file or a temporary spool."""

from __future__ import annotations

import abc
import contextlib
import functools
import math
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from qcompiler.data.spec import Array
from qcompiler.errors import DataError


class Column(abc.ABC):
    """An array whose shape and type are known before it is read. What it returns must not be written to."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abc.abstractmethod
    def whole(self) -> Array: ...

    def rows(self, start: int, stop: int) -> Array:
        return self.whole()[start:stop]

    def contents(self) -> Iterator[bytes]:
        """All that decides its values, a few megabytes at a time."""
        count = self.shape[0] if self.shape else 1
        step = max(1, count * (4 << 20) // max(1, self.nbytes))
        for start in range(0, count, step):
            values = self.rows(start, min(start + step, count)) if self.shape else self.whole()
            yield repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes()

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Unusable:
    """An entry that is no array. It is an error only if the model needs it."""

    reason: str


Entry = Column | Unusable


class InMemory(Column):
    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def whole(self) -> Array:
        return self.array


class Spool:
    """An append-only temporary file. It has no name, so that it goes with the process however that ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="qcompiler-", buffering=0)  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, file.close)
        return file

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self._lock:
            yield self._file

    def append(self, chunks: Iterable[bytes]) -> int:
        """Write `chunks`, and return where they start."""
        with self._lock:
            with _needing_space():
                start = self._file.seek(0, os.SEEK_END)
            for chunk in chunks:
                left = memoryview(chunk)
                with _needing_space():
                    while left:
                        left = left[self._file.write(left) :]
        return start

    def keep(self, array: Array) -> Column:
        """A copy of `array` that takes no memory."""
        if array.dtype.hasobject:
            array = array.astype(str)
        start = self.append([array.tobytes()])
        return OnDisk(array.shape, array.dtype, self, lambda: start)


@contextlib.contextmanager
def _needing_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"cannot keep the data in the temporary folder: {error.strerror or error}. "
            "Free some space there, point TMPDIR at a larger disk, or pass fewer samples."
        ) from error


class OnDisk(Column):
    """Raw values in a file. `locate` gives their offset; it runs once, when they are first needed."""

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype[Any],
        home: Path | Spool,
        locate: Callable[[], int],
        fortran: bool = False,
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._home, self._locate, self._fortran = home, locate, fortran

    @functools.cached_property
    def _offset(self) -> int:
        return self._locate()

    def whole(self) -> Array:
        return self._read(0, self.shape[::-1]).T if self._fortran else self._read(0, self.shape)

    def rows(self, start: int, stop: int) -> Array:
        if self._fortran:
            small = self.shape[0] == 1 or self.nbytes < 1 << 20
            return super().rows(start, stop) if small else self._by_rows.rows(start, stop)
        row = self.shape[1:]
        return self._read(start * math.prod(row) * self.dtype.itemsize, (stop - start, *row))

    @functools.cached_property
    def _by_rows(self) -> Column:
        """A row of a column-major array is spread over the whole file, so it is rewritten once."""
        return Spool().keep(self.whole())

    def _read(self, skip: int, shape: tuple[int, ...]) -> Array:
        # Read, not mapped: mapped pages count as the process's memory, and kill it if the file shrinks.
        offset = self._offset + skip
        buffer = np.empty(math.prod(shape) * self.dtype.itemsize, np.uint8)
        left = buffer.data
        try:
            with self._home.open("rb", buffering=0) if isinstance(self._home, Path) else self._home.open() as file:
                file.seek(offset)
                while left and (count := file.readinto(left)):  # type: ignore[attr-defined]
                    left = left[count:]
        except OSError as error:
            raise unreadable(self._home if isinstance(self._home, Path) else "the temporary copy", error) from error
        if left:
            raise DataError(f"'{self._home}' got shorter while it was being read. Leave it as it is during a run.")
        return np.ndarray(shape, self.dtype, buffer)


def unreadable(path: Path | str, error: OSError) -> DataError:
    return DataError(f"cannot read '{path}': {error.strerror or error}. Check the path and its permissions.")

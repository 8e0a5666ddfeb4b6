"""Data that is a Python object. Frameworks are recognised by what their objects can do, and never imported."""

from __future__ import annotations

import contextlib
import functools
import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from qcompiler.data.columns import Column, Entry, InMemory, Spool, Unusable
from qcompiler.data.dataset import spread
from qcompiler.data.records import Contents, Record, Wanted, are_positions
from qcompiler.data.spec import Array
from qcompiler.errors import DataError, QCompilerError, brief

# How much is taken from an iterable, as (items, bytes). One without a length may never end.
UNSIZED_LIMIT = (20_000, 2 << 30)
SIZED_LIMIT = (500_000, 8 << 30)

Keep = Callable[[Array], Column]
_FORMS = "a path, an array, a dict of arrays by input name, an iterable of batches, or a function that returns one"


def open_object(data: Any) -> Contents:
    with _running_user_code():
        if any(hasattr(data, name) for name in ("forward", "trainable_weights")):
            raise DataError(f"the data is a model, of type {type(data).__name__}. Pass the model first, then the data.")
        if callable(data) and not _is_data(data):
            data = data()
        if not _is_data(data):
            raise DataError(f"the data is of type {type(data).__name__}, which holds no samples. Pass {_FORMS}.")
        if isinstance(data, np.ndarray) and data.dtype.hasobject and data.ndim == 1 and _is_ragged(data):
            data = list(data)
        if isinstance(data, Mapping) and any(map(_is_ragged, data.values())):
            data = _by_sample(data)
        if _is_array(data) or isinstance(data, Mapping):
            records = [_record("the data", data, InMemory)]
            return Contents(lambda _: records)
        return _open_sequence(data) if isinstance(data, list | tuple) else _drain(data)


@contextlib.contextmanager
def _running_user_code() -> Iterator[None]:
    try:
        yield
    except (QCompilerError, MemoryError):
        raise
    except Exception as error:
        raise DataError(f"reading the data raised {type(error).__name__}: {brief(error)}") from error


def _is_array(value: object) -> bool:
    return any(hasattr(value, name) for name in ("__array__", "__array_interface__", "numpy"))


def _is_data(value: object) -> bool:
    if isinstance(value, str | bytes):
        return False
    return _is_array(value) or any(hasattr(value, name) for name in ("__iter__", "__getitem__", "get_next"))


def _is_group(value: object) -> bool:
    """Whether `value` holds arrays, as opposed to being one. A nested list of numbers is one."""
    if isinstance(value, list | tuple):
        if all(isinstance(item, numbers.Number | np.generic | str) for item in value):
            return False
        return isinstance(value, tuple) or any(not isinstance(item, list) or _is_group(item) for item in value)
    return isinstance(value, Mapping)


def _is_ragged(value: Any) -> bool:
    if not isinstance(value, list | tuple) and not (isinstance(value, np.ndarray) and value.dtype.hasobject):
        return False
    with contextlib.suppress(TypeError, ValueError):
        return len({tuple(item.shape) if hasattr(item, "shape") else np.shape(item) for item in value}) > 1
    return False


def _by_sample(data: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    """A dict of lists whose items differ in shape, as one dict per sample."""
    lengths = {key: len(value) for key, value in data.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"the data's keys hold different numbers of samples: {lengths}. Give each as many.")
    return [dict(zip(data, values, strict=True)) for values in zip(*data.values(), strict=True)]


def _to_numpy(value: Any) -> Array:
    if isinstance(value, list | tuple) and value and _is_array(value[0]):
        return np.stack([_to_numpy(item) for item in value])
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if "bfloat" in str(value.dtype) or "float8" in str(value.dtype):
            value = value.float()
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def _entry(value: Any, keep: Keep) -> Entry:
    with contextlib.suppress(TypeError, ValueError):
        array = _to_numpy(value)
        if not array.dtype.hasobject or all(isinstance(item, str) for item in array.flat):
            return keep(array)
    return Unusable(f"is of type {type(value).__name__}, and not one array of numbers. Pass arrays or tensors.")


def _record(origin: str, item: Any, keep: Keep, single: bool = False) -> Record:
    """An array, a dict, `(input, ..., labels)`, or `(inputs, labels)` with the inputs in a dict or a tuple."""
    labels = None
    if isinstance(item, list | tuple) and _is_group(item) and _is_group(item[0]):
        labels = _entry(item[1], keep) if len(item) > 1 and item[1] is not None else None
        item = item[0]
    if isinstance(item, Mapping):
        values = {str(key): value for key, value in item.items()}
    elif _is_group(item):
        values = dict(zip(getattr(item, "_fields", map(str, itertools.count())), item, strict=False))
    else:
        values = {"0": item}
    entries = {key: _entry(value, keep) for key, value in values.items() if value is not None or len(values) == 1}
    ordered = not isinstance(item, Mapping) or are_positions(list(values))
    return Record(origin, entries, labels, ordered, single, nones=tuple(key for key in values if key not in entries))


def _open_sequence(data: Sequence[Any]) -> Contents:
    """A list or a tuple is either the arrays of one record or a series of items. The model tells which."""

    @functools.cache
    def records(together: bool) -> list[Record]:
        with _running_user_code():
            if together:
                return [_record("the data", data, InMemory)]
            return [_record(f"item {index} of the data", item, InMemory) for index, item in enumerate(data)]

    if not data:
        raise DataError("the data is empty. Give at least one sample.")
    return Contents(lambda wanted: records(_is_one_record(data, wanted)))


def _is_one_record(data: Sequence[Any], wanted: Wanted) -> bool:
    if not _is_group(data):
        return isinstance(data, list)
    if _is_group(data[0]):
        return len(data) in (2, 3) and not _is_group(data[1])
    if wanted.arity is None and isinstance(data, tuple):
        return len(data) <= 8
    if (wanted.arity or 1) > 1:
        return len(data) <= (wanted.arity or 1) + 2
    if len(data) not in (2, 3):
        return False
    first, second = _entry(data[0], InMemory), _entry(data[1], InMemory)
    if isinstance(first, Unusable) or isinstance(second, Unusable):
        return True
    unlike = len(first.shape) != len(second.shape) or first.dtype.kind != second.dtype.kind
    paired = isinstance(data, tuple) and first.shape[:1] == second.shape[:1] and first.shape != second.shape
    return unlike or paired


def _length(data: Any) -> int | None:
    try:
        return len(data)
    except (TypeError, NotImplementedError, OverflowError):
        return None


def _from_reader(reader: Any) -> Iterator[Any]:
    """The feeds of an ONNX Runtime CalibrationDataReader, which is left rewound if it can be."""
    rewind = getattr(reader, "rewind", lambda: None)
    rewind()
    while feeds := reader.get_next():
        yield feeds
    rewind()


def _drain(data: Any) -> Contents:
    """Read an iterable once, into a spool: it may be a generator, or shuffle and augment anew on each pass."""
    spool, length = Spool(), _length(data)
    most_items, most_bytes = UNSIZED_LIMIT if length is None else SIZED_LIMIT
    # torch's Dataset gives single samples by index. Keras's PyDataset gives batches.
    batched = hasattr(data, "on_epoch_end")
    indexed = length is not None and hasattr(data, "__getitem__") and (batched or not hasattr(data, "__iter__"))
    items: Iterable[tuple[int, Any]]
    if hasattr(data, "get_next") and not hasattr(data, "element_spec"):
        items = enumerate(_from_reader(data))
    elif indexed and length:
        fitting = most_bytes // max(1, _bytes(_record("", data[0], InMemory)))
        items = ((index, data[index]) for index in spread(length, max(1, min(most_items, fitting))).tolist())
    else:
        items = enumerate(() if indexed else getattr(data, "as_numpy_iterator", lambda: data)())
    records: list[Record] = []
    cut, size = False, 0
    for index, item in items:
        if cut := len(records) >= most_items or size >= most_bytes:
            break
        records.append(_record(f"item {index} of the data", item, spool.keep, single=indexed and not batched))
        size += _bytes(records[-1])
    if not records:
        raise DataError("the data is empty. Give at least one sample; a generator can be used only once.")
    warning = (
        f"Only {len(records):,} items of the data are used: an iterable {'with' if length else 'without'} a length "
        f"is read up to {most_items:,} items or {most_bytes / 2**30:g} GiB."
    )
    return Contents(lambda _: records, [warning] if cut or (indexed and len(records) != length) else [])


def _bytes(record: Record) -> int:
    return sum(entry.nbytes for entry in (*record.entries.values(), record.labels) if isinstance(entry, Column))

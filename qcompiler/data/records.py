"""A record is one item of the user's data, such as a file or a batch; this matches its arrays to the inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from qcompiler.data.columns import Column, Entry, Unusable
from qcompiler.data.spec import InputSpec
from qcompiler.errors import DataError, suggestion

LABEL_KEYS = ("labels", "label")


@dataclass(frozen=True)
class Record:
    """Arrays that belong together. How many samples they hold depends on the model.

    Attributes:
        origin: Where they come from, in words for a message.
        entries: The arrays by key; unnamed ones have the keys "0", "1" and so on.
        labels: Labels that came apart from the entries. There may instead be labels among them.
        ordered: Whether entries may be matched to inputs by position.
        single: Whether this is known to be one sample.
        ready: Whether preprocessing is already part of the entries.
        nones: The keys that hold None, and so have no entry.
    """

    origin: str
    entries: dict[str, Entry]
    labels: Entry | None = None
    ordered: bool = False
    single: bool = False
    ready: bool = False
    nones: tuple[str, ...] = ()


@dataclass(frozen=True)
class Wanted:
    """What is known of the model: its inputs, or else perhaps their number."""

    specs: tuple[InputSpec, ...] | None
    arity: int | None


@dataclass(frozen=True)
class Contents:
    """Data that has been opened. Some kinds, such as images, become records only once the model is known."""

    records: Callable[[Wanted], Sequence[Record]]
    warnings: list[str] = field(default_factory=list)
    texts: Sequence[Path] = ()


@dataclass(frozen=True)
class Match:
    """A record's arrays by input name. `sure` says that the labels were named as such."""

    columns: dict[str, Column]
    labels: Entry | None
    sure: bool
    unused: list[str]


def are_positions(keys: Sequence[str]) -> bool:
    """Whether the keys are only numbering, as from `np.savez(file, x, y)`."""
    return all(re.fullmatch(rf"(arr_)?{position}", key) for position, key in enumerate(keys))


def label_key(record: Record, names: Sequence[str] = ()) -> str | None:
    return next((key for key in LABEL_KEYS if key in record.entries and key not in names), None)


def match(record: Record, names: Sequence[str]) -> Match:
    labels = label_key(record, names)
    keys = [key for key in record.entries if key != labels]
    chosen = _choose(record, keys, names)
    unused = [key for key in keys if key not in chosen]
    sure = labels == "labels"
    if labels is None and record.labels is None and record.ordered and unused:
        labels, unused = unused[0], unused[1:]
    columns = {name: usable(record, key) for name, key in zip(names, chosen, strict=True)}
    return Match(columns, record.labels if labels is None else record.entries[labels], sure, unused)


def usable(record: Record, key: str) -> Column:
    entry = record.entries[key]
    if isinstance(entry, Unusable):
        where = record.origin if len(record.entries) == 1 else f"{key!r} in {record.origin}"
        raise DataError(f"{where} {entry.reason}")
    return entry


def _choose(record: Record, keys: list[str], names: Sequence[str]) -> Sequence[str]:
    if all(name in record.entries for name in names):
        return names
    if record.ordered and len(keys) >= len(names):
        return keys[: len(names)]
    arrays = [key for key in keys if isinstance(record.entries[key], Column)] or keys
    if len(names) == 1 == len(arrays):
        return arrays
    listed = _listed(names)
    if record.ordered or not keys:
        raise DataError(
            f"{record.origin} has {len(keys)} array(s) to feed, but the model takes {len(names)}: {listed}. "
            "Give one array per input, keyed by its name in a dict or an .npz."
        )
    missing = next(name for name in names if name not in record.entries)
    near = suggestion(missing, [key for key in keys if key not in names])
    raise DataError(
        f"{record.origin} has no array for input {missing!r}: its keys are {_listed(keys)}, "
        f"and the model takes {listed}.{near} Name each array after its input, and the labels 'labels'."
    )


def _listed(names: Sequence[str], limit: int = 12) -> str:
    return ", ".join(map(repr, names[:limit])) + (f" and {len(names) - limit} more" if len(names) > limit else "")

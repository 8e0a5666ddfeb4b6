"""A folder that keeps statistics between runs.

An entry is an .npz file, named for a digest of all that it depends on. It holds arrays and JSON, never a pickle, and
ends in a digest of itself. One that is damaged counts as missing, and the folder can be emptied at any time.
"""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qcompiler.data import Dataset
from qcompiler.files import atomic_write
from qcompiler.ir.model import Array, Model
from qcompiler.quantizers.histogram import Histogram
from qcompiler.runtime.observe import Collector
from qcompiler.runtime.statistics import Channels, ChannelValues, Moments, Patches
from qcompiler.version import __version__

_SEAL_BYTES = 64
_KEPT_COLLECTORS = (Histogram, Channels, ChannelValues, Moments, Patches)  # all their state is in plain attributes


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def load(self, key: str) -> Any:
        """None if it is not there."""
        try:
            sealed = memoryview(self._path(key).read_bytes())
        except OSError:
            return None
        if sealed[-_SEAL_BYTES:] != _seal(key, content := sealed[:-_SEAL_BYTES]):
            return None
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            return _decoded(json.loads(arrays["tree"].tobytes()), arrays)

    def save(self, key: str, item: Any) -> None:
        """`item` is made of dicts, lists, tuples, numbers and arrays."""
        arrays: dict[str, Any] = {}
        tree = json.dumps(_encoded(item, arrays)).encode()
        np.savez(content := io.BytesIO(), tree=np.frombuffer(tree, np.uint8), **arrays)
        with atomic_write(self._path(key)) as file:
            file.writelines([content.getbuffer(), _seal(key, content.getbuffer())])

    def _path(self, key: str) -> Path:
        return self.folder / f"{hashlib.sha256(ascii((__version__, key)).encode()).hexdigest()[:40]}.npz"

    def observed(
        self, model: Model, data: Dataset, wanted: Sequence[tuple[str, Collector]], observe: Callable[[], None]
    ) -> None:
        """Fill the collectors as an earlier run of `model` over `data` did, or else by calling `observe`."""
        collectors = [collector for _, collector in wanted]
        if not all(type(collector) in _KEPT_COLLECTORS for collector in collectors):
            return observe()
        key = digest(model, data) + repr([(name, type(each).__name__, vars(each)) for name, each in wanted])
        if (states := self.load(key)) is None:
            observe()
            self.save(key, [{k: item for k, item in vars(each).items() if _is_plain(item)} for each in collectors])
        for collector, state in zip(collectors, states or (), strict=False):
            vars(collector).update(state)
        return None


def _seal(key: str, content: memoryview) -> bytes:
    """A zip file's own checksums leave out its directory, and are not always read."""
    seal = hashlib.sha256(ascii(key).encode())
    seal.update(content)
    return seal.hexdigest().encode()


def digest(model: Model | None, data: Dataset | None) -> str:
    total = hashlib.sha256(b"" if model is None else model.proto.SerializeToString(deterministic=True))

    def take(name: str, array: Array) -> None:
        total.update(ascii((name, array.shape, array.dtype.name)).encode())
        total.update(ascii(array.tolist()).encode() if array.dtype.kind == "O" else array.ravel().view(np.uint8).data)

    for name, array in () if model is None else model.weights.items():
        take(name, array)
    for batch in () if data is None else data.batches(16):
        for name, array in batch.feeds.items():
            take(name, array)
    return total.hexdigest()


def _is_plain(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return all(map(_is_plain, item))
    return item is None or isinstance(item, int | float | np.ndarray | np.generic)


def _encoded(item: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(item, np.ndarray | np.generic):
        arrays[name := f"a{len(arrays)}"] = item
        return {"array": name}
    if isinstance(item, dict):
        return {"dict": {key: _encoded(each, arrays) for key, each in item.items()}}
    if isinstance(item, list | tuple):
        return {"tuple" if isinstance(item, tuple) else "list": [_encoded(each, arrays) for each in item]}
    return item


def _decoded(tree: Any, arrays: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((form, content),) = tree.items()
    if form == "array":
        return arrays[content]
    if form == "dict":
        return {key: _decoded(each, arrays) for key, each in content.items()}
    return (tuple if form == "tuple" else list)(_decoded(each, arrays) for each in content)

"""The way in: any supported kind of data, opened before the model's inputs are known."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from qcompiler.data.dataset import Dataset, checked, grouped
from qcompiler.data.folders import open_paths
from qcompiler.data.guessing import guess_specs
from qcompiler.data.objects import open_object
from qcompiler.data.preprocess import Preprocess
from qcompiler.data.records import Contents, Wanted
from qcompiler.data.samples import Samples
from qcompiler.data.spec import Array, InputSpec
from qcompiler.errors import DataError

_EXAMPLE_SAMPLES, _EXAMPLE_SEARCH = 4, 256


class Source:
    """Opened data, which can be bound to any number of models.

    Attributes:
        paths: The files and folders that it reads.
        texts: The files, if they hold text. Only a decoder's tokenizer makes samples of that.
    """

    def __init__(self, contents: Contents, preprocess: Preprocess, paths: list[Path]) -> None:
        self._contents, self._preprocess = contents, preprocess
        self._bound: dict[tuple[InputSpec, ...], Samples] = {}
        self.paths, self.texts = paths, contents.texts

    def bind(self, specs: Sequence[InputSpec]) -> Dataset:
        """The data as a model with these inputs takes it. Raises DataError if it does not fit."""
        return checked(self._samples(tuple(specs)), self._contents.warnings)

    def example(self, specs: Sequence[InputSpec] | None = None, *, arity: int | None = None) -> dict[str, Array]:
        """One batch to trace a model with: two to four samples, unless the model needs another number.

        Without `specs` the keys are the data's own, or "0", "1" and so on, and labels are left out. `arity` is then
        the number of positional inputs, which tells `(x, labels)` from `(x1, x2)`.
        """
        if specs is None:
            records = self._contents.records(Wanted(None, arity))
            guessed = guess_specs(records, arity, self._preprocess)
            samples = Samples(records[:_EXAMPLE_SEARCH], guessed, self._preprocess)
        else:
            samples = self._samples(tuple(specs))
        return samples.batch(_example_samples(samples)).feeds

    def nones(self) -> tuple[str, ...]:
        """The keys that `example` lacks because the data has None there."""
        return self._contents.records(Wanted(None, None))[0].nones

    def _samples(self, specs: tuple[InputSpec, ...]) -> Samples:
        if not specs:
            raise DataError("the model has no inputs, so there is nothing to feed the data to.")
        if specs not in self._bound:
            self._bound[specs] = Samples(self._contents.records(Wanted(specs, len(specs))), specs, self._preprocess)
        return self._bound[specs]


def open_data(data: object, preprocess: Preprocess | None = None) -> Source:
    """Open a path, arrays, tensors, or an iterable of them. An iterable is read here, once."""
    if isinstance(data, Source):
        return data
    preprocess = preprocess or Preprocess()
    items = data if isinstance(data, list | tuple) else [data]
    names = [os.fsdecode(item) for item in items if isinstance(item, str | os.PathLike)]
    if not names or len(names) < len(items):
        return Source(open_object(data), preprocess, [])
    if "" in names:
        raise DataError("the data's path is empty. Name a file or a folder.")
    paths = [Path(os.path.expanduser(name)) for name in names]  # noqa: PTH111 (Path's raises for an unknown user)
    contents, files = open_paths(paths, preprocess)
    return Source(contents, preprocess, list(dict.fromkeys([*paths, *files])))


def _example_samples(samples: Samples) -> list[int]:
    if samples.fixed_batch > 1:
        return list(map(int, grouped(samples)[0]))
    alike: dict[Hashable, list[int]] = {}
    for sample in range(min(len(samples), _EXAMPLE_SEARCH)):
        alike.setdefault(samples.key(sample), []).append(sample)
    chosen = next((found for found in alike.values() if len(found) > 1), [0])[:_EXAMPLE_SAMPLES]
    # Tracers take an axis of length 1 for a constant, so a lone sample is given twice.
    return chosen * 2 if len(chosen) == 1 and samples.can_repeat(chosen[0]) else chosen

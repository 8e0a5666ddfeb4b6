"""Data that fits a model, in a fixed order."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from qcompiler.data.decoders import Decoder
from qcompiler.data.samples import Samples, digest
from qcompiler.data.spec import Batch
from qcompiler.errors import DataError

FEW_SAMPLES = 32
_COMPARED_SAMPLES = 256


class Dataset:
    """Samples that are read on demand. Every pass gives the same ones in the same order.

    Where the model fixes its batch, the samples of a batch stay together in every subset and order: the axis might
    be no batch at all.
    """

    def __init__(self, samples: Samples, groups: NDArray[np.int64], warnings: list[str]) -> None:
        self._samples = samples
        self._groups = groups  # a row per fixed batch; otherwise a row per sample
        self.warnings = warnings

    def __len__(self) -> int:
        return self._groups.size

    @property
    def has_labels(self) -> bool:
        return self._samples.has_labels

    @property
    def origin(self) -> Samples:
        """What it is a part of, or all of."""
        return self._samples

    @property
    def numbers(self) -> NDArray[np.int64]:
        """Each sample's place in the data as it was given, in this dataset's order."""
        return self._groups.ravel()

    @property
    def states(self) -> Mapping[str, str]:
        """By output, the input that it is fed into at the next step."""
        return {} if self._samples.loop is None else self._samples.loop.states

    @property
    def decoder(self) -> Decoder | None:
        """The model's interface, if the samples are windows of tokens."""
        return None if self._samples.loop is None else self._samples.loop.decoder

    def follows(self) -> NDArray[np.bool_]:
        """For each of `batches(1)`, whether it is the step after the one before it."""
        loop = self._samples.loop
        return np.zeros(len(self._groups), bool) if loop is None else loop.follows(self._groups)

    def batches(self, size: int) -> Iterator[Batch]:
        """Batches of at most `size` samples of equal shape, or of the size that the model fixes."""
        if size < 1:
            raise DataError(f"the batch size must be at least 1, not {size}.")
        if self._samples.fixed_batch > 1:
            for group in self._groups:
                yield self._samples.batch(group.tolist())
            return
        for _, alike in itertools.groupby(map(int, self._groups.flat), self._samples.key):
            while chosen := list(itertools.islice(alike, size)):
                yield self._samples.batch(chosen)

    def sample(self, n: int) -> Dataset:
        """At most `n` samples, evenly spread; but at least one fixed batch."""
        if n < 1:
            raise DataError(f"the number of samples must be at least 1, not {n}.")
        return self._subset(spread(len(self._groups), max(1, n // self._samples.fixed_batch)))

    def split(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """The rest, and a random `fraction` that is held out. Neither is empty."""
        total = len(self._groups)
        if not 0 < fraction < 1:
            raise DataError(f"the share of samples to hold out must be between 0 and 1, not {fraction}.")
        if total < 2:
            raise DataError("the data fills only one run of the model, so none can be held out. Give more samples.")
        held = min(max(round(fraction * total), 1), total - 1)
        order = np.random.default_rng(seed).permutation(total)
        if (loop := self._samples.loop) is not None:  # steps stay together, so that a state can drift along them
            stretches = loop.stretches(self._groups)
            order = np.concatenate([stretches[at] for at in np.random.default_rng(seed).permutation(len(stretches))])
        return self._subset(np.sort(order[held:])), self._subset(np.sort(order[:held]))

    def cut(self, last: int) -> tuple[Dataset, Dataset]:
        """The rest, and the `last` runs."""
        rows = np.arange(len(self._groups))
        return self._subset(rows[:-last]), self._subset(rows[-last:])

    def extremes_first(self, n: int) -> tuple[Dataset, Dataset]:
        """About `n` samples, evenly spread, with those that hold the inputs' extremes; and the rest."""
        runs = (batch.feeds.values() for batch in self.batches(1))
        ends = [[(-x.min(initial=0), x.max(initial=0)) for x in run if x.dtype.kind == "f"] for run in runs]
        even = spread(len(self._groups), max(1, n // self._samples.fixed_batch))
        first = np.union1d(even, np.argmax(np.reshape(ends, (len(ends), -1)), 0)) if ends[0] else even
        return self._subset(first), self._subset(np.setdiff1d(np.arange(len(self._groups)), first))

    def shuffled(self, seed: int) -> Dataset:
        return self._subset(np.random.default_rng(seed).permutation(len(self._groups)))

    def shard(self, rank: int, world: int) -> Dataset:
        """One of `world` parts that hold each sample once. Their lengths differ by at most one sample or batch."""
        if not 0 <= rank < world:
            raise DataError(f"there is no shard {rank} of {world}: the rank counts from 0.")
        return self._subset(np.arange(rank, len(self._groups), world))

    def stretch(self, rank: int, world: int) -> tuple[int, Dataset]:
        """Like `shard`, but consecutive samples, and with the number of the first."""
        start, stop = (len(self._groups) * each // world for each in (rank, rank + 1))
        return start * self._groups.shape[1], self._subset(np.arange(start, stop))

    def chunks(self, size: int) -> list[Dataset]:
        """Consecutive parts of nearly equal length, each of at most `size` samples or else of one fixed batch."""
        count = -(-len(self._groups) // max(1, size // self._samples.fixed_batch))
        return [self._subset(rows) for rows in np.array_split(np.arange(len(self._groups)), count)]

    def _subset(self, rows: NDArray[np.int64]) -> Dataset:
        return Dataset(self._samples, self._groups[rows], list(self.warnings))


def spread(total: int, n: int) -> NDArray[np.int64]:
    """One index from each of `n` equal stretches. A random one, since a stride could follow a cycle of labels."""
    if n >= total:
        return np.arange(total)
    edges = np.arange(n + 1) * total // n
    return np.random.default_rng(0).integers(edges[:-1], edges[1:])


def checked(samples: Samples, warnings: list[str]) -> Dataset:
    """All of `samples`, with their values checked and anything doubtful about them in the warnings."""
    samples.scan()
    groups = grouped(samples)
    warnings = [*warnings, *samples.warnings]
    if repeats := groups.size - len(samples):
        warnings.append(
            f"The model takes batches of exactly {samples.fixed_batch}, which the {len(samples)} samples do not fill: "
            f"{repeats} repeat(s) of them make up the rest."
        )
    if len(samples) < FEW_SAMPLES:
        warnings.append(
            f"The data has only {len(samples)} sample(s), too few for reliable ranges and figures. Give 100 or more."
        )
    if _all_alike(samples):
        warnings.append("The samples are all alike, so they say little about real input. Give varied, real samples.")
    return Dataset(samples, groups, warnings)


def grouped(samples: Samples) -> NDArray[np.int64]:
    """The samples' numbers, in rows of the model's fixed batch. A short row is filled with repeats of itself."""
    size = samples.fixed_batch
    if size == 1:
        return np.arange(len(samples)).reshape(-1, 1)
    by_key: dict[Hashable, list[int]] = {}
    for sample in range(len(samples)):
        by_key.setdefault(samples.key(sample), []).append(sample)
    rows = [alike[start : start + size] for alike in by_key.values() for start in range(0, len(alike), size)]
    return np.array([np.resize(row, size) for row in sorted(rows)])


def _all_alike(samples: Samples) -> bool:
    chosen = spread(len(samples), _COMPARED_SAMPLES).tolist()
    digests = (list(map(digest, samples.batch([sample]).feeds.values())) for sample in chosen)
    first = next(digests)
    return len(chosen) > 1 and all(other == first for other in digests)

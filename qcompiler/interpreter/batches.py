"""The samples of each training step, and this process's share of them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qcompiler.data import Dataset
from qcompiler.distributed.devices import World
from qcompiler.interpreter.ops.dtypes import as_tensor
from qcompiler.ir.model import Array

_DRAWS = 4


class Share(NamedTuple):
    """Samples for one run of the model."""

    feeds: dict[str, Tensor]
    labels: Tensor | None
    weight: float  # their part of the step's samples, over all processes
    draws: Array  # a row of uniform random numbers for each sample
    numbers: Array  # of the samples, as `Dataset.numbers` has them


class Batches:
    """A step's samples depend on the seed and its number alone, so neither resuming nor more processes change them.

    `size` counts the samples of all processes. A model that takes fewer at a time, or samples of several shapes, get
    several runs in a step.
    """

    def __init__(self, data: Dataset, size: int, seed: int, world: World, most_at_once: int | None = None) -> None:
        self._data, self._size, self._seed, self._world = data, size, seed, world
        self._most_at_once = most_at_once or size
        self._epoch, self._chunks = 0, self._shuffled(0)
        self.per_epoch = len(self._chunks)

    def at(self, step: int) -> Iterator[Share]:
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._epoch, self._chunks = epoch, self._shuffled(epoch)
        chunk, world = self._chunks[index], self._world
        own = chunk.shard(world.rank, world.size)
        draws = np.random.default_rng([self._seed, step]).random((len(chunk) * world.size, _DRAWS))
        draws = draws[world.rank :: world.size]
        numbers = own.numbers
        for batch in own.batches(self._most_at_once):
            labels = None if batch.labels is None else as_tensor(batch.labels).to(world.device)
            feeds = on_device(batch.feeds, world.device)
            yield Share(feeds, labels, batch.size / len(chunk), draws[: batch.size], numbers[: batch.size])
            draws, numbers = draws[batch.size :], numbers[batch.size :]

    def _shuffled(self, epoch: int) -> list[Dataset]:
        return self._data.shuffled((self._seed << 32) + epoch).chunks(self._size)


def on_device(feeds: Mapping[str, Array], device: torch.device) -> dict[str, Tensor]:
    """Images are stored channels-last, whatever their axes: convolutions are faster on that, and keep it."""
    tensors = {name: as_tensor(array).to(device) for name, array in feeds.items()}
    return {
        name: x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 and x.shape[1] <= 4 else x
        for name, x in tensors.items()
    }

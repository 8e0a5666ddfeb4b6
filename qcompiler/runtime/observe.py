"""One run over the data that feeds any number of collectors. Memory does not grow with the sample count."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol, Self, runtime_checkable

import numpy as np

from qcompiler.data import Batch, Dataset
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program
from qcompiler.runtime import padding
from qcompiler.runtime.session import Session
from qcompiler.runtime.taps import tapped
from qcompiler.threads import in_threads, one_ahead

_BATCH_BYTES = 32 << 20  # of the tensors that one run hands back


class Collector(Protocol):
    def update(self, x: Array, first: int) -> None:
        """Take in values of a tensor, never empty, whose first axis counts samples from number `first`."""


@runtime_checkable
class Mergeable(Collector, Protocol):
    """One that keeps all its state to itself, and so can be fed in another thread or process."""

    def merge(self, other: Self) -> None:
        """Take in what a fresh copy has collected from later samples."""


def observe(
    program: Program,
    data: Dataset,
    wanted: Sequence[tuple[str, Collector]],
    most_samples: int,
    advance: Callable[[int], None] = lambda samples: None,
    first: int = 0,
    device: str = "cpu",
) -> None:
    """Show each collector its tensor's float values on `data`, in batches of at most `most_samples`.

    `first` is the number of the first sample, where `data` is a part of more.
    """
    collectors: dict[str, list[Collector]] = defaultdict(list)
    for name, collector in wanted:
        collectors[name].append(collector)
    if not collectors:
        return
    attention, whole = padding.attention_tensor(program), padding.channels_first(program)
    model, taps = tapped(program, list(dict.fromkeys([*collectors, *filter(None, [attention])])))
    session = Session(model, device=device)
    apart = all(isinstance(collector, Mergeable) for _, collector in wanted)

    def show(results: dict[str, Array], real: Array | None, first: int, name: str) -> None:
        for values in (values for values in taps[name].values(results) if values.size):
            for offset, part in padding.without_padding(values, None if name in whole else real):
                for collector in collectors[name]:
                    collector.update(part, first + offset)

    for size, results in _runs(session, data, most_samples):
        real = None if attention is None else padding.real_positions(results[attention], size)
        elements = sum(array.size for array in results.values()) if apart else 0
        with np.errstate(all="ignore"):  # a model may well compute infinities; collectors record that it did
            list(in_threads(partial(show, results, real, first), list(collectors), elements))
        first += size
        del results
        advance(size)


def _runs(session: Session, data: Dataset, most_samples: int) -> Iterator[tuple[int, dict[str, Array]]]:
    trial = next(data.batches(1))
    per_sample = sum(array.nbytes for array in session.run(trial.feeds)) / trial.size
    batches = data.batches(int(np.clip(_BATCH_BYTES // max(per_sample, 1), 1, most_samples)))

    def run(batch: Batch) -> tuple[int, dict[str, Array]]:
        return batch.size, dict(zip(session.outputs, session.run(batch.feeds), strict=True))

    return (one_ahead if per_sample < 2 * _BATCH_BYTES else map)(run, batches)

"""The float model that results are held against. What has been run on it is not run again."""

from __future__ import annotations

import timeit
from collections.abc import Hashable

from qcompiler.data import Dataset
from qcompiler.errors import ModelError
from qcompiler.ir.model import Model, graphs
from qcompiler.measure.perplexity import TextReference
from qcompiler.measure.quality import Metric, Reference
from qcompiler.runtime.session import Session, is_random

_BATCH = 16
_SMALL_BYTES = 2e6
_KEPT_BYTES = 100e6  # a session holds a packed copy of the weights


class Original:
    def __init__(self, model: Model) -> None:
        self.model = model
        self._session: Session | None = None
        self._batch_size: int | None = None
        self._seconds: float | None = None
        self._references: dict[Hashable, Reference] = {}

    @property
    def is_small(self) -> bool:
        """Whether it runs in no time."""
        return self.model.nbytes < _SMALL_BYTES

    def session(self) -> Session:
        """A random model gets a new one each time, which then draws the same noise.

        Quantizers that the model came with run as written: an integer kernel's sums may clip.
        """
        session = self._session or Session(self.model, "exact" if self._has_quantizers else "default")
        if not (self.model.is_huge or is_random(self.model)):
            self._session = session
        return session

    def as_users_run_it(self) -> Session:
        return Session(self.model) if self._has_quantizers else self.session()

    @property
    def _has_quantizers(self) -> bool:
        return any(n.op_type == "DequantizeLinear" for graph in graphs(self.model.proto.graph) for n in graph.node)

    def make_room(self) -> None:
        """For another session of the float model."""
        if self.model.nbytes > _KEPT_BYTES:
            self._session = None

    def batch_size(self, data: Dataset) -> int:
        """One for a model that declares a free batch but has a batch of one written into it."""
        if data.decoder is not None:  # whose logits are large
            return 1
        if self._batch_size is None:
            session, few = self.session(), data.sample(2)
            singles = [session.run(batch.feeds) for batch in few.batches(1)]
            try:
                together = [session.run(batch.feeds) for batch in few.batches(2)]
            except ModelError:
                together = []
            sizes = [sum(getattr(each, "size", 0) for run in runs for each in run) for runs in (singles, together)]
            self._batch_size = _BATCH if together and sizes[0] == sizes[1] else 1
        return self._batch_size

    def seconds_per_sample(self, data: Dataset) -> float:
        """Of the quicker of two runs, as a session's first is slow."""
        if self._seconds is None:
            session, batch = self.session(), next(data.batches(1))
            self._seconds = min(timeit.repeat(lambda: session.run(batch.feeds), repeat=2, number=1)) / batch.size
        return self._seconds

    def reference(self, data: Dataset, metric: Metric | None = None) -> Reference:
        if (key := (data.origin, data.numbers.tobytes(), id(metric))) not in self._references:
            self._references[key] = reference_on(self.session(), data, min(self.batch_size(data), 4), metric)
        return self._references[key]


def reference_on(session: Session, data: Dataset, batch_size: int, metric: Metric | None = None) -> Reference:
    decoder = data.decoder
    return Reference(session, data, batch_size, metric) if decoder is None else TextReference(session, data, decoder)

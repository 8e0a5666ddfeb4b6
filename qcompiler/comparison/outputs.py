"""Two models' outputs, side by side over all of the data."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from qcompiler.comparison.similarity import Likeness, Metrics
from qcompiler.data import Dataset
from qcompiler.measure.errors import aligned, as_array, by_channel, finite, unmasked
from qcompiler.measure.quality import Quality, Scorecard
from qcompiler.measure.readings import Reading
from qcompiler.report.comparison import OutputComparison
from qcompiler.runtime.session import Session


def compare_outputs(
    sessions: tuple[Session, Session],
    data: Dataset,
    readings: Sequence[Reading],
    metrics: Metrics,
    advance: Callable[[int], None],
) -> tuple[tuple[OutputComparison, ...], Quality]:
    """`sessions` run the float model and the quantized one."""
    card, details, done = Scorecard(readings), [Likeness(metrics) for _ in readings], 0
    for batch in data.batches(1):
        wanted, got = ([as_array(each) for each in session.run(batch.feeds)] for session in sessions)
        card.update(wanted, got, batch.size, batch.labels)
        for reading, detail, pair in zip(readings, details, map(aligned, wanted, got), strict=True):
            if reading.kind != "integers" and pair[0].size:
                detail.apply_metrics(reading.name, *pair)
                detail.update(*(by_channel(finite(each), 1 if each.ndim > 3 else -1) for each in unmasked(*pair)))
        advance(done := done + batch.size)
    quality = card.result()
    found = (
        OutputComparison(
            name=own.name,
            similarity=None if own.sqnr_db is None else detail.result(),
            worst_channels_db=own.worst_channels_db,
            agreement=own.agreement,
            quality=own,
        )
        for own, detail in zip(quality.outputs, details, strict=True)
    )
    return tuple(found), quality

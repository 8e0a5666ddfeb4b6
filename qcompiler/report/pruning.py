"""The report of pruning."""

from __future__ import annotations

from collections import defaultdict
from typing import Literal

from qcompiler.log import listing
from qcompiler.report.records import MOST_LINES, Measured, Record, Rows
from qcompiler.report.run import Run
from qcompiler.report.tables import count, labelled, size


class Footprint(Record):
    """What a model costs, counted on the model itself."""

    size_bytes: int  # of the file
    weight_bytes: int  # of all float constants
    macs: int  # for one sample
    latency_ms: float | None  # likewise


class KeepLimit(Record):
    key: Literal["weights", "macs"]
    asked: str
    limit: int  # bytes or MACs
    used: int

    def text(self, figure: int) -> str:
        return size(figure) if self.key == "weights" else count(figure)


class PrunedLayer(Record):
    """The output channels of a Conv, ConvTranspose, Gemm or MatMul, numbered as in the original."""

    name: str
    op: str
    mask: tuple[bool, ...]  # True where the channel is kept
    scores: tuple[float | None, ...]  # higher matters more; None where the channel could not be removed
    group: int | None  # layers with the same number lose channels together; None for one that can lose none
    reason: str | None  # why it is left whole

    @property
    def channels(self) -> int:
        return len(self.mask)

    @property
    def kept(self) -> int:
        return sum(self.mask)


class PruningReport(Measured):
    """What `prune` removed, and how good the result is."""

    kind: Literal["pruning"] = "pruning"
    method: Literal["hessian", "magnitude", "function"]  # of scoring
    repaired: bool
    fitted_samples: int  # that scores and repair saw
    before: Footprint
    after: Footprint
    budgets: tuple[KeepLimit, ...]
    layers: tuple[PrunedLayer, ...]
    run: Run | None = None  # from `job.runs.run_of`

    def __str__(self) -> str:
        return labelled(self._rows())

    def _rows(self) -> Rows:
        cut = [layer for layer in self.layers if layer.kept < layer.channels]
        removed, total = sum(each.channels - each.kept for each in cut), sum(each.channels for each in self.layers)
        how = f"by {'your function' if self.method == 'function' else self.method} scores"
        how += ", then repaired" if self.repaired else ", with no repair"
        yield from self._verdict()
        yield "Pruned", f"{removed} of {total} channels, in {len(cut)} of {len(self.layers)} layers, {how}"
        yield "Checked", f"ONNX checker; ONNX Runtime against the original on {self._samples}"
        yield from self._quality()
        old, new = self.before, self.after
        for label, text, key in (("Size", size, "size_bytes"), ("MACs", count, "macs")):
            before, after = getattr(old, key), getattr(new, key)
            yield label, f"{text(before)} → {text(after)} ({after / max(before, 1):.0%})"
        for each in self.budgets:
            yield "Budget", f"{each.key}={each.asked} holds: {each.text(each.used)} of {each.text(each.limit)}"
        if old.latency_ms and new.latency_ms:
            speed = old.latency_ms / new.latency_ms
            yield "Latency", f"{old.latency_ms:.3g} ms → {new.latency_ms:.3g} ms ({speed:.2f}× the speed)"
        whole = defaultdict(list)
        for layer in self.layers:
            if layer.reason is not None:
                whole[layer.reason].append(layer.name)
        for reason, names in list(whole.items())[:MOST_LINES]:
            yield "Whole", f"{listing(names)}: {reason}"
        if len(whole) > MOST_LINES:
            yield "Whole", f"and {sum(map(len, list(whole.values())[MOST_LINES:]))} more layers"
        yield from self._remarks()

"""What the reports of all commands have in common. `model_dump_json` writes one, and `model_validate_json` reads it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field

from qcompiler.log import Kind, Log
from qcompiler.measure.quality import Quality
from qcompiler.measure.tally import OutputQuality
from qcompiler.measure.verdict import Verdict
from qcompiler.version import __version__

FORMAT_VERSION = 1
MOST_LINES = 6  # of a summary, for one topic

Rows = Iterator[tuple[str, str]]  # of a summary: a label, and a line of text


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Paged(Record):
    """A command's whole report, which a notebook shows as its page."""

    _framed: ClassVar[Callable[[Any], str]]  # the package sets it: the page knows records, and they do not know it

    format_version: int = Field(default=FORMAT_VERSION, le=FORMAT_VERSION)
    version: str = __version__
    verdict: Verdict | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    warning_kinds: dict[str, Kind] = {}  # by text

    def _verdict(self) -> Rows:
        if self.verdict is not None:
            yield "Verdict", f"{self.verdict.level.upper()}. {self.verdict.reason}"
            yield "Next", self.verdict.step

    def _remarks(self) -> Rows:
        yield from (("Note", text) for text in self.notes)
        yield from (("Warning", text) for text in self.warnings if text != str(self.verdict))

    def _repr_html_(self) -> str:
        return Paged._framed(self)


def remarks_of(log: Log) -> dict[str, Any]:
    """The fields of `Paged` that come from the log."""
    return {"notes": tuple(log.notes), "warnings": tuple(log.warnings), "warning_kinds": dict(log.warnings)}


class Measured(Paged):
    """The report on a model that was held against the one that it was made from."""

    target: str
    samples: int  # that the quality was measured on
    held_out: bool  # whether they were kept from all fitting
    outputs: tuple[OutputQuality, ...]
    score: float | None  # top-1 in percent, or the user's metric
    float_score: float | None
    seconds: dict[str, float]  # by pass or stage

    @property
    def sqnr_db(self) -> float | None:
        """Of the worst float output."""
        return min((output.sqnr_db for output in self.outputs if output.sqnr_db is not None), default=None)

    @property
    def agreement(self) -> float | None:
        """Of the worst output that has predictions."""
        return min((output.agreement for output in self.outputs if output.agreement is not None), default=None)

    @property
    def _samples(self) -> str:
        if not self.samples:
            return "made-up input"
        unit = "windows of text" if any(output.kind == "tokens" for output in self.outputs) else "samples"
        return f"{self.samples} {'held-out' if self.held_out else 'calibration'} {unit}"

    def _quality(self) -> Rows:
        outputs = sorted(self.outputs, key=lambda output: output.worst_channels_db or 0)
        for output in outputs[:MOST_LINES]:
            yield "Quality", f"'{output.name}': {', '.join(output.figures)}"
        if len(outputs) > MOST_LINES:
            yield "Quality", f"and {len(outputs) - MOST_LINES} better outputs"
        if self.score is not None:
            yield "Score", f"{self.float_score:.4g} → {self.score:.4g}"


def figures_of(quality: Quality) -> dict[str, Any]:
    """The fields of `Measured` that come from a measurement."""
    return {key: getattr(quality, key) for key in ("samples", "outputs", "score", "float_score")}

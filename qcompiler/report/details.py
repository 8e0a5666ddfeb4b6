"""The reports of `quantize` and `finetune`, with what `--report` measures besides."""

from __future__ import annotations

from typing import Literal

from pydantic import Field

from qcompiler.ir.plan import Timeline
from qcompiler.report.advice import Advice
from qcompiler.report.comparison import Comparison
from qcompiler.report.records import Record
from qcompiler.report.run import Run
from qcompiler.report.schema import Report
from qcompiler.report.training import TrainingReport
from qcompiler.resources.ledger import LayerUsage


class Details(Record):
    """Of the written model, layer by layer."""

    advice: tuple[Advice, ...] = ()  # one for each warning
    layer_usage: tuple[LayerUsage, ...] = ()
    scopes: dict[str, str] = Field(default_factory=dict)  # by node, its PyTorch module or Keras layer
    comparison: Comparison | None = None
    unmeasured: tuple[str, ...] = ()  # what is missing from these, and why
    run: Run | None = None


class DetailedReport(Details, Report):
    kind: Literal["quantization"] = "quantization"


class DetailedTraining(Details, TrainingReport):
    kind: Literal["training"] = "training"
    size_bytes: int | None = None
    schedule: Timeline | None = None

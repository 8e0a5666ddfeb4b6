"""The work that `report` and `tensorboard` add to `quantize` and `finetune`. A run with neither never imports it."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qcompiler import extras
from qcompiler.comparison import compare_models, conformed
from qcompiler.errors import ModelError, QCompilerError, brief
from qcompiler.files import Files, PathLike
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from qcompiler.ir.program import Program
from qcompiler.job.job import Job
from qcompiler.job.runs import run_of
from qcompiler.measure.verdict import GOOD_DB
from qcompiler.qdq.lift import lift
from qcompiler.report.advice import Situation, advised
from qcompiler.report.details import DetailedReport, DetailedTraining
from qcompiler.report.schema import Report
from qcompiler.report.training import TrainingReport
from qcompiler.resources.ledger import Ledger
from qcompiler.runtime.sizes import sizes

if TYPE_CHECKING:
    from qcompiler.data import Dataset
    from qcompiler.report.board import Board

_SAMPLES = 32


class Detailing:
    """Made before any work, so that a folder that cannot be written is refused at once."""

    def __init__(self, report: PathLike | None, tensorboard: PathLike | None, files: Files) -> None:
        self._report, self._tensorboard = report, tensorboard
        self._board: Board | None = None
        if tensorboard is not None:
            extras.require("tensorboard", "--tensorboard")
            files.writes_in(tensorboard, "TensorBoard's folder")

    def follow(self, job: Job, program: Program | None = None) -> None:
        """Once the job is open."""
        if self._tensorboard is not None:
            from qcompiler.report.board import Board

            self._board = Board(Path(self._tensorboard))
            job.log.watch = self._board.curves
            if program is not None:
                self.stage("read", program)

    def stage(self, name: str, program: Program) -> None:
        if self._board is not None:
            self._board.stage(name, program)

    def of_quantization(
        self, report: Report, model: Model, job: Job, given: object, call: dict[str, Any]
    ) -> DetailedReport:
        """`given` is the model as the caller gave it, and `call` the arguments that are not in the config."""
        run = run_of("quantize", given, config=job.config, **call)
        levels = [each.worst_channels_db for each in report.outputs if each.worst_channels_db is not None]
        spent = time.monotonic() - job.log.began
        situation = Situation(run, report.target, report.float_latency_ms, spent, report.score is not None)
        # Findings take dozens of runs, and a good result needs no remedy.
        is_far = report.verdict is not None and report.verdict.kind in ("far", "untrained")
        findings = self._report is not None and (is_far or min(levels, default=GOOD_DB) < GOOD_DB)
        found = self._measured(model, job.source, job.final_reference.data, job, str(report), findings)
        found.pop("schedule", None)
        return DetailedReport(**dict(report), **found, advice=advised(report, situation), run=run)

    def of_training(
        self,
        report: TrainingReport,
        model: Model,
        teacher: Model | None,
        job: Job,
        given: object,
        call: dict[str, Any],
    ) -> DetailedTraining:
        run = run_of("finetune", given, **call)
        advice = advised(report, Situation(run, job.target.name, seconds=report.seconds))
        if teacher is not None:
            with contextlib.suppress(ModelError):  # the comparison then says what is wrong
                teacher = conformed(teacher, model)[0]
        found = self._measured(model, teacher, job.data, job, str(report), findings=False)
        return DetailedTraining(**dict(report), **found, advice=advice, run=run, size_bytes=model.nbytes)

    def _measured(
        self, model: Model, source: Model | None, data: Dataset, job: Job, summary: str, findings: bool
    ) -> dict[str, Any]:
        """The model is verified by now, so what cannot be measured is said, and does not cost the result."""
        found: dict[str, Any] = {"unmeasured": []}
        job.progress("report", 0, 0)
        if self._board is not None:
            self._board.text("summary", summary)
        if model.is_huge or job.remainder is not None or job.decoder is not None:
            reason = "ONNX Runtime runs only a part of it" if job.remainder else "it would take too much memory"
            return {"unmeasured": [f"The model was not measured layer by layer: {reason}."]}
        program = lift(model)
        found["scopes"] = {node.name: node.scope for node in program.nodes() if node.scope}
        try:
            ledger = Ledger(program, job.target, sizes(program, job.example))
            found |= {"layer_usage": ledger.layers(), "schedule": ledger.timeline()}
        except QCompilerError as error:
            found["unmeasured"].append(f"The layers' sizes were not counted: {brief(error)}")
        if self._board is not None:
            self._board.graph(serialize.read(model))
            self._board.weights(program)
            self._board.widths(found.get("layer_usage", ()))
        del program
        if source is None:
            found["unmeasured"].append("The layers' errors were not measured: that takes a float model, as --teacher.")
            return found
        try:
            own = compare_models(
                source, model, data.sample(_SAMPLES), samples=_SAMPLES, findings=findings, progress=job.progress
            )
            warnings = tuple(text for text in own.warnings if text != str(own.verdict) and text not in job.log.warnings)
            kinds = {text: own.warning_kinds[text] for text in warnings}
            # The run has its verdict, from more samples.
            found["comparison"] = own.model_copy(update={"verdict": None, "warnings": warnings, "warning_kinds": kinds})
        except (QCompilerError, MemoryError) as error:
            found["unmeasured"].append(f"The layers' errors were not measured: {brief(error)}")
        if self._board is not None and "comparison" in found:
            self._board.similarity(found["comparison"].layers)
        return found

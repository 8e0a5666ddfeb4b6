"""The checks that every written model goes through, whichever command made it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from qcompiler.errors import ModelError, VerificationError
from qcompiler.ir.model import Model, graphs
from qcompiler.job.job import Job
from qcompiler.measure.quality import Quality, Reference
from qcompiler.report.records import figures_of, remarks_of
from qcompiler.runtime.session import Mode, Session
from qcompiler.runtime.speed import latencies_ms
from qcompiler.runtime.validation import validate

_TIMED_SECONDS = 0.4
_SLOWER = 1.05  # less is within the noise of timing
# With these a model may, like a detector, give more or fewer results when its numbers change.
_SIZED_BY_VALUES = ("NonZero", "NonMaxSuppression", "Compress", "Unique", "Range", "If", "Loop")


@dataclass(frozen=True)
class Verified:
    job: Job
    quality: Quality
    latency_ms: float | None = None  # of one sample
    float_latency_ms: float | None = None

    @property
    def is_slower(self) -> bool:
        return bool(self.latency_ms and self.float_latency_ms and self.latency_ms > _SLOWER * self.float_latency_ms)

    def fields(self) -> dict[str, Any]:
        """Those of a `Measured` report, with all that the log has by now."""
        job = self.job
        own = {
            "target": job.target.name,
            "held_out": job.samples.held_out is not None,
            "seconds": dict(job.log.seconds),
        }
        return own | figures_of(self.quality) | remarks_of(job.log)


def verify(
    model: Model, job: Job, mode: Mode = "default", timed: bool = True, reference: Reference | None = None
) -> Verified:
    """Hold the bytes that the user will get to ONNX's checker, to the runtime, and to the float model's outputs."""
    session, fault = validate(model, job.source, mode)
    if fault:
        job.log.warn(f"ONNX's checker refuses the float model, and the result too: {fault}")
    reference = reference or job.final_reference
    try:
        outputs = reference.outputs_of(session)
    except ModelError as error:
        raise VerificationError(f"the result does not run where the float model does: {error}") from error
    nodes = (node for graph in graphs(job.source.proto.graph) for node in graph.node)
    if not any(node.op_type in _SIZED_BY_VALUES or node.domain for node in nodes):
        for wanted, got in zip(reference.wanted, outputs, strict=True):
            for name, want, have in zip(reference.names, wanted, got, strict=True):
                if want.shape != have.shape:
                    raise VerificationError(f"output '{name}' has shape {have.shape}, and not {want.shape}.")
    quality = reference.judge(outputs)
    if timed and job.source.is_huge:
        job.log.note("Latency was not measured: that would take one more copy of the weights in memory.")
    elif timed:
        sessions = [session if mode == "default" else Session(model), job.original.session()]
        return Verified(job, quality, *latencies_ms(sessions, next(reference.data.batches(1)).feeds, _TIMED_SECONDS))
    return Verified(job, quality)

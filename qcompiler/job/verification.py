"""The checks that every written model goes through, whichever command made it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from qcompiler.data.dataset import FEW_SAMPLES
from qcompiler.data.decoders import TOKENS
from qcompiler.errors import ModelError, VerificationError
from qcompiler.ir.model import Array, Model, graphs
from qcompiler.job.job import Job
from qcompiler.measure.floors import blame
from qcompiler.measure.perplexity import pieces
from qcompiler.measure.quality import Quality, Reference
from qcompiler.measure.verdict import GOOD_DB, Verdict, Way, verdict_on, verdict_without_data
from qcompiler.report.records import figures_of, remarks_of
from qcompiler.report.schema import Prompt
from qcompiler.runtime.session import Mode, Runner, Session
from qcompiler.runtime.speed import SLOWER, latencies_ms
from qcompiler.runtime.validation import validate

_TIMED_SECONDS = 0.4
_PROMPT = 128  # tokens
# With these a model may, like a detector, give more or fewer results when its numbers change.
_SIZED_BY_VALUES = ("NonZero", "NonMaxSuppression", "Compress", "Unique", "Range", "If", "Loop")


@dataclass(frozen=True)
class Verified:
    job: Job
    quality: Quality
    latency_ms: float | None = None  # of one sample
    float_latency_ms: float | None = None
    prompt: Prompt | None = None  # of a decoder, whose latency is then that of one more token

    @property
    def is_slower(self) -> bool:
        return bool(self.latency_ms and self.float_latency_ms and self.latency_ms > SLOWER * self.float_latency_ms)

    def fields(self, way: Way | None = None) -> dict[str, Any]:
        """Those of a `Measured` report, with the verdict, and all that the log has by now."""
        job = self.job
        quality, config = self.quality, job.config
        own: dict[str, Any] = {
            "target": job.target.name,
            "held_out": job.samples.held_out is not None,
            "seconds": dict(job.log.seconds),
        }
        if job.is_blind:
            job.log.warn(str(verdict := verdict_without_data(quality, blame(job.log))), verdict.kind)
            unmeasured = {"verdict": verdict, "samples": 0, "outputs": (), "score": None, "float_score": None}
            return own | unmeasured | remarks_of(job.log)
        is_safe = quality.level_db >= GOOD_DB and quality.samples >= FEW_SAMPLES and not config.is_narrow
        if job.samples.held_out is None and not is_safe:
            job.log.doubts.append("The figures are from samples that it was fitted on: too few to hold any out.")
        return own | {"verdict": judged(self.quality, job, way)} | figures_of(self.quality) | remarks_of(job.log)


def judged(quality: Quality, job: Job, way: Way | None = None) -> Verdict:
    """The verdict, which is a warning too unless it is good. A floor is no way out where widths cannot grow."""
    if quality.label_fault:
        job.log.warn(f"Top-1 says nothing, as the labels cannot be right. {quality.label_fault}", "labels")
    is_stuck = not job.target.runtime.float_fallback or job.config.spends
    verdict = verdict_on(quality, job.log.doubts, way or ("training" if is_stuck else "floor"), blame(job.log))
    if verdict.level != "good":
        job.log.warn(str(verdict), verdict.kind)
    return verdict


def verdict_after_training(quality: Quality | None, top1: float | None, job: Job) -> Verdict:
    """`quality` is against the teacher, if there is one. What labels have taught need not be the teacher's answer."""
    if quality is None:
        scored = "" if top1 is None else f"Top-1 is {top1:.1f}% on held-out samples. "
        step = "Run `qcompiler compare` with the float model, or give that as --teacher."
        return Verdict("check it", f"{scored}There was no float model to hold the result against.", step)
    if quality.drop is not None and quality.drop <= 0 and not quality.label_fault and len(quality.outputs) == 1:
        reason = f"Top-1 is {quality.score:.1f}% on held-out samples, and the teacher's {quality.float_score:.1f}%."
        return Verdict("good", reason, "Try it in its runtime.")
    return judged(quality, job, "more training")


def verify(
    model: Model, job: Job, mode: Mode = "default", timed: bool = True, reference: Reference | None = None
) -> Verified:
    """Hold the bytes that the user will get to ONNX's checker, to the runtime, and to the float model's outputs."""
    session, fault = validate(model, job.source, mode)
    if fault:
        job.log.warn(f"ONNX's checker refuses the float model, and the result too: {fault}")
    reference = reference or job.final_reference
    try:
        outputs = reference.outputs_once(model, mode, session)
        session.run(next(reference.data.batches(1)).feeds)  # these very bytes, if a pass has measured their like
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
        sessions = [session if mode == "default" else Session(model), job.original.as_users_run_it()]
        job.original.make_room()
        return with_speed(Verified(job, quality), sessions, next(reference.data.batches(1)).feeds, _TIMED_SECONDS)
    return Verified(job, quality)


def with_speed(verified: Verified, runners: Sequence[Runner], feeds: Mapping[str, Array], seconds: float) -> Verified:
    """`runners` are the result and the float model."""
    if (decoder := verified.job.decoder) is not None and decoder.states:
        tokens = feeds[TOKENS][0]
        count = min(_PROMPT, len(tokens) - 1)
        own, other = latencies_ms(runners, decoder.feeds(tokens[:count]), seconds)
        verified = replace(verified, prompt=Prompt(tokens=count, latency_ms=own, float_latency_ms=other))
        _, cache = next(pieces(runners[0], decoder, tokens, [count]))
        feeds, seconds = decoder.feeds(tokens[count : count + 1], count, cache), 4 * seconds
    own, other = latencies_ms(runners, feeds, seconds)
    return replace(verified, latency_ms=own, float_latency_ms=other)

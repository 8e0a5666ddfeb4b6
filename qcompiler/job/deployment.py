"""Verifying a compile on the runtime that its target names, where that is not ONNX Runtime."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qcompiler import extras
from qcompiler.errors import ConfigError, DataError, ModelError, VerificationError, brief
from qcompiler.exporters.litert.writing import refuse_unwritable, write
from qcompiler.files import is_tflite
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from qcompiler.ir.program import Program
from qcompiler.job.exporting import TIMED_SECONDS, astray, facts, first_sample, flatbuffer, interpreter
from qcompiler.job.job import Job
from qcompiler.job.opening import completed
from qcompiler.job.verification import Verified, with_speed
from qcompiler.measure.floors import shortfall, standing
from qcompiler.measure.original import reference_on
from qcompiler.report.deployment import Deployment
from qcompiler.runtime.adapters.base import Adapter
from qcompiler.runtime.adapters.flatbuffer import Flatbuffer
from qcompiler.runtime.adapters.litert import LiteRt
from qcompiler.runtime.adapters.micro import Micro
from qcompiler.runtime.adapters.openvino import OpenVino
from qcompiler.runtime.adapters.qnn import Htp, chip_options
from qcompiler.runtime.session import Session
from qcompiler.runtime.speed import latencies_ms

_READ_ONNX: dict[str, type[OpenVino | Htp]] = {"openvino": OpenVino, "qnn": Htp}
_READ_TFLITE: dict[str, type[Adapter]] = {"litert": LiteRt, "litert_micro": Micro}
_UNCONFIRMED = "The target's own runtime does not confirm the result: see the warnings."
_TRIFLING_MS = 0.5  # a run this short is mostly overhead
_DOUBTFUL_DB = 6.0  # twice the noise is usual, where a runtime rounds another way


@dataclass(frozen=True)
class Deployed:
    verified: Verified  # with the runtime's own figures, if it ran all the samples
    deployment: Deployment | None = None
    tflite: bytes | None = None
    session: str | None = None  # the runtime's name, if the figures are its own


def refuse_undeployable(program: Program, job: Job) -> None:
    """Before calibration, stop at what would keep the result from the output or the chip that was asked for."""
    if job.config.chip is not None:
        if job.target.runtime.engine != "qnn":
            raise ConfigError(f"--chip names one of Qualcomm's, and target '{job.target.name}' is not for those.")
        chip_options(job.config.chip)
    if is_tflite(job.files.output):
        extras.require("litert", "writing a .tflite file")
        refuse_unwritable(completed(serialize.write(program), job), first_sample(job.data))
        batches = job.final_reference.data.batches(1)
        if len({tuple(array.shape for array in batch.feeds.values()) for batch in batches}) > 1:
            raise DataError(
                "a .tflite file has fixed sizes, and the samples' differ. Give all the size that you will run."
            )


def deploy(model: Model, verified: Verified) -> Deployed:
    """If the output is ONNX, it is still handed over when the runtime fails, but not as a good one."""
    job, is_asked = verified.job, is_tflite(verified.job.files.output)
    engine = job.target.runtime.engine
    kind = {**_READ_ONNX, **_READ_TFLITE}.get(engine if engine in _READ_TFLITE or not is_asked else "litert")
    if kind is None:
        return Deployed(verified)
    if extras.lacking(LiteRt.extra if kind is Micro else kind.extra):
        job.log.note(f"It was not run on {kind.title}, which needs {extras.lacking(kind.extra)}")
        return Deployed(verified)
    if job.source.is_huge and not is_asked:
        job.log.note(f"It was not run on {kind.title}: that would take more copies of the weights in memory.")
        return Deployed(verified)
    try:
        if engine in _READ_ONNX and not is_asked:
            return _held_to_float(model, _READ_ONNX[engine](model, job.config.chip), None, verified)
        file = flatbuffer(model, first_sample(job.final_reference.data), job.config.io, job.target)
        return _held_to_float(model, interpreter(file, job.target, job.log), file, verified)
    except Exception as error:  # whatever it is, the ONNX model has passed its own checks
        if is_asked:
            raise
        _doubt(job, f"It could not be run on {kind.title}: {brief(error).rstrip('.')}.")
        return Deployed(verified)


def _doubt(job: Job, text: str) -> None:
    """A warning, which also keeps the verdict from being good."""
    job.log.warn(text)
    if _UNCONFIRMED not in job.log.doubts:
        job.log.doubts.append(_UNCONFIRMED)


def _held_to_float(model: Model, runtime: Adapter, file: Flatbuffer | None, verified: Verified) -> Deployed:
    job, exact = verified.job, verified.quality
    data = job.final_reference.data
    is_whole = (runtime.most_samples or len(data)) >= len(data)
    data = data if is_whole else data.sample(runtime.most_samples or 1)
    reference = reference_on(job.original.session(), data, 1, job.config.metric if is_whole else None)
    quality = reference.compare(runtime)
    expected = exact if is_whole else reference.compare(Session(model, "exact"))
    for output in astray(quality, expected, _DOUBTFUL_DB)[:1]:
        text = f"{runtime.name} does worse than the QDQ model's own arithmetic: '{output.name}' has {output.headline}."
        if is_tflite(job.files.output) and astray(quality, expected):
            raise VerificationError(text)
        _doubt(job, text)
    if is_whole and shortfall(exact, job.config) <= 0 < shortfall(quality, job.config):
        _doubt(job, f"On {runtime.name} it misses the quality floor, with {standing(quality, job.config)}.")
    for warning in file.warnings if file is not None else ():
        job.log.warn(warning)
    deployment = Deployment(**facts(runtime, quality, first_sample(data), file))
    verified = replace(_timed(runtime, file, verified), quality=quality if is_whole else exact)
    return Deployed(
        verified, deployment, file.content if file is not None else None, runtime.name if is_whole else None
    )


def _timed(runtime: Adapter, file: Flatbuffer | None, verified: Verified) -> Verified:
    """Beside the float model on the same runtime."""
    job, feeds = verified.job, first_sample(verified.job.final_reference.data)
    if not runtime.timed:
        return replace(verified, latency_ms=None, float_latency_ms=None)
    try:
        in_float = (
            _READ_ONNX[job.target.runtime.engine](job.source) if file is None else LiteRt(write(job.source, feeds))
        )
        timed = with_speed(verified, [runtime, in_float], feeds, TIMED_SECONDS)
    except ModelError:  # the source may have ops that the passes took out
        return replace(verified, latency_ms=latencies_ms([runtime], feeds, TIMED_SECONDS)[0], float_latency_ms=None)
    if timed.is_slower and (timed.float_latency_ms or 0) > _TRIFLING_MS:
        job.log.warn(f"The result is slower than float on {runtime.name}, on this CPU. Time it on your device.")
    return timed

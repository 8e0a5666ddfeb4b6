"""The steps of a comparison, in order."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qcompiler import targets
from qcompiler.comparison.findings import Case, find
from qcompiler.comparison.layers import Layers
from qcompiler.comparison.matching import match
from qcompiler.comparison.outputs import compare_outputs
from qcompiler.comparison.remedies import Origin
from qcompiler.comparison.similarity import Metrics
from qcompiler.comparison.stages import stages
from qcompiler.comparison.twin import make_twin
from qcompiler.config import Config
from qcompiler.data import Dataset
from qcompiler.fitting import runner
from qcompiler.ir import serialize
from qcompiler.ir.layers import LINEAR, slot_seen
from qcompiler.ir.model import Model
from qcompiler.ir.ops import INTEGER_LAYERS
from qcompiler.ir.opsets import upgrade
from qcompiler.ir.program import Program
from qcompiler.job.float32 import use_float32
from qcompiler.job.job import Job
from qcompiler.job.verification import judged
from qcompiler.log import listing
from qcompiler.measure.errors import decibels
from qcompiler.measure.original import Original
from qcompiler.measure.quality import Reference
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.passes.fold_batch_norm import FoldBatchNorm
from qcompiler.progress import ProgressOption, silent
from qcompiler.qdq import metadata
from qcompiler.qdq.counterparts import Pool
from qcompiler.qdq.lift import lift
from qcompiler.report.comparison import Comparison, Execution, Measurement
from qcompiler.report.records import remarks_of
from qcompiler.runtime.session import SESSIONS, LoadError, Mode, Session, sums_clip

_POOR_DB = 15.0
_WORSE = 1.25  # about 1 dB; less is within what another order of rounding changes


def compare_models(
    source: Model,
    quantized: Model,
    data: Dataset,
    *,
    validation: Dataset | None = None,
    samples: int = 32,
    metrics: Metrics | None = None,
    findings: bool = True,
    progress: ProgressOption = None,
) -> Comparison:
    """Compare two models that have the same inputs and outputs (see `conformed`), and that the runtime loads.

    Outputs are compared on all of the data, and layers on at most `samples` of it. `findings` take dozens of short
    runs, and most of the time.
    """
    origin = _origin(quantized)
    job = Job(origin.target or targets.load("ort-cpu"), Config(), Original(source), progress=progress or silent)
    sets = [data] if validation is None else [data, validation]
    with np.errstate(all="ignore"):  # a broken model may compute anything
        return _Comparer(job, quantized, origin, sets, samples, metrics or {}).run(findings)


def _origin(quantized: Model) -> Origin:
    about = metadata.read(quantized.proto)
    name = "" if about is None else about.target
    target = targets.load(name) if name in targets.names() else None
    return Origin(target, bool(name), quantized.proto.producer_name == "onnx.quantize")


class _Comparer:
    def __init__(
        self, job: Job, quantized: Model, origin: Origin, sets: list[Dataset], samples: int, metrics: Metrics
    ) -> None:
        self.job, self.log, self.quantized, self.origin = job, job.log, quantized, origin
        self.sets, self.samples, self.metrics = sets, samples, metrics
        self.mode: Mode = "exact" if origin.is_ours and origin.target is None else job.mode

    def run(self, with_findings: bool) -> Comparison:
        job, source = self.job, self.job.source
        with job.stage("compare_outputs"):
            probe = self.probe(session := Session(source, "exact"))
            execution, file_error, saturation = self.execution(probe)
            readings = (Reference(session, self.sets[0].sample(64), 1) if probe.samples < 8 else probe).readings
            sessions = session, Session(self.quantized, self.mode)
            outputs = [
                compare_outputs(sessions, each, readings, self.metrics, self.advance(each)) for each in self.sets
            ]
            del session, sessions
        with job.stage("match_tensors"):
            case = self.case(probe, file_error)
        with job.stage("compare_layers"):
            parts = [each.sample(self.samples) for each in self.sets]
            meter = Layers(case.twin, case.stages, case.matches, case.source) if case.stages else None
            layers = [meter.measure(each, self.metrics, self.advance(each)) if meter else () for each in parts]
            del meter
        with job.stage("find_causes"):
            found = find(case, job, probe, file_error, saturation) if with_findings else ()
        self.remark(case, file_error, located=not with_findings or any(each.cause == "changed" for each in found))
        if found and (left := found[-1].without_db) is not None and left < _POOR_DB:
            self.log.warn(
                "Many quantizers share the error: too much is left even without all the findings. "
                + (
                    "Give it more bits, or a floor: --min-sqnr."
                    if self.origin.is_ours
                    else "Try `qcompiler quantize`, which leaves such tensors in float."
                )
            )
        measured = [
            Measurement(
                samples=len(whole),
                layer_samples=len(part),
                outputs=ends,
                float_score=own.float_score,
                score=own.score,
                layers=rows,
            )
            for whole, part, (ends, own), rows in zip(self.sets, parts, outputs, layers, strict=True)
        ]
        if any(whole.has_labels and each.score is None for whole, each in zip(self.sets, measured, strict=True)):
            self.log.note("The labels are not classes of the first output, so there is no top-1.")
        about, quality = metadata.read(self.quantized.proto), outputs[-1][1]
        verdict = judged(quality, job)
        return Comparison(
            verdict=verdict,
            **vars(measured[0]),
            validation=measured[1] if len(measured) > 1 else None,
            target=about.target or None if about else None,
            session=SESSIONS[self.mode],
            size_bytes=self.quantized.nbytes,
            float_size_bytes=source.nbytes,
            execution=execution,
            findings=found,
            finding_samples=probe.samples if with_findings else 0,
            **remarks_of(self.log),
        )

    def advance(self, data: Dataset) -> Callable[[int], None]:
        return lambda done: self.job.progress(self.log.stage, done, len(data))

    def probe(self, session: Session) -> Reference:
        """Few samples, as each is run dozens of times; more where a sample gives few numbers, or the model is small."""
        data = self.sets[-1]
        first = Reference(session, data.sample(1), 1)
        numbers = sum(output.size for output in first.wanted[0]) / first.samples
        count = self.samples if self.job.original.is_small else self.samples // (2 if numbers < 100 else 4)
        return Reference(session, data.sample(max(count, 1)), 1)

    def execution(self, probe: Reference) -> tuple[Execution, float, float]:
        """Optimized against exact execution; the error of the latter; and the error that saturation adds."""
        exact = Reference(Session(self.quantized, "exact"), probe.data, 1)
        exact.readings, error = probe.readings, probe.judge(exact.wanted).error
        try:
            got = probe.outputs_of(Session(self.quantized))
        except LoadError as fault:
            self.log.warn(f"A default session refuses the file, so the figures are of exact execution. {fault}")
            self.mode = "exact"
            return (
                Execution(samples=probe.samples, optimized_db=None, exact_db=decibels(error), between_db=None),
                error,
                0,
            )
        optimized, between, saturation = probe.judge(got).error, exact.judge(got).error, 0.0
        if optimized > _WORSE * error + 1e-9:
            wide = optimized
            if sums_clip():
                try:
                    wide = probe.compare(Session(self.quantized, "wide")).error
                except LoadError:  # the runtime cannot widen a weight that two layers share
                    wide = error if _may_saturate(lift(self.quantized)) else optimized
            cause = "its kernels do not compute what the Q and DQ nodes say"
            if optimized > _WORSE * wide:
                saturation, cause = optimized - wide, "this CPU's 8-bit sums clip"
            (self.log.warn if self.mode == "default" else self.log.note)(
                f"A default ONNX Runtime session loses {decibels(error) - decibels(optimized):.1f} dB against exact "
                f"execution: {cause}."
            )
        figures = {"optimized_db": decibels(optimized), "exact_db": decibels(error), "between_db": decibels(between)}
        return Execution(samples=probe.samples, **figures), error, saturation if self.mode == "default" else 0.0

    def case(self, probe: Reference, file_error: float) -> Case:
        quiet = Job(self.job.target, self.job.config, self.job.original)
        source = serialize.read(upgrade(self.job.source))
        serialize.infer_types(source)
        use_float32(source, quiet.log)
        source.tidy()
        folded = serialize.copy(source)
        runner.run([Canonicalize(), FoldBatchNorm()], folded, quiet)
        twin = make_twin(
            self.quantized, source, Pool([folded] if self.origin.is_ours else [source, folded]), probe, file_error
        )
        cut = stages(twin.program, source)
        matches = match(twin.program, cut, source, self.sets[0].sample(max(self.samples // 2, 8)))
        selectable = frozenset(node.name for node in (source if self.origin.is_onnxruntime else folded).nodes())
        return Case(twin, source, cut, matches, selectable, self.origin)

    def remark(self, case: Case, file_error: float, located: bool) -> None:
        program, log = case.twin.program, self.log
        if opaque := [node.name for node in program.nodes(*INTEGER_LAYERS)]:
            log.note(f"Integer ops such as {listing(opaque)} cannot be switched off: their error counts as inherited.")
        elif not program.plan.slots:
            log.note("The second model has no pairs of Q and DQ nodes, so no error is traced to a quantizer.")
        if lost := [stage.name for stage in case.stages if stage.tensor not in case.matches]:
            log.note(f"The float model has no output like that of {listing(lost)}: the file, unquantized, stands in.")
        if lost := [slot.tensor for slot in program.plan.of("weight") if slot.tensor not in case.twin.counterparts]:
            log.note(f"The float model has no weight like {listing(lost)}, so their error is not traced to them.")
        if inner := [node.name for node in program.nodes(*LINEAR) if node.owner is not program.graph]:
            log.note(
                f"Layers inside If, Loop and Scan, such as {listing(inner)}, are not listed, but count in findings."
            )
        if case.twin.error > max(file_error / 2, 1e-6) and program.plan.slots and not (located or opaque):
            if any(slot.format.bits <= 4 for slot in program.plan.of("weight")):
                log.note(
                    "Each layer's share of the error is rough, as weights of so few bits are hard to pair with the "
                    "float ones. The figures for the outputs are exact."
                )
            else:
                log.warn(
                    "Rounding does not explain all of the error: the two models differ in their weights or their "
                    "graphs too. The quantized one may have been retrained, or made from another float model."
                )
        if self.mode == "default" and not sums_clip() and (wide := _may_saturate(program)):
            log.note(
                f"This CPU's 8-bit sums do not clip, but on x86 without VNNI those of {listing(wide)} may: their "
                "weights pass ±64. Compare there too."
            )


def _may_saturate(program: Program) -> list[str]:
    found = []
    for node in program.nodes("Conv", "Gemm", "MatMul"):
        source, weight = (slot_seen(program, node, tensor) for tensor in node.inputs[:2])
        if source and weight and weight.integers is not None and weight.integers.dtype == np.int8:
            depthwise = node.attrs.get("group", 1) > 1 and weight.integers.shape[1] == 1
            if (
                source.format.storage_bits == 8
                and not depthwise
                and max(-int(weight.integers.min()), weight.integers.max()) > 64
            ):
                found.append(node.name)
    return found

"""The report of a compile, and its summary in a few lines."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from qcompiler.ir.plan import Bits, Timeline
from qcompiler.log import Curve, Event, Repair, Suspect, listing
from qcompiler.report.deployment import Deployment
from qcompiler.report.records import MOST_LINES, Measured, Record, Rows
from qcompiler.report.tables import labelled, milliseconds, size
from qcompiler.resources.ledger import Usage
from qcompiler.resources.limits import Limit
from qcompiler.targets.conformance import Violation

_MOST_VIOLATIONS = 3


class LayerReport(Record):
    name: str
    op: str
    weights: str | None  # the format; None for float
    input: str | None
    integer_kernel: bool | None  # None where the target's runtime was not run
    reason: str | None  # why not


class Prompt(Record):
    """How long a decoder takes to read one."""

    tokens: int
    latency_ms: float
    float_latency_ms: float


class Report(Measured):
    """What was done to a model, and how good the result is."""

    opset: int
    session: str  # how the result was run
    deployment: Deployment | None = None  # on the target's own runtime, where that is not ONNX Runtime
    size_bytes: int
    float_size_bytes: int
    weight_bytes: int | None = None  # as the target stores them
    violations: tuple[Violation, ...] = ()  # of the target's rules, as `check` finds them
    usage: Usage | None = None  # in one run at the schedule's shapes
    schedule: Timeline | None = None
    budgets: tuple[Limit, ...] = ()  # each with what the written model uses of it
    widths: dict[str, Bits] | None = None  # that a search chose, by tensor
    latency_ms: float | None  # of one sample
    float_latency_ms: float | None
    prompt: Prompt | None = None  # of a decoder, whose `latency_ms` is that of each further token
    form: str | None = None  # that a decoder was given
    layers: tuple[LayerReport, ...]
    repairs: tuple[Repair, ...]
    suspects: tuple[Suspect, ...]  # the worst first
    events: tuple[Event, ...]
    curves: tuple[Curve, ...] = ()  # of a refinement

    @property
    def float_layers(self) -> list[str]:
        """The Conv, ConvTranspose, Gemm and MatMul nodes that did not become integer kernels."""
        return [layer.name for layer in self.layers if layer.integer_kernel is False]

    def __str__(self) -> str:
        return labelled(_rows(self))


def _rows(report: Report) -> Rows:
    yield from report._verdict()
    yield "Target", f"{report.target}, opset {report.opset}"
    if report.form is not None:
        yield "Form", report.form
    yield "Checked", f"ONNX checker; {report.session} against float on {report._samples}"
    count = len(report.violations)
    yield "Rules", f"{count} violation{'s' * (count > 1)} of the target's" if count else "meets all of the target's"
    yield from (("Rules", str(violation)) for violation in report.violations[:_MOST_VIOLATIONS])
    yield from report._quality()
    deployment = report.deployment
    if deployment is not None and deployment.runtime != report.session:
        yield "Runtime", f"{deployment.runtime} against float, on {deployment.samples} of those samples"
        yield from (("Runtime", text) for text in deployment._figures())
    share = report.size_bytes / report.float_size_bytes
    yield "Size", f"{size(report.float_size_bytes)} → {size(report.size_bytes)} ({share:.0%})"
    if deployment is not None and deployment.file_bytes is not None:
        yield "Size", f"{size(deployment.file_bytes)} as .tflite"
    if report.weight_bytes:
        yield "Size", f"{size(report.weight_bytes)} of weights, as the target stores them"
    if report.widths:
        counts = sorted(Counter(map(str, report.widths.values())).items(), key=lambda item: item[0].zfill(2))
        found = (f"{n} in float" if bits == "float" else f"{n} at {bits} bits" for bits, n in counts)
        yield "Widths", f"of the tensors searched, {', '.join(found)}"
    for each in report.budgets:
        yield "Budget", f"{each.key}={each.asked} holds: {each.text(each.used or 0)} of {each.text(each.limit)}"
    if report.latency_ms is not None and report.float_latency_ms is not None:
        if (prompt := report.prompt) is not None:
            yield "Prompt", f"{_speed(prompt.float_latency_ms, prompt.latency_ms)} for {prompt.tokens} tokens"
            yield "Decoding", f"{_speed(report.float_latency_ms, report.latency_ms)} for each further token"
        else:
            yield "Latency", _speed(report.float_latency_ms, report.latency_ms)
    elif report.latency_ms is not None:
        yield "Latency", milliseconds(report.latency_ms)
    if deployment is None:
        yield from (("Kernels", text) for text in _kernels(report))
    else:
        yield from (*deployment._kernels(), *deployment._interface())
    for repair in report.repairs[:MOST_LINES]:
        yield "Repaired", f"'{repair.tensor}' caused {repair.share:.0%} of the error: {repair.remedy}"
    if len(report.repairs) > MOST_LINES:
        yield "Repaired", f"and {len(report.repairs) - MOST_LINES} more tensors"
    yield from report._remarks()


def _speed(before: float, after: float) -> str:
    return f"{milliseconds(before)} → {milliseconds(after)} ({before / after:.2f}× the speed)"


def _kernels(report: Report) -> Iterator[str]:
    if any(layer.integer_kernel is None for layer in report.layers):
        yield "not measured, nor is latency: both need the target's own runtime"
        return
    total = len(report.layers)
    yield f"{total - len(report.float_layers)} of {total} Conv, Gemm and MatMul nodes run on integer kernels"
    by_reason = defaultdict(list)
    for layer in report.layers:
        if not layer.integer_kernel:
            by_reason[layer.reason].append(layer.name)
    yield from (f"in float ({reason}): {listing(names)}" for reason, names in by_reason.items())

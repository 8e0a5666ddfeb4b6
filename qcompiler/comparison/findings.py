"""The causes of the error at the outputs, the worst first.

A tensor's own SQNR says little of its harm: a mask or a row of boxes can be all the signal, and the scores beside it
all that matters. So each quantizer is judged by what it alone does to the outputs of the float twin.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.comparison import remedies
from qcompiler.comparison.matching import Match
from qcompiler.comparison.stages import Stage
from qcompiler.comparison.twin import Twin
from qcompiler.data import Dataset
from qcompiler.fitting.live_values import live_values
from qcompiler.ir import serialize
from qcompiler.ir.masks import MASK_LEVEL, masked
from qcompiler.ir.model import Array
from qcompiler.ir.ops import INTEGER_LAYERS
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program, producer
from qcompiler.job.job import Job
from qcompiler.log import listing
from qcompiler.measure.diagnosis import Diagnosis, Unit
from qcompiler.measure.errors import decibels, power
from qcompiler.measure.quality import Reference
from qcompiler.qdq.emit import emit, stored_values
from qcompiler.quantizers.activations import squared_errors
from qcompiler.quantizers.histogram import Histogram
from qcompiler.quantizers.ranges import clipped, real_range
from qcompiler.report.comparison import Cause, Finding
from qcompiler.runtime.observe import observe
from qcompiler.runtime.session import Session

_MOST = 5
_LEAST_SHARE = 0.05  # of the worst cause's error, but for saturation, which would hide what remains without it
_RESOLUTION = 0.1
_NOTHING = 1e-9  # as noise over signal, what float arithmetic leaves
_JUMP = 10.0
_FAR = 4.0  # in steps; rounding with error feedback stays nearer to the nearest integers


@dataclass(frozen=True)
class Case:
    """What is known of a pair of models."""

    twin: Twin
    source: Program
    stages: Sequence[Stage]
    matches: dict[str, Match]
    selectable: frozenset[str]  # the float model's nodes that a rule can name
    origin: remedies.Origin


@dataclass(frozen=True)
class _Cause:
    error: float
    finding: Finding
    tensors: Sequence[str] = ()


def find(case: Case, job: Job, probe: Reference, file_error: float, saturation: float) -> tuple[Finding, ...]:
    """`probe` holds the float model's outputs. `file_error` is that of exact execution, and `saturation` adds to it."""
    program = case.twin.program
    histograms = _histograms(program, probe.data)
    own = Reference(Session(serialize.write(program), "exact", lean=True), probe.data, 1)
    own.readings = probe.readings
    diagnosis = Diagnosis(own, histograms, _RESOLUTION, lambda done: job.progress(job.log.stage, done, 0))
    found = diagnosis.findings(program)
    kin = _kin(program, [each.unit for each in found])
    named = {name for unit in kin for name in unit.tensors}
    total = sum(each.error for each in found if each.unit.first.tensor not in named)
    causes = [
        _Cause(diagnosis.error_of(program, each.tensors), _of_unit(case, histograms, each), each.tensors)
        for each in kin
    ]
    noises = {each.unit.first.tensor: each.unit.noise for each in found if each.unit.first.role == "weight"}
    unexplained = case.twin.error > file_error / 4 and not any(program.nodes(*INTEGER_LAYERS))
    if unexplained and (departure := _departure(case, noises)) is not None:
        causes.append(_Cause(case.twin.error, departure))
    if saturation:
        text = "This CPU's uint8 × int8 kernels clip their 16-bit partial sums, as on any x86 without VNNI."
        causes.append(_Cause(saturation, _finding("saturation", None, text, remedies.for_saturation(case.origin))))
    causes.sort(key=lambda cause: -cause.error)
    total += sum(cause.error for cause in causes)
    worst = max((cause.error for cause in causes if cause.finding.cause != "saturation"), default=0)
    listed = [cause for cause in causes[:_MOST] if cause.error > max(_LEAST_SHARE * worst, _NOTHING)]

    findings, left, error, removable = (
        [],
        set(program.plan.slots),
        file_error,
        case.twin.error <= max(file_error / 2, _NOTHING),
    )
    for cause in listed:
        removable &= bool(cause.tensors) or cause.finding.cause == "saturation"
        if cause.tensors and removable:
            left -= set(cause.tensors)
            error = probe.compare(Session(emit(program, only=left), "exact", lean=True)).error
        figures = {"share": cause.error / total, "alone_db": decibels(cause.error)}
        findings.append(
            cause.finding.model_copy(update=figures | ({"without_db": decibels(error)} if removable else {}))
        )
    return tuple(findings)


def _histograms(program: Program, data: Dataset) -> dict[str, Histogram]:
    watched = serialize.copy(program)
    tensors = watched.tensors()
    slots = [slot for slot in watched.plan.of("activation") if slot.quantizer and slot.quantizer.axis is None]
    found = {slot.tensor: Histogram() for slot in slots}
    observe(watched, data, [(live_values(watched, tensors[s.tensor], s).name, found[s.tensor]) for s in slots], 1)
    return found


def _kin(program: Program, units: list[Unit]) -> list[Unit]:
    """The first few units, each with those that one cause has given the same grid, as a mask does in each block."""
    tensors = program.tensors()
    families: dict[object, Unit] = {}
    for unit in units:
        slot, maker = unit.first, producer(tensors[unit.first.tensor])
        key: object = slot.tensor
        if slot.quantizer is not None and maker is not None and (np.frexp(slot.quantizer.scale)[0] != 0.5).all():
            key = maker.op, slot.quantizer.scale.tobytes(), slot.quantizer.zero_point.tobytes()
        families[key] = replace(families[key], slots=families[key].slots + unit.slots) if key in families else unit
    return list(families.values())[:_MOST]


def _finding(cause: Cause, tensor: str | None, text: str, remedy: remedies.Remedy) -> Finding:
    return Finding(cause=cause, tensor=tensor, share=0, alone_db=0, text=text, remedy=remedy[0], paste=remedy[1])


def _of_unit(case: Case, histograms: dict[str, Histogram], unit: Unit) -> Finding:
    slot, program = unit.first, case.twin.program
    tensor = program.tensors()[slot.tensor]
    if slot.role == "activation":
        match = case.matches.get(slot.tensor)
        other = None if match is None else match.float_tensor
        layer = next((stage.name for stage in case.stages if stage.tensor == slot.tensor), unit.node)
        cause, text = _of_activation(slot, histograms.get(slot.tensor))
    else:
        counterpart = case.twin.counterparts.get(slot.tensor)
        other, layer = None if counterpart is None else counterpart.name, tensor.outputs[0].name
        layer = next((stage.name for stage in case.stages if layer in (node.name for node in stage.nodes)), layer)
        cause, text = _of_constant(slot, tensor.values)
    what = "The tensor" if slot.role == "activation" else f"The {slot.role}"
    alias = "" if other in (None, slot.tensor) else f" ('{other}' in float)"
    scope = next((node.scope for node in program.nodes() if node.name == layer), "")
    where = ("" if layer == slot.tensor else f" of '{layer}'") + ("" if scope in ("", layer) else f" in '{scope}'")
    if tied := unit.tensors[1:]:
        text += f" The same quantizer is on {listing(tied)}."
    remedy = remedies.for_quantizer(case.origin, cause, slot, _nodes(case, unit))
    finding = _finding(cause, slot.tensor, f"{what} '{slot.tensor}'{alias}{where} {text}", remedy)
    return finding.model_copy(update={"float_tensor": other, "tied": tuple(tied), "layer": layer})


def _of_activation(slot: Slot, histogram: Histogram | None) -> tuple[Cause, str]:
    quantizer = slot.quantizer
    if quantizer is not None and not (np.isfinite(quantizer.scale).all() and quantizer.scale.all()):
        return "scale", "has a scale that is zero or not finite, as a mask's infinity in calibration leaves it."
    if quantizer is None or histogram is None or histogram.empty:
        return "rounding", f"loses too much in {slot.format.bits} bits."
    (low, high), (values, counts) = real_range(quantizer), histogram.points()
    outside, errors = clipped(quantizer, values), squared_errors(histogram, quantizer) * counts
    if errors[outside].sum() > errors[~outside].sum():
        share = _percent(counts[outside].sum() / counts.sum())
        return "clipping", (
            f"is clipped: its range is {low:.3g} to {high:.3g}, its values reach from {histogram.low:.3g} to "
            f"{histogram.high:.3g}, and {share} of them lie outside."
        )
    step, used = float(quantizer.scale), counts[values != 0].sum()
    if low <= MASK_LEVEL and masked(values).any():
        return "rounding", f"holds a mask's value, {low:.3g}, so its steps are {step:.3g} and all else becomes zero."
    lost = counts[(values != 0) & (np.abs(values) < step / 2)].sum() / max(used, 1)
    return "rounding", (
        f"is rounded in steps of {step:.3g}, to span {low:.3g} to {high:.3g} in {slot.format.bits} bits"
        + (f": {_percent(lost)} of its nonzero values become zero." if lost >= 0.05 else ".")
    )


def _of_constant(slot: Slot, values: Array) -> tuple[Cause, str]:
    assert slot.quantizer is not None
    stored, quantizer = stored_values(slot, values), slot.quantizer
    noise, nearest = power(stored - values), power(quantizer.fake(values) - values)
    level = f"{decibels(noise / max(power(values), 1e-200)):.1f} dB"
    steps = np.broadcast_to(quantizer.spread(quantizer.scale, values.shape), values.shape)
    gain = float(np.vdot(stored, values)) / max(power(values), 1e-200)
    if not np.isfinite(steps).all():
        return "scale", "has a scale that is not finite."
    if power(stored - quantizer.fake(values)) > _FAR**2 * power(steps):
        if not 0.8 < gain < 1.25 and power(stored - gain * values) < 0.1 * power(stored):
            return "scale", f"has a wrong scale: its values are {gain:.3g} times what the rest of the model expects."
        return "changed", f"differs from the float model's by more than rounding: it has {level}."
    outside = clipped(quantizer, values)
    if power((stored - values)[outside]) > max(noise, nearest) / 2:
        return (
            "clipping",
            f"is clipped: {_percent(float(outside.mean()))} of its values lie beyond its range ({level}).",
        )
    return "rounding", f"has {level} as {slot.format}."


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"


def _nodes(case: Case, unit: Unit) -> list[str]:
    """The float model's nodes that have a say in whether the tensors are quantized."""
    tensors, in_source = case.twin.program.tensors(), case.source.tensors()
    heads, names = {stage.tensor: stage.nodes[:1] for stage in case.stages}, []
    for slot in unit.slots:
        tensor, whole = tensors[slot.tensor], slot.readers is None and slot.role == "activation"
        own = [*heads.get(slot.tensor, tensor.inputs)] * whole + [n for n in tensor.outputs if slot.seen_by(n.name)]
        found = [node.name for node in own if node.name in case.selectable]
        if slot.tensor in case.twin.counterparts:
            found = found or list(case.twin.counterparts[slot.tensor].nodes)
        elif slot.tensor in case.matches and (case.origin.is_onnxruntime or not found):
            other = in_source[case.matches[slot.tensor].float_tensor]
            found += [node.name for node in (producer(other), *other.outputs) if node is not None]
        names += [name for name in found if name in case.selectable]
    return list(dict.fromkeys(names))


def _departure(case: Case, noises: dict[str, float]) -> Finding | None:
    """Where the twin, which has no quantizers, parts from the float model; None if it does so gradually."""
    best, so_far, found = _JUMP, 1e-4 * min(case.twin.error, 1), None
    for stage in (stage for stage in case.stages if stage.tensor in case.matches):
        misfit = case.matches[stage.tensor].misfit
        read = (tensor.name for node in stage.nodes for tensor in node.inputs)
        so_far = max([so_far, *(noises.get(name, 0) / _JUMP for name in read)])  # gains are no surer than the weights
        if misfit > best * so_far:
            best, found = misfit / so_far, stage
        so_far = max(so_far, misfit)
    if found is None:
        return None
    match = case.matches[found.tensor]
    text = (
        f"The models part at '{found.tensor}', from '{found.name}', which has {decibels(match.misfit):.1f} dB even "
        "with nothing rounded."
    )
    maker = producer(case.source.tensors()[match.float_tensor])
    own = [node.name for node in found.nodes]
    if maker is not None and maker.name not in own:
        text += f" In the float model, the {maker.op} '{maker.name}' makes it."
    nodes = [name for name in (*own, *([maker.name] if maker else ())) if name in case.selectable]
    finding = _finding("changed", found.tensor, text, remedies.for_change(case.origin, list(dict.fromkeys(nodes))))
    return finding.model_copy(update={"float_tensor": match.float_tensor, "layer": found.name})

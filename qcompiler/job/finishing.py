"""From a fitted program to the result of a compile: emitting it, verifying it, and saying what was found."""

from __future__ import annotations

import gc

import numpy as np

from qcompiler.errors import RequirementError
from qcompiler.ir.exact import exact_nodes
from qcompiler.ir.layers import LINEAR, slot_seen, weight_indices
from qcompiler.ir.model import Model
from qcompiler.ir.program import Node, Program, is_constant, kind
from qcompiler.job.context import Context
from qcompiler.job.counting import rechecked
from qcompiler.job.opening import completed
from qcompiler.job.refining import note_overrun
from qcompiler.job.result import Result
from qcompiler.job.verification import Verified, verify
from qcompiler.log import Kind
from qcompiler.measure.floors import blame, is_poor, shortfall, standing
from qcompiler.qdq.checking import violations
from qcompiler.qdq.emit import emit
from qcompiler.report.schema import LayerReport, Report
from qcompiler.resources.weights import weight_bytes
from qcompiler.runtime.session import SESSIONS
from qcompiler.runtime.speed import integer_layers

_SUSPECTS = 20


def finish(program: Program, context: Context) -> Result:
    target, config, log = context.target, context.config, context.log
    context.histograms.clear()
    context.moments.clear()
    with context.stage("emit"):
        model = emit(program, target)
    if context.source.is_huge:
        _forget_float_weights(program)
    with context.stage("verify"):
        if log.limits:
            log.limits = rechecked(model, target, log.limits, context.example)
        is_here = target.runtime.engine == "onnxruntime"
        verified = verify(model, context, context.mode, timed=is_here)
        integer, exact = integer_layers(model) if is_here else None, exact_nodes(program)
        layers = [_layer(program, node, integer, exact) for node in program.nodes(*LINEAR)]
        broken = violations(model, target)
        _remark(model, program, verified, layers, bool(broken))
    if shortfall(verified.quality, config) > 0:
        raise RequirementError(f"the result misses the quality floor, with {standing(verified.quality, config)}.")
    if config.has_floor:
        log.notes.insert(0, f"The quality floor holds, with {standing(verified.quality, config)}.")
    whole = completed(model, context)
    note_overrun(context)
    report = Report(
        **verified.fields(),
        opset=model.opset,
        session=SESSIONS[context.mode],
        size_bytes=model.nbytes,
        float_size_bytes=context.source.nbytes,
        weight_bytes=sum(weight_bytes(program).values()) if log.usage is None else log.usage.weight_bytes,
        usage=log.usage,
        schedule=program.plan.schedule,
        budgets=tuple(log.limits),
        widths=log.widths,
        violations=tuple(broken),
        latency_ms=verified.latency_ms,
        float_latency_ms=verified.float_latency_ms,
        layers=tuple(layers),
        repairs=tuple(log.repairs),
        suspects=tuple(log.suspects[:_SUSPECTS]),
        events=tuple(log.events),
        curves=log.curves,
    )
    return Result(whole, report, context.inputs, config.replaying(report.widths))


def _remark(model: Model, program: Program, verified: Verified, layers: list[LayerReport], broken: bool) -> None:
    job, log, name = verified.job, verified.job.log, verified.job.target.name
    if not program.plan.slots:
        log.warn(
            "Nothing was quantized: the model has no Conv, Gemm or MatMul with float weights that the target runs.",
            "nothing_quantized",
        )
    elif model.nbytes >= job.source.nbytes and program.plan.of("weight"):
        log.warn("The result is no smaller than the float model: its scales and nodes outweigh its weights.", "no_gain")
    if verified.is_slower and program.plan.slots:
        reason, kind = _why_slower(layers, verified.float_latency_ms or 0)
        log.warn(f"The result is slower than float on this CPU. {reason}", kind)
    if job.mode == "wide":
        text = f"This CPU's 8-bit sums clip, so it would run a '{name}' model wrongly. For it, use ort-cpu."
        log.warn(text, "sums_clip")
    if is_poor(verified.quality):
        floor = "A higher --min-sqnr" if job.config.has_floor else "A floor, --min-sqnr,"
        log.warn(f"The result is far from the float model. {blame(log)}{floor} repairs what the target allows.", "far")
    if broken:
        log.warn(f"The result breaks rules of target '{name}', which may refuse it or run it wrongly.", "broken_rules")


def _layer(program: Program, node: Node, integer: set[str] | None, exact: dict[str, str]) -> LayerReport:
    source, weight = (slot_seen(program, node, tensor) for tensor in node.inputs[:2])
    reason = None
    if integer is not None and node.name not in integer:
        if node.name in exact:
            reason = exact[node.name]
        elif not any(map(is_constant, node.inputs[:2])):
            reason = "both operands are activations"
        elif node.name in program.plan.choices:
            reason = "by a rule or a repair" if source is None or weight is None else "its output is not quantized"
        elif weight is None or source is None:
            reason = f"its {'input is' if weight or not weight_indices(node) else 'weights are'} not quantized"
        else:
            reason = "the runtime has no integer kernel for it"
    return LayerReport(
        name=node.name,
        op=kind(node),
        weights=None if weight is None else str(weight.format),
        input=None if source is None else "dynamic uint8" if source.dynamic else str(source.format),
        integer_kernel=None if integer is None else node.name in integer,
        reason=reason,
    )


def _why_slower(layers: list[LayerReport], float_latency: float) -> tuple[str, Kind]:
    if float_latency < 0.2:
        return "The model is so small that converting to integers and back costs more than they save.", "no_gain"
    if not all(layer.integer_kernel for layer in layers):
        return "Layers that run in float dequantize their weights on every run.", "slower"
    return "Its layers are too narrow, or too often interrupted by float ops, for integer kernels to pay.", "slower"


def _forget_float_weights(program: Program) -> None:
    """Once they are integers in the result, the report needs only their shapes."""
    tensors = program.tensors()
    for slot in program.plan.of("weight"):
        tensors[slot.tensor].values = np.broadcast_to(np.float32(0), tensors[slot.tensor].values.shape)
        slot.integers = None
    gc.collect()  # copies of the program hold them too

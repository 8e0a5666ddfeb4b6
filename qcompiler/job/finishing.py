"""From a fitted program to the result of a compile: emitting it, verifying it, and saying what was found."""

from __future__ import annotations

import gc

import numpy as np

from qcompiler.errors import RequirementError
from qcompiler.ir.exact import exact_nodes
from qcompiler.ir.layers import LINEAR
from qcompiler.ir.program import Program
from qcompiler.job.context import Context
from qcompiler.job.counting import rechecked
from qcompiler.job.deployment import deploy
from qcompiler.job.opening import completed
from qcompiler.job.refining import note_overrun
from qcompiler.job.remarks import form_of, layer_report, remark
from qcompiler.job.result import Result
from qcompiler.job.verification import verify
from qcompiler.measure.floors import holding, shortfall, standing
from qcompiler.qdq.checking import violations
from qcompiler.qdq.emit import emit
from qcompiler.report.schema import Report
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
    form = form_of(program, context)
    if context.source.is_huge or context.decoder is not None:
        _forget_float_weights(program)
    with context.stage("verify"):
        if log.limits:
            log.limits = rechecked(model, target, log.limits, context.example)
        is_here = target.runtime.engine == "onnxruntime"
        verified = verify(model, context, context.mode, timed=is_here)
        integer, exact = integer_layers(model) if is_here else None, exact_nodes(program)
        layers = [layer_report(program, node, integer, exact) for node in program.nodes(*LINEAR)]
        broken = violations(model, target)
        remark(model, program, verified, layers, bool(broken))
    if shortfall(verified.quality, config) > 0:
        raise RequirementError(f"the result misses the quality floor, with {standing(verified.quality, config)}.")
    if config.has_floor:
        log.notes.insert(0, holding(verified.quality, config))
    whole = completed(model, context)
    with context.stage("verify"):
        deployed = deploy(whole, verified)
    verified, deployment = deployed.verified, deployed.deployment
    note_overrun(context)
    report = Report(
        **verified.fields(),
        opset=model.opset,
        session=deployed.session or SESSIONS[context.mode],
        deployment=deployment,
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
        prompt=verified.prompt,
        form=form,
        layers=tuple(layers),
        repairs=tuple(log.repairs),
        suspects=tuple(log.suspects[:_SUSPECTS]),
        events=tuple(log.events),
        curves=log.curves,
    )
    return Result(whole, report, context.inputs, config.replaying(report.widths, log.float_nodes), deployed.tflite)


def _forget_float_weights(program: Program) -> None:
    """Once they are integers in the result, the report needs only their shapes."""
    tensors = program.tensors()
    for slot in program.plan.of("weight"):
        tensors[slot.tensor].values = np.broadcast_to(np.float32(0), tensors[slot.tensor].values.shape)
        slot.integers = None
    gc.collect()  # copies of the program hold them too

"""What the summary says of a verified result: its warnings, and why a layer is not on an integer kernel."""

from __future__ import annotations

from qcompiler.ir.layers import slot_seen, weight_indices
from qcompiler.ir.model import Model
from qcompiler.ir.program import Node, Program, is_constant, kind
from qcompiler.job.verification import Verified
from qcompiler.log import Kind
from qcompiler.report.schema import LayerReport


def remark(model: Model, program: Program, verified: Verified, layers: list[LayerReport], broken: bool) -> None:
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
    if broken:
        log.warn(f"The result breaks rules of target '{name}', which may refuse it or run it wrongly.", "broken_rules")


def layer_report(program: Program, node: Node, integer: set[str] | None, exact: dict[str, str]) -> LayerReport:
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

"""What the summary says of a verified result: its warnings, and why a layer is not on an integer kernel."""

from __future__ import annotations

from collections import Counter

from qcompiler.ir.kernels import kernel_sources
from qcompiler.ir.layers import slot_seen, weight_indices
from qcompiler.ir.model import Model
from qcompiler.ir.plan import Choice, Slot
from qcompiler.ir.program import Node, Program, is_constant, kind
from qcompiler.job.job import Job
from qcompiler.job.leftovers import remark_on_size
from qcompiler.job.verification import Verified
from qcompiler.log import Kind
from qcompiler.report.schema import LayerReport
from qcompiler.runtime.speed import SLOWER


def remark(model: Model, program: Program, verified: Verified, layers: list[LayerReport], broken: bool) -> None:
    job, log, name = verified.job, verified.job.log, verified.job.target.name
    if not program.plan.slots:
        reason = "the model has no Conv, Gemm or MatMul with float weights that the target runs"
        if job.config.choice().weight_bits == "float" or program.plan.choices or program.plan.repairs:
            reason = "options, rules or repairs leave in float all that the target could take"
        log.warn(f"Nothing was quantized: {reason}.", "nothing_quantized")
    remark_on_size(program, job, model.nbytes)
    is_told = job.config.races_float and not any(limit.key == "latency" for limit in log.limits)
    if verified.is_slower and program.plan.slots and not is_told:
        reason, kind = _why_slower(layers, verified.float_latency_ms or 0, program.plan.folded)
        if job.config.races_float:
            reason = "The budget latency=float goes by its own timing, and the machine may have been busy since."
        elif job.target.runtime.float_fallback and not any(limit.key == "latency" for limit in log.limits):
            reason += " With --budget latency=float, the regions where integers lose run in float."
        log.warn(f"The result is slower than float on this CPU. {reason}", kind)
    if (prompt := verified.prompt) and prompt.latency_ms > SLOWER * prompt.float_latency_ms and not verified.is_slower:
        is_blocked = any(slot.format.block_size for slot in program.plan.of("weight"))
        way = " With text as data and no width given, it gets kernels that are quicker at that." * is_blocked
        log.warn(f"The result reads a prompt more slowly than float on this CPU, though it decodes faster.{way}")
    if job.mode == "wide":
        text = f"This CPU's 8-bit sums clip, so it would run a '{name}' model wrongly. For it, use ort-cpu."
        log.warn(text, "sums_clip")
    if broken:
        log.warn(f"The result breaks rules of target '{name}', which may refuse it or run it wrongly.", "broken_rules")
        log.doubts.append(f"The figures may not hold on '{name}', whose rules it breaks.")


def form_of(program: Program, job: Job) -> str | None:
    """Of a decoder, for which much is chosen unasked."""
    if job.decoder is None:
        return None
    counts = Counter(str(slot.format) for slot in program.plan.of("weight")).most_common()
    parts = [f"{count} weight{'s' * (count > 1)} in {format}" for format, count in counts]
    activations = program.plan.of("activation")
    if scaled := sum(slot.dynamic for slot in activations):
        parts.append(f"{scaled} activations in uint8, scaled at run time")
    if len(activations) > scaled:
        parts.append(f"{len(activations) - scaled} activations on fixed grids")
    parts += ["float activations"] * (not activations) + ["the residual stream rotated"] * program.plan.rotated
    return "; ".join(parts)


def layer_report(program: Program, node: Node, integer: set[str] | None, exact: dict[str, str]) -> LayerReport:
    source, weight = (slot_seen(program, node, tensor) for tensor in node.inputs[:2])
    in_float = integer is not None and node.name not in integer
    reason = (exact.get(node.name) or _why_float(program, node, source, weight)) if in_float else None
    return LayerReport(
        name=node.name,
        op=kind(node),
        weights=None if weight is None else str(weight.format),
        input=None if source is None else "dynamic uint8" if source.dynamic else str(source.format),
        integer_kernel=None if integer is None else node.name in integer,
        reason=reason,
    )


def _why_float(program: Program, node: Node, source: Slot | None, weight: Slot | None) -> str:
    plan = program.plan
    choice = plan.choices.get(node.name, Choice()).then(plan.repairs.get(node.inputs[1].name, Choice()))
    if choice.why and node.name in plan.folded:
        return choice.why
    if source is not None and weight is not None and kind(node) != "Conv":
        return "the runtime has no integer kernel for it"
    if choice.why:
        return choice.why
    if "float" in (choice.activation_bits, choice.weight_bits):
        return "by a rule or a repair"
    if source is not None and weight is not None:
        group = next((each for each in plan.groups if node.name in each), (node.name,))
        last = next(each for each in program.nodes() if each.name == group[-1])
        is_rounded = last.outputs[0].name in plan.slots
        return "the runtime has no integer kernel for it" if is_rounded else "its output is not quantized"
    if not any(map(is_constant, node.inputs[:2])):
        return "its kernel is computed at run time" if any(kernel_sources(node)) else "both operands are activations"
    return f"its {'input is' if weight or not weight_indices(node) else 'weights are'} not quantized"


def _why_slower(layers: list[LayerReport], float_latency: float, folded: set[str]) -> tuple[str, Kind]:
    if float_latency < 0.2:
        return "The model is so small that converting to integers and back costs more than they save.", "no_gain"
    if any(layer.weights and not layer.integer_kernel and layer.name not in folded for layer in layers):
        return "Layers that run in float dequantize their weights on every run.", "slower"
    return "Its layers are too narrow, or too often interrupted by float ops, for integer kernels to pay.", "slower"

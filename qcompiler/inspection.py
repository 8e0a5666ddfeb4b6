"""Counting a model as it is, and as its target could have it."""

from __future__ import annotations

from qcompiler.fitting import runner
from qcompiler.ir import serialize
from qcompiler.ir.ops import INTEGER_LAYERS
from qcompiler.ir.opsets import upgrade
from qcompiler.ir.plan import Plan
from qcompiler.ir.program import Program
from qcompiler.job.context import Context
from qcompiler.job.counting import ledger_of, reordered
from qcompiler.log import listing
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.passes.fold_batch_norm import FoldBatchNorm
from qcompiler.passes.place import Place
from qcompiler.qdq import metadata
from qcompiler.qdq.lift import DEQUANTIZE, lift, restore_dequantizers
from qcompiler.report.inspection import Inspection, Reach
from qcompiler.resources.ledger import Formats, Ledger, side_bytes
from qcompiler.runtime.sizes import sizes
from qcompiler.targets.matching import choose


def inspection_of(context: Context) -> Inspection:
    program = serialize.read(upgrade(context.source))
    restore_dequantizers(program)
    quantized = any(program.nodes(*DEQUANTIZE))
    if quantized:
        program = lift(context.source)
        if metadata.read(context.source.proto) is None:
            program.plan.groups = _unbroken_groups(program, context)
    prepared = serialize.copy(program)
    prepared.plan = Plan()
    runner.run([Canonicalize(), FoldBatchNorm()], prepared, context)
    if not quantized:
        program = serialize.copy(prepared)
        program.plan.groups = _unbroken_groups(program, context)
    return _inspection(program, prepared, context, quantized)


def _unbroken_groups(program: Program, context: Context) -> list[tuple[str, ...]]:
    """The target's kernels, where the model has no quantizer inside them but at their joints."""
    groups = []
    for kernel in context.matcher.kernels(program)[0]:
        inner = {node.outputs[0].name for node in kernel.nodes[:-1]} - {joint.name for joint in kernel.joints}
        if len(kernel.nodes) > 1 and not any(name in program.plan.slots for name in inner):
            groups.append(tuple(node.name for node in kernel.nodes))
    return groups


def _inspection(program: Program, prepared: Program, context: Context, quantized: bool) -> Inspection:
    own = Ledger(program, context.target, sizes(program, context.example))
    if own.uncounted:
        context.log.note(f"The MACs of {listing(own.uncounted)} are left out: their shapes vary inside a subgraph.")
    if opaque := [node.name for node in program.nodes(*INTEGER_LAYERS)]:
        context.log.note(f"Integer ops such as {listing(opaque)} are not counted as layers: only QDQ form is.")
    Place().run(prepared, context)
    placed = reordered(prepared, context, ledger_of(prepared, context))
    offered = {key: slot.candidates for key, slot in placed.slots.items() if slot.role != "constant" and not slot.fixed}
    options = {key: tuple(choose(formats, each.bits) for each in formats) for key, formats in offered.items()}
    least, layers = placed.least(options)
    scales, biases, others = side_bytes(program)
    return Inspection(
        target=context.target.name,
        quantized=quantized,
        parameters=own.parameters,
        total=own.count(),
        layers=tuple(own.layers()),
        scale_bytes=scales,
        bias_bytes=biases,
        other_constant_bytes=others,
        schedule=own.timeline(),
        least=Reach(total=least, layers=tuple(layers)),
        eight_bit=_reach(placed, placed.uniform(8)),
        most=_reach(placed, placed.uniform(32)),
        notes=tuple(context.log.notes),
    )


def _reach(ledger: Ledger, formats: Formats) -> Reach:
    return Reach(total=ledger.count(formats), layers=tuple(ledger.layers(formats)))

"""What must hold between any two passes. The debug switch checks it, so that a fault is pinned on its pass."""

from __future__ import annotations

import numpy as np

from qcompiler.errors import ConfigError, ModelError, VerificationError
from qcompiler.ir import serialize
from qcompiler.ir.model import Model
from qcompiler.ir.program import Program, is_constant, subgraphs
from qcompiler.job.context import Context, Pass
from qcompiler.measure.quality import Reference
from qcompiler.qdq.lift import DEQUANTIZE
from qcompiler.runtime.session import Session
from qcompiler.runtime.validation import complaint

_SAME_DB = 50.0  # float16 models move this much just by computing in float32
_REQUANTIZED_DB = 30.0  # and quantized ones when the runtime picks other kernels


def check_program(program: Program, context: Context) -> None:
    try:
        fault = _plan_fault(program) or _graph_fault(program, context)
    except ModelError as error:
        fault = str(error)
    if fault:
        raise VerificationError(f"after the pass '{context.log.stage}', {fault}")


def run_foreign(step: Pass, program: Program, context: Context, placed: bool) -> None:
    """Another package's pass is always checked. Once slots refer to the graph, it must leave that alone."""
    for tensor in filter(is_constant, program.tensors().values()):
        tensor.values = tensor.values.view()  # the float model may share the array
        tensor.values.flags.writeable = False
    held = [tensor.values for tensor in program.tensors().values() if is_constant(tensor)]  # so that no id is reused
    before, outline = serialize.write(program), _outline(program)
    was_approximate, program.approximate = program.approximate, False
    step.run(program, context)
    program.tidy()
    on_purpose, program.approximate = program.approximate, program.approximate or was_approximate
    edited = outline != _outline(program)
    held.clear()
    if edited and placed:
        raise ConfigError(f"the pass '{step.name}' edits the graph, and so must come before 'place'.")
    try:
        fault = _plan_fault(program) or (edited and _change_fault(before, program, context, on_purpose))
    except ModelError as error:
        fault = str(error)
    if fault:
        raise VerificationError(f"after the pass '{step.name}', {fault}")
    if edited:
        serialize.infer_types(program)


def _change_fault(before: Model, program: Program, context: Context, on_purpose: bool) -> str | None:
    after = serialize.write(program)
    if (fault := complaint(after)) and not complaint(before):
        return f"the graph is not valid: {fault}"
    if on_purpose or context.split is None:
        return None
    level = Reference(Session(before), context.data.sample(8), 1).compare(Session(after)).level_db
    if level < (_REQUANTIZED_DB if any(program.nodes(*DEQUANTIZE)) else _SAME_DB):
        return (
            f"the float graph computes something else: {level:.1f} dB from what it did. "
            "If that is meant, set program.approximate = True."
        )
    return None


def _outline(program: Program) -> list[object]:
    """What an edit would change. Arrays are replaced, never written to, so their identity stands for their values."""
    return [
        (
            (node.name, node.op, None if subgraphs(node) else repr(node.attrs)),
            [(t.name, is_constant(t) and id(t.values)) for t in (*node.inputs, *node.outputs)],
        )
        for node in program.nodes()
    ]


def _plan_fault(program: Program) -> str | None:
    tensors = program.tensors()
    for slot in program.plan.slots.values():
        tensor = tensors.get(slot.tensor)
        if tensor is None or is_constant(tensor) == (slot.role == "activation"):
            return f"the plan has a slot for '{slot.tensor}', which is no {slot.role} of the graph."
        if strangers := (slot.readers or frozenset()) - {node.name for node in tensor.outputs}:
            return f"the slot of '{slot.tensor}' is for node '{min(strangers)}', which does not read it."
        if slot.quantizer is not None and not np.all((slot.quantizer.scale > 0) & np.isfinite(slot.quantizer.scale)):
            return f"'{slot.tensor}' has a scale that is not a positive number."
    return None


def _graph_fault(program: Program, context: Context) -> str | None:
    model = serialize.write(program)
    if (fault := complaint(model)) and not complaint(context.source):
        return f"the graph is not valid: {fault}"
    if context.split is not None and not program.plan.adopted and not program.approximate:
        level = context.reference.compare(Session(model)).level_db
        if level < (_REQUANTIZED_DB if any(program.nodes(*DEQUANTIZE)) else _SAME_DB):
            return f"the float graph computes something else: {level:.1f} dB from the model that was given."
    return None

"""Judging any QDQ model by its nodes and integers alone."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qcompiler.ir import composites, serialize
from qcompiler.ir.model import Model, graphs
from qcompiler.ir.opsets import upgrade
from qcompiler.ir.program import Program, given, kind, position, producer
from qcompiler.qdq import metadata
from qcompiler.qdq.lift import DEQUANTIZE, QUANTIZE, lift_nodes
from qcompiler.targets import conformance
from qcompiler.targets.conformance import Violation
from qcompiler.targets.schema import Target


def violations(model: Model, target: Target) -> list[Violation]:
    program = serialize.read(upgrade(model))
    metadata.remove(program.header)
    # A quantizer that the target refuses as an op is gone once it is lifted.
    refused = [
        Violation(node.name or node.output[0], "refused_op", f"the target cannot run {node.op_type}")
        for graph in graphs(model.proto.graph)
        for node in graph.node
        if node.op_type in target.runtime.refused_ops and node.op_type == "DynamicQuantizeLinear"
    ]
    refused += () if target.runtime.gathers_integers else _integer_gathers(program)
    _complete_pairs(program)
    lift_nodes(program)
    serialize.infer_types(program)
    _recognise_composites(program)
    return list(dict.fromkeys([*conformance.violations(program, target, model.opset), *refused]))


def _integer_gathers(program: Program) -> Iterator[Violation]:
    """Lifting makes a Gather of integers look like one of floats."""
    for node in program.nodes("Gather"):
        rows = node.outputs[0]
        if any(kind(reader) in DEQUANTIZE and reader.inputs[0] is rows for reader in rows.outputs):
            yield Violation(node.name, "integer_gather", "it gathers integers: dequantize its table, not its result")


def _complete_pairs(program: Program) -> None:
    """Give integer inputs and outputs the other half of their quantizer."""
    inputs, outputs = program.graph.inputs, program.graph.outputs
    for index, integers in enumerate(inputs):
        readers = list(integers.outputs)
        if readers and all(kind(node) in DEQUANTIZE and node.inputs[0] is integers for node in readers):
            first, real = readers[0], program.variable(f"{integers.name}_real", integers)
            real.dtype, inputs[index] = np.dtype(np.float32), real
            zero_point = given(first, 2) or program.constant(f"{integers.name}_z", np.zeros((), integers.dtype))
            del program.declared[integers.name]
            program.add("QuantizeLinear", [real, first.inputs[1], zero_point], integers, first, **first.attrs)
    for integers in list(outputs):
        if (last := producer(integers, *QUANTIZE)) is not None:
            layout = {key: item for key, item in last.attrs.items() if key in ("axis", "block_size")}
            real = program.add(
                "DequantizeLinear", [integers, *last.inputs[1:]], f"{integers.name}_real", last, **layout
            )
            outputs[position(outputs, integers)] = real
            program.outputs = program.outputs - {integers.name} | {real.name}
    program.tidy()


def _recognise_composites(program: Program) -> None:
    """See a spelled-out Swish, GELU or the like as one op, unless there is a quantizer inside it."""
    slots, outputs = program.plan.slots, program.outputs
    program.outputs = outputs | set(slots)  # no match hides an output
    made = composites.recognise(program)
    program.outputs = outputs
    tensors = program.tensors()
    for name in set(slots) - set(tensors):
        del slots[name]
    for node in made:
        slot = slots.get(node.inputs[0].name)
        if slot and slot.readers and slot.readers - {reader.name for reader in node.inputs[0].outputs}:
            slot.readers |= {node.name}

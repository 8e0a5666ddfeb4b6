"""What rules have asked of slots, and choices that passes make for them."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from qcompiler.ir.layers import slot_seen, weight_indices
from qcompiler.ir.plan import Choice, Slot
from qcompiler.ir.program import Program, producer
from qcompiler.targets.matching import Kernel


def leave_in_float(program: Program, slot: Slot, why: str | None = None) -> None:
    """Choose float activations for the nodes that make `slot` necessary. Their weights stay integers."""
    tensor = program.tensors()[slot.tensor]
    nodes = [node for node in tensor.outputs if slot.seen_by(node.name)]
    if slot.readers is None and (maker := producer(tensor)) is not None:
        nodes.append(maker)
    for node in nodes:
        program.plan.choices[node.name] = program.plan.choices.get(node.name, Choice()).then(
            Choice(activation_bits="float", why=why)
        )


def ruled(program: Program, slots: Iterable[Slot]) -> Choice:
    """What rules ask of the kernels that make or read these slots. No repair may go against it."""
    tensors, plan = program.tensors(), program.plan
    names = {node.name for slot in slots for node in (*tensors[slot.tensor].inputs, *tensors[slot.tensor].outputs)}
    names.update(*(group for group in plan.groups if not names.isdisjoint(group)))
    return functools.reduce(Choice.then, (plan.choices[name] for name in sorted(names & set(plan.selected))), Choice())


def slots_of(program: Program, kernel: Kernel, weights: bool) -> list[Slot]:
    if weights:
        found = [slot_seen(program, kernel.head, kernel.head.inputs[index]) for index in weight_indices(kernel.head)]
    else:
        found = [program.plan.slots.get(tensor.name) for tensor in (*kernel.outputs, *kernel.joints)]
        found += [slot_seen(program, node, tensor) for node, tensor in kernel.inputs]
    return [slot for slot in found if slot is not None]

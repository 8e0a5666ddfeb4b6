"""Cutting a program in two at nodes that cannot be run, and joining the halves again."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from qcompiler.ir import ops, serialize
from qcompiler.ir.model import Model
from qcompiler.ir.opsets import upgrade
from qcompiler.ir.program import Program, Tensor, kind, subgraphs, within


@dataclass(frozen=True)
class Cut:
    front: Model  # takes the program's inputs, and gives what `back` needs
    back: Model  # takes the inputs and outputs of `front`, and gives the program's outputs


def cut(whole: Program, blocked: Collection[str]) -> Cut:
    """The back half has the `blocked` nodes, any control flow around them, and all that depends on those."""
    program = serialize.copy(whole)
    early, late = {tensor.name for tensor in program.graph.inputs}, set[str]()
    needed: dict[str, Tensor] = {}
    ahead = []  # what depends on no input is in neither set, and goes to each half that reads it
    for node in program.graph.nodes:
        members = within(node)
        reads = {tensor.name: tensor for member in members for tensor in member.inputs if tensor.name}
        if any(member.name in blocked for member in members) or not late.isdisjoint(reads):
            late.update(tensor.name for tensor in node.outputs)
            needed.update((name, tensor) for name, tensor in reads.items() if name in early)
        elif not early.isdisjoint(reads) or any(kind(member) in ops.RANDOM for member in members):
            early.update(tensor.name for tensor in node.outputs)
            ahead.append(node)
    needed.update((tensor.name, tensor) for tensor in program.graph.outputs if tensor.name in early)
    crossing = [tensor for tensor in needed.values() if tensor.inputs]

    front = serialize.copy(program)
    tensors = front.tensors()
    front.graph.outputs = [tensors[tensor.name] for tensor in crossing or program.graph.inputs[:1]]
    for each in (front, program):
        each.declared.update({t.name: serialize.with_rank(t) for t in crossing if t.name not in each.declared})
    front.tidy()
    for node in ahead:
        program.remove(node)
    program.graph.inputs.extend(crossing)
    program.tidy()
    return Cut(serialize.write(front), serialize.write(program))


def join(front: Model, back: Model) -> Model:
    """One model of two halves, of which the front may have been compiled since the cut."""
    program, rest = serialize.read(front), serialize.read(upgrade(back, front.opset))
    own, given = program.tensors(), {tensor.name for tensor in rest.graph.inputs}
    results = [tensor.name for tensor in rest.graph.outputs]
    program.tensor_names.taken |= rest.tensor_names.taken
    for name, tensor in rest.tensors().items():
        if name in given:
            rest.redirect(tensor, own[name])
        elif name in own:  # an output has the better claim to its name
            (own[name] if name in results else tensor).name = program.tensor_names.fresh(name)
    for tensor in _all_tensors(rest):
        if tensor.name in rest.declared:
            program.declared[tensor.name] = rest.declared[tensor.name]
    for node in rest.nodes():
        node.name = program.node_names.fresh(node.name)
    for node in rest.graph.nodes:
        node.owner = program.graph
    program.graph.nodes += rest.graph.nodes
    program.graph.outputs = [own[t.name] if t.name in given else t for t in rest.graph.outputs]
    program.outputs = set(results) | rest.outputs
    imported = {entry.domain for entry in program.header.opset_import}
    program.header.opset_import.extend(entry for entry in rest.header.opset_import if entry.domain not in imported)
    program.tidy()
    return serialize.write(program)


def _all_tensors(program: Program) -> list[Tensor]:
    inner = [tensor for node in program.nodes() for graph in subgraphs(node) for tensor in graph.inputs]
    return [*inner, *(tensor for node in program.nodes() for tensor in node.outputs)]

"""Removing control flow that decides nothing, and so hides layers and weights for no reason."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.ir.program import Node, Program, is_constant, kind, producer, scalar
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class SimplifyControlFlow(Pass):
    """Replace an If on a constant with its branch. Let a loop's body read a constant that is only handed round."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        for node in program.nodes("If", "Loop", "Scan"):
            if kind(node) == "If" and (condition := scalar(node, 0)) is not None:
                _inline(program, node, "then_branch" if condition else "else_branch")
                context.log.changed(node.name, "replaced with the branch that it always takes")
            elif kind(node) != "If" and _expose_constants(program, node):
                context.log.changed(node.name, "its body reads directly the constants that it carries")


def _inline(program: Program, node: Node, key: str) -> None:
    branch, outputs = node.attrs.pop(key), list(node.outputs)
    program.remove(node)
    for inner in branch.nodes:
        inner.owner = node.owner
    node.owner.nodes.extend(branch.nodes)
    for result, output in zip(branch.outputs, outputs, strict=True):
        program.outputs.discard(result.name)
        program.declared.pop(result.name, None)
        if output.name:
            program.add("Identity", [result], output, node)


def _expose_constants(program: Program, node: Node) -> bool:
    body, changed = node.attrs["body"], False
    if kind(node) == "Loop":
        states = zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False)
    else:
        states = zip(node.inputs[: -node.attrs["num_scan_inputs"]], body.inputs, body.outputs, strict=False)
    for first, state, following in states:
        relay = producer(following, "Identity")
        readers = [reader for reader in state.outputs if reader is not relay]
        if is_constant(first) and relay is not None and relay.inputs[0] is state and readers:
            program.redirect(state, first, readers)
            changed = True
    return changed

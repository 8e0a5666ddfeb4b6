"""Matching a graph against a descriptor: the set of each node, and the chains that run as one kernel."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.layers import Layer, slot_seen, weight_indices
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, in_scope, is_constant, is_float, kind
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.targets.predicates import holds
from qcompiler.targets.schema import Fusion, OpSet, Target

DEFAULT_BITS = 8


@dataclass(frozen=True, eq=False)
class Kernel:
    """One node, or a fused chain. The set of its first node says how it is treated."""

    nodes: tuple[Node, ...]
    set_name: str | None
    treatment: OpSet | None
    last_treatment: OpSet | None
    joints: tuple[Tensor, ...] = ()  # the only tensors within the chain that are quantized
    inside: tuple[str, ...] = ()  # the formats of those

    @property
    def head(self) -> Node:
        return self.nodes[0]

    @property
    def inputs(self) -> list[tuple[Node, Tensor]]:
        """The float activations that come from outside, each with its reader."""
        inner = {node.outputs[0].name for node in self.nodes[:-1]}
        read = [(node, tensor) for node in self.nodes for tensor in ops.data_inputs(node)]
        return [(node, t) for node, t in read if is_float(t) and not is_constant(t) and t.name not in inner]

    @property
    def outputs(self) -> list[Tensor]:
        return [tensor for tensor in self.nodes[-1].outputs if tensor.name and is_float(tensor)]

    def is_enclosed(self, program: Program) -> bool:
        """Whether it has quantizers on every side, and so is an integer kernel to a runtime."""
        if self.treatment is None or self.treatment.quantize in ("through", "weights", "none"):
            return False
        is_fed = all(slot_seen(program, node, tensor) for node, tensor in self.inputs)
        return is_fed and any(tensor.name in program.plan.slots for tensor in self.outputs)

    def constants(self, program: Program) -> list[tuple[Node, Tensor]]:
        """The float constant operands that are neither weights nor biases."""
        layer = Layer.of(program, self.head)
        skipped = {self.head.inputs[index].name for index in weight_indices(self.head)}
        read = [(n, t) for n in self.nodes if not (layer and n is layer.bias_add) for t in ops.data_inputs(n)]
        return [(node, t) for node, t in read if is_constant(t) and is_float(t) and t.name not in skipped]

    @property
    def parameters(self) -> list[Tensor]:
        """The first node's gain, slope or exponent, where that is a float constant."""
        given = self.head.inputs[1:2] if kind(self.head) in ops.PARAMETRIC else []
        return [tensor for tensor in given if is_constant(tensor) and is_float(tensor)]


class Matcher:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.treatments = {name: target.treatment(name) for name in target.sets}
        self._by_op: dict[str, list[str]] = defaultdict(list)
        self._by_origin: list[str] = []
        self._overlaid: dict[tuple[str, ...], OpSet] = {}
        for name, members in sorted(target.sets.items(), key=lambda item: len(item[1].when)):
            if members.by_origin:
                self._by_origin.append(name)
                continue
            for op in members.ops:
                self._by_op[op].append(name)

    def sets_of(self, node: Node) -> list[str]:
        """The sets that hold `node`, the one that it belongs to last."""
        types = [kind(node)] if node.domain else [kind(node), "*"]
        names: list[str] = []
        for op in types:
            names = names or [name for name in self._by_op.get(op, ()) if _meets(node, self.treatments[name])]
        for name in self._by_origin:
            members = self.treatments[name]
            if (any(op in members.ops for op in types) if members.ops else names) and _meets(node, members):
                names.append(name)
        return names

    def treatment(self, node: Node) -> OpSet | None:
        if not (names := self.sets_of(node)):
            return None
        if not (over := [name for name in names if name in self._by_origin]):
            return self.treatments[names[-1]]
        stack = tuple(names[-len(over) - 1 :])
        if stack not in self._overlaid:
            self._overlaid[stack] = functools.reduce(self.target.overlaid, stack[1:], self.treatments[stack[0]])
        return self._overlaid[stack]

    def kernels(
        self, program: Program, alone: Collection[str] = (), cuts: Collection[str] = ()
    ) -> tuple[list[Kernel], list[tuple[str, ...]]]:
        """Every node's kernel, in order, and the names in each fused group.

        Nodes named in `alone` are not fused, and no kernel has a tensor named in `cuts` inside it, but as a joint.
        """
        kernels, groups = [], []
        taken: set[str] = set()
        for node in program.nodes():
            if node.name in taken:
                continue
            first = [node] if node.outputs[0].name in cuts else _with_bias(program, node)
            fusions = () if node.name in alone else self.target.fusions.values()
            chains = [(self._chain(program, first, fusion, taken, alone, cuts), fusion) for fusion in fusions]
            chain, fusion = max(chains, key=lambda found: len(found[0]), default=([], None))
            steps = chain or [first]
            members = [member for step in steps for member in step]
            taken.update(member.name for member in members)
            if len(members) > 1:
                groups.append(tuple(member.name for member in members))
            inside = fusion.inside if fusion and chain else ()
            joints = tuple(step[-1].outputs[0] for step in steps[:-1] if inside and is_float(step[-1].outputs[0]))
            for part in [[step] for step in steps] if fusion and fusion.quantize_inside and not inside else [steps]:
                names = self.sets_of(part[0][0])
                nodes = tuple(member for step in part for member in step)
                treatments = self.treatment(nodes[0]), self.treatment(part[-1][0])
                kernels.append(Kernel(nodes, names[-1] if names else None, *treatments, joints, inside))
        order = {node.name: index for index, node in enumerate(program.nodes())}
        return sorted(kernels, key=lambda kernel: order[kernel.nodes[-1].name]), groups

    def _chain(
        self,
        program: Program,
        first: list[Node],
        fusion: Fusion,
        taken: set[str],
        alone: Collection[str],
        cuts: Collection[str],
    ) -> list[list[Node]]:
        """The nodes that match each step of the pattern from `first` on; empty unless all do."""
        if not set(fusion.pattern[0]) & set(self.sets_of(first[0])):
            return []
        steps = [first]
        for allowed in fusion.pattern[1:]:
            tensor = steps[-1][-1].outputs[0]
            node = program.sole_reader(tensor)
            if node is None or node.name in taken or node.name in alone or not set(allowed) & set(self.sets_of(node)):
                return []
            if not any(operand is tensor for operand in ops.data_inputs(node)):
                return []
            if tensor.name in cuts and not (fusion.quantize_inside or fusion.inside):
                return []
            steps.append([node])
        return steps


def _meets(node: Node, members: OpSet) -> bool:
    """Whether the node meets all of a set's conditions but `ops`."""
    if members.module and {name.lower() for name in members.module}.isdisjoint(map(str.lower, node.modules)):
        return False
    if members.scope and not any(in_scope(scope, node) for scope in members.scope):
        return False
    return all(holds(predicate, node) for predicate in members.when)


def _with_bias(program: Program, node: Node) -> list[Node]:
    layer = Layer.of(program, node)
    return [node, layer.bias_add] if layer and layer.bias_add is not None else [node]


def dictated(makers: Iterable[Kernel], format: Format) -> Quantizer | None:
    """The grid that one of these kernels gives its output at the format's width, if any does."""
    for kernel in makers:
        for fixed in kernel.last_treatment.fixed_outputs if kernel.last_treatment else ():
            if fixed.bits == format.bits:
                negative = fixed.zero_point < 0 or (not fixed.zero_point and ops.bounds(kernel.nodes[-1])[0] < 0)
                signed = negative if format.signed is None else format.signed
                scale, zero_point = np.array(fixed.scale, np.float32), np.array(fixed.zero_point)
                return Quantizer(scale, zero_point, *format.levels(signed), signed)
    return None


def outgrows(slot: Slot | None, node: Node) -> bool:
    """Whether `node` is a Relu or a Clip, and the grid of its output reaches beyond its bounds."""
    if slot is None or slot.quantizer is None or slot.quantizer.axis is not None or kind(node) not in ("Relu", "Clip"):
        return False
    grid, (low, high) = slot.quantizer, ops.bounds(node)
    bottom, top = grid.dequantize(np.array([grid.low, grid.high]))
    return bool(bottom < low or top > high)


def method_of(format: Format) -> str:
    """The name by which rules ask for a format."""
    grid = "power_of_two" if format.power_of_two else "symmetric" if format.symmetric else "uniform"
    return f"{grid}_codebook" if format.table_bits else grid


def choose(candidates: tuple[Format, ...], bits: int, method: str | None = None) -> Format:
    """The preferred candidate of `method` that has `bits`, or else the next wider, or else the widest."""
    fitting = [format for format in candidates if method in (None, method_of(format))] or list(candidates)
    wide_enough = [format for format in fitting if format.bits >= bits]
    return min(wide_enough, key=lambda f: f.bits) if wide_enough else max(fitting, key=lambda f: f.bits)

"""Which kernels of a program run on integers. `place` turns the answer into slots."""

from __future__ import annotations

import functools

from qcompiler.ir import ops
from qcompiler.ir.exact import exact_nodes
from qcompiler.ir.layers import LINEAR, weight_indices
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Program, Tensor, kind, producer
from qcompiler.job.context import Context
from qcompiler.runtime.taps import reachable
from qcompiler.targets.matching import Kernel

_SIDES = {"inputs": ("both", "inputs", "between"), "outputs": ("both", "outputs", "between")}


class Regions:
    def __init__(self, program: Program, context: Context) -> None:
        self.program, self.default = program, context.choice
        observable = reachable(program)
        self.exact = exact_nodes(program)
        self._has_dequantizers = any(program.nodes("DequantizeLinear"))
        floats = {name for name, choice in program.plan.choices.items() if choice.activation_bits == "float"}
        floats |= {node.name for node in program.nodes() if id(node.owner) not in observable}
        self.kernels, self.groups = context.matcher.kernels(program, alone=set(self.exact))
        self._makers = {tensor.name: kernel for kernel in self.kernels for tensor in kernel.outputs}
        self._readers: dict[str, list[Kernel]] = {}
        for kernel in self.kernels:
            for _, tensor in kernel.inputs:
                self._readers.setdefault(tensor.name, []).append(kernel)
        self._modes = {id(kernel): self._declared_mode(kernel, floats) for kernel in self.kernels}
        self._drop_stranded()

    @functools.cached_property
    def has_weight_only(self) -> bool:
        """Whether the target has a kernel for any of the weights that takes a float input."""
        return any(kernel.treatment and kernel.treatment.weight_only for kernel in self.kernels)

    def own_choice(self, kernel: Kernel) -> Choice:
        choices = (self.program.plan.choices.get(node.name, Choice()) for node in kernel.nodes)
        return functools.reduce(Choice.then, choices)

    def mode(self, kernel: Kernel) -> str:
        return self._modes[id(kernel)]

    def quantizes(self, kernel: Kernel, side: str) -> bool:
        return self.mode(kernel) in _SIDES[side]

    def maker(self, tensor: Tensor) -> Kernel | None:
        return self._makers.get(tensor.name)

    def is_dequantized(self, tensor: Tensor) -> bool:
        """Whether it comes from a DequantizeLinear that is in the graph, not in the plan."""
        if not self._has_dequantizers:
            return False
        while (node := producer(tensor)) is not None and ops.op(node).keeps_grid and len(ops.data_inputs(node)) == 1:
            tensor = ops.data_inputs(node)[0]
        return producer(tensor, "DequantizeLinear") is not None

    def _declared_mode(self, kernel: Kernel, floats: set[str]) -> str:
        names = {node.name for node in kernel.nodes}
        choice = self.default.then(self.own_choice(kernel))
        if kernel.treatment is None or kernel.head.name in self.exact or names & floats:
            return "none"
        if choice.activation_bits == "float" or not kernel.outputs or kind(kernel.head) in ops.QUANTIZERS:
            return "none"
        if not kernel.inputs:  # a look-up in a table has an output to quantize, and nothing else
            return (
                "outputs"
                if kernel.treatment.quantize in ("both", "outputs") and weight_indices(kernel.head)
                else "none"
            )
        if kernel.treatment.quantize == "through" and kernel.constants(self.program):
            return "none"  # the constant is on no grid, so neither is the result
        return kernel.treatment.quantize

    def _drop_stranded(self) -> None:
        """A `between` kernel is integer only if integers reach it, and an integer layer waits for its result."""
        pending = [kernel for kernel in self.kernels if self.mode(kernel) == "between"]
        while True:
            before = len(pending)
            for keep, kernels in ((self._is_fed, pending), (self._is_wanted, pending[::-1])):
                for kernel in kernels:
                    if self.mode(kernel) == "between" and not keep(kernel):
                        self._modes[id(kernel)] = "none"
            pending = [kernel for kernel in pending if self.mode(kernel) == "between"]
            if len(pending) == before:
                return

    def _is_fed(self, kernel: Kernel) -> bool:
        made = [self._made_quantized(tensor) for _, tensor in kernel.inputs]
        shared = [
            any(
                self.mode(reader) in ("both", "inputs") and kind(reader.head) in LINEAR
                for reader in self._readers[t.name]
            )
            for _, t in kernel.inputs
        ]
        return any(made) and all(a or b for a, b in zip(made, shared, strict=True))

    def _made_quantized(self, tensor: Tensor) -> bool:
        pending, seen = [tensor], set()
        while pending:
            maker = self.maker(source := pending.pop())
            if source.name in self.program.plan.adopted or id(maker) in seen:
                continue
            if maker is not None and self.mode(maker) == "through":
                seen.add(id(maker))
                pending += [operand for _, operand in maker.inputs]
            elif maker is None or not self.quantizes(maker, "outputs"):
                return False
        return True

    def _is_wanted(self, kernel: Kernel) -> bool:
        pending, seen = [kernel], set()
        while pending:
            for reader in (each for tensor in pending.pop().outputs for each in self._readers.get(tensor.name, ())):
                if self.quantizes(reader, "inputs"):
                    return True
                if self.mode(reader) == "through" and id(reader) not in seen:
                    seen.add(id(reader))
                    pending.append(reader)
        return False

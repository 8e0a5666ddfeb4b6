"""Placing activations: where each is quantized, which share a grid, and the formats that their kernels allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from qcompiler.fitting.integer_regions import Regions
from qcompiler.ir import ops
from qcompiler.ir.plan import Choice, Search, Slot
from qcompiler.ir.program import Node, Program, Tensor, kind, position, producer, scalar
from qcompiler.ir.quantizer import Format
from qcompiler.job.context import Context
from qcompiler.targets.matching import DEFAULT_BITS, Kernel, choose, dictated


def place_activations(program: Program, context: Context, regions: Regions) -> None:
    _Activations(program, context, regions).place()


def _chosen(candidates: tuple[Format, ...], choice: Choice) -> Format:
    bits = choice.activation_bits if isinstance(choice.activation_bits, int) else DEFAULT_BITS
    return choose(candidates, bits, choice.activation_method)


class _Activations:
    def __init__(self, program: Program, context: Context, regions: Regions) -> None:
        self.program, self.context, self.regions = program, context, regions
        self.makers: dict[str, Kernel] = {}  # of the tensors that are quantized as outputs
        self.takers: dict[str, list[Kernel]] = defaultdict(list)  # the kernels that need a tensor quantized
        self.carriers: dict[str, list[Kernel]] = defaultdict(list)  # the kernels that pass a quantized tensor on
        self.seconds: set[tuple[str, int]] = set()  # each tensor with the kernels whose second operand it is
        self.readers: dict[str, set[str]] = defaultdict(set)
        self.leaders: dict[str, str] = {}
        self.enclosed: dict[str, Kernel] = {}  # by output: float kernels with a quantizer on every side
        self.passed: dict[int, list[str]] = {}  # where each `through` kernel's inputs are quantized

    def place(self) -> None:
        for kernel in self.regions.kernels:
            if self.regions.quantizes(kernel, "outputs"):
                self.makers.update({tensor.name: kernel for tensor in kernel.outputs})
        for kernel in self.regions.kernels:
            tied = []
            if kernel.treatment and self.regions.quantizes(kernel, "inputs"):
                for index, (node, tensor) in enumerate(kernel.inputs):
                    tied += (found := self.demand(kernel, node, self.requantized(kernel, node, tensor)))
                    self.seconds.update((name, id(kernel)) for name in found if index == 1)
            if kernel.treatment and kernel.treatment.grid != "own":
                outputs = [tensor.name for tensor in kernel.outputs if tensor.name in self.makers]
                self.tie(tied + (outputs if kernel.treatment.grid == "same" else []))
        for kernel in self.regions.kernels:
            self.enclose(kernel)
        ties = defaultdict(list)
        for name in dict.fromkeys([*self.makers, *self.takers]):
            ties[self.leader(name)].append(name)
        for members in ties.values():
            self.fill(members)
        for kernel in (kernel for kernel in self.regions.kernels if kernel.joints):
            is_integer = self.regions.quantizes(kernel, "inputs") or self.regions.quantizes(kernel, "outputs")
            if is_integer or kernel.is_enclosed(self.program):
                self.fill_joints(kernel)

    def demand(self, kernel: Kernel, node: Node, tensor: Tensor) -> list[str]:
        """Ask for `tensor` quantized. Returns where that happens: before any ops that pass quantized values through."""
        source = self.regions.maker(tensor)
        if source is not None and self.regions.mode(source) == "through" and source.inputs:
            for step in self.unpassed(source):
                operands = [(reader, self.requantized(step, reader, each)) for reader, each in step.inputs]
                found = [name for reader, operand in operands for name in self.demand(kernel, reader, operand)]
                self.passed[id(step)] = list(dict.fromkeys(found))
                self.tie(found)
                for name in found:
                    self.carriers[name].append(step)
            for name in self.passed[id(source)]:
                self.takers[name].append(kernel)
            return self.passed[id(source)]
        if self.regions.is_dequantized(tensor):
            return []
        self.takers[tensor.name].append(kernel)
        self.readers[tensor.name].add(node.name)
        return [tensor.name]

    def unpassed(self, last: Kernel) -> Iterator[Kernel]:
        """`last` and the kernels that pass values through to it, the earliest first: a chain may outgrow the stack."""
        stack = [last]
        while stack:
            makers = (self.regions.maker(tensor) for _, tensor in stack[-1].inputs)
            through = (each for each in makers if each and each.inputs and self.regions.mode(each) == "through")
            if (earlier := next((each for each in through if id(each) not in self.passed), None)) is not None:
                stack.append(earlier)
            elif id(ready := stack.pop()) not in self.passed:
                yield ready

    def requantized(self, kernel: Kernel, node: Node, tensor: Tensor) -> Tensor:
        """A tensor whose grid is dictated cannot share one with others, so those get a copy with a grid of its own."""
        ties = self.regions.mode(kernel) == "through" or (kernel.treatment and kernel.treatment.grid != "own")
        joins = len(ops.data_inputs(node)) > 1 or (kind(node) == "Pad" and bool(scalar(node, 2)))
        if not ties or not joins or not self.is_dictated(tensor):
            return tensor
        copy = self.program.add("Identity", [tensor], f"{tensor.name}_rescaled", node)
        self.program.plan.choices[copy.inputs[0].name] = Choice(activation_bits="float")
        node.inputs[position(node.inputs, tensor)] = copy
        return copy

    def is_dictated(self, tensor: Tensor) -> bool:
        while (source := self.regions.maker(tensor)) is not None and self.regions.mode(source) == "through":
            tensor = source.inputs[0][1]
        makers = {**self.makers, **self.enclosed}
        fixed = (name for name, maker in makers.items() if maker.last_treatment and maker.last_treatment.fixed_outputs)
        return any(self.leader(name) == self.leader(tensor.name) for name in fixed)

    def enclose(self, kernel: Kernel) -> None:
        """To a runtime, a float op between quantizers is an integer one: the grids must be those that it demands."""
        treatment = kernel.treatment
        if treatment is None or self.regions.mode(kernel) != "none" or kind(kernel.head) == "Identity":
            return
        outputs = [tensor.name for tensor in kernel.outputs if tensor.name in self.takers]
        sources = [copy.inputs[0] if (copy := producer(t, "Identity")) else t for _, t in kernel.inputs]
        if not outputs or not sources or any(tensor.name not in self.makers for tensor in sources):
            return
        self.enclosed.update(dict.fromkeys(outputs, kernel))
        if treatment.grid != "own":
            operands = [(node, self.requantized(kernel, node, tensor)) for node, tensor in kernel.inputs]
            copies = [(node, tensor) for node, tensor in operands if tensor.name not in self.makers]
            for node, tensor in copies if treatment.activations else ():
                self.demand(kernel, node, tensor)
            self.tie([tensor.name for _, tensor in operands] + (outputs if treatment.grid == "same" else []))

    def leader(self, name: str) -> str:
        while self.leaders.get(name, name) != name:
            self.leaders[name] = name = self.leaders.get(self.leaders[name], self.leaders[name])
        return name

    def tie(self, names: list[str]) -> None:
        for name in names[1:]:
            self.leaders[self.leader(name)] = self.leader(names[0])

    def fill(self, members: list[str]) -> None:
        """Make the slots of tensors that share one quantizer."""
        plan = self.program.plan
        makers = [self.makers[name] for name in members if name in self.makers]
        takers = [kernel for name in members for kernel in self.takers.get(name, ())]
        enclosed = [self.enclosed[name] for name in members if name in self.enclosed]
        treatments = [kernel.treatment for kernel in (*makers, *takers) if kernel.treatment is not None]
        choice = self.choice(members, makers, takers)
        candidates = self.candidates(members, makers, takers, choice)
        format = _chosen(candidates, choice)
        dynamic = not makers and len(members) == 1 and all(each.dynamic for each in treatments) and format.bits == 8
        template = Slot(
            members[0],
            "activation",
            format,
            candidates,
            tie=members[0] if len(members) > 1 else None,
            search=self._search(choice, format),
            bounds=choice.activation_range,
            dynamic=dynamic and bool(choice.dynamic),
        )
        if adopted := next((plan.adopted[name] for name in members if name in plan.adopted), None):
            template = replace(
                template, format=adopted.format, quantizer=adopted.quantizer, dynamic=adopted.dynamic, fixed=True
            )
        elif (quantizer := dictated([*makers, *enclosed], format)) is not None:
            template = replace(template, quantizer=quantizer, fixed=True)
        for name in members:
            readers = None if name in self.makers else frozenset(self.readers[name])
            if (own := plan.slots.get(name)) is None:
                plan.slots[name] = replace(template, tensor=name, readers=readers)
            elif own.readers is not None:
                own.readers |= self.readers[name]

    def fill_joints(self, kernel: Kernel) -> None:
        """A rule on a chain reaches the tensors within it, but its range is that of the chain's output."""
        plan = self.program.plan
        asked = self.context.config.choice().then(self.regions.own_choice(kernel))
        for name in (joint.name for joint in kernel.joints if joint.name not in plan.adopted):
            choice = asked.then(plan.repairs.get(name, Choice()))
            candidates = self.context.target.offered(self.available(kernel.inside, choice))
            format = _chosen(candidates, choice)
            plan.slots[name] = Slot(name, "activation", format, candidates, search=self._search(choice, format))

    def _search(self, choice: Choice, format: Format) -> Search:
        """Gradients place a narrow range better, and `effort = "max"` has them. A search of widths has too many."""
        config = self.context.config
        thorough = config.effort == "max" and format.bits < 7 and not (config.searches or self.context.streams)
        return choice.activation_search or (Search("hessian") if thorough else Search())

    def available(self, names: tuple[str, ...], choice: Choice) -> tuple[str, ...]:
        """The formats, less those on request that nobody asked for."""
        target, config = self.context.target, self.context.config
        # With no floats to turn to, a floor can be reached only by more bits.
        if config.has_floor and not target.runtime.float_fallback:
            return names
        asked = {choice.activation_bits, *(each.activation_bits for each in config.asked())}
        formats = [(name, target.formats[name]) for name in names]
        return tuple(name for name, each in formats if not each.on_request or asked & {*each.bits}) or names

    def candidates(
        self, members: list[str], makers: list[Kernel], takers: list[Kernel], choice: Choice
    ) -> tuple[Format, ...]:
        """The first kernel's formats, at the widths that every kernel around the tensors can write or read."""
        target = self.context.target
        first, treatment = next((each, each.treatment) for each in (*makers, *takers) if each.treatment)
        is_second = not makers and any((name, id(first)) in self.seconds for name in members)
        names = self.available((treatment.second_operand if is_second else ()) or treatment.activations, choice)
        readers = [*takers, *(kernel for name in members for kernel in self.carriers.get(name, ()))]
        writers = [each for kernel in makers for each in (kernel.treatment, kernel.last_treatment) if each]
        needed = [set(kernel.treatment.input_bits) for kernel in readers if kernel.treatment]
        needed += [{format.bits for format in target.offered(each.activations)} for each in writers]
        offered = target.offered(names)
        return tuple(each for each in offered if all(each.bits in bits for bits in needed if bits)) or offered

    def choice(self, members: list[str], makers: list[Kernel], takers: list[Kernel]) -> Choice:
        """A rule reaches the tensors that its node reads and writes; the widest of several widths wins."""
        own = [self.regions.own_choice(kernel) for kernel in (*takers, *makers)]
        choice = self.context.config.choice()
        for index, (kernel, each) in enumerate(zip((*takers, *makers), own, strict=True)):
            is_input_of_maker = index < len(takers) and self.regions.quantizes(kernel, "outputs")
            choice = choice.then(replace(each, activation_range=None) if is_input_of_maker else each)
        if widths := [each.activation_bits for each in own if isinstance(each.activation_bits, int)]:
            choice = replace(choice, activation_bits=max(widths))
        for name in members:
            choice = choice.then(self.program.plan.repairs.get(name, Choice()))
        return choice

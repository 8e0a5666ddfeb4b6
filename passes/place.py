"""Deciding which tensors are quantized, and in which format, from the target's sets and the user's choices."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.errors import ConfigError
from qcompiler.fitting.integer_regions import Regions
from qcompiler.ir import ops, serialize
from qcompiler.ir.layers import Layer, slot_seen, weight_axes, weight_indices
from qcompiler.ir.plan import Choice, Search, Slot
from qcompiler.ir.program import Node, Program, Tensor, kind, position, producer
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.job.context import Context, Pass
from qcompiler.log import listing
from qcompiler.targets.matching import Kernel, choose

DEFAULT_BITS = 8
_JOIN_GEMM = ("Relu", "LeakyRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "Tanh", "Softplus", "Softsign")


@dataclass(frozen=True)
class Place(Pass):
    """Fuse by the target's patterns, and fill the plan with a slot for each tensor to quantize.

    It can run again after a choice has changed: weights whose slot comes out the same keep their rounding.
    """

    runs_as = "place"
    needed_as = "foundation"

    def run(self, program: Program, context: Context) -> None:
        plan, earlier = program.plan, program.plan.slots
        regions = Regions(program, context)
        plan.slots, plan.groups = {name: replace(slot) for name, slot in plan.adopted.items()}, regions.groups
        _Activations(program, context, regions).place()
        for kernel in regions.kernels:
            _place_constants(program, context, regions, kernel)
        for asked in context.config.asked():
            _tell_of_missing_width(program, context, asked.weight_bits)
        for slot in plan.of("weight"):
            if (old := earlier.get(slot.tensor)) and (old.format, old.search) == (slot.format, slot.search):
                slot.quantizer, slot.integers = old.quantizer, old.integers
        plan.corrections = {key: each for key, each in plan.corrections.items() if each.cause in plan.slots}
        meddles = context.target.runtime.quantizes_float_layers
        plan.fenced = {*_tempting_layers(program), *_tempting_activations(program)} if meddles else set()
        program.tidy()


class _Activations:
    def __init__(self, program: Program, context: Context, regions: Regions) -> None:
        self.program, self.context, self.regions = program, context, regions
        self.makers: dict[str, Kernel] = {}  # of the tensors that are quantized as outputs
        self.takers: dict[str, list[Kernel]] = defaultdict(list)  # the kernels that need a tensor quantized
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
                for node, tensor in kernel.inputs:
                    tied += self.demand(kernel, node, self.requantized(kernel, node, tensor))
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

    def demand(self, kernel: Kernel, node: Node, tensor: Tensor) -> list[str]:
        """Ask for `tensor` quantized. Returns where that happens: before any ops that pass quantized values through."""
        source = self.regions.maker(tensor)
        if source is not None and self.regions.mode(source) == "through" and source.inputs:
            for step in self.unpassed(source):
                operands = [(reader, self.requantized(step, reader, each)) for reader, each in step.inputs]
                found = [name for reader, operand in operands for name in self.demand(kernel, reader, operand)]
                self.passed[id(step)] = list(dict.fromkeys(found))
                self.tie(found)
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
        if not ties or len(ops.data_inputs(node)) < 2 or not self.is_dictated(tensor):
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
        plan, target = self.program.plan, self.context.target
        makers = [self.makers[name] for name in members if name in self.makers]
        takers = [kernel for name in members for kernel in self.takers.get(name, ())]
        enclosed = [self.enclosed[name] for name in members if name in self.enclosed]
        treatments = [kernel.treatment for kernel in (*makers, *takers) if kernel.treatment is not None]
        offers = [target.offered(each.activations) for each in treatments]
        accepted = [set(k.treatment.input_bits) for k in takers if k.treatment is not None and k.treatment.input_bits]
        needed = accepted + [{format.bits for format in offer} for offer in offers[: len(makers)]]
        candidates = tuple(format for format in offers[0] if all(format.bits in bits for bits in needed)) or offers[0]

        choice = self.choice(members, makers, takers)
        bits = choice.activation_bits if isinstance(choice.activation_bits, int) else DEFAULT_BITS
        format = choose(candidates, bits, choice.activation_method)
        dynamic = not makers and len(members) == 1 and all(each.dynamic for each in treatments) and format.bits == 8
        template = Slot(
            members[0],
            "activation",
            format,
            candidates,
            tie=members[0] if len(members) > 1 else None,
            search=choice.activation_search or Search(),
            bounds=choice.activation_range,
            dynamic=dynamic and bool(choice.dynamic),
        )
        if adopted := next((plan.adopted[name] for name in members if name in plan.adopted), None):
            template = replace(
                template, format=adopted.format, quantizer=adopted.quantizer, dynamic=adopted.dynamic, fixed=True
            )
        elif (quantizer := _dictated([*makers, *enclosed], format)) is not None:
            template = replace(template, quantizer=quantizer, fixed=True)
        for name in members:
            readers = None if name in self.makers else frozenset(self.readers[name])
            if (own := plan.slots.get(name)) is None:
                plan.slots[name] = replace(template, tensor=name, readers=readers)
            elif own.readers is not None:
                own.readers |= self.readers[name]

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


def _dictated(makers: list[Kernel], format: Format) -> Quantizer | None:
    for kernel in makers:
        for fixed in kernel.last_treatment.fixed_outputs if kernel.last_treatment else ():
            if fixed.bits == format.bits:
                negative = fixed.zero_point < 0 or (not fixed.zero_point and ops.bounds(kernel.nodes[-1])[0] < 0)
                signed = negative if format.signed is None else format.signed
                scale, zero_point = np.array(fixed.scale, np.float32), np.array(fixed.zero_point)
                return Quantizer(scale, zero_point, *format.levels(signed), signed)
    return None


def _place_constants(program: Program, context: Context, regions: Regions, kernel: Kernel) -> None:
    treatment, node, target = kernel.treatment, kernel.head, context.target
    choice = context.config.choice().then(regions.own_choice(kernel))
    if treatment is None or treatment.quantize == "none" or node.name in regions.exact or choice.weight_bits == "float":
        return
    weight_only = treatment.weight_only if context.config.activation_bits == "float" else ()
    for index in weight_indices(node):
        weight = node.inputs[index]
        channel_axis, block_axis = weight_axes(node, weight.values)
        offered = target.offered((*weight_only, *treatment.weights))
        candidates = tuple(each for each in offered if each.granularity != "block" or block_axis is not None)
        if not candidates or weight.name in program.plan.adopted or not np.isfinite(weight.values).all():
            continue
        own = choice.then(program.plan.repairs.get(weight.name, Choice()))
        format = choose(
            candidates, own.weight_bits if isinstance(own.weight_bits, int) else DEFAULT_BITS, own.weight_method
        )
        axis = {"tensor": None, "channel": channel_axis, "block": block_axis}[format.granularity]
        slot = Slot("", "weight", format, candidates, axis=axis, search=own.weight_search or Search())
        _add_constant(program, node, weight, slot)
    _own_bias(program, Layer.of(program, node))
    if regions.quantizes(kernel, "inputs") and (candidates := target.offered(treatment.constants)):
        _place_operands(program, kernel, candidates, tied=treatment.grid != "own")


def _tell_of_missing_width(program: Program, context: Context, bits: object) -> None:
    """The target may have the width that was asked for, but not for these layers."""
    weights = [slot for slot in program.plan.of("weight") if not slot.fixed]
    lacking = [slot for slot in weights if all(format.bits != bits for format in slot.candidates)]
    if not isinstance(bits, int) or not lacking:
        return
    lacks, names = f"'{context.target.name}' has no {bits}-bit format for", listing([slot.tensor for slot in lacking])
    if len(lacking) < len(weights):
        context.log.note(f"Target {lacks} {names}, so they have the nearest width that it has.")
        return
    offered = ", ".join(map(str, sorted({format.bits for slot in lacking for format in slot.candidates})))
    alone = any(each.weight_only for each in context.matcher.treatments.values())
    more = " It has more with --activation-bits float." if alone and context.config.activation_bits != "float" else ""
    raise ConfigError(f"target {lacks} any weight of this model. It offers: {offered}.{more}")


def _own_bias(program: Program, layer: Layer | None) -> None:
    """Give a quantized layer a bias of its own, which later passes may correct and quantize."""
    if layer is None or layer.weight.name not in program.plan.slots:
        return
    if layer.bias is None and kind(layer.node) != "MatMul":
        layer.set_bias(np.zeros(layer.channels))
    elif layer.bias is not None and layer.bias.name not in program.plan.adopted:
        layer.set_bias(layer.bias.values)


def _place_operands(program: Program, kernel: Kernel, candidates: tuple[Format, ...], tied: bool) -> None:
    """The constants that are not weights are as wide as the activation that they meet."""
    partner = slot_seen(program, *kernel.inputs[0]) if kernel.inputs else None
    for reader, constant in kernel.constants(program):
        if constant.name in program.plan.adopted or not constant.values.size or not np.isfinite(constant.values).all():
            continue
        format = choose(candidates, max(partner.format.bits if partner else 0, DEFAULT_BITS))
        slot = Slot("", "constant", format, candidates, search=Search("minmax"))
        if partner is not None and tied:
            partner.tie = partner.tie or partner.tensor
            slot = replace(slot, format=partner.format, tie=partner.tie)
        _add_constant(program, reader, constant, slot)


def _add_constant(program: Program, node: Node, tensor: Tensor, slot: Slot) -> None:
    """Readers that want a constant quantized alike share it. One that wants it otherwise gets a copy."""
    slots = program.plan.slots
    other = slots.get(tensor.name)
    if other is not None and replace(other, tensor="", readers=None) != slot:
        copy = program.constant(tensor.name, tensor.values)
        program.redirect(tensor, copy, [node])
        tensor, other = copy, None
    readers = other.readers if other is not None and other.readers else frozenset()
    slots[tensor.name] = replace(slot, tensor=tensor.name, readers=readers | {node.name})


def _tempting_layers(program: Program) -> list[str]:
    """Layers with float weights and a quantized input."""
    return [
        node.name
        for node in program.nodes("Conv", "ConvTranspose", "Gemm", "MatMul")
        if weight_indices(node)
        and slot_seen(program, node, node.inputs[1]) is None
        and (slot_seen(program, node, node.inputs[0]) is not None or producer(node.inputs[0], *ops.QUANTIZERS))
    ]


def _tempting_activations(program: Program) -> list[str]:
    """Float activations that the runtime would fuse with the integer Gemm before them, into a float kernel."""
    found, slots = [], program.plan.slots
    for node in program.nodes(*_JOIN_GEMM):
        x, y = node.inputs[0], node.outputs[0]
        layer = Layer.making(program, x)
        if layer is None or program.sole_reader(x) is None or program.is_output(y) or x.name in slots:
            continue
        is_gemm = kind(layer.node) == "Gemm" or (layer.bias_add is not None and len(x.shape or ()) == 2)
        implied = kind(node) == "Relu" and y.name in slots and all(slots[y.name].seen_by(n.name) for n in y.outputs)
        if is_gemm and not implied and all(slot_seen(program, layer.node, t) for t in (layer.input, layer.weight)):
            found.append(node.name)
    return found


def placed(program: Program, context: Context) -> Program:
    """A copy of the program with its slots."""
    copy = serialize.copy(program)
    Place().run(copy, context)
    return copy

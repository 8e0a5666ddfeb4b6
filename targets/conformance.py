"""Holding a lifted QDQ program to a descriptor.

An op in float is no violation where the runtime has a float fallback. The rules are about what is quantized.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from qcompiler.ir import ops
from qcompiler.ir.exact import exact_nodes
from qcompiler.ir.layers import LINEAR, Layer, slot_seen, weight_axes, weight_indices
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, is_constant, is_float, kind
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.targets.format_rules import misfit, width
from qcompiler.targets.matching import Kernel, Matcher, outgrows
from qcompiler.targets.schema import Formats, OpSet, Target

_INTEGER_OPS = ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")


@dataclass(frozen=True)
class Violation:
    """One way in which a model breaks a target's rules. `node` is empty for what concerns the whole model."""

    node: str
    rule: str
    message: str

    def __str__(self) -> str:
        return f"{self.node or '(model)'}: [{self.rule}] {self.message}"


Findings = Iterator[tuple[Node, str]]


class Subject:
    """A lifted program, as the target would run it."""

    def __init__(self, program: Program, target: Target) -> None:
        self.program, self.target, self.slots = program, target, program.plan.slots
        self.matcher, self.exact = Matcher(target), exact_nodes(program)
        self.kernels = self.matcher.kernels(program, self.exact, cuts=self.slots)[0]
        self.kernel_of = {node.name: kernel for kernel in self.kernels for node in kernel.nodes}
        self._passed: dict[str, Slot | None] = {}
        for kernel in self.kernels:
            if kernel.treatment and kernel.treatment.quantize == "through" and not kernel.constants(program):
                seen = self.inputs(kernel)
                passed = seen[0] if seen and None not in seen else None
                self._passed.update({tensor.name: passed for tensor in kernel.outputs})

    def treated(self) -> Iterator[tuple[Kernel, OpSet]]:
        """The kernels that the target has a set for, but for shape arithmetic and attention masks."""
        return ((k, k.treatment) for k in self.kernels if k.treatment is not None and k.head.name not in self.exact)

    def seen(self, node: Node, tensor: Tensor) -> Slot | None:
        """The quantizer of `tensor` as `node` reads it."""
        slot = self.slots.get(tensor.name)
        return slot if slot is not None and slot.seen_by(node.name) else self._passed.get(tensor.name)

    def inputs(self, kernel: Kernel) -> list[Slot | None]:
        return [self.seen(node, tensor) for node, tensor in kernel.inputs]

    def outputs(self, kernel: Kernel) -> list[Slot]:
        return [self.slots[tensor.name] for tensor in kernel.outputs if tensor.name in self.slots]

    def offers(self, names: Iterable[str]) -> list[Formats]:
        return [self.target.formats[name] for name in dict.fromkeys(names)]


def violations(program: Program, target: Target, opset: int) -> list[Violation]:
    """Of a program lifted from a file at `opset`: those of the whole model, then the nodes' in their order."""
    subject = Subject(program, target)
    found = [Violation(node.name, rule, text) for rule, find in RULES.items() for node, text in find(subject)]
    order = {node.name: index for index, node in enumerate(program.nodes())}
    found = sorted(dict.fromkeys([*refusals(program, subject.matcher), *found]), key=lambda each: order[each.node])
    return [*_whole_model(subject, opset), *found]


def formats_on_offer(program: Program, target: Target) -> dict[str, tuple[Format, ...]]:
    """For each quantized activation and weight, the formats that the kernels around it take, the preferred first."""
    subject, tensors, found = Subject(program, target), program.tensors(), {}
    for slot in program.plan.of("activation"):
        tensor = tensors[slot.tensor]
        offers = _activation_offers(subject, tensor, [node for node in tensor.outputs if slot.seen_by(node.name)])
        found[slot.tensor] = tuple(format for offer in offers for format in offer.expand(target.runtime.max_opset))
    for kernel, treatment in subject.treated():
        inputs = subject.inputs(kernel)
        for name in (slot.tensor for slot in inputs if slot and slot.role == "activation" and treatment.input_bits):
            found[name] = tuple(format for format in found[name] if format.bits in treatment.input_bits)
        names = treatment.weights if any(inputs) or target.runtime.any_weight_only else ()
        formats = target.offered(names if any(inputs) else (*treatment.weight_only, *names))
        for name in (kernel.head.inputs[index].name for index in weight_indices(kernel.head)):
            found[name] = tuple(format for format in found.get(name, formats) if format in formats)
    return found


def refusals(program: Program, matcher: Matcher) -> Iterator[Violation]:
    """The nodes that the target cannot run, however they are quantized."""
    runtime = matcher.target.runtime
    exact = {} if runtime.float_fallback else exact_nodes(program)
    for node in program.nodes():
        needs_set = not runtime.float_fallback and node.name not in exact
        if kind(node) in runtime.refused_ops:
            yield Violation(node.name, "refused_op", f"the target cannot run {kind(node)}")
        elif needs_set and kind(node) not in ("Identity", *ops.QUANTIZERS) and not matcher.sets_of(node):
            yield Violation(node.name, "unsupported_op", f"this {kind(node)} is in no set, and nothing runs in float")
        elif runtime.integers_only and node.name in exact and any(map(is_float, node.outputs)):
            yield Violation(node.name, "needs_float", f"{exact[node.name]}, which takes floats, and there are none")


def _whole_model(subject: Subject, opset: int) -> Iterator[Violation]:
    program, runtime = subject.program, subject.target.runtime
    if runtime.max_opset is not None and opset > runtime.max_opset:
        yield Violation("", "opset", f"the model has opset {opset}, over {runtime.max_opset}")
    if "min_opset" in runtime.model_fields_set and opset < runtime.min_opset:
        yield Violation("", "opset", f"the model has opset {opset}, under {runtime.min_opset}")
    for tensor in () if runtime.dynamic_shapes else program.graph.inputs:
        if tensor.shape is None or not all(isinstance(size, int) for size in tensor.shape):
            yield Violation("", "dynamic_shape", f"input '{tensor.name}' has free dimensions")
    layers = (kernel.head for kernel, each in subject.treated() if each.weights and each.quantize != "none")
    if any(map(weight_indices, layers)) and not subject.slots:
        yield Violation("", "unquantized", "the model has no QuantizeLinear and DequantizeLinear pair: it is float")


def _qdq_form(subject: Subject) -> Findings:
    """Lifting leaves behind what is not a plain quantizer, and no other rule can judge that."""
    for node in subject.program.nodes():
        if kind(node) in subject.target.runtime.refused_ops:
            continue
        if node.op == "DequantizeLinear":
            yield node, "it reads no integer constant and no QuantizeLinear with the same constant float32 scale"
        elif kind(node) in _INTEGER_OPS or (node.domain and node.op.startswith(("QLinear", "QGemm", "MatMulInteger"))):
            yield node, f"{kind(node)} is an integer op, not a float op between quantizers"


def _activation_format(subject: Subject) -> Findings:
    tensors = subject.program.tensors()
    for slot in subject.program.plan.of("activation"):
        tensor = tensors[slot.tensor]
        readers = [node for node in tensor.outputs if slot.seen_by(node.name)]
        if text := misfit(slot, _activation_offers(subject, tensor, readers), None):
            yield next(iter([*readers, *tensor.inputs])), f"'{slot.tensor}' {text}"


def _activation_offers(subject: Subject, tensor: Tensor, readers: list[Node]) -> list[Formats]:
    """Those of the integer kernel that makes it, or else of its readers. A shared grid may come from anywhere."""
    makers, takers = ([subject.kernel_of[node.name] for node in nodes] for nodes in (tensor.inputs, readers))
    for kernel in makers:
        if any(joint is tensor for joint in kernel.joints):
            return subject.offers(kernel.inside)
    made = [k.treatment for k in makers if k.treatment and None not in subject.inputs(k)]
    taken = [k.treatment for k in takers if k.treatment]
    own = [each for each in made if each.quantize in ("both", "outputs", "between")]
    own = own or [each for each in taken if each.quantize in ("both", "inputs", "between")]
    if not own or any(each.grid != "own" or each.quantize == "through" for each in (*made, *taken)):
        own = list(subject.matcher.treatments.values())
    return subject.offers(name for each in own for name in (*each.activations, *each.second_operand))


def _input_bits(subject: Subject) -> Findings:
    for kernel, treatment in subject.treated():
        slots = subject.inputs(kernel)
        for slot in slots if treatment.input_bits and None not in slots else ():
            if slot and slot.quantizer and (bits := width(slot.quantizer)) not in treatment.input_bits:
                accepted = " or ".join(map(str, treatment.input_bits))
                yield kernel.head, f"input '{slot.tensor}' has {bits} bits, not {accepted}"


def _mixed_widths(subject: Subject) -> Findings:
    for kernel, _ in () if subject.target.runtime.mixed_widths else subject.treated():
        read = [subject.seen(node, t) for node, t in (*kernel.inputs, *kernel.constants(subject.program))]
        written = [slot for slot in subject.outputs(kernel) if slot.readers is None]
        widths = {slot.format.storage_bits: slot.tensor for slot in (*read, *written) if slot}
        if kernel.inputs and written and None not in read and len(widths) > 1:
            both = " and ".join(f"'{name}' has {bits} bits" for bits, name in widths.items())
            yield kernel.head, f"{both}, and a kernel has one width: convert one with a second quantizer"


def _dynamic_scale(subject: Subject) -> Findings:
    for kernel in subject.kernels:
        for slot in subject.inputs(kernel):
            if slot and slot.dynamic and not (kernel.treatment and kernel.treatment.dynamic):
                yield kernel.head, f"the scale of '{slot.tensor}' is computed at run time"


def _weight_format(subject: Subject) -> Findings:
    everywhere = [name for each in subject.matcher.treatments.values() for name in each.weights]
    for node in subject.program.nodes():
        kernel, treatment = subject.kernel_of[node.name], subject.matcher.treatment(node)
        for weight in (node.inputs[index] for index in weight_indices(node)):
            if (slot := subject.seen(node, weight)) is None:
                continue
            names = [*treatment.weights, *treatment.adopted_weights] if treatment else []
            names += treatment.alone if treatment and not any(subject.inputs(kernel)) else ()
            offers, axes = subject.offers(names or everywhere), weight_axes(node, weight.values)
            if text := misfit(slot, offers, _integers(slot, weight), axes):
                yield node, f"weight '{weight.name}' {text}"


def _weight_only(subject: Subject) -> Findings:
    for kernel, treatment in () if subject.target.runtime.any_weight_only else subject.treated():
        node = kernel.head
        for weight in (node.inputs[index] for index in weight_indices(node)):
            slot, axes = subject.seen(node, weight), weight_axes(node, weight.values)
            if slot is None or slot_seen(subject.program, node, node.inputs[0]):
                continue
            if misfit(slot, subject.offers(treatment.alone), _integers(slot, weight), axes):
                yield node, f"weight '{weight.name}' is {slot.format}, which the target has only for a quantized input"


def _partial_block(subject: Subject) -> Findings:
    tensors = subject.program.tensors()
    for slot in () if subject.target.runtime.partial_blocks else subject.program.plan.of("weight", "constant"):
        tensor, size = tensors[slot.tensor], slot.quantizer.block_size if slot.quantizer else 0
        if size and (length := tensor.shape[slot.axis]) % size:
            yield tensor.outputs[0], f"'{slot.tensor}' has blocks of {size} along {length} values, so the last is short"


def _constant_format(subject: Subject) -> Findings:
    for kernel, treatment in subject.treated():
        own = treatment.constants if treatment.grid == "own" else ()  # a shared grid is an activation's
        for node, constant in kernel.constants(subject.program):
            slot, offers = subject.seen(node, constant), subject.offers(own or subject.target.formats)
            if slot is None or slot.quantizer is None:
                continue
            axes = (slot.quantizer.axis, slot.quantizer.axis)  # the op table knows the axes of weights only
            if text := misfit(slot, offers, _integers(slot, constant), axes):
                yield node, f"constant '{constant.name}' {text}"
        for constant in kernel.parameters if treatment.parameters else ():
            slot, offers = subject.seen(kernel.head, constant), subject.offers(treatment.parameters)
            if slot is not None and (text := misfit(slot, offers, _integers(slot, constant))):
                yield kernel.head, f"constant '{constant.name}' {text}"


def _integers(slot: Slot, tensor: Tensor) -> Array | None:
    return slot.quantizer.quantize(tensor.values) if slot.integers is None and slot.quantizer else slot.integers


def _bias(subject: Subject) -> Findings:
    for kernel, treatment in subject.treated():
        layer = Layer.of(subject.program, kernel.head)
        if layer is None or layer.bias is None or subject.kernel_of[layer.last.name] is not kernel:
            continue
        name, bias = layer.bias.name, subject.seen(layer.last, layer.bias)
        source, weight = subject.seen(layer.node, layer.input), subject.seen(layer.node, layer.weight)
        if treatment.bias == "float":
            if bias is not None:
                yield layer.node, f"bias '{name}' is quantized, and must stay in float"
        elif source and source.quantizer and weight and weight.quantizer and not weight.quantizer.block_size:
            if bias is None or bias.quantizer is None or bias.format.storage_bits != 32:
                yield layer.node, f"bias '{name}' is not int32"
            elif not _is_product(bias.quantizer, source.quantizer, weight.quantizer, layer.channels):
                yield layer.node, f"bias '{name}' must have the input's scale times the weight's, and zero point 0"


def _is_product(bias: Quantizer, source: Quantizer, weight: Quantizer, channels: int) -> bool:
    wanted = np.resize(weight.scale, channels).astype(np.float64) * source.scale.max()
    return not bias.zero_point.any() and np.allclose(np.resize(bias.scale, channels), wanted, rtol=1e-5, atol=0)


def _shared_grid(subject: Subject) -> Findings:
    for kernel, treatment in subject.treated():
        slots, outputs = subject.inputs(kernel), subject.outputs(kernel)
        if treatment.grid == "own" or not slots or None in slots or kind(kernel.head) == "Identity":
            continue
        if not outputs and treatment.quantize in ("both", "outputs", "between"):
            continue  # with a float result, it runs in float
        if treatment.quantize == "through" and not _feeds_integers(subject, kernel):
            continue
        slots += [subject.seen(node, constant) for node, constant in kernel.constants(subject.program)]
        slots += outputs if treatment.grid == "same" else []
        grids = [(slot.tensor, slot.quantizer) for slot in slots if slot and slot.quantizer]
        if odd := next((each for each in grids[1:] if not each[1].same_grid(grids[0][1])), None):
            both = (f"'{name}' ({_grid(quantizer)})" for name, quantizer in (grids[0], odd))
            yield kernel.head, f"{' and '.join(both)} must share their parameters"


def _feeds_integers(subject: Subject, kernel: Kernel) -> bool:
    """Whether an integer kernel takes what a `through` kernel passes on, with no quantizer in between."""
    pending, seen = [kernel], set()
    while pending:
        for tensor in pending.pop().outputs:
            own = subject.slots.get(tensor.name)
            for reader in (subject.kernel_of[n.name] for n in tensor.outputs if not (own and own.seen_by(n.name))):
                mode = reader.treatment.quantize if reader.treatment else "none"
                if mode in ("both", "inputs") or (mode == "between" and subject.outputs(reader)):
                    return True
                if mode == "through" and id(reader) not in seen:
                    seen.add(id(reader))
                    pending.append(reader)
    return False


def _grid(quantizer: Quantizer) -> str:
    return f"scale {float(quantizer.scale.flat[0]):.6g}, zero point {int(quantizer.zero_point.flat[0])}"


def _fixed_output(subject: Subject) -> Findings:
    for kernel, _ in subject.treated():
        if kernel.last_treatment is None or None in subject.inputs(kernel):
            continue
        for slot, fixed in ((s, f) for s in subject.outputs(kernel) for f in kernel.last_treatment.fixed_outputs):
            if (seen := slot.quantizer) is None or width(seen) != fixed.bits:
                continue
            if not np.allclose(seen.scale, fixed.scale, rtol=1e-6, atol=0) or np.any(
                seen.zero_point != fixed.zero_point
            ):
                wanted = f"scale {fixed.scale:.6g}, zero point {fixed.zero_point}"
                yield kernel.nodes[-1], f"output '{slot.tensor}' has {_grid(seen)}; the kernel gives {wanted}"


def _fusion(subject: Subject) -> Findings:
    for kernel in subject.matcher.kernels(subject.program, subject.exact)[0]:
        layer = Layer.of(subject.program, kernel.head)
        joints = {joint.name for joint in kernel.joints}
        for node, follower in pairwise(kernel.nodes):
            if (name := node.outputs[0].name) in joints:
                if name not in subject.slots and kernel.is_enclosed(subject.program):
                    wanted = " or ".join(map(str, subject.target.offered(kernel.inside)))
                    yield node, f"its output has no quantizer, and must be {wanted} on its way to '{follower.name}'"
                continue
            parted = name in subject.slots and subject.kernel_of[follower.name].head is follower
            output = subject.slots.get(follower.outputs[0].name)
            if not subject.target.runtime.clamps_in_kernels and outgrows(output, follower):
                if not parted:
                    yield node, f"the grid after '{follower.name}' reaches beyond its bounds, so the two cannot fuse"
            elif parted and not (layer and follower is layer.bias_add):
                yield (
                    node,
                    f"its output is quantized, which keeps it from fusing with {kind(follower)} '{follower.name}'",
                )


def _float_layer(subject: Subject) -> Findings:
    program = subject.program
    for kernel in subject.kernels if subject.target.runtime.quantizes_float_layers else ():
        node = kernel.head
        if kind(node) not in LINEAR or not weight_indices(node) or node.name in program.plan.fenced:
            continue
        if (
            slot_seen(program, node, node.inputs[0])
            and subject.outputs(kernel)
            and not subject.seen(node, node.inputs[1])
        ):
            yield node, "it has float weights between quantized tensors, so the runtime would quantize them itself"


def _unquantized(subject: Subject) -> Findings:
    for kernel, treatment in () if subject.target.runtime.float_fallback or not subject.slots else subject.treated():
        head, mode = kernel.head, treatment.quantize
        if mode == "none" or not kernel.outputs or kind(head) in ops.QUANTIZERS:
            continue
        weights = [(head, head.inputs[index]) for index in weight_indices(head)]
        read = weights if treatment.weights else []
        if mode in ("both", "inputs") and kernel.inputs:
            read = read + kernel.inputs + (kernel.constants(subject.program) if treatment.constants else [])
            read += [(head, tensor) for tensor in kernel.parameters if treatment.parameters]
        elif treatment.constants and not weights and subject.target.runtime.integers_only:
            read = kernel.constants(subject.program)
        missing = [tensor for node, tensor in read if not subject.seen(node, tensor) and _has_range(tensor)]
        if mode in ("both", "outputs") and (kernel.inputs or weights):
            missing += [
                tensor for tensor in kernel.outputs if tensor.name not in subject.slots and _is_used(subject, tensor)
            ]
        if names := ", ".join(dict.fromkeys(f"'{tensor.name}'" for tensor in missing)):
            yield head, f"no quantizer on {names}, and nothing runs in float"


def _has_range(tensor: Tensor) -> bool:
    return not is_constant(tensor) or tensor.values.size > 0


def _is_used(subject: Subject, tensor: Tensor) -> bool:
    return bool(tensor.outputs) or subject.program.is_output(tensor)


RULES: dict[str, Callable[[Subject], Findings]] = {
    "qdq_form": _qdq_form,
    "activation_format": _activation_format,
    "input_bits": _input_bits,
    "mixed_widths": _mixed_widths,
    "dynamic_scale": _dynamic_scale,
    "weight_format": _weight_format,
    "weight_only": _weight_only,
    "partial_block": _partial_block,
    "constant_format": _constant_format,
    "bias": _bias,
    "shared_grid": _shared_grid,
    "fixed_output": _fixed_output,
    "fusion": _fusion,
    "float_layer": _float_layer,
    "unquantized": _unquantized,
}

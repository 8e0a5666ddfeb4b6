"""Placing constants: weights, other operands, and the parameters of norms."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from qcompiler.errors import ConfigError
from qcompiler.fitting.integer_regions import Regions
from qcompiler.ir import ops
from qcompiler.ir.layers import Layer, slot_seen, weight_axes, weight_indices
from qcompiler.ir.plan import Choice, Search, Slot
from qcompiler.ir.program import Node, Program, Tensor, kind, value
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.job.context import Context
from qcompiler.log import listing
from qcompiler.targets.matching import DEFAULT_BITS, Kernel, choose

_BIAS_STEPS = 2**20  # to a norm's largest bias: as fine as float32, with room to grow in retraining


def place_constants(program: Program, context: Context, regions: Regions) -> None:
    """After the activations, whose widths and ties some of them follow."""
    for kernel in regions.kernels:
        _place_kernel(program, context, regions, kernel)
    for asked in context.config.asked():
        _tell_of_missing_width(program, context, asked.weight_bits)
    _tell_of_float_weights(program, context, regions)
    _refuse_idle_block_size(program, context)


def _place_kernel(program: Program, context: Context, regions: Regions, kernel: Kernel) -> None:
    treatment, node, target = kernel.treatment, kernel.head, context.target
    choice = context.config.choice().then(regions.own_choice(kernel))
    if treatment is None or treatment.quantize == "none" or node.name in regions.exact or choice.weight_bits == "float":
        return
    for index in weight_indices(node):
        weight = node.inputs[index]
        channel_axis, block_axis = weight_axes(node, weight.values)
        offered = target.offered(_weight_formats(program, context, regions, kernel), context.config.block_size)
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
    is_integer = regions.quantizes(kernel, "inputs") or (target.runtime.integers_only and not kernel.inputs)
    if is_integer and (candidates := target.offered(treatment.constants)):
        _place_operands(program, kernel, candidates, tied=treatment.grid != "own")
    if is_integer and (candidates := target.offered(treatment.parameters)):
        _place_parameters(program, kernel, candidates, with_bias=treatment.bias == "int32")


def _weight_formats(program: Program, context: Context, regions: Regions, kernel: Kernel) -> tuple[str, ...]:
    """Beside a float input, a target may have only its `weight_only` formats. Any other width must be asked for."""
    treatment, is_alone = kernel.treatment, context.choice.activation_bits == "float"
    assert treatment is not None
    alone = treatment.weight_only if is_alone else ()
    is_fed = regions.quantizes(kernel, "inputs") or any(regions.is_dequantized(t) for _, t in kernel.inputs)
    if context.streams:
        alone = () if is_fed else (*treatment.decoder_weights, *alone)
    if context.target.runtime.any_weight_only or is_fed:
        return *alone, *treatment.weights
    asked = (context.choice if is_alone else Choice()).then(regions.own_choice(kernel))
    widths = {format.bits for format in context.target.offered(treatment.weights)}
    if asked.weight_bits in widths or (is_alone and not regions.has_weight_only):
        return *alone, *treatment.weights
    return alone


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
    more = " It has more with --activation-bits float." if alone and context.choice.activation_bits != "float" else ""
    raise ConfigError(f"target {lacks} any weight of this model. It offers: {offered}.{more}")


def _refuse_idle_block_size(program: Program, context: Context) -> None:
    size, target = context.config.block_size, context.target
    if size is None or any(slot.format.block_size == size for slot in program.plan.of("weight")):
        return
    sizes = sorted({n for each in target.formats.values() for n in (each.block_size, *each.other_block_sizes) if n})
    if size not in sizes:
        offer = ", ".join(map(str, sizes)) or "none"
        raise ConfigError(f"target '{target.name}' has no blocks of {size}. Its block sizes are: {offer}.")
    raise ConfigError(
        f"--block-size has no effect, as no weight is stored in blocks of {size}. Blocks are for MatMul and Gather, in "
        "a decoder or with --weight-bits 4 --activation-bits float."
    )


def _tell_of_float_weights(program: Program, context: Context, regions: Regions) -> None:
    if context.target.runtime.any_weight_only or context.choice.activation_bits != "float":
        return
    layers = (kernel.head for kernel in regions.kernels if kernel.treatment and kernel.treatment.weights)
    weights = (node.inputs[index].name for node in layers for index in weight_indices(node))
    if program.plan.slots and (left := [name for name in weights if name not in program.plan.slots]):
        context.log.note(
            f"Target '{context.target.name}' has no weight-only kernel for {listing(left)}, left in float."
        )


def _own_bias(program: Program, layer: Layer | None) -> None:
    """Give a quantized layer a bias of its own, which later passes may correct and quantize."""
    if layer is None or layer.weight.name not in program.plan.slots:
        return
    if layer.bias is None and kind(layer.node) != "MatMul":
        layer.set_bias(np.zeros(layer.channels))
    elif layer.bias is not None and layer.bias.name not in program.plan.adopted:
        layer.set_bias(layer.bias.values)


def _place_operands(program: Program, kernel: Kernel, candidates: tuple[Format, ...], tied: bool) -> None:
    """The constants that are not weights are as wide as the activation that they meet, or as the first format."""
    partner = slot_seen(program, *kernel.inputs[0]) if kernel.inputs else None
    for reader, constant in kernel.constants(program):
        if constant.name in program.plan.adopted or not constant.values.size or not np.isfinite(constant.values).all():
            continue
        format = choose(candidates, max(partner.format.bits if partner else 0, DEFAULT_BITS, candidates[0].bits))
        slot = Slot("", "constant", format, candidates, search=Search("minmax"))
        if partner is not None and tied:
            partner.tie = partner.tie or partner.tensor
            slot = replace(slot, format=partner.format, tie=partner.tie)
        _add_constant(program, reader, constant, slot)


def _place_parameters(program: Program, kernel: Kernel, candidates: tuple[Format, ...], with_bias: bool) -> None:
    """A gain, slope or exponent, and a norm's bias."""
    node, format = kernel.head, choose(candidates, DEFAULT_BITS)

    def is_open(tensor: Tensor) -> bool:
        return tensor.name not in program.plan.adopted and bool(np.isfinite(tensor.values).all())

    for constant in filter(is_open, kernel.parameters):
        slot = Slot("", "constant", format, candidates, search=Search("minmax"))
        if constant.values.size == 1 and (number := constant.values.item()) and not format.power_of_two:
            slot = replace(slot, fixed=True, quantizer=_holding(number, format))
        _add_constant(program, node, constant, slot)
    values = value(node, 2) if with_bias and kernel.parameters and kind(node) in ops.NORMS else None
    if values is not None and is_open(node.inputs[2]):
        bias, wide = program.set_input(node, 2, values), Format(32, storage_bits=32)
        scale = np.asarray(max(np.abs(bias.values).max(), 1e-4) / _BIAS_STEPS, np.float32)
        quantizer = Quantizer(scale, np.zeros((), np.int32), *wide.levels(True), True)
        program.plan.slots[bias.name] = Slot(bias.name, "bias", wide, quantizer=quantizer)


def _holding(number: float, format: Format) -> Quantizer:
    """A grid that has the number exactly: a negative base to the power of 1.9999 is NaN."""
    signed = format.signed is not False
    low, high = format.levels(signed)
    steps = 2 ** (format.bits - 2)
    zero_point = steps if number < 0 and not signed else 0
    return Quantizer(np.asarray(abs(number) / steps, np.float32), np.array(zero_point), low, high, signed)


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

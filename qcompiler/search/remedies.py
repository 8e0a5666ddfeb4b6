"""The ways to repair one quantizer, from the cheapest to the dearest."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.choices import leave_in_float, ruled
from qcompiler.ir.gates import ramp_of
from qcompiler.ir.layers import LINEAR, Layer, along
from qcompiler.ir.plan import Choice, Search, Slot
from qcompiler.ir.program import Node, Program, Tensor, kind, producer
from qcompiler.job.context import Context
from qcompiler.runtime.statistics import Channels

_SAMPLES = 64
_STEM_NODES, _IMAGE_CHANNELS = 12, 4  # at most
_ONE_IN = 10_000  # of a feature map's values may be clipped


@dataclass(frozen=True)
class Remedy:
    text: str
    # Returns the tensors that are now quantized in place of the slots, or None if it does not apply.
    apply: Callable[[Program, Context, list[Slot]], list[str] | None]
    free: bool = False  # keeps every width and every integer kernel
    rare: bool = False  # seldom helps, so it is tried only on a quantizer that stands out
    stands: bool = False  # gains speed too, so it is never taken back


def _choose(program: Program, slots: list[Slot], choice: Choice) -> list[str]:
    for slot in slots:
        program.plan.repairs[slot.tensor] = program.plan.repairs.get(slot.tensor, Choice()).then(choice)
    return [slot.tensor for slot in slots]


def _unclip(program: Program, context: Context, slots: list[Slot]) -> list[str] | None:
    """What the histogram calls an outlier may be what the next layer listens for."""
    first, asked = slots[0], context.config.choice().then(ruled(program, slots))
    search = asked.weight_search if first.role == "weight" else asked.activation_search
    if search is not None or first.search != Search() or first.dynamic or first.fixed or first.role == "constant":
        return None
    return _choose(program, slots, Choice(activation_search=Search("minmax"), weight_search=Search("minmax")))


def _clip(program: Program, context: Context, slots: list[Slot]) -> list[str] | None:
    """In a large feature map a few peaks matter little, while a flat background rounds the same way all over."""
    first, asked = slots[0], context.config.choice().then(ruled(program, slots))
    if asked.activation_search is not None or first.search != Search() or first.dynamic or first.fixed:
        return None
    shape = program.tensors()[first.tensor].shape or ()
    size = math.prod(each for each in shape[1:] if isinstance(each, int))
    if first.role != "activation" or len(shape) < 4 or size < _ONE_IN:
        return None
    return _choose(program, slots, Choice(activation_search=Search("percentile", percentile=100 - 100 / _ONE_IN)))


def _rescale(program: Program, context: Context, slots: list[Slot]) -> list[str] | None:
    """Quantize a layer's output with its channels evened out, and restore them in float."""
    tensor = program.tensors()[slots[0].tensor]
    relu = producer(tensor, "Relu")
    layer = Layer.making(
        program, relu.inputs[0] if relu is not None and program.sole_reader(relu.inputs[0]) else tensor
    )
    if layer is None or len(slots) > 1 or slots[0].readers is not None or not context.target.runtime.float_fallback:
        return None
    weight = program.plan.slots.get(layer.weight.name)
    if weight is None or weight.fixed or len(layer.weight.outputs) > 1:
        return None
    if any(kind(reader) in LINEAR for reader in tensor.outputs):  # it would be quantized again as it was
        return None
    context.observe(program, [(tensor.name, channels := Channels(layer.axis))], context.data.sample(_SAMPLES))
    reach = np.maximum(-channels.low, channels.high)
    if not channels.usable or reach.max() < 4 * reach.min() or not reach.any():
        return None
    gain = np.where(reach > 0, reach.max() / reach.clip(1e-6 * reach.max()), 1)
    layer.transform_output(gain)
    weight.quantizer = weight.integers = None
    maker = producer(tensor)
    even, _ = program.detach_output(maker, f"{tensor.name}_even")
    program.add("Mul", [even, program.constant(f"{tensor.name}_gain", along(1 / gain, layer.axis))], tensor, maker)
    program.plan.choices[tensor.inputs[0].name] = Choice(activation_bits="float")
    program.tidy()
    return [even.name, tensor.name]


def _split(program: Program, context: Context, slots: list[Slot]) -> list[str] | None:
    """Join a Concat's parts in float, so that each keeps a range of its own."""
    tensors = program.tensors()
    joins = [node for slot in slots if (node := producer(tensors[slot.tensor], "Concat")) and slot.readers is None]
    if not joins or not context.target.runtime.float_fallback:
        return None
    program.plan.choices.update({node.name: Choice(activation_bits="float") for node in joins})
    return [slot.tensor for slot in slots]


def _dynamic(program: Program, context: Context, slots: list[Slot]) -> list[str] | None:
    first = slots[0]
    if first.role != "activation" or first.dynamic or first.readers is None:
        return None
    if (asked := ruled(program, slots)).dynamic is False or asked.activation_search is not None:
        return None
    treatments = [
        context.matcher.treatment(n) for n in program.tensors()[first.tensor].outputs if first.seen_by(n.name)
    ]
    return _choose(program, slots, Choice(dynamic=True)) if all(each and each.dynamic for each in treatments) else None


def wider(slot: Slot) -> int | None:
    """The next width that is worth a step, if the target has one."""
    bits = slot.format.bits
    widths = sorted({each.bits for each in slot.candidates if each.bits > bits})
    if not widths or slot.role == "constant":
        return None
    return next((width for width in widths if width >= min(2 * bits, bits + 4)), widths[-1])


def _widen(program: Program, context: Context, slots: list[Slot]) -> list[str] | None:
    bits = wider(slots[0])
    return None if bits is None else _choose(program, slots, Choice(weight_bits=bits, activation_bits=bits))


def _float(program: Program, context: Context, slots: list[Slot]) -> list[str] | None:
    asked = ruled(program, slots)  # a kernel in float would lose the activations that a rule has set
    if not context.target.runtime.float_fallback or isinstance(asked.activation_bits, int) or asked.activation_range:
        return None
    for slot in slots:
        if slot.role == "activation":
            leave_in_float(program, slot)
        else:
            for node in program.tensors()[slot.tensor].outputs:
                program.plan.choices[node.name] = Choice(weight_bits="float", activation_bits="float")
    return [slot.tensor for slot in slots]


def _float_stem(program: Program, context: Context, slots: list[Slot]) -> list[str] | None:
    """An image's first layer is too narrow to pay for converting to integers and back, were it left alone on them."""
    plan, first = program.plan, slots[0]
    if context.target.runtime.engine != "onnxruntime" or first.role != "activation" or len(slots) > 1:
        return None
    tensor = program.tensors()[first.tensor]
    nodes = _stem_before(program, tensor)
    if not nodes or any(node.name in plan.selected for node in nodes) or plan.adopted:
        return None
    if (done := _float(program, context, slots)) is not None:
        plan.choices.update({node.name: Choice(activation_bits="float") for node in nodes})
        readers = [node for node in tensor.outputs if first.seen_by(node.name)]
        plan.folded |= {node.name for node in (*nodes, *readers) if kind(node) == "Conv"}
    return done


def _stem_before(program: Program, tensor: Tensor) -> list[Node]:
    """All that makes the tensor, if that is a Conv on a few channels and its activation, and serves nothing else."""
    nodes: dict[str, Node] = {}
    pending = [tensor]
    while pending and len(nodes) <= _STEM_NODES:
        if (node := producer(pending.pop())) is not None and node.name not in nodes:
            nodes[node.name] = node
            pending += node.inputs
    found = (Layer.of(program, node) for node in nodes.values())
    layers = [layer for layer in found if layer is not None and layer != ramp_of(program, layer.input)]
    inner = [each for node in nodes.values() for each in node.outputs if each is not tensor]
    is_closed = not pending and all(reader.name in nodes for each in inner for reader in each.outputs)
    is_stem = len(layers) == 1 and kind(layers[0].node) == "Conv" and layers[0].in_channels <= _IMAGE_CHANNELS
    return list(nodes.values()) if is_closed and is_stem and layers[0].node.owner is program.graph else []


REMEDIES = (
    Remedy("its range now covers every value seen", _unclip, free=True, rare=True),
    Remedy("its range now leaves out the rarest peaks", _clip, free=True, rare=True),
    Remedy("its channels are rescaled to one range", _rescale, free=True, rare=True),
    Remedy("its parts keep ranges of their own", _split, free=True, rare=True),
    Remedy("its scale is now computed at run time", _dynamic, free=True),
    Remedy("it now has {bits} bits", _widen),
    Remedy("it stays in float, as does the first layer before it", _float_stem, stands=True),
    Remedy("it stays in float", _float),
)

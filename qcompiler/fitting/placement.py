"""Deciding which tensors are quantized, and in which format, from the target's sets and the user's choices."""

from __future__ import annotations

from dataclasses import replace

from qcompiler.fitting.activation_slots import place_activations
from qcompiler.fitting.constant_slots import place_constants
from qcompiler.fitting.integer_regions import Regions
from qcompiler.ir import ops, serialize
from qcompiler.ir.layers import Layer, slot_seen, weight_indices
from qcompiler.ir.program import Program, kind, producer
from qcompiler.job.context import Context

_JOIN_GEMM = ("Relu", "LeakyRelu", "Elu", "Selu", "Sigmoid", "HardSigmoid", "Tanh", "Softplus", "Softsign")


def place(program: Program, context: Context) -> None:
    """Weights whose slot comes out as it was keep their rounding."""
    plan, earlier = program.plan, program.plan.slots
    regions = Regions(program, context)
    plan.slots, plan.groups = {name: replace(slot) for name, slot in plan.adopted.items()}, regions.groups
    place_activations(program, context, regions)
    place_constants(program, context, regions)
    for slot in plan.of("weight"):
        if (old := earlier.get(slot.tensor)) and (old.format, old.search) == (slot.format, slot.search):
            slot.quantizer, slot.integers = old.quantizer, old.integers
    plan.corrections = {key: each for key, each in plan.corrections.items() if each.cause in plan.slots}
    meddles = context.target.runtime.quantizes_float_layers
    plan.fenced = {*_tempting_layers(program), *_tempting_activations(program)} if meddles else set()
    program.tidy()


def _tempting_layers(program: Program) -> list[str]:
    """Layers with a quantized input, and weights that the runtime sees as floats."""
    return [
        node.name
        for node in program.nodes("Conv", "ConvTranspose", "Gemm", "MatMul")
        if weight_indices(node)
        and (slot_seen(program, node, node.inputs[1]) is None or node.name in program.plan.folded)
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
    place(copy, context)
    return copy

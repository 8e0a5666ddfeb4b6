"""Readying a decoder's layers for integer kernels whose input has one scale, which the runtime finds at each run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Program, Tensor, kind, rewrite
from qcompiler.ir.serialize import infer_types
from qcompiler.ir.streams import Stream, UnknownStreamError
from qcompiler.job.context import Context, Pass

_MIXED = 32  # channels at a time
_LEAST_PEAK = np.float32(1e-20)


@dataclass(frozen=True)
class ScaleTokens(Pass):
    """At 8 bits, give a rotated decoder's layers dynamic inputs, and even out those that no norm has evened out."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        config, choices = context.config, program.plan.choices
        is_fitted = not context.is_blind and config.effort != "fast"
        is_open = config.activation_bits is None and config.block_size is None and not config.is_narrow
        if not (context.streams and is_fitted and is_open and program.plan.rotated):
            return
        try:
            stream = Stream.of(program)
        except UnknownStreamError:  # a later pass has changed it
            return
        widening = {layer.name for layer in stream.writers if layer.in_channels > stream.width}
        for layer in list(layers(program)):
            if kind(layer.node) == "Gemm":
                _as_product(program, layer)
            treatment, own = context.matcher.treatment(layer.node), choices.get(layer.name, Choice())
            if treatment and treatment.dynamic and own.then(Choice(weight_bits=own.weight_bits or 8)) == Choice(8):
                choices[layer.name] = Choice(8, 8, dynamic=True)
                if layer.name in widening:
                    _mix(program, layer)
                    _scale(program, layer)
                    context.log.changed(layer.name, "its input is mixed, and scaled token by token")
        program.tidy()
        infer_types(program)


def _as_product(program: Program, layer: Layer) -> None:
    """Only MatMul has a kernel for a dynamic input."""
    matrix, bias = layer.matrix, layer.bias
    rewrite(layer.node, "MatMul", [layer.input, layer.weight])
    program.set_input(layer.node, 1, np.ascontiguousarray(matrix[0].T))
    if bias is not None:
        layer.set_bias(bias.values)


def _mix(program: Program, layer: Layer) -> None:
    """An activation function lets few channels through. A Hadamard matrix spreads each over its neighbours."""
    from scipy.linalg import hadamard

    if layer.in_channels % _MIXED:
        return
    node, x, turn = layer.node, layer.input, (hadamard(_MIXED) / _MIXED**0.5).astype(np.float32)
    parts = program.add("Reshape", [x, program.constant("parts", np.array([-1, _MIXED]))], f"{x.name}_parts", node)
    mixed = program.add("MatMul", [parts, program.constant("hadamard", turn)], f"{x.name}_spread", node)
    program.plan.choices[mixed.inputs[0].name] = Choice("float", "float", why="it only spreads a layer's input")
    shape = program.add("Shape", [x], f"{x.name}_shape", node)
    node.inputs[0] = program.add("Reshape", [mixed, shape], program.variable(f"{x.name}_mixed", x), node)
    program.set_input(node, 1, layer.from_matrix((layer.matrix.reshape(-1, _MIXED) @ turn).reshape(layer.matrix.shape)))


def _scale(program: Program, layer: Layer) -> None:
    """Some tokens are a thousand times as loud as the rest, and would set the one scale."""
    node, x = layer.node, layer.input

    def add(op: str, inputs: list[Tensor], **attributes: object) -> Tensor:
        return program.add(op, inputs, f"{x.name}_{op.lower()}", node, **attributes)

    sizes, last = add("Abs", [x]), [program.constant("last", np.array([-1]))] * (program.opset >= 18)
    peak = add("ReduceMax", [sizes, *last], **({} if last else {"axes": [-1]}))
    peak = add("Add", [peak, program.constant("least", np.asarray(_LEAST_PEAK))])
    node.inputs[0] = add("Mul", [x, add("Reciprocal", [peak])])
    scaled, output = program.detach_output(node, f"{node.outputs[0].name}_scaled")
    program.add("Mul", [scaled, peak], output, node)

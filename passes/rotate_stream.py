"""A decoder's few loud channels ruin every block that they are in. A rotation spreads them over all."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Program, kind
from qcompiler.ir.serialize import infer_types
from qcompiler.ir.sharing import are_tied
from qcompiler.ir.streams import Norm, Stream, UnknownStreamError
from qcompiler.job.context import Context, Pass


@dataclass(frozen=True)
class RotateStream(Pass):
    """Fold a decoder's norm gains into its weights, and rotate its residual stream by a matrix that they absorb."""

    runs_as = "rewrite"

    def run(self, program: Program, context: Context) -> None:
        if context.decoder is None or context.config.weight_bits == "float":
            return
        try:
            stream = Stream.of(program)
        except UnknownStreamError as error:
            context.log.declined(program.graph.name, f"the residual stream stays as it is: {error}")
            return
        if program.plan.has_range(node.name for node in program.nodes()):
            context.log.declined(program.graph.name, "a rule gives a range, which a rotation would falsify")
            return
        context.original.make_room()
        turn = _rotation(stream.width, context.config.seed)
        tables = [(node.inputs[at].values, node.inputs[at].values @ turn) for node, at in stream.constants]
        for norm in stream.norms:
            _fold(program, norm, turn, tables)
        for layer in stream.readers:
            _set_matrix(layer, layer.matrix[0] @ turn)
        for layer in stream.writers:
            _set_matrix(layer, turn.T @ layer.matrix[0])
            if layer.bias is not None:
                layer.set_bias(layer.bias.values @ turn)
        for (node, at), (_, turned) in zip(stream.constants, tables, strict=True):
            program.set_input(node, at, turned)
        program.tidy()
        infer_types(program)
        program.plan.rotated = True
        context.log.changed(program.graph.name, f"rotated the residual stream, and folded {len(stream.norms)} norms")


def _rotation(width: int, seed: int) -> Array:
    """A random one that keeps the direction of all ones."""
    inner = np.eye(width)
    inner[1:, 1:] = np.linalg.qr(np.random.default_rng(seed).normal(size=(width - 1, width - 1)))[0]
    normal = np.eye(width)[0] - width**-0.5
    mirror = np.eye(width) - 2 * np.outer(normal, normal) / (normal @ normal)
    return np.asarray(mirror @ inner @ mirror, np.float32)


def _set_matrix(layer: Layer, matrix: Array) -> None:
    layer.program.set_input(layer.node, 1, layer.from_matrix(matrix[None]))


def _fold(program: Program, norm: Norm, turn: Array, tables: list[tuple[Array, Array]]) -> None:
    """A layer that is tied to a table keeps the table's numbers. A small one before it takes the gain in its place."""
    node, gain, offset = norm.node, norm.gain, norm.offset
    for layer in norm.readers:
        matrix = layer.matrix[0]
        turned = next((new for old, new in tables if old.shape == matrix.shape and are_tied(old, matrix)), None)
        if turned is None:
            _set_matrix(layer, matrix @ (gain[:, None] * turn))
            if offset is not None:
                layer.add_to_bias(matrix @ offset)
            continue
        weight = program.constant(f"{node.name}.gain", turn.T @ (gain[:, None] * turn))
        x = program.add("MatMul", [layer.input, weight], f"{layer.input.name}_gained", layer.node)
        program.plan.choices[x.inputs[0].name] = Choice("float", "float", why="it applies a norm's gain")
        if offset is not None:
            x = program.add("Add", [x, program.constant(f"{node.name}.offset", offset @ turn)], x.name, layer.node)
        layer.node.inputs[0] = x
        program.set_input(layer.node, 1, turned if layer.node.attrs.get("transB") else turned.T)
    if kind(node) == "Mul":
        program.bypass(node, 1 - norm.at)
    else:
        program.set_input(node, norm.at, np.ones_like(gain))
        if offset is not None:
            program.set_input(node, 2, np.zeros_like(offset))

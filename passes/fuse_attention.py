"""Spelled out, a decoder's layer has some 80 small nodes, which take longer for one token than its weights do."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from qcompiler.errors import ModelError
from qcompiler.ir import composites, serialize
from qcompiler.ir.attention import HEADS_FIRST, Attention, Shapes, attention_at, rotary_at
from qcompiler.ir.model import Array
from qcompiler.ir.opsets import upgrade
from qcompiler.ir.program import Node, Program, Tensor, is_constant, producer
from qcompiler.job.context import Context, Pass
from qcompiler.runtime.sizes import sizes
from qcompiler.runtime.slices import Slicer

_OPSET = 23


@dataclass(frozen=True)
class FuseAttention(Pass):
    """Write a decoder's attention, rotary positions and RMS norms as the single ops that ONNX has for them."""

    runs_as = "rewrite"
    optional = True

    def run(self, program: Program, context: Context) -> None:
        decoder = context.decoder
        if decoder is None or not context.streams or (context.target.runtime.max_opset or _OPSET) < _OPSET:
            return
        context.original.make_room()
        try:
            newer = serialize.read(upgrade(serialize.write(program), _OPSET))
            feeds = decoder.probe()
            shapes = {name: size.shape for name, size in sizes(newer, feeds).items()}
        except ModelError as error:
            context.log.declined(program.graph.name, str(error))
            return
        found = [attention_at(newer, node, shapes) for node in newer.nodes("Softmax") if node.owner is newer.graph]
        fuser = _Fuser(newer, shapes, Slicer(newer), feeds)
        fused = [fuser.fuse(each) for each in found if each is not None]
        newer.tidy()
        serialize.infer_types(newer)
        fused += composites.recognise(newer, ["RMSNormalization"])
        for node in fused:
            context.log.changed(node.name, f"recognised as {node.op}")
        if fused:
            vars(program).update(vars(newer), plan=program.plan, approximate=program.approximate)


@dataclass
class _Fuser:
    program: Program
    shapes: Shapes
    slicer: Slicer
    feeds: dict[str, Array]
    halves: dict[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """The tables are read before any node changes."""
        tensors = (node.outputs[0] for node in self.program.nodes("Add") if node.owner is self.program.graph)
        rotaries = filter(None, (rotary_at(tensor, self.shapes) for tensor in tensors))
        names = {table.name for each in rotaries for table in (each.cos, each.sin) if not is_constant(table)}
        self.tables = self.slicer.slice(sorted(names))(self.feeds)

    def fuse(self, found: Attention) -> Node:
        program, last, caches = self.program, found.last, (found.keys, found.values)
        operands = [self._flat(each, last) for each in (found.query, *(cache.inputs[1] for cache in caches))]
        heads = [self.shapes[each.name][1] for each in (found.query, found.keys.outputs[0])]
        given = [*operands, found.mask, *(cache.inputs[0] for cache in caches)]
        attributes = {"scale": found.scale, "q_num_heads": heads[0], "kv_num_heads": heads[1]}
        y = program.add("Attention", given, f"{last.outputs[0].name}_attended", last, **attributes)
        for cache in caches:
            present = cache.outputs[0]
            program.remove(cache)
            y.inputs[0].outputs.append(present)
        apart, (batch, tokens, count, size) = last.outputs[0], self.shapes[last.outputs[0].name]
        merge = program.sole_reader(apart, "Reshape")
        if merge is not None and self.shapes[merge.outputs[0].name] == (batch, tokens, count * size):
            program.redirect(merge.outputs[0], y)
        else:
            program.redirect(apart, self._reshaped(y, [0, 0, count, size], last))
        return y.inputs[0]

    def _flat(self, tensor: Tensor, near: Node) -> Tensor:
        """(batch, tokens, heads × size), from (batch, heads, tokens, size)."""
        batch, heads, tokens, size = self.shapes[tensor.name]
        if (rotary := rotary_at(tensor, self.shapes)) is not None:
            tables = [self._half(each, (batch, 1, tokens, size), near) for each in (rotary.cos, rotary.sin)]
            if all(each is not None for each in tables):
                given = [self._flat(rotary.x, near), *tables]
                return self.program.add("RotaryEmbedding", given, f"{tensor.name}_flat", near, num_heads=heads)
        if (turn := producer(tensor, "Transpose")) is not None and turn.attrs.get("perm") == HEADS_FIRST:
            apart = turn.inputs[0]
        else:
            apart = self.program.add("Transpose", [tensor], f"{tensor.name}_turned", near, perm=HEADS_FIRST)
        split = producer(apart, "Reshape")
        if split is not None and self.shapes[split.inputs[0].name] == (batch, tokens, heads * size):
            return split.inputs[0]
        return self._reshaped(apart, [0, 0, heads * size], near)

    def _reshaped(self, tensor: Tensor, shape: list[int], near: Node) -> Tensor:
        given = [tensor, self.program.constant("shape", np.array(shape, np.int64))]
        return self.program.add("Reshape", given, f"{tensor.name}_heads", near)

    def _half(self, table: Tensor, shape: tuple[int, ...], near: Node) -> Tensor | None:
        """The op takes cosines or sines for half of the channels, so both halves must have the same."""
        values = self.tables.get(table.name)
        if values is None or values.shape != shape or np.diff(np.split(values, 2, -1), axis=0).any():
            return None
        spread = producer(table, "Unsqueeze")  # each layer has its own
        source = spread.inputs[0] if spread and self.shapes[spread.inputs[0].name] == (shape[0], *shape[2:]) else table
        if source.name not in self.halves:
            program, one = self.program, self.program.constant("heads", np.array([1]))
            flat = program.add("Squeeze", [table, one], f"{table.name}_flat", near) if source is table else source
            ends = [program.constant("half", np.array([each])) for each in (0, shape[-1] // 2, -1)]
            self.halves[source.name] = program.add("Slice", [flat, *ends], f"{table.name}_half", near)
        return self.halves[source.name]

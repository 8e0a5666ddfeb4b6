"""From the ONNX nodes to a graph of float LiteRT ops, with a SNAP wherever the model rounds."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.errors import ModelError
from qcompiler.exporters.litert import grids
from qcompiler.exporters.litert.builder import Builder, View, channels_last
from qcompiler.exporters.litert.fusing import fuse
from qcompiler.exporters.litert.graph import SNAP, Graph, Tensor, Unwritable, constant, held_type
from qcompiler.exporters.litert.source import Source
from qcompiler.exporters.litert.writers import WRITERS, Site
from qcompiler.ir import program as ir
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, is_constant, kind
from qcompiler.ir.quantizer import Quantizer
from qcompiler.qdq.lift import DEQUANTIZE, QUANTIZE

_SPATIAL = (
    "Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "Resize", "DepthToSpace",
    "SpaceToDepth",
)  # fmt: skip
_CONTROL = "Export the model with its branches and loops unrolled, or run `qcompiler convert`, which folds fixed ones."
_OPERATOR_FORM = "Its quantized ops must be in QDQ form: quantize the float model with --target litert."
_FUSED = "Run `qcompiler convert` on it first, which writes them as plain layers."
_OTHER = "Export the model without them: cut it off before them, and do that step in your application."


@dataclass
class Lowered:
    graph: Graph
    last_inputs: list[bool]  # whether each is held channels-last
    last_outputs: list[bool]


def refuse_unknown(source: Source) -> None:
    """Name every node that has no writer, at once."""
    folded, unknown = {node.name for node in source.computed_once() if not node.domain}, defaultdict(list)
    for node in source.program.graph.nodes:
        if kind(node) not in (*WRITERS, *QUANTIZE, *DEQUANTIZE) and node.name not in folded:
            unknown[kind(node)].append(node.name)
    if not unknown:
        return
    found = [f"{op} (node '{first}'{f' and {len(rest)} more' * bool(rest)})" for op, (first, *rest) in unknown.items()]
    is_integer = any("QLinear" in op or "Integer" in op or "Quantize" in op for op in unknown)
    fix = _OPERATOR_FORM if is_integer else _FUSED if all("Fused" in op for op in unknown) else _OTHER
    fix = _CONTROL if unknown.keys() & {"If", "Loop", "Scan"} else fix
    raise ModelError(f"these ops cannot be written for LiteRT: {'; '.join(found)}. {fix}")


def _is_spatial(source: Source) -> bool:
    return any(source.program.nodes(*_SPATIAL))


def lower(source: Source) -> Lowered:
    """Inputs are taken channels-last where that leaves less to transpose."""
    names = [tensor.name for tensor in source.program.graph.inputs if 3 <= len(tensor.shape) <= 5]
    if not _is_spatial(source):
        return _Lowering(source, ()).run()
    tried: dict[frozenset[str], Lowered] = {}

    def cost(last: frozenset[str]) -> tuple[int, int]:
        if last not in tried:
            tried[last] = _Lowering(source, last).run()
        ops = tried[last].graph.ops
        return sum(math.prod(op.outputs[0].shape) for op in ops if op.code == "TRANSPOSE"), len(ops)

    best = min(frozenset[str](), frozenset(names), key=cost)
    for name in names:
        best = min(best, best ^ {name}, key=cost)
    return tried[best]


class _Lowering:
    def __init__(self, source: Source, last: Collection[str]) -> None:
        self.source, self.last, self.b = source, last, Builder()
        self.views: dict[str, View] = {}

    def run(self) -> Lowered:
        onnx, graph = self.source.program.graph, self.b.graph
        where = ""
        try:
            for tensor in onnx.inputs:
                where = f"input '{tensor.name}'"
                self.input(tensor)
            for node in onnx.nodes:
                slot = self.source.snaps.get(node.name)
                where = f"the quantizer of '{slot.tensor}'" if slot else f"node '{node.name}' ({kind(node)})"
                self.node(node, slot)
            last_outputs = []
            for tensor in onnx.outputs:
                where = f"output '{tensor.name}'"
                last_outputs.append(self.output(tensor))
        except Unwritable as error:
            raise ModelError(f"cannot write {where} for LiteRT: {error}.") from None
        fuse(graph)
        return Lowered(graph, [tensor.name in self.last for tensor in onnx.inputs], last_outputs)

    def input(self, tensor: ir.Tensor) -> None:
        rank = len(tensor.shape)
        order = channels_last(rank) if tensor.name in self.last else tuple(range(rank))
        held = Tensor(tensor.name, tuple(tensor.shape[axis] for axis in order), held_type(tensor.dtype))
        if 0 in held.shape:
            raise Unwritable(
                "it is empty, and every size is fixed in the file. Give --data of the size that you will run"
            )
        self.b.graph.inputs.append(held)
        self.views[tensor.name] = View(held, order)

    def output(self, tensor: ir.Tensor) -> bool:
        """What convolutions left channels-last stays so."""
        if (view := self.view(tensor)) is None:
            raise Unwritable("it is empty. Export the model without it")
        is_last = view.rank > 2 and view.order == channels_last(view.rank) and _is_spatial(self.source)
        self.b.name = tensor.name
        self.b.graph.outputs.append(view.tensor if is_last else self.b.arranged(view))
        return is_last

    def view(self, tensor: ir.Tensor) -> View | None:
        """None for an input that is left out or has no elements."""
        if not tensor.name or 0 in tensor.shape:
            return None
        if tensor.name not in self.views:
            if not is_constant(tensor):
                raise Unwritable(f"LiteRT does not compute '{tensor.name}', an optional output. Export it without")
            slot, values = self.source.program.plan.slots.get(tensor.name), tensor.values
            if slot is None or slot.quantizer is None:
                held = constant(tensor.name, values.astype(held_type(values.dtype), copy=False))
            else:
                integers = slot.quantizer.quantize(values) if slot.integers is None else slot.integers
                held = grids.quantized(tensor.name, slot.quantizer, integers, is_weight=slot.role != "bias")
            self.views[tensor.name] = View.plain(held)
        return self.views[tensor.name]

    def node(self, node: Node, slot: Slot | None) -> None:
        if all(0 in tensor.shape for tensor in node.outputs if tensor.name):
            return
        self.b.name = node.outputs[0].name if slot is None else slot.tensor
        site = Site(node, [self.integer_view(tensor) for tensor in node.inputs])
        made: View | Sequence[View]
        if slot is not None:
            made = self.snap(site[0], slot.quantizer)
        elif kind(node) in (*QUANTIZE, *DEQUANTIZE):
            made = self.integer_end(site)
        else:
            made = WRITERS[kind(node)](self.b, site)
        for tensor, view in zip(node.outputs, [made] if isinstance(made, View) else made, strict=False):
            if tensor.name:
                if view.shape != tuple(tensor.shape):
                    raise Unwritable(f"LiteRT would give shape {view.shape}, not {tensor.shape}. Export it another way")
                self.views[tensor.name] = view

    def integer_view(self, tensor: ir.Tensor) -> View | None:
        """ArgMax gives int32, all that microcontrollers have. It is widened only for a reader within the model."""
        view = self.view(tensor)
        if view is not None and tensor.dtype == np.int64 != view.tensor.dtype:
            return self.b.apply("CAST", view, dtype=np.int64)
        return view

    def snap(self, x: View, quantizer: Quantizer | None) -> View:
        """Without a quantizer, the scale is left to the kernel that reads the result."""
        if quantizer is None:
            return self.b.apply(SNAP, x, grid=None)
        grid = grids.of_activation(quantizer)
        if x.is_constant:
            return replace(x, tensor=grids.quantized(self.b.name, quantizer, quantizer.quantize(x.tensor.values)))
        x = self.b.apply(SNAP, x, grid=grid)
        for code, end, limit in zip(("MAXIMUM", "MINIMUM"), grids.span(quantizer), grids.span(grid), strict=True):
            x = x if end == limit else self.b.apply(code, x, end)
        return x

    def integer_end(self, site: Site) -> View:
        """A DequantizeLinear of an input, or a QuantizeLinear that makes an output: they keep their type and grid."""
        node, x, program = site.node, site[0], self.source.program
        is_input = kind(node) in DEQUANTIZE
        stored = node.inputs[0] if is_input else node.outputs[0]
        scale, zero_point = np.asarray(site.fixed(1, "scale")), site.fixed(2, "zero point")
        is_end = ir.producer(stored) is None if is_input else program.is_output(stored)
        if not is_end or len(stored.outputs) != is_input or scale.size > 1 or stored.dtype not in (np.int8, np.uint8):
            raise Unwritable(f"it is not one of a pair, nor at an 8-bit input or output. {_OPERATOR_FORM[:-1]}")
        low, high = np.iinfo(stored.dtype).min, np.iinfo(stored.dtype).max
        zero = np.asarray(0 if zero_point is None else zero_point.item(), np.int32)
        quantizer = Quantizer(scale.reshape(()), zero, low, high, low < 0)
        if is_input:
            x.tensor.grid = quantizer
            return self.snap(x, quantizer)
        return self.b.apply(SNAP, self.snap(x, quantizer), grid=quantizer)

"""The one cost model: what a program takes, as a function of the formats of its quantizers.

`inspect`, the search and the check of a written file all count with it.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields

from qcompiler.ir.kernels import all_weights
from qcompiler.ir.layers import Layer, slot_seen, weight_indices
from qcompiler.ir.plan import Slot, Timeline
from qcompiler.ir.program import Node, Program, Tensor, is_constant, is_float, kind
from qcompiler.ir.quantizer import Format
from qcompiler.resources import operations
from qcompiler.resources.memory import Size, Width, flow_of, key_of
from qcompiler.resources.weights import output_channels, stored_bytes
from qcompiler.targets.matching import choose
from qcompiler.targets.schema import Target

Formats = Mapping[str, Format]  # by quantizer


@dataclass(frozen=True)
class Usage:
    """What a model takes in one run."""

    weight_bytes: int
    mean_weight_bits: float
    activation_bytes: int  # at the peak
    total_bytes: int  # the two together
    macs: int
    bops: int


@dataclass(frozen=True)
class LayerUsage:
    """One node that has weights, or multiplies two tensors."""

    name: str
    op: str
    parameters: int  # a shared weight counts at its first node
    weight_bits: int | None  # None where it has no weight
    input_bits: int
    weight_bytes: int
    activation_bytes: int  # live while it runs
    macs: int
    bops: int


@dataclass(frozen=True)
class Weight:
    node: str  # the first that reads it
    elements: int
    channels: int
    width: Width


@dataclass(frozen=True)
class Product:
    node: str
    op: str
    macs: int
    input: Width
    weight: Width  # or the second activation
    weighted: bool


class Ledger:
    """Wherever a method takes `formats`, they stand in for the plan's."""

    def __init__(self, program: Program, target: Target, sizes: Mapping[str, Size]) -> None:
        self.in_file = target.runtime.engine == "onnxruntime"  # which holds integers in the file's own types
        self.slots = {key: tied[0] for key, tied in program.plan.ties("activation", "weight", "constant").items()}
        self.flow = flow_of(program, sizes)
        self.shapes = {tensor.name: sizes[tensor.name].shape for tensor in program.graph.inputs}
        self.uncounted: list[str] = []  # nodes whose MACs are not known
        self.products = list(self._products(program, sizes))
        weights: dict[tuple[str, Width], Weight] = {}
        for node in program.nodes():
            for reader, weight in all_weights(node):
                width = _width(program, reader, weight, sizes)
                entry = Weight(node.name, weight.values.size, output_channels(program, node, weight), width)
                weights.setdefault((weight.name, width), entry)
        self.weights = list(weights.values())
        self.parameters = sum(weight.elements for weight in self.weights)

    def _products(self, program: Program, sizes: Mapping[str, Size]) -> Iterator[Product]:
        for node in program.nodes():
            weighted = bool(weight_indices(node))
            if operations.multiplies(node):
                if (macs := operations.macs(node, sizes)) is None:
                    self.uncounted.append(node.name)
                first, second = (_width(program, node, tensor, sizes) for tensor in node.inputs[:2])
                yield Product(node.name, kind(node), macs or 0, first, second, weighted)
            elif weighted:  # a table, and its indices
                table, indices = (_width(program, node, tensor, sizes) for tensor in node.inputs[:2])
                yield Product(node.name, kind(node), 0, indices, table, True)

    def format(self, key: str, formats: Formats | None) -> Format:
        return formats[key] if formats and key in formats else self.slots[key].format

    def bits(self, width: Width, formats: Formats | None = None) -> int:
        """That arithmetic is done with."""
        return width if isinstance(width, int) else self.format(width, formats).bits

    def held_bits(self, width: Width, formats: Formats | None = None) -> int:
        """That an element takes in memory."""
        if isinstance(width, str) and self.in_file:
            return self.format(width, formats).storage_bits
        return self.bits(width, formats)

    def weight_bytes(self, weight: Weight, formats: Formats | None = None) -> int:
        format = None if isinstance(weight.width, int) else self.format(weight.width, formats)
        return stored_bytes(weight.elements, weight.channels, format, self.in_file)

    def weight_bits(self, weight: Weight, formats: Formats | None = None) -> int:
        """Of the weights themselves, with no padding and no codebook."""
        return weight.elements * self.held_bits(weight.width, formats)

    def buffer_bytes(self, number: int, formats: Formats | None = None) -> int:
        buffer = self.flow.buffers[number]
        return -(-buffer.elements * self.held_bits(buffer.width, formats) // 8)

    def buffers(self, formats: Formats | None = None) -> list[int]:
        return [self.buffer_bytes(number, formats) for number in range(len(self.flow.buffers))]

    def cuts(self, formats: Formats | None = None) -> list[int]:
        return self.flow.cuts(self.buffers(formats))

    def timeline(self) -> Timeline:
        steps = tuple(step.nodes[0] for step in self.flow.steps)
        return Timeline(self.shapes, steps, tuple(self.cuts()), tuple(self.flow.live()))

    def bops(self, product: Product, formats: Formats | None = None) -> int:
        return product.macs * self.bits(product.input, formats) * self.bits(product.weight, formats)

    def count(self, formats: Formats | None = None) -> Usage:
        weights = sum(self.weight_bytes(weight, formats) for weight in self.weights)
        mean = sum(self.weight_bits(weight, formats) for weight in self.weights) / max(self.parameters, 1)
        peak = max(self.cuts(formats), default=0)
        bops = sum(self.bops(product, formats) for product in self.products)
        return Usage(weights, mean, peak, weights + peak, sum(product.macs for product in self.products), bops)

    def layers(self, formats: Formats | None = None) -> list[LayerUsage]:
        cuts = {name: cut for step, cut in zip(self.flow.steps, self.cuts(formats), strict=True) for name in step.nodes}
        own = defaultdict(list)
        for weight in self.weights:
            own[weight.node].append(weight)
        return [
            LayerUsage(
                name=product.node,
                op=product.op,
                parameters=sum(weight.elements for weight in own[product.node]),
                weight_bits=self.bits(product.weight, formats) if product.weighted else None,
                input_bits=self.bits(product.input, formats),
                weight_bytes=sum(self.weight_bytes(weight, formats) for weight in own[product.node]),
                activation_bytes=cuts.get(product.node, 0),
                macs=product.macs,
                bops=self.bops(product, formats),
            )
            for product in self.products
        ]

    def uniform(self, bits: int) -> dict[str, Format]:
        """Every quantizer at that width, or the nearest that the target offers it."""
        return {key: choose(slot.candidates, bits) for key, slot in self.slots.items() if slot.candidates}

    def least(self, options: Mapping[str, tuple[Format, ...]]) -> tuple[Usage, list[LayerUsage]]:
        """Each figure at its own least. They may not meet in one model: padding can make narrower weights larger."""
        narrowest = {key: min(own, key=lambda format: format.bits) for key, own in options.items()}
        smallest = dict(narrowest)
        for weight in self.weights:
            if isinstance(key := weight.width, str) and key in options:
                smallest[key] = min(options[key], key=lambda format: self.weight_bytes(weight, {key: format}))
        a, b = self.count(narrowest), self.count(smallest)
        total = Usage(*(min(getattr(a, field.name), getattr(b, field.name)) for field in fields(Usage)))
        pairs = zip(self.layers(narrowest), self.layers(smallest), strict=True)
        return total, [LayerUsage(**{**vars(x), "weight_bytes": y.weight_bytes}) for x, y in pairs]


def _width(program: Program, node: Node, tensor: Tensor, sizes: Mapping[str, Size]) -> Width:
    slot = slot_seen(program, node, tensor)
    if slot is not None and slot.role != "bias":
        return key_of(slot)
    return sizes[tensor.name].bits if tensor.name in sizes else 32


def side_bytes(program: Program) -> tuple[int, int, int]:
    """What no budget counts: scales with their zero points, biases, and all other constants."""
    slots, weights, biases = program.plan.slots, set[str](), set[str]()
    for node in program.nodes():
        weights.update(weight.name for _, weight in all_weights(node))
        if (layer := Layer.of(program, node)) is not None and layer.bias is not None:
            biases.add(layer.bias.name)
    held = {}
    for name, tensor in program.tensors().items():
        if is_constant(tensor) and name not in weights:
            bits = slots[name].format.storage_bits if name in slots and is_float(tensor) else 8 * tensor.values.itemsize
            held[name] = math.ceil(tensor.values.size * bits / 8)
    scales = sum(map(_scale_bytes, {key_of(slot): slot for slot in slots.values()}.values()))
    in_biases = sum(held[name] for name in biases & set(held))
    return scales, in_biases, sum(held.values()) - in_biases


def _scale_bytes(slot: Slot) -> int:
    """A zero point counts only where it is not zero."""
    if slot.quantizer is None:
        return 0
    zero_points = slot.quantizer.zero_point.size * slot.format.storage_bits if slot.quantizer.zero_point.any() else 0
    return int(4 * slot.quantizer.scale.size + math.ceil(zero_points / 8))

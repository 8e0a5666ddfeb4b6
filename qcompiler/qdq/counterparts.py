"""Finding the float constant that a quantized one was made from, whatever it is now called and however it is scaled."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qcompiler.ir.layers import Layer, weight_axes
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, is_constant, is_float
from qcompiler.quantizers.ranges import real_range

_SAMPLE, _COLUMNS = 4096, 256  # of a weight, to know it by
_SAME_SIGNS = 0.7
_ROUNDS = 12


@dataclass(frozen=True, eq=False)
class Counterpart:
    name: str
    values: Array  # in the quantized constant's layout
    nodes: tuple[str, ...]  # that read it
    bias: Array | None  # of the layer that it is the weight of


class Pool:
    """The float constants of some programs."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self._by_size: dict[int, list[Counterpart]] = defaultdict(list)
        for program in programs:
            for tensor in (each for each in program.tensors().values() if is_constant(each) and is_float(each)):
                layer, bias = layer_of(program, tensor), None
                if layer is not None:
                    bias = np.zeros(layer.channels, np.float32) if layer.bias is None else layer.bias.values
                nodes = tuple(node.name for node in tensor.outputs)
                self._by_size[tensor.values.size].append(Counterpart(tensor.name, tensor.values, nodes, bias))

    def find(self, slot: Slot, tensor: Tensor) -> Counterpart | None:
        stored, reader = tensor.values, tensor.outputs[0]
        candidates = list(self._shaped(stored.shape)) if stored.size else []

        def named(each: Counterpart) -> bool:
            return tensor.name == each.name or tensor.name.startswith(f"{each.name}_") or reader.name in each.nodes

        if slot.role != "weight":  # too few values to tell a gain from another constant
            gaps = [(_gap(slot, stored, each.values, named(each)), each) for each in candidates]
            return min((pair for pair in gaps if pair[0] <= 1), key=lambda pair: pair[0], default=(0, None))[1]
        rows = _some_rows(stored, reader)
        scored = [(*_likeness(rows, _some_rows(each.values, reader)), named(each), each) for each in candidates]
        likely = [(signs + rest + name / 2, each) for signs, rest, name, each in scored if name or signs >= _SAME_SIGNS]
        return max(likely, key=lambda pair: pair[0])[1] if likely else None

    def _shaped(self, shape: tuple[int, ...]) -> Iterator[Counterpart]:
        for each in self._by_size[int(np.prod(shape))]:
            if each.values.squeeze().shape == tuple(size for size in shape if size != 1):
                yield Counterpart(each.name, each.values.reshape(shape), each.nodes, each.bias)
            if len(shape) == 2 and each.values.shape == shape[::-1]:
                yield Counterpart(each.name, each.values.T, each.nodes, each.bias)


def layer_of(program: Program, weight: Tensor) -> Layer | None:
    layers = (Layer.of(program, node) for node in weight.outputs)
    return next((layer for layer in layers if layer is not None and layer.weight is weight), None)


def _gap(slot: Slot, stored: Array, source: Array, named: bool) -> float:
    """The largest difference, in steps. A constant of the right name may have been clipped, or ruined by infinity."""
    assert slot.quantizer is not None
    if named and not np.isfinite(stored).all():
        return float(np.isfinite(source).all())
    near = np.clip(source, *real_range(slot.quantizer)) if named else source
    return float(np.abs(near - stored.astype(np.float64)).max() / slot.quantizer.scale.max())


def _some_rows(weight: Array, reader: Node) -> Array:
    rows = np.moveaxis(np.atleast_1d(weight), (weight_axes(reader, weight)[0] or 0) % max(weight.ndim, 1), 0)
    count = _SAMPLE // min(rows[0].size, _COLUMNS)
    rows = rows[:: max(1, len(rows) // count)]
    return np.asarray(np.nan_to_num(rows.reshape(len(rows), -1)[:, :_COLUMNS]), np.float64)


def _likeness(stored: Array, source: Array) -> tuple[float, float]:
    """How far the signs agree, which no gain of a row or a column changes; and what tells apart those that do."""
    signs = np.sign(stored)
    agreement = np.abs((signs * np.sign(source)).sum(1)).sum() / max(np.abs(signs).sum(), 1)
    product, powers = np.vdot(stored, source), (np.vdot(stored, stored), np.vdot(source, source))
    cosine, nearness = product / (np.sqrt(powers[0] * powers[1]) + 1e-300), 2 * product / (sum(powers) + 1e-300)
    return float(agreement), float(cosine + 1e-3 * nearness)


def rescaled(layer: Layer, slot: Slot, source: Array) -> tuple[Array, float]:
    """`source` with the gains, one for each input and output channel, that bring it nearest to the layer's weight.

    And how many times they shrink the misfit, beyond what chance would: about 1 if the layer was not rescaled.
    """
    assert slot.quantizer is not None and slot.integers is not None
    stored, wanted = layer.matrix, layer.to_matrix(source)
    steps = layer.to_matrix(np.broadcast_to(slot.quantizer.spread(slot.quantizer.scale, source.shape), source.shape))
    counted = _unclipped(layer.to_matrix(slot.integers), slot.format.bits)

    def misfit(matrix: Array) -> float:
        return float(np.mean(np.square((stored - matrix) / steps.clip(1e-30)), where=counted, dtype=np.float64))

    if not counted.any() or (plain := misfit(wanted)) < 0.1:  # evenly spread rounding errors give 1/12
        return source, 0.0
    # Alternating least squares. A column's gain holds for all the taps of its input channel.
    shape = (*stored.shape[:2], layer.in_channels // layer.groups, -1)
    products, powers = ((each * wanted * counted).reshape(shape).sum(3, np.float64) for each in (stored, wanted))
    precision = 1 / np.square(steps.mean(2, np.float64, keepdims=True)).clip(1e-60)
    columns = np.ones((len(stored), 1, shape[2]))
    for _ in range(_ROUNDS):
        rows = _ratio(products @ columns.swapaxes(1, 2), powers @ np.square(columns).swapaxes(1, 2))
        weighed = (precision * rows).swapaxes(1, 2)
        columns = _ratio(weighed @ products, (weighed * rows.swapaxes(1, 2)) @ powers)
    fitted = wanted * rows.astype(np.float32) * layer.per_tap(columns.astype(np.float32).ravel())
    freedom = max(1 - (rows.size + columns.size - layer.groups) / counted.sum(), 0.1)
    return layer.from_matrix(fitted), plain * freedom / max(misfit(fitted), 1e-30)


def _unclipped(integers: Array, bits: int) -> Array:
    """All but the integers that pile up at a row's end. Coarse grids pile up there anyway."""
    size = np.abs(integers.astype(np.int32))
    at_end = size >= max(int(size.max()) - 1, 2 ** (bits - 2))
    return np.asarray(~(at_end & (at_end.sum(2, keepdims=True) > 2) & (bits >= 6)))


def _ratio(above: Array, below: Array) -> Array:
    return np.asarray(np.divide(above, below, out=np.zeros_like(above), where=below > 0))

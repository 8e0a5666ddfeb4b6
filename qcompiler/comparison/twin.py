"""The quantized file's float twin: its own graph, names and channel gains, with the float model's weights put back.

Its plan holds the file's quantizers. With none of them it computes what the float model does, and with all what the
file does, so any one can be judged alone. What still sets it apart from the float model is not due to a quantizer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qcompiler.ir import ops, serialize
from qcompiler.ir.layers import LINEAR, Layer, slot_seen
from qcompiler.ir.model import Array, Model
from qcompiler.ir.program import Program, Tensor, kind, position, producer
from qcompiler.ir.quantizer import Quantizer
from qcompiler.measure.quality import Reference
from qcompiler.qdq import metadata
from qcompiler.qdq.counterparts import Counterpart, Pool, layer_of, rescaled
from qcompiler.qdq.lift import lift
from qcompiler.quantizers.ranges import real_range
from qcompiler.runtime.observe import observe
from qcompiler.runtime.session import Session
from qcompiler.runtime.statistics import Moments

_CLAMPS = ("Relu", "Clip")
_SUSPECTS = 3  # layers whose gain is searched
_POOR = 0.003  # as noise over signal: 25 dB

Bounds = tuple[float, float]
Values = dict[str, Array]  # of constants, by name


@dataclass(frozen=True)
class Twin:
    program: Program
    counterparts: dict[str, Counterpart]  # of the quantized constants that have one
    error: float  # at the outputs, with no quantizer


def make_twin(quantized: Model, source: Program, pool: Pool, probe: Reference, file_error: float) -> Twin:
    """`probe` holds the float model's outputs, and `file_error` is the quantized model's error against them."""
    program = lift(quantized)
    _restore_clamps(program, source)
    builder = _Builder(program, pool, probe)
    for values in builder.weights():
        if metadata.read(quantized.proto) is None:  # qcompiler may shift a layer's output without scaling it
            builder.attempt(values | builder.source_biases(values))
        if builder.error > 0.01 * file_error:
            builder.attempt(values)
            builder.attempt(values | builder.uncorrected_biases(values))
    if builder.error > max(file_error / 2, _POOR):
        builder.mend_gain()
    return builder.finished()


def _restore_clamps(program: Program, source: Program) -> None:
    """Tools drop a Relu or Clip that the quantizer after it implies. It must be there when that quantizer is not."""
    named, tensors = source.tensors(), program.tensors()
    bounds = [ops.bounds(node) for node in source.nodes(*_CLAMPS) if ops.has_constant_bounds(node)]
    if len(bounds) <= len(list(program.nodes(*_CLAMPS))):
        return
    for slot in program.plan.of("activation"):
        tensor, quantizer = tensors[slot.tensor], slot.quantizer
        maker = producer(tensor)
        if maker is None or kind(maker) in _CLAMPS or slot.readers is not None or quantizer is None:
            continue
        if (ends := _implied(quantizer, tensor, source, named.get(tensor.name), bounds)) is not None:
            limits = [program.constant(f"{tensor.name}_limit", np.array(end, np.float32)) for end in ends]
            inner, _ = program.detach_output(maker, f"{tensor.name}_unclamped", position(maker.outputs, tensor))
            program.add("Clip", [inner, *limits], tensor, maker)
    program.tidy()


def _implied(
    quantizer: Quantizer, tensor: Tensor, source: Program, same: Tensor | None, bounds: list[Bounds]
) -> Bounds | None:
    """Those of the dropped node, as far as the quantizer keeps to them. `same` is the float tensor of the same name."""
    (low, high), (first, last) = real_range(quantizer, inset=0.5), real_range(quantizer)
    if same is None:
        options = bounds if first == 0 else []
    elif (clamp := producer(same, *_CLAMPS)) is not None:
        own = ops.bounds(clamp)
        return own[0] if own[0] <= low else first, own[1] if high <= own[1] else last
    else:
        read = any(kind(node) in _CLAMPS for node in tensor.outputs)
        options = [] if read or (clamp := source.sole_reader(same, *_CLAMPS)) is None else [ops.bounds(clamp)]
    inside = [each for each in options if each[0] <= low and high <= each[1]]
    return min(inside, key=lambda each: (-each[0], each[1]), default=None)


class _Builder:
    """Tries sets of values for the constants, and keeps the one that comes nearest to the float model."""

    def __init__(self, program: Program, pool: Pool, probe: Reference) -> None:
        self.program, self.probe, self.tensors = program, probe, program.tensors()
        self.stored: Values = {}  # what the file holds, of all that was ever replaced
        self.best: Values = {}
        self.error = math.inf
        self.counterparts: dict[str, Counterpart] = {}
        self.layers: dict[str, Layer] = {}  # by weight
        for slot in program.plan.of("bias"):  # that of a normalization has as coarse a scale as its gain
            if not any(kind(node) in (*LINEAR, "Add") for node in self.tensors[slot.tensor].outputs):
                slot.role = "constant"
        for slot in program.plan.of("weight", "constant"):
            tensor = self.tensors[slot.tensor]
            if slot.integers is None and slot.quantizer is not None:  # the file rounds a float constant as it runs
                slot.integers = slot.quantizer.quantize(tensor.values)
            if (found := pool.find(slot, tensor)) is not None:
                self.counterparts[slot.tensor] = found
                if (layer := layer_of(program, tensor)) is not None:
                    self.layers[slot.tensor] = layer

    def apply(self, values: Values) -> None:
        for name, array in (self.stored | values).items():
            self.stored.setdefault(name, self.tensors[name].values)
            self.tensors[name].values = array

    def attempt(self, values: Values) -> float:
        self.apply(values)
        error = self.probe.compare(Session(serialize.write(self.program), "exact", lean=True)).error
        self.apply({})
        if error < self.error:
            self.best, self.error = values, error
        return error

    def biases(self) -> Iterator[tuple[str, Layer, Tensor]]:
        """Those that belong to one layer and have no quantizer worth the name, with that layer's weight."""
        for name, layer in self.layers.items():
            if (bias := layer.bias) is not None and len(bias.outputs) == 1 == len(layer.weight.outputs):
                slot = self.program.plan.slots.get(bias.name)
                if slot is None or slot.role == "bias":
                    yield name, layer, bias

    def weights(self) -> Iterator[Values]:
        """With gains wherever they fit better; then, as coarse grids shrink weights, only where they fit far better."""
        values, slots = {name: each.values for name, each in self.counterparts.items()}, self.program.plan.slots
        fits = {name: rescaled(layer, slots[name], values[name]) for name, layer in self.layers.items()}
        likely = {name: fitted for name, (fitted, benefit) in fits.items() if benefit > 1.1}
        yield values | likely
        sure = {name: likely[name] for name in likely if fits[name][1] > 2.5 or slots[name].format.bits > 4}
        if len(sure) < len(likely):
            yield values | sure

    def source_biases(self, values: Values) -> Values:
        """Of the layers that have no gains."""
        plain = ((layer, bias, self.counterparts[name]) for name, layer, bias in self.biases())
        return {
            bias.name: source.bias
            for layer, bias, source in plain
            if values[layer.weight.name] is source.values
            and source.bias is not None
            and len(source.bias) == layer.channels
        }

    def uncorrected_biases(self, values: Values) -> Values:
        """As they were, if the tool has cancelled the mean error of each layer's weights."""
        found = [(name, layer, bias, Moments(layer, self.probe.samples)) for name, layer, bias in self.biases()]
        self.apply(values)
        observe(self.program, self.probe.data, [(layer.input.name, moments) for _, layer, _, moments in found], 1)
        self.apply({})
        return {
            bias.name: bias.values + ((layer.matrix - layer.to_matrix(values[name])) @ moments.mean[..., None]).ravel()
            for name, layer, bias, moments in found
            if moments.usable
        }

    def mend_gain(self) -> None:
        """A wrong scale on a weight looks like rescaling, but nothing undoes it. Look for one by undoing it."""
        from scipy.optimize import minimize_scalar

        start, before = self.best, self.error

        def scaled(name: str, gains: Array | float) -> float:
            layer = self.layers[name]
            rows = np.broadcast_to(np.float32(gains), layer.channels).reshape(layer.groups, -1, 1)
            return self.attempt(start | {name: layer.from_matrix(layer.to_matrix(start[name]) * rows)})

        sources = {name: self.counterparts[name].values for name in self.layers}
        moved = {name: source for name, source in sources.items() if start[name] is not source}
        if 0 < len(moved) <= max(1, len(sources) // 4):  # so few that the tool does not rescale at all
            self.attempt(start | moved)
        for name, gains in list(self._gains_by_bias())[:_SUSPECTS]:
            scaled(name, gains)
        sizes = {name: _log_gain(start[name], source) for name, source in moved.items()}
        for name in sorted(sizes, key=lambda name: -abs(sizes[name]))[:_SUSPECTS]:
            if self.error > before / 10:
                minimize_scalar(
                    lambda power, name=name: math.log(scaled(name, math.exp(power)) + 1e-30),
                    bounds=(-sizes[name] - 2, -sizes[name] + 2),
                    options={"maxiter": 10, "xatol": 0.01},
                )
        if self.error > min(before / 10, 10 * _POOR):  # any smaller gain lessens a large error
            self.best, self.error = start, before

    def _gains_by_bias(self) -> Iterator[tuple[str, Array]]:
        """An integer bias has the scale of the input times that of the weight, and so tells what the latter was."""
        slots = self.program.plan.slots
        for name, layer, bias in self.biases():
            three = slots.get(bias.name), slot_seen(self.program, layer.node, layer.input), slots[name]
            scales = [slot.quantizer.scale.ravel() for slot in three if slot and slot.quantizer]
            if len(scales) == 3 and all(each.size in (1, layer.channels) and each.all() for each in scales):
                gains = scales[0].astype(np.float64) / scales[1] / scales[2]
                if not np.allclose(gains, 1, atol=0.05):
                    yield name, gains

    def finished(self) -> Twin:
        plan = self.program.plan
        for name, _, bias in self.biases():
            if bias.name in self.best:
                plan.correct(bias.name, name, bias.values - self.best[bias.name])
        self.apply(self.best)
        for slot in plan.of("bias"):  # 32 bits lose nothing, and its integers would ignore the correction
            del plan.slots[slot.tensor]
        return Twin(self.program, self.counterparts, self.error)


def _log_gain(values: Array, source: Array) -> float:
    both = (values != 0) & (source != 0)
    return float(np.mean(np.log(np.abs(values[both] / source[both])))) if both.any() else 0.0

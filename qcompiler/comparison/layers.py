"""Each layer's error against the float model, split into what it adds and what it inherits.

Beside each layer of the quantized model runs a copy with float weights, on the same input. The layer's own error is
how far its quantized output is from the copy's, and it inherits how far the copy's is from the float model's.
Clipping that no reader would notice, as of negative values in front of a Relu, is no error.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from qcompiler.comparison.matching import Match, exactly
from qcompiler.comparison.similarity import Likeness, Metrics
from qcompiler.comparison.stages import Stage
from qcompiler.comparison.twin import Twin
from qcompiler.data import Dataset
from qcompiler.fitting.live_values import live_values
from qcompiler.ir import serialize
from qcompiler.ir.layers import slot_seen, weight_axes, weight_indices
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, Tensor, is_constant, kind, make_node, producer
from qcompiler.measure.errors import by_channel, decibels, power, unmasked
from qcompiler.qdq.emit import emit, stored_values
from qcompiler.quantizers.histogram import Histogram
from qcompiler.quantizers.ranges import clipped, dynamically_quantized, real_range
from qcompiler.report.comparison import ActivationQuantizer, Distribution, LayerComparison, WeightQuantizer
from qcompiler.runtime import padding
from qcompiler.runtime.session import Session

_BINS = 64


class Layers:
    def __init__(self, twin: Twin, stages: Sequence[Stage], matches: dict[str, Match], source: Program) -> None:
        self.stages, self.matches, self.slots = stages, matches, twin.program.plan.slots
        self.weights = {stage.tensor: _weights(twin, stage) for stage in stages}
        firsts = ((stage.tensor, stage.nodes[0]) for stage in stages if stage.nodes and stage.nodes[0].inputs)
        self.inputs = {end: s.tensor for end, node in firsts if (s := slot_seen(twin.program, node, node.inputs[0]))}
        self.names = _names(twin, stages, matches, source)
        self.attention, self.whole = padding.attention_tensor(source), padding.channels_first(source)
        self.scopes = {t.name: node.scope for node in source.graph.nodes for t in node.outputs}
        self.source = exactly(
            source, [*(each.float_tensor for each in matches.values()), *filter(None, [self.attention])]
        )
        self.twin = exactly(twin.program, [stage.tensor for stage in stages if stage.tensor not in matches])
        program, self.probes = _probed(twin.program, stages)
        self.session = Session(emit(program), "exact", lean=True)

    def measure(self, data: Dataset, metrics: Metrics, advance: Callable[[int], None]) -> tuple[LayerComparison, ...]:
        meters = [
            _Meter(each, self.slots.get(each.tensor), self.matches.get(each.tensor), metrics) for each in self.stages
        ]
        done = 0
        for batch in data.batches(1):
            got = dict(zip(self.session.outputs, self.session.run(batch.feeds), strict=True))
            wanted, plain = self.source(batch.feeds), self.twin(batch.feeds)
            real = None if self.attention is None else padding.real_positions(wanted[self.attention], batch.size)
            for meter in meters:
                name, other = meter.stage.tensor, meter.match.float_tensor
                want = wanted[other] if name in self.matches else plain[name]
                before, copy, live = (got[each] for each in self.probes[name])
                meter.update(want, before, copy, live, None if other in self.whole else real)
            advance(done := done + batch.size)
        return tuple(self._result(meter) for meter in meters if meter.likeness.count)

    def _result(self, meter: _Meter) -> LayerComparison:
        stage, match = meter.stage, meter.match
        return LayerComparison(
            name=stage.name,
            scope=(stage.nodes[0].scope if stage.nodes else "") or self.scopes.get(match.float_tensor, ""),
            op=kind(stage.nodes[0]) if stage.nodes else "Input",
            tensor=stage.tensor,
            float_tensor=match.float_tensor or None,
            rescaled=match.gain is not None,
            similarity=meter.likeness.result(),
            own_db=meter.likeness.decibels(meter.own),
            inherited_db=meter.likeness.decibels(meter.inherited),
            activation=meter.activation(),
            weights=self.weights[stage.tensor],
            input=self.inputs.get(stage.tensor),
            names=self.names[stage.tensor],
        )


def _names(
    twin: Twin, stages: Sequence[Stage], matches: dict[str, Match], source: Program
) -> dict[str, tuple[str, ...]]:
    """By stage. In the float model, its nodes reach back from its output to the outputs of other stages."""
    tensors, ends = source.tensors(), {match.float_tensor for match in matches.values()}
    by_name, found = {node.name: node for node in source.nodes()}, {}
    for stage in stages:
        read = (tensor.name for node in stage.nodes for tensor in node.inputs)
        others = [twin.counterparts[name] for name in read if name in twin.counterparts]
        same = (*(node.name for node in stage.nodes), *(name for each in others for name in each.nodes))
        nodes = [*stage.nodes, *(by_name[name] for name in same if name in by_name)]
        maker = producer(tensors[matches[stage.tensor].float_tensor]) if stage.tensor in matches else None
        while maker is not None:
            nodes.append(maker)
            variables = [tensor for tensor in maker.inputs if tensor.name and not is_constant(tensor)]
            maker = producer(variables[0]) if len(variables) == 1 and variables[0].name not in ends else None
        names = (each.name for node in nodes for each in (node, *node.inputs, *node.outputs))
        found[stage.tensor] = tuple(dict.fromkeys(filter(None, (*names, *(each.name for each in others)))))
    return found


def _probed(twin: Program, stages: Sequence[Stage]) -> tuple[Program, dict[str, tuple[str, str, str]]]:
    """A program that gives, for each stage, its tensor before the quantizer, its float copy, and its live values."""
    program = serialize.copy(twin)
    tensors, nodes, slots = program.tensors(), {node.name: node for node in program.nodes()}, program.plan.slots
    ends = [tensors[stage.tensor] for stage in stages]
    for tensor in (tensor for tensor in ends if tensor.name in slots and slots[tensor.name].readers is None):
        slots[tensor.name].readers = frozenset(node.name for node in tensor.outputs)
    lives = [live_values(program, tensor, slots[tensor.name]) if tensor.name in slots else tensor for tensor in ends]
    copies = [
        _float_copy(program, [nodes[n.name] for n in stage.nodes], end) for stage, end in zip(stages, ends, strict=True)
    ]
    program.graph.outputs = list({tensor.name: tensor for tensor in (*ends, *copies, *lives)}.values())
    for tensor in program.graph.outputs:
        tensor.dtype = np.dtype(np.float32)
    program.plan.fenced = set()
    program.tidy()
    program.plan = program.plan.part(program.tensors())
    return program, {
        end.name: (end.name, copy.name, live.name) for end, copy, live in zip(ends, copies, lives, strict=True)
    }


def _float_copy(program: Program, nodes: list[Node], end: Tensor) -> Tensor:
    """What the nodes make of the same inputs with constants that are not quantized."""
    slots = program.plan.slots
    made: dict[str, Tensor] = {}
    if not any(is_constant(tensor) and tensor.name in slots for node in nodes for tensor in node.inputs):
        return end
    for node in nodes:
        name = program.node_names.fresh(node.name)
        inputs = [program.constant(t.name, t.values) if is_constant(t) else made.get(t.name, t) for t in node.inputs]
        made |= {t.name: program.variable(t.name, t) for t in node.outputs if t.name}
        copy = make_node(
            node.op, name, dict(node.attrs), inputs, [made.get(t.name, t) for t in node.outputs], node.owner
        )
        copy.domain = node.domain
        node.owner.nodes.append(copy)
        for slot in (slots[tensor.name] for tensor in inputs if tensor.name in slots):
            if slot.readers is not None and node.name in slot.readers:
                slot.readers |= {name}
    return made[end.name]


class _Meter:
    def __init__(self, stage: Stage, slot: Slot | None, match: Match | None, metrics: Metrics) -> None:
        self.stage, self.slot, self.match = stage, slot, match or Match(stage.axes[0], "", stage.axes[0], 0.0)
        self.likeness, self.histogram = Likeness(metrics), Histogram()
        self.own = self.inherited = 0.0
        self.clipped = self.seen = 0

    def update(self, wanted: Array, before: Array, copy: Array, live: Array, real: Array | None) -> None:
        """`before` is the layer's output before its quantizer, and `real` tells the positions that are no padding."""
        match, quantizer = self.match, self.slot.quantizer if self.slot else None
        kept = _kept(wanted, match.float_axis, real)
        want = by_channel(wanted, match.float_axis)

        def rows(values: Array) -> Array:
            return by_channel(values, match.axis)[kept]

        fits = match.known is None or len(match.known) == want.shape[1]
        if not (wanted.size and fits and by_channel(before, match.axis).shape == want.shape):
            return  # its size depends on the data, as after non-maximum suppression
        after = before
        if self.slot is not None:
            after = dynamically_quantized(before) if quantizer is None else quantizer.fake(before)
            live = live if live.shape == before.shape else before
            self.histogram.update(values := rows(live).reshape(1, -1), self.likeness.runs)
            self.seen += values.size
            if quantizer is not None:
                self.clipped += int(np.count_nonzero(rows(lost := clipped(quantizer, live))))
                if live is not before:
                    after = np.where(clipped(quantizer, before) & ~lost, before, after)
        want, got, ideal = unmasked(
            match.comparable(want[kept]), *(match.in_float_units(rows(x)) for x in (after, copy))
        )
        self.likeness.update(want, got)
        self.likeness.apply_metrics(self.stage.tensor, want, got)
        self.own += power(got - ideal)
        self.inherited += power(ideal - want)

    def activation(self) -> ActivationQuantizer | None:
        if (slot := self.slot) is None:
            return None
        return ActivationQuantizer(
            format="dynamic uint8" if slot.dynamic else str(slot.format),
            bits=slot.format.bits,
            range=None if slot.quantizer is None else real_range(slot.quantizer),
            clipped=self.clipped / max(self.seen, 1),
            histogram=None if self.histogram.empty else _distribution(self.histogram),
        )


def _kept(values: Array, axis: int, real: Array | None) -> Array | slice:
    """The rows of `by_channel(values, axis)` that are no padding."""
    if real is None or axis != -1 or values.ndim not in (2, 3) or not values.size:
        return slice(None)
    numbers = np.arange(values.size // values.shape[-1]).reshape(*values.shape[:-1], 1)
    return np.concatenate([part.ravel() for _, part in padding.without_padding(numbers, real)])


def _distribution(histogram: Histogram) -> Distribution:
    values, counts = histogram.points()
    margin = max(abs(histogram.low), 1.0) / 2 if histogram.high - histogram.low <= 1e-6 * abs(histogram.low) else 0.0
    low, high = histogram.low - margin, histogram.high + margin
    found = np.histogram(values, _BINS, (low, high), weights=counts)[0]
    return Distribution(low=low, high=high, counts=tuple(map(round, found.tolist())))


def _weights(twin: Twin, stage: Stage) -> WeightQuantizer | None:
    slots = twin.program.plan.slots
    tensors = [(node, node.inputs[index]) for node in stage.nodes for index in weight_indices(node)]
    node, tensor = next(((node, tensor) for node, tensor in tensors if tensor.name in slots), (None, None))
    if node is None or tensor is None or (quantizer := slots[tensor.name].quantizer) is None:
        return None
    slot, values, known = slots[tensor.name], tensor.values, tensor.name in twin.counterparts
    scales = quantizer.scale
    if quantizer.block_size:
        scales = by_channel(scales, weight_axes(node, values)[0] or 0).max(0)
    noise = power(stored_values(slot, values) - values) / max(power(values), 1e-200)
    return WeightQuantizer(
        tensor=tensor.name,
        format=str(slot.format),
        bits=slot.format.bits,
        sqnr_db=decibels(noise) if known else None,
        clipped=float(clipped(quantizer, values).mean()) if known else None,
        scales=tuple(float(f"{scale:.4g}") for scale in np.nan_to_num(scales.ravel()).tolist()),
    )

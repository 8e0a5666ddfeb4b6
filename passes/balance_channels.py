"""Evening out the channels of quantized tensors, so that the small ones are not lost under one scale."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from qcompiler.fitting.constant_inputs import unvaried
from qcompiler.fitting.gathering import Gathering, may_stop_early
from qcompiler.ir import ops, serialize
from qcompiler.ir.channels import ChannelGroup, insert_transform, trace
from qcompiler.ir.gates import ramp_of, shut_under
from qcompiler.ir.layers import Layer, layers, slot_seen
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, producer
from qcompiler.ir.quantizer import Format
from qcompiler.job.context import Context, Pass
from qcompiler.passes.calibrate import Calibrate
from qcompiler.passes.merge_weights import MergeWeights
from qcompiler.passes.place import Place
from qcompiler.passes.tie_weights import ties
from qcompiler.quantizers.balancing import Balance, Extent, Maker, Reader, best_balance
from qcompiler.runtime.observe import Collector
from qcompiler.runtime.statistics import Channels, Patches

_FEEDBACK = 0.3
_CLIP_MARGIN = 1.1
_MORE_FOR_OUTLIERS = 1.6  # times the samples
_FAINT = 0.1  # of a layer's mean output: a channel under it may be all but unused
_PATCH_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class BalanceChannels(Pass):
    """Move a gain for each channel, and perhaps a shift, out of an activation and into the weights beside it.

    Where the ops before it cannot take the gain, a Mul does, if the target allows one in float and it pays.
    """

    runs_as = "rewrite"

    samples: int = 128
    patches: int = 256  # of each layer, on which the error is measured
    least_gain_db: float = 0.2
    least_gain_for_mul_db: float = 2.0
    least_gain_for_mul_on_image_db: float = 6.0  # images are large beside the layers that read them
    least_gain_for_copy_db: float = 6.0  # of a weight that could be stored once

    def run(self, program: Program, context: Context) -> None:
        if context.is_blind or context.streams:
            return
        placed = serialize.copy(program)  # to learn what will be quantized, and how
        Place().run(placed, context)
        formats = {layer.name: _formats(placed, layer) for layer in layers(placed)}
        idle = set(unvaried(program, context))
        groups = [group for group in _groups(program, placed, formats, context) if idle.isdisjoint(group.tensors)]
        shared = self._shared_run(placed, groups, context)
        data = context.data.sample(self._samples(groups, context)) if shared is None else shared.first
        channels = {(name, axis): Channels(axis) for group in groups for name, axis in _watched(group, placed).items()}
        patches = {
            layer.name: (layer.input.name, Patches(layer, self._patches(layer), len(data)))
            for group in groups
            for layer in (*group.sinks, *_per_tensor_sources(group, formats))
        }
        wanted: list[tuple[str, Collector]] = [
            *((name, each) for (name, _), each in channels.items()),
            *patches.values(),
        ]
        if shared is None:
            context.observe(program, wanted, data)
        else:
            shared.read(placed, context, wanted, {name: each for (name, _), each in channels.items()})
        rows = {name: each.rows for name, (_, each) in patches.items() if each.parts}
        patches.clear()
        tied = {slot.tensor for tie in ties(placed, context) for slot, _ in tie}
        for group in groups:
            if not context.original.is_small and context.is_out_of_time():
                break
            seen = {name: channels[name, axis] for name, axis in _watched(group, placed).items()}
            known = all(sink.name in rows and np.isfinite(rows[sink.name]).all() for sink in group.sinks)
            if known and all(each.usable and len(each.low) == group.sinks[0].in_channels for each in seen.values()):
                if shared is not None and shared.rest and group.closed and not group.clips:
                    # Gains fitted to the very samples that set the range make it look tighter than it is in use.
                    seen = {name: each.halved() for name, each in seen.items()}
                extents = {name: Extent(c.low, c.high, c.growth, len(context.data)) for name, c in seen.items()}
                for ramp in group.ramps:
                    if (extent := extents.get(ramp.input.name)) is not None:
                        extents[ramp.input.name] = extent.above(shut_under(ramp))
                before = [sink.input.name for sink in group.sinks]
                best = self._balance(program, context, group, extents, rows, formats, _splits_weight(group, tied))
                if best is not None and shared is not None:
                    inputs = zip(before, (sink.input.name for sink in group.sinks), strict=True)
                    names = {name: name for name in group.tensors if group.closed} | dict(inputs)
                    shared.move(names, [*group.sinks, *group.ramps], best.gain, best.centre)
        MergeWeights().run(program, context)  # layers that shared a weight have equal copies now
        program.tidy()

    def _shared_run(self, placed: Program, groups: list[ChannelGroup], context: Context) -> Gathering | None:
        """Where time counts, calibration's statistics come from this run, unless the graph may change in between."""
        later = itertools.dropwhile(lambda step: step is not self, context.pipeline)
        between = list(itertools.takewhile(lambda step: step.runs_as != "fit", later))[1:]
        calibrate = next((step for step in context.pipeline if isinstance(step, Calibrate)), None)
        if any(step.runs_as in ("rewrite", "foreign") for step in between) or any(placed.nodes(*ops.QUANTIZERS)):
            return None
        if calibrate is None or not between or not may_stop_early(placed, context):
            return None
        return calibrate.gathering(placed, context, more=_MORE_FOR_OUTLIERS if _are_mostly_open(groups) else 1)

    def _samples(self, groups: list[ChannelGroup], context: Context) -> int:
        """Few will do, unless a gain could push rare values into a Clip, gates often shut, or a Mul may pay."""
        rare = any(group.clips or group.ramps for group in groups) or _are_mostly_open(groups)
        return max(1, self.samples // (1 if rare else 4) // (2 if context.config.effort == "fast" else 1))

    def _patches(self, layer: Layer) -> int:
        """Fewer of a wide layer, whose errors average out over its columns."""
        return min(
            self.patches, max(self.patches // 8, _PATCH_ELEMENTS // (layer.in_channels * math.prod(layer.kernel)))
        )

    def _balance(
        self,
        program: Program,
        context: Context,
        group: ChannelGroup,
        extents: dict[str, Extent],
        rows: dict[str, Array],
        formats: Formats,
        splits: bool,
    ) -> Balance | None:
        feedback = 1.0 if context.config.effort == "fast" else _FEEDBACK
        readers = [
            Reader(_grouped(sink, rows), matrix, extents[sink.input.name], *formats[sink.name], feedback)
            for sink, matrix in _judges(group, rows)
        ]
        makers = [
            _maker(layer, rows, format, feedback)
            for layer in _per_tensor_sources(group, formats)
            if layer.name in rows and (format := formats[layer.name][1]) is not None
        ]
        room = [_headroom(extents[clip.outputs[0].name], ops.bounds(clip)[1]) for clip in group.clips]
        most = np.min(room, 0).clip(1) if room else None
        best = best_balance(list(extents.values()), readers, makers, group.can_shift, most, group.gated)
        name, gain_db = group.sinks[0].input.name, 10 * math.log10(best.improvement)
        for_mul = self.least_gain_for_mul_on_image_db if group.sinks[0].kernel else self.least_gain_for_mul_db
        if gain_db < max(self.least_gain_db if group.closed else for_mul, self.least_gain_for_copy_db * splits):
            context.log.declined(name, f"balancing would gain only {gain_db:.1f} dB")
            return None
        if group.closed:
            group.transform(best.gain, best.centre)
            program.approximate |= bool(group.clips)  # a value larger than any seen now meets its bound sooner
        else:
            for sinks in [[sink for sink in group.sinks if sink.input.name == each] for each in group.tensors]:
                insert_transform(program, sinks, best.gain, best.centre)
        for sink in group.sinks:
            rows[sink.name] = rows[sink.name] * sink.per_tap(best.gain).ravel()
        way = "" if group.closed else ", through a Mul"
        context.log.changed(name, f"balanced at {best.description}{way}: {gain_db:.1f} dB better in the next layer")
        return best


Formats = dict[str, tuple[Format | None, Format | None]]  # by layer: of its input and its weight


def _are_mostly_open(groups: list[ChannelGroup]) -> bool:
    return sum(not group.closed for group in groups) > len(groups) / 4


def _formats(placed: Program, layer: Layer) -> tuple[Format | None, Format | None]:
    source, weight = (slot_seen(placed, layer.node, tensor) for tensor in (layer.input, layer.weight))
    return source.format if source else None, weight.format if weight else None


def _groups(program: Program, placed: Program, formats: Formats, context: Context) -> Iterator[ChannelGroup]:
    """Closed groups, and open ones that a Mul on each tensor could serve."""
    traced: set[str] = set()
    handled: set[str] = set()
    for layer in layers(program):
        if layer.name in handled or formats[layer.name] == (None, None) or layer == ramp_of(program, layer.input):
            continue
        x = layer.input
        group = ChannelGroup(closed=False) if x.name in traced else trace(program, x, layer.axis)
        traced.update(group.tensors)
        if not group.closed:
            group = _open_group(program, placed, layer)
            if not group.sinks or not context.target.runtime.float_fallback:
                continue
        handled.update(sink.name for sink in group.sinks)
        slots = [placed.plan.slots[name] for name in group.tensors if name in placed.plan.slots]
        if layer.in_channels > 1 and not any(each.bounds or each.fixed for each in slots):
            yield group


def _open_group(program: Program, placed: Program, first: Layer) -> ChannelGroup:
    """The layer's input, and those of all layers that share weights with its readers: one gain must serve them all."""
    group, pending = ChannelGroup(closed=False), [first]
    while pending:
        layer = pending.pop()
        x, slot = layer.input, placed.plan.slots.get(layer.input.name)
        if x.name in group.tensors or slot is None or slot.readers is None or slot.tie or producer(x, *ops.QUANTIZERS):
            continue
        readers = [Layer.of(program, node) for node in x.outputs if slot.seen_by(node.name)]
        sinks = [each for each in readers if each and each.axis == layer.axis and each.node.owner is layer.node.owner]
        if sinks and len(sinks) == len(readers):
            group.tensors[x.name] = layer.axis
            group.sinks += sinks
            pending += [other for sink in sinks for other in sink.siblings()]
    return group


def _splits_weight(group: ChannelGroup, tied: set[str]) -> bool:
    """Whether a gain would part a weight from a reader outside the group, and so store it twice."""
    inside = {sink.name for sink in group.sinks}
    layers = [each for each in (*group.sources, *group.sinks) if isinstance(each, Layer)]
    shared = (node for each in layers if each.shares_weight for node in each.weight.outputs)
    return any(each.weight.name in tied for each in layers) or any(node.name not in inside for node in shared)


def _watched(group: ChannelGroup, placed: Program) -> dict[str, int]:
    """The tensors whose ranges matter, with their axes."""
    needed = {sink.input.name for sink in group.sinks} | {clip.outputs[0].name for clip in group.clips}
    return {name: axis for name, axis in group.tensors.items() if name in needed or name in placed.plan.slots}


def _per_tensor_sources(group: ChannelGroup, formats: Formats) -> list[Layer]:
    found = [(source, formats[source.name][1]) for source in group.sources if isinstance(source, Layer)]
    return [layer for layer, format in found if format is not None and format.granularity == "tensor"]


def _headroom(extent: Extent, bound: float) -> Array:
    """The gain that each channel can take and, in use too, stay under a Clip's bound."""
    return np.asarray(bound / (_CLIP_MARGIN * extent.high.clip(1e-12) * extent.growth.clip(1, 1e30) ** 2))


def _judges(group: ChannelGroup, rows: dict[str, Array]) -> Iterator[tuple[Layer, Array]]:
    """The layers whose errors choose the gains, with their weights.

    In a gated group, one that reads only means is not among them, as it moves a gate and little else. And the channels
    of a depthwise one count alike: nothing has weighed them against each other yet.
    """
    unpooled = [sink for sink in group.sinks if not producer(sink.input, "GlobalAveragePool")]
    for sink in unpooled if group.gated and unpooled else group.sinks:
        matrix = sink.matrix
        if group.gated and sink.groups == sink.in_channels:
            size = (_grouped(sink, rows) @ matrix.swapaxes(1, 2)).std(1)[..., None]
            matrix = matrix / np.maximum(size, _FAINT * float(size.mean()) + 1e-30)
        yield sink, matrix


def _grouped(layer: Layer, rows: dict[str, Array]) -> Array:
    return np.ascontiguousarray(layer.by_group(rows[layer.name]))


def _maker(layer: Layer, rows: dict[str, Array], format: Format, feedback: float) -> Maker:
    power = np.repeat(_grouped(layer, rows).var(1).sum(1), layer.channels // layer.groups)
    return Maker(np.abs(layer.matrix).max(2).ravel(), feedback * power, format.levels(True)[1])

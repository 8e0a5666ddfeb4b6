"""The statistics that a plan's slots need, from as few samples and as few runs as will do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from qcompiler.data import Dataset
from qcompiler.fitting.constant_inputs import unvaried
from qcompiler.fitting.layers import weighted_layers
from qcompiler.fitting.live_values import live_values
from qcompiler.ir import serialize
from qcompiler.ir.gates import ramps
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, is_float, producer
from qcompiler.job.context import Context
from qcompiler.quantizers.histogram import Histogram
from qcompiler.runtime.observe import Collector
from qcompiler.runtime.statistics import Channels, ChannelValues, Moments
from qcompiler.runtime.taps import reachable

_USUAL_GROWTH, _MOST_GROWTH = 1.3, 3.0  # of ranges that have settled
_ROWS_PER_COLUMN = 2  # of a covariance that has


def may_stop_early(program: Program, context: Context) -> bool:
    """All is read where that takes no time, where the user asks for extremes, and where more is at stake."""
    config, searches = context.config, {slot.search.method for slot in program.plan.of("activation")}
    is_plain = not (config.is_narrow or config.has_floor or config.effort == "max") and searches <= {"mse"}
    return is_plain and not context.original.is_small and not ramps(program)


@dataclass
class Gathering:
    """What has been read of the samples `first`. Unless it has settled by then, `rest` is read too."""

    first: Dataset
    rest: Dataset | None
    block: int  # the widest covariance that is kept whole
    histograms: dict[str, Histogram] = field(default_factory=dict)
    moments: dict[tuple[str, str], Moments] = field(default_factory=dict)
    _values: dict[str, tuple[ChannelValues, Channels]] = field(default_factory=dict)

    @classmethod
    def of(cls, data: Dataset, samples: int, block: int) -> Gathering:
        return cls(data, None, block) if len(data) < 1.25 * samples else cls(*data.extremes_first(samples), block)

    def read(
        self,
        program: Program,
        context: Context,
        more: Sequence[tuple[str, Collector]] = (),
        movable: Mapping[str, Channels] | None = None,
    ) -> None:
        """Gather what is not known yet. The run feeds `more` too, which hold the channels of the `movable` tensors."""
        watched, wanted, count = serialize.copy(program), list(more), len(self.first)
        tensors = watched.tensors()
        slots = {slot.tensor: slot for slot in program.plan.of("activation") if not (slot.dynamic or slot.fixed)}
        inputs = {tensor.name: None for tensor in program.graph.inputs if is_float(tensor)}  # for their tails
        inputs = inputs if context.decoder is None else {}  # its caches are empty
        for name, slot in (inputs | slots).items():
            if name not in context.histograms and name not in self.histograms:
                live = tensors[name] if slot is None else live_values(watched, tensors[name], slot)
                wanted.append((live.name, self.histograms.setdefault(name, Histogram(count))))
                if movable and name in movable and (live.name == name or not producer(live, "Clip")):
                    channels = movable[name] if live.name == name else Channels(movable[name].axis)
                    self._values[name] = ChannelValues(channels.axis, count), channels
                    wanted += [(live.name, each) for each in self._values[name] if each is not movable[name]]
        observable, idle = reachable(program), unvaried(program, context)
        for layer, _ in () if context.streams else weighted_layers(program):
            key, block = (layer.name, layer.input.name), 0 if context.config.effort == "fast" else self.block
            is_known = key in context.moments or key in self.moments
            if not is_known and id(layer.node.owner) in observable and layer.input.name not in idle:
                if context.source.is_huge:  # covariances then take a fifth of the weights' memory at most
                    block = min(block, max(1, layer.channels // layer.groups // 5))
                wanted.append((layer.input.name, self.moments.setdefault(key, Moments(layer, count, block))))
        context.observe(watched, wanted, self.first)

    def move(self, names: Mapping[str, str], readers: Sequence[Layer], gain: Array, centre: Array | None) -> None:
        """The tensors that `names` lead to are now gain × (x − centre) of those read. What cannot follow is dropped."""
        for old, new in names.items():
            histogram = self.histograms.pop(old, None) if old == new else self.histograms.get(old)
            values, channels = self._values.pop(old, (None, None))
            if histogram is not None and values is not None and channels is not None and channels.usable:
                shift = np.zeros_like(gain) if centre is None else centre
                self.histograms[new] = histogram.like(values.moved(gain, shift), (channels.extremes - shift) * gain)
        for layer in readers:
            for old in (old for old, new in names.items() if new == layer.input.name):
                if (moments := self.moments.pop((layer.name, old), None)) is not None:
                    moments.move(layer.per_tap(gain), 0 if centre is None else layer.per_tap(centre).ravel())
                    self.moments[layer.name, layer.input.name] = moments

    def finish(self, program: Program, context: Context) -> None:
        """Hand the context all that the program needs."""
        self._values.clear()
        self.read(program, context)
        if self.rest and not self._has_settled():
            (later := Gathering(self.rest, None, self.block)).read(program, context)
            for name, histogram in later.histograms.items():
                self.histograms[name].merge(histogram)
            for key, moments in later.moments.items():
                self.moments[key].merge(moments)
        elif self.rest and self.histograms:
            for histogram in self.histograms.values():
                histogram.extrapolate()
            context.log.changed(program.graph.name, f"the statistics settled on {len(self.first)} samples")
        context.histograms.update(self.histograms)
        context.moments.update(self.moments)
        self.histograms, self.moments = {}, {}

    def _has_settled(self) -> bool:
        """A tensor that has shown nothing, or only zeros, has not. A classifier's few rows hold up no compile."""
        growths = [each.growth for each in self.histograms.values() if each.finite] or [1.0]
        blocked = [each for each in self.moments.values() if each.blocks and each.usable]
        thin = sum(each.rows < _ROWS_PER_COLUMN * each.blocks[0].stop for each in blocked)
        return max(growths) < _MOST_GROWTH and float(np.median(growths)) < _USUAL_GROWTH and 2 * thin <= len(blocked)

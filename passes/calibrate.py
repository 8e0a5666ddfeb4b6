"""Gathering, in one run over the data, the statistics that the plan's slots need."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.fitting.choices import leave_in_float
from qcompiler.fitting.constant_inputs import spare_constant_inputs, unvaried
from qcompiler.fitting.fitter import Fitter
from qcompiler.fitting.layers import weighted_layers
from qcompiler.fitting.live_values import live_values
from qcompiler.ir import serialize
from qcompiler.ir.masks import masked
from qcompiler.ir.program import Program, is_float
from qcompiler.job.context import Context, Pass
from qcompiler.log import listing
from qcompiler.quantizers.activations import unseen_noise
from qcompiler.quantizers.histogram import Histogram
from qcompiler.runtime.observe import Collector
from qcompiler.runtime.statistics import Moments
from qcompiler.runtime.taps import reachable

_MOST_UNSEEN = 10**-2.2  # noise over signal


@dataclass(frozen=True)
class Calibrate(Pass):
    """A histogram for each activation, and the moments of each layer's input. What is known is not gathered again."""

    runs_as = "fit"
    needed_as = "foundation"

    block: int = 1152  # the widest covariance that is kept whole

    def run(self, program: Program, context: Context) -> None:
        wanted: list[tuple[str, Collector]] = []
        watched = serialize.copy(program)
        tensors = watched.tensors()
        for slot in program.plan.of("activation"):
            if not (slot.dynamic or slot.fixed) and slot.tensor not in context.histograms:
                live = live_values(watched, tensors[slot.tensor], slot)
                wanted.append((live.name, context.histograms.setdefault(slot.tensor, Histogram(len(context.data)))))
        for name in (t.name for t in program.graph.inputs if is_float(t) and t.name not in context.histograms):
            wanted.append((name, context.histograms.setdefault(name, Histogram(len(context.data)))))  # for its tails
        observable, is_huge, idle = reachable(program), context.source.is_huge, unvaried(program, context)
        for layer, _ in weighted_layers(program):
            key = layer.name, layer.input.name
            if key not in context.moments and id(layer.node.owner) in observable and layer.input.name not in idle:
                block = 0 if context.config.effort == "fast" else self.block
                if is_huge:  # covariances then take a fifth of the weights' memory at most
                    block = min(block, max(1, layer.channels // layer.groups // 5))
                context.moments[key] = Moments(layer, len(context.data), block)
                wanted.append((layer.input.name, context.moments[key]))
        context.observe(watched, wanted)
        _doubt_heavy_tails(program, context)
        if spare_constant_inputs(program, context) or _spare_rangeless(program, context):
            Fitter(context, self).catch_up(program)
            self.run(program, context)


def _doubt_heavy_tails(program: Program, context: Context) -> None:
    """Rare values beyond an input's range then cost more than a few held-out samples can show."""
    seen = [tensor.name for tensor in program.graph.inputs if tensor.name in context.histograms]
    if heavy := [name for name in seen if unseen_noise(context.histograms[name]) > _MOST_UNSEEN]:
        text = f"The values of {listing(heavy)} have heavy tails: new samples will pass the range seen, and be clipped."
        context.log.doubts[:] = dict.fromkeys([*context.log.doubts, text])


def _spare_rangeless(program: Program, context: Context) -> bool:
    """Keep out of the plan the tensors that calibration found no range for. Returns whether there were any."""
    seen = [
        (slot, context.histograms.get(slot.tensor)) for slot in program.plan.of("activation") if slot.bounds is None
    ]
    unseen = [slot for slot, h in seen if h is not None and h.empty and h.finite]
    infinite = [slot for slot, h in seen if h is not None and (not h.finite or masked(h.points()[0]).any())]
    if unseen:
        names = listing([slot.tensor for slot in unseen])
        context.log.warn(f"No sample gave {names} a value, so they stay in float. Add samples that reach them.")
    if infinite:
        context.log.note(
            f"Left in float for holding infinities, NaN or masks: {listing([slot.tensor for slot in infinite])}."
        )
    before = dict(program.plan.choices)
    for slot in (*unseen, *infinite):
        leave_in_float(program, slot, "no sample reached it" if slot in unseen else "its values have no finite range")
    return program.plan.choices != before

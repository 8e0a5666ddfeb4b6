"""Gathering, in one run over the data, the statistics that the plan's slots need."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.errors import DataError
from qcompiler.fitting.choices import leave_in_float
from qcompiler.fitting.constant_inputs import spare_constant_inputs
from qcompiler.fitting.fitter import Fitter
from qcompiler.fitting.gathering import Gathering, may_stop_early
from qcompiler.ir.masks import masked
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.log import listing
from qcompiler.quantizers.activations import unseen_noise

_MOST_UNSEEN = 10**-2.2  # noise over signal


@dataclass(frozen=True)
class Calibrate(Pass):
    """A histogram for each activation, and the moments of each layer's input. What is known is not gathered again."""

    runs_as = "fit"
    needed_as = "foundation"

    block: int = 1152  # the widest covariance that is kept whole
    samples: int = 80  # that a plain compile of a large model reads first; it reads on unless they have settled

    def gathering(self, program: Program, context: Context, more: float = 1) -> Gathering:
        """The compile's one. A pass that runs the model before this one may begin it, on `more` times the samples."""
        if self.name not in context.cache:
            count = round(more * self.samples) // (2 if context.config.effort == "fast" else 1)
            short = may_stop_early(program, context)  # whose fewer rows bear out narrower covariances
            whole = Gathering(context.data, None, self.block)
            context.cache[self.name] = Gathering.of(context.data, count, 2 * self.block // 3) if short else whole
        found: Gathering = context.cache[self.name]
        return found

    def run(self, program: Program, context: Context) -> None:
        if context.is_blind:
            return _refuse_activations(program)
        self.gathering(program, context).finish(program, context)
        _doubt_heavy_tails(program, context)
        if spare_constant_inputs(program, context) or _spare_rangeless(program, context):
            Fitter(context, self).catch_up(program)
            self.run(program, context)
        return None


def _refuse_activations(program: Program) -> None:
    if names := [slot.tensor for slot in program.plan.of("activation")]:
        raise DataError(f"quantizing the activations {listing(names)} needs data. Give some, or leave them in float.")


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

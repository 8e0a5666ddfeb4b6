"""Finding the few quantizers that spoil a model, and repairing them by the cheapest means that works."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from qcompiler import log
from qcompiler.data import Dataset
from qcompiler.errors import RequirementError
from qcompiler.fitting.choices import ruled
from qcompiler.fitting.fitter import Fitter
from qcompiler.ir import serialize
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Program
from qcompiler.job.context import Context, Pass
from qcompiler.measure.diagnosis import Diagnosis, Finding, Unit, units
from qcompiler.measure.floors import blame, shortfall, sqnr_reach, standing
from qcompiler.measure.quality import Quality, Reference
from qcompiler.qdq.emit import emit
from qcompiler.search.concessions import Concessions, Entry, drop_in_turn, entries, written_since
from qcompiler.search.remedies import REMEDIES, Remedy
from qcompiler.search.triage import cheapest, share_to_remove

_ROUNDS, _FLOOR_ROUNDS = 3, 24
_SCREENED, _FAIR_DB = 3, 20.0
_UNSEEN = 2.0  # so many times more error on some samples than on others comes from values that only those have
_FAST_DB = 9.0  # by which --effort fast is content with less
_HEALED = 0.5  # a remedy works if it leaves less than this of a quantizer's error
_LASTING = {remedy.text for remedy in REMEDIES if remedy.free}


@dataclass(frozen=True)
class Repair(Pass):
    """With no floor, repair only what stands out. With one, go on until it holds on the held-out samples."""

    runs_as = "once"

    good_db: float = 30.0  # a result above it is left alone
    poor_db: float = 24.0  # only under it may a repair cost width or an integer kernel
    dominant: float = 0.15  # the share of the error that makes a culprit

    def run(self, program: Program, context: Context) -> None:
        if not program.plan.slots or context.decoder is not None:  # whose noise is all over the model
            return
        noisiest = sorted(units(program, context.histograms), key=lambda unit: -unit.noise)
        context.log.suspects = [unit.suspect() for unit in noisiest]
        if context.config.has_floor:
            self._reach_floor(program, context)
        elif not (context.config.is_narrow or context.is_blind):  # few bits are noisy all over the model
            with contextlib.suppress(_OutOfTimeError):
                self._mend(program, context)

    def _mend(self, program: Program, context: Context) -> None:
        """The first look is verification's own, which then need not run again. It chooses no repair."""
        final = context.final_reference
        first = final.judge(final.outputs_once(emit(program, context.target), context.mode))
        lenience = _FAST_DB * (context.config.effort == "fast")
        doubt = 0 if context.original.is_small else min(sqnr_reach(first), self.good_db - self.poor_db)
        if first.level_db + lenience + doubt >= self.good_db or context.is_out_of_time():
            return
        check = _probe(context, context.data, least=8)
        quality, clinic = check.compare(context.session(program)), None
        for _ in range(_ROUNDS):
            if (level := quality.level_db + lenience) >= self.good_db:
                return
            if level >= _FAIR_DB and not self._has_obvious_culprit(program, context, check, quality):
                return
            clinic = clinic or _Clinic(Fitter(context, self), self.dominant, context.data)
            found = clinic.examine(program)
            total = sum(each.error for each in found)
            culprits = [each for each in found if each.error > self.dominant * total and _may_touch(each.unit, program)]
            dear = quality.level_db < self.poor_db and sum(each.error for each in culprits) > total / 2
            trial, done = clinic.treated(program, culprits, dear)
            if not done or (after := check.compare(context.session(trial))).error > 0.9 * quality.error:
                return
            _accept(program, context, trial, done)
            quality = after

    def _has_obvious_culprit(self, program: Program, context: Context, check: Reference, quality: Quality) -> bool:
        """A full search takes dozens of runs. For a fair result of a large model, one run says whether it may pay."""
        if context.original.is_small:
            return True
        activations = (unit for unit in units(program, context.histograms) if unit.first.role == "activation")
        noisiest = sorted(activations, key=lambda unit: -unit.noise)[:_SCREENED]
        names = (name for unit in noisiest for name in unit.tensors)
        return _diagnosis(context, check, self.dominant).error_of(program, names) > 2 * self.dominant * quality.error

    def _reach_floor(self, program: Program, context: Context) -> None:
        """The samples that vouch for the result say when to stop. Others choose the repairs, if they show the fault."""
        config, clinic = context.config, None
        finished, quality, judged = self._finished(program, context)
        best, chooser = quality, context.reference.data
        if quality.error > _UNSEEN * judged.error:
            chooser = context.final_reference.data
        for round in range(_FLOOR_ROUNDS):
            missing = quality if shortfall(quality, config) > 0 else judged
            if shortfall(quality, config) <= 0 and shortfall(judged, config, margin=-2) <= 0:
                break
            clinic = clinic or _Clinic(Fitter(context, self), self.dominant / 3, chooser)
            try:
                found = clinic.examine(program)
                total = sum(each.error for each in found)
                curable = [each for each in found if _may_touch(each.unit, program) and clinic.has_hope(each.unit)]
                culprits = cheapest(program, curable, share_to_remove(missing, config, round) * total)
                trial, done = clinic.treated(program, culprits, dear=True)
            except _OutOfTimeError:
                break
            if not culprits:
                break
            if done:
                _accept(program, context, trial, done)
                finished, quality, judged = self._finished(program, context)
                best = min(best, quality, key=lambda each: shortfall(each, config))
        if shortfall(quality, config) > 0:
            raise _unmet(best, context)
        if clinic is not None and (thrifty := self._thrifty(program, context, clinic)) is not None:
            finished, judged = thrifty
        if shortfall(judged, config, margin=-2) > 0:
            context.log.doubts.append(f"On other held-out samples the floor fails, with {standing(judged, config)}.")
        if context.log.repairs and chooser is context.final_reference.data:
            context.log.doubts.append("The samples that vouch for the floor also chose its repairs.")
        vars(program).update(vars(finished))
        program.plan.finished = True

    def _thrifty(self, program: Program, context: Context, clinic: _Clinic) -> tuple[Program, Quality] | None:
        """The finished program without the repairs that the judging samples can do without, if the others agree."""
        config = context.config
        best: tuple[list[str], Program, Quality] | None = None

        def holds_without(tensors: list[str]) -> bool:
            nonlocal best
            if context.is_out_of_time():
                return False
            clinic.concessions.take_back((trial := serialize.copy(program)).plan, tensors)
            clinic.fitter.catch_up(trial, on_record=False)
            finished, quality, judged = self._finished(trial, context)
            holds = shortfall(judged, config, margin=1) <= 0
            if holds and shortfall(quality, config) <= 0:
                best = tensors, finished, judged
            return holds

        dear = [each for each in context.log.repairs[::-1] if each.remedy not in _LASTING]
        if len(context.log.repairs) > 1:
            drop_in_turn([each.tensor for each in dear if each.tensor in clinic.concessions.by_tensor], holds_without)
        if best is None:
            return None
        dropped, finished, judged = best
        for tensor in dropped:
            context.log.changed(tensor, "its repair was taken back, as the floor holds without it")
        context.log.repairs = [each for each in context.log.repairs if each not in dear or each.tensor not in dropped]
        return finished, judged

    def _finished(self, program: Program, context: Context) -> tuple[Program, Quality, Quality]:
        """The program as it would be handed over, and its quality on the vouching and on the judging samples.

        Diagnosis needs it unfinished, as finishing mixes the errors.
        """
        fitter, narrow = Fitter(context, self), any(slot.format.bits < 8 for slot in program.plan.slots.values())
        candidates = [fitter.finished(program, on_record=True), program] if narrow and fitter.finishes else [program]
        measured = [(each, context.reference.compare(context.session(each))) for each in candidates]
        chosen, judged = min(measured, key=lambda pair: shortfall(pair[1], context.config))
        is_one = context.final_reference is context.reference
        return chosen, judged if is_one else context.final_reference.compare(context.session(chosen)), judged


class _Clinic:
    """Examines and treats the versions of one program."""

    def __init__(self, fitter: Fitter, resolution: float, data: Dataset) -> None:
        """For a floor, `data` is held out: what misses one may be the clipping of values that calibration never saw."""
        self.fitter, self.context = fitter, fitter.context
        self.diagnosis = _diagnosis(self.context, _probe(self.context, data, least=2), resolution)
        self.total = 0.0  # the error before any repair
        self.incurable: set[tuple[str, int]] = set()
        self.concessions = Concessions()
        self._written: dict[Finding, dict[Entry, Choice | None]] = {}  # by the remedy that each was last tried with

    def examine(self, program: Program) -> list[Finding]:
        found = self.diagnosis.findings(program)
        total = sum(each.error for each in found)
        self.total = self.total or total
        self.context.log.suspects = [each.unit.suspect(each.error / total if total else None) for each in found]
        return found

    def has_hope(self, unit: Unit) -> bool:
        return _case(unit) not in self.incurable

    def treated(self, program: Program, culprits: list[Finding], dear: bool) -> tuple[Program, list[log.Repair]]:
        """A copy of the program with culprits healed. Something stays quantized: the float model is no answer."""
        trial, done = self._treated(program, culprits, dear)
        if trial.plan.slots:
            return trial, done
        if len(culprits) > 1:
            worst = sorted(culprits, key=lambda each: -each.error)
            return self.treated(program, worst[: len(worst) // 2], dear)
        self.incurable |= {_case(each.unit) for each in culprits}
        return program, []

    def _treated(self, program: Program, culprits: list[Finding], dear: bool) -> tuple[Program, list[log.Repair]]:
        """Each gets the first remedy that heals it."""
        done: list[log.Repair] = []
        for remedy in REMEDIES:
            culprits = [each for each in culprits if each.unit.first.tensor in program.plan.slots]
            allowed = [
                each
                for each in culprits
                if (each.measured or not remedy.rare)
                and (remedy.free or (dear and _may_resize(each.unit, program, self.context)))
            ]
            trial, tried = self._tried(program, remedy, allowed)
            if healed := self._healed(program, trial, tried):
                program = trial if len(healed) == len(tried) else self._tried(program, remedy, healed)[0]
                done += [self._record(program, each, remedy) for each in healed]
                for each in healed:
                    self.concessions.record(each.unit.first.tensor, self._written[each], remedy.free or remedy.stands)
                culprits = [each for each in culprits if each not in healed]
                if remedy.stands:  # that cost kernels, so the next round judges whether the rest are still worth more
                    return program, done
        self.incurable |= {_case(each.unit) for each in culprits}
        return program, done

    def _tried(self, program: Program, remedy: Remedy, culprits: list[Finding]) -> tuple[Program, Tried]:
        trial, tried = serialize.copy(program) if culprits else program, {}
        for each in culprits:
            slots = [trial.plan.slots[name] for name in each.unit.tensors if name in trial.plan.slots]
            before = entries(trial.plan)
            if (now := remedy.apply(trial, self.context, slots)) is not None:
                tried[each], self._written[each] = now, written_since(before, trial.plan)
        if tried:
            self.fitter.catch_up(trial)
        return trial, tried

    def _healed(self, before: Program, after: Program, tried: Tried) -> list[Finding]:
        """Those whose errors are only estimates are judged together, in two runs."""
        batches = [[each] for each in tried if each.measured] + [[each for each in tried if not each.measured]]
        healed = []
        for batch in batches:
            now = self.diagnosis.error_of(after, [name for each in batch for name in tried[each]])
            then = self.diagnosis.error_of(before, [name for each in batch for name in each.unit.tensors])
            healed += batch if now <= _HEALED * then else []
        return healed

    def _record(self, program: Program, finding: Finding, remedy: Remedy) -> log.Repair:
        slot = program.plan.slots.get(finding.unit.first.tensor, finding.unit.first)
        share = min(1.0, finding.error / max(self.total, 1e-300))
        return log.Repair(slot.tensor, share, remedy.text.format(bits=slot.format.bits))


Tried = dict[Finding, list[str]]  # with the tensors that are now quantized in each one's place


class _OutOfTimeError(Exception):
    """Ends a diagnosis between two runs. The repairs accepted so far stand."""


def _unmet(best: Quality, context: Context) -> RequirementError:
    where, advice = f"on target '{context.target.name}'", "give more data"
    if context.log.cut_short:
        where, advice = "within the time limit", "raise --time-limit"
    return RequirementError(
        f"the quality floor cannot be met {where}. The best reached, on {best.samples} held-out samples, is "
        f"{standing(best, context.config)}. {blame(context.log)}Lower the floor, or {advice}."
    )


def _case(unit: Unit) -> tuple[str, int]:
    return unit.first.tensor, unit.first.format.bits


def _probe(context: Context, data: Dataset, least: int) -> Reference:
    """Few samples, as each is run dozens of times; more where a sample gives few numbers, or the model is small."""
    reference = context.final_reference
    per_sample = sum(output.size for batch in reference.wanted for output in batch) / reference.samples
    count = max(least, 32 if per_sample < 100 else 8 if per_sample < 1000 else 4 if per_sample < 5000 else 1)
    count = 64 if context.original.is_small else count // (2 if context.config.effort == "fast" else 1)
    return context.original.reference(data.sample(count))


def _diagnosis(context: Context, probe: Reference, resolution: float) -> Diagnosis:
    def advance(done: int) -> None:
        if context.is_out_of_time():
            raise _OutOfTimeError
        context.progress(f"{context.log.stage}: measuring quantizers", done, 0)

    return Diagnosis(probe, context.histograms, resolution, advance)


def _may_touch(unit: Unit, program: Program) -> bool:
    return not any(slot.bounds or slot.tensor in program.plan.adopted for slot in unit.slots)


def _may_resize(unit: Unit, program: Program, context: Context) -> bool:
    """A width that a rule gave stands. So does one given for the whole model, unless there is a floor to reach."""
    if context.config.spends:  # the search has spent it
        return False
    general = Choice() if context.config.has_floor else context.config.choice()
    choice = general.then(ruled(program, (s for s in unit.slots if s.tensor in program.plan.slots)))
    return not isinstance(choice.weight_bits if unit.first.role == "weight" else choice.activation_bits, int)


def _accept(program: Program, context: Context, trial: Program, done: list[log.Repair]) -> None:
    """A tensor that is widened again, or then left in float, keeps one line in the summary."""
    vars(program).update(vars(trial))
    for repair in done:
        context.log.changed(repair.tensor, f"caused {repair.share:.0%} of the error; {repair.remedy}")
        earlier = [each for each in context.log.repairs if each.tensor == repair.tensor and each.remedy not in _LASTING]
        context.log.repairs = [each for each in context.log.repairs if each not in earlier]
        context.log.repairs.append(replace(repair, share=max(each.share for each in (repair, *earlier))))
    context.log.repairs.sort(key=lambda repair: -repair.share)
    repaired = {repair.tensor for repair in done}
    context.log.suspects = [each for each in context.log.suspects if each.tensor not in repaired]

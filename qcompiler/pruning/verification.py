"""The checks that a pruned model goes through, and the report of what they found."""

from __future__ import annotations

from collections.abc import Mapping

from qcompiler.errors import VerificationError
from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.job.verification import verify
from qcompiler.pruning.costs import counted
from qcompiler.pruning.options import Keep, Key
from qcompiler.pruning.pruner import Pruner
from qcompiler.report.pruning import Footprint, KeepLimit, PruningReport
from qcompiler.runtime.sizes import sizes

_SLOWER, _FAST_GROUP = "The result is slower than the original on this CPU.", 16


def report_on(model: Model, pruner: Pruner, keep: Keep, kept: Array) -> PruningReport:
    job, options, whole = pruner.job, pruner.options, pruner.whole
    log, source, limits = job.log, job.source, keep.limits(whole)
    with job.stage("verify"):
        verified, program = verify(model, job), serialize.read(model)
        used = counted(program, sizes(program, job.example))
        for key, limit in limits.items():
            if used[key] > limit:
                raise VerificationError(f"the result has {used[key]:,} in {key}, over the {limit:,} that were planned.")
    layers = tuple(pruner.layers(kept))
    if kept.all():
        log.note("The model is within the budget as it is, so nothing was removed.")
    elif model.nbytes >= source.nbytes:
        log.warn("The file is no smaller than the original. It holds float32, and nodes take room too. Keep less.")
    elif verified.is_slower:
        ragged = any(each.kept % _FAST_GROUP for each in layers if each.reason is None)
        if ragged and options.channel_group != _FAST_GROUP and pruner.allows(keep, _FAST_GROUP):
            log.warn(f"{_SLOWER} Try --channel-group {_FAST_GROUP}.", "slower_pruned")
        else:
            log.warn(f"{_SLOWER} {'Keep less' if 'macs' in limits else 'Try a limit on macs'}.")

    def footprint(of: Model, counts: Mapping[Key, int], latency_ms: float | None) -> Footprint:
        return Footprint(
            size_bytes=of.nbytes, weight_bytes=counts["weights"], macs=counts["macs"], latency_ms=latency_ms
        )

    return PruningReport(
        **verified.fields("pruning"),
        method="function" if callable(options.score) else options.score,
        repaired="repair" in log.seconds,
        fitted_samples=len(job.data) if options.repair or options.score == "hessian" else 0,
        before=footprint(source, whole, verified.float_latency_ms),
        after=footprint(model, used, verified.latency_ms),
        budgets=tuple(KeepLimit(key=key, asked=keep.asked[key], limit=n, used=used[key]) for key, n in limits.items()),
        layers=layers,
    )

"""Range search in which each value's error counts as much as it moves the outputs (HMSE in Gordon et al., 2023)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from qcompiler import extras
from qcompiler.errors import ModelError
from qcompiler.fitting.ranges import HESSIAN_SAMPLES, searches_by_hessian
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program, is_constant
from qcompiler.job.context import Context, Pass

if TYPE_CHECKING:
    from qcompiler.interpreter.hessian import Hessians

_BATCH = 4


@dataclass(frozen=True)
class WeighByHessian(Pass):
    """Estimate the Hessians that `fit_ranges` needs, where the search method is "hessian"."""

    runs_as = "fit"

    def run(self, program: Program, context: Context) -> None:
        groups = program.plan.ties("activation", "constant", "weight").values()
        wanted = [tied for tied in groups if searches_by_hessian(tied[0])]
        if not wanted:
            return
        extras.require("torch", "estimating Hessians")
        from qcompiler.interpreter.hessian import Request

        requests = {
            slot.tensor: Request(slot.tensor, "element" if _is_alone(tied) else "value")
            for tied in wanted
            for slot in tied
        }
        try:
            context.cache["importance"] = hessians_of(program, context).estimate(requests)
        except ModelError:
            if context.config.searches_by_hessian:
                raise
            context.log.declined(self.name, "there are no gradients, so all errors count alike in the range search")


def _is_alone(tied: Sequence[Slot]) -> bool:
    """Such a constant is searched over its own values, and all else over a histogram."""
    return tied[0].role == "weight" or (len(tied) == 1 and tied[0].role == "constant")


def hessians_of(program: Program, context: Context) -> Hessians:
    """The compile's one Hessian service, on some of its calibration data. It is made anew if the graph has changed."""
    extras.require("torch", "estimating Hessians")
    from qcompiler.interpreter.hessian import Hessians

    arrays = [tensor.values for tensor in program.tensors().values() if is_constant(tensor)]
    wiring = [(node.op, *(t.name for t in (*node.inputs, *node.outputs))) for node in program.nodes()]
    graph = wiring, list(map(id, arrays))  # the cache holds the arrays, so that their ids stay theirs
    if context.cache.get("hessians", [None])[0] != graph:
        data, batch_size = context.data.sample(HESSIAN_SAMPLES), min(context.batch_size, _BATCH)
        service = Hessians(program, data, context.config.seed, context.config.device, batch_size)
        context.cache["hessians"] = graph, arrays, service
    found: Hessians = context.cache["hessians"][2]
    return found

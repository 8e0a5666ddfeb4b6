"""What a result keeps in float, and so why it is not smaller."""

from __future__ import annotations

from collections import defaultdict

from qcompiler.ir.kernels import all_weights
from qcompiler.ir.plan import Choice
from qcompiler.ir.program import Node, Program, Tensor, is_constant, kind
from qcompiler.ir.sharing import SMALL
from qcompiler.job.job import Job
from qcompiler.log import listing
from qcompiler.report.tables import size
from qcompiler.resources.weights import weight_bytes

_MUCH = 0.25  # of the file
_MOST_GROUPS = 3
_ASKED = "as options or repairs ask"


def remark_on_size(program: Program, job: Job, nbytes: int) -> None:
    """`nbytes` is the size of the file."""
    by_reason = _float_weights(program, job)
    left = sum(tensor.values.nbytes for tensors in by_reason.values() for tensor in tensors)
    if is_much := left >= _MUCH * nbytes:
        groups = (f"{listing([t.name for t in tensors])} ({reason})" for reason, tensors in by_reason.items())
        shown = "; ".join(list(groups)[:_MOST_GROUPS]) + "; and more" * (len(by_reason) > _MOST_GROUPS)
        say = job.log.note if set(by_reason) == {_ASKED} else job.log.warn
        say(f"{size(left)} of weights, {min(left / nbytes, 1):.0%} of the file, stay in float: {shown}.")
    if nbytes >= job.source.nbytes and not is_much and any(not slot.fixed for slot in program.plan.of("weight")):
        is_overhead = nbytes > 2 * sum(weight_bytes(program).values())
        reason = ": its scales and nodes outweigh its weights" * is_overhead
        job.log.warn(f"The result is no smaller than the float model{reason}.", "no_gain")


def _float_weights(program: Program, job: Job) -> dict[str, list[Tensor]]:
    """The large float constants that the file holds as they are, by the reason. The largest come first."""
    found: dict[str, tuple[Tensor, str]] = {}
    for node in program.nodes():
        for tensor in filter(is_constant, node.inputs):
            slot = program.plan.slots.get(tensor.name)
            is_left = slot is None or not slot.seen_by(node.name)
            if is_left and "float" in tensor.values.dtype.name and tensor.values.size > SMALL:
                found.setdefault(tensor.name, (tensor, _reason(program, job, node, tensor)))
    by_reason = defaultdict(list)
    for tensor, reason in sorted(found.values(), key=lambda pair: -pair[0].values.nbytes):
        by_reason[reason].append(tensor)
    return by_reason


def _reason(program: Program, job: Job, node: Node, tensor: Tensor) -> str:
    choice = job.config.choice().then(program.plan.choices.get(node.name, Choice()))
    asked = choice.then(program.plan.repairs.get(tensor.name, Choice())).weight_bits == "float"
    return _ASKED if asked and any(each is tensor for _, each in all_weights(node)) else f"read by {kind(node)}"

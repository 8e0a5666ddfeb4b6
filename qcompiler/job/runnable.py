"""What to do with a model that ONNX Runtime will not load as it came. Results are held against what it does load."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from qcompiler.data import open_data
from qcompiler.errors import DataError, ModelError
from qcompiler.frontends import input_specs
from qcompiler.ir import serialize
from qcompiler.ir.cutting import Cut, cut
from qcompiler.ir.layers import LINEAR
from qcompiler.ir.program import Program, kind
from qcompiler.job.float32 import use_float32
from qcompiler.job.job import Job
from qcompiler.job.split import Split
from qcompiler.log import listing
from qcompiler.measure.original import Original
from qcompiler.runtime.session import LoadError, Session

_NO_KERNEL = re.compile(
    r"(?P<a>[^\s:]+)\(-?\d+\) is not a registered function/op"
    r"|No Op registered for (?P<b>\S+) with"
    r"|Could not find an implementation for \S+ node with name '(?P<node>.*)'"
    r"|Failed to find kernel for (?:\S+\.)?(?P<c>\w+)\(",
    re.DOTALL,
)
_FREE_SIZES = (32, 224, 1)


def make_runnable(program: Program, job: Job, may_cut: bool) -> tuple[Program, Job]:
    """The program to compile, and a job that has it for its source.

    Writing a program mends its names, order and IR version, and most kernels take only float32. If nodes still have
    no kernel and `may_cut`, the program is the part before them, and the job keeps the rest.
    """
    serialize.infer_types(program)
    use_float32(program, job.log)
    blocked: set[str] = set()
    source, halves = serialize.write(program), None
    while True:
        try:
            Session(source, "unoptimized")
            break
        except LoadError as error:
            found = _without_kernel(program, str(error.__cause__)) - blocked
            if not (may_cut and found):
                raise
            blocked |= found
            halves = cut(program, blocked)
            source = halves.front
    job = replace(job, original=Original(source))
    if halves is None:
        job.log.note("ONNX Runtime cannot load the model as it came, so results are held against a mended copy.")
        return program, job
    _announce(program, halves, blocked, job)
    return serialize.read(source), replace(job, remainder=halves.back)


def _without_kernel(program: Program, message: str) -> set[str]:
    """The nodes that the runtime's message is about."""
    if (match := _NO_KERNEL.search(message)) is None:
        return set()
    op = match["a"] or match["b"] or match["c"]
    named = [node for node in program.nodes() if node.op == op or node.name == match["node"]]
    return {node.name for node in [node for node in named if node.domain] or named}


def _announce(program: Program, halves: Cut, blocked: set[str], job: Job) -> None:
    kinds = listing(sorted({kind(node) for node in program.nodes() if node.name in blocked}))
    if job.config.has_floor or job.config.metric is not None:
        raise ModelError(
            f"ONNX Runtime has no kernel for {kinds}, so the quality of the model's outputs cannot be measured. "
            "Drop the floor or the metric, or export the model without those ops."
        )
    layers = [node.name for node in serialize.read(halves.back).nodes(*LINEAR)]
    among = f", with the layers {listing(layers)}," if layers else ""
    job.log.warn(
        f"ONNX Runtime has no kernel for {kinds}. Those nodes and all after them{among} pass through in float, "
        "neither calibrated nor verified. Every figure here is for the part before them, which ends at "
        f"{listing([output.name for output in halves.front.proto.graph.output])}. Test the result on your own runtime."
    )


def with_invented_data(job: Job) -> Job:
    """Noise, or ones for integers, at the first size of free dimensions that the model runs on."""
    specs, random = input_specs(job.source), np.random.default_rng(0)
    for size in _FREE_SIZES:
        feeds = {}
        for spec in specs:
            shape = [dim if isinstance(dim, int) else size if axis else 1 for axis, dim in enumerate(spec.shape or ())]
            feeds[spec.name] = (random.random(shape) if spec.dtype.kind == "f" else np.ones(shape)).astype(spec.dtype)
        try:
            job = replace(job, split=Split(open_data([feeds]).bind(specs), made_up=True))
            job.batch_size  # noqa: B018 - runs the model
        except (ModelError, DataError):
            continue
        return job
    raise DataError("the model does not run on made-up input, so the result cannot be checked. Give it --data.")

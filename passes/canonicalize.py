"""Bringing the many ways to write a network to the one that later passes know."""

from __future__ import annotations

from dataclasses import dataclass

from qcompiler.ir import composites
from qcompiler.ir.program import Program, kind
from qcompiler.ir.serialize import infer_types
from qcompiler.job.context import Context, Pass
from qcompiler.job.float32 import use_float32
from qcompiler.log import listing
from qcompiler.passes.fold_constants import FoldConstants
from qcompiler.passes.fold_pads import FoldPads
from qcompiler.passes.lower_einsums import LowerEinsums
from qcompiler.passes.merge_weights import MergeWeights
from qcompiler.passes.normalize_linear import NormalizeLinear
from qcompiler.passes.remove_no_ops import RemoveNoOps
from qcompiler.passes.simplify_control_flow import SimplifyControlFlow
from qcompiler.passes.sink_transposes import SinkTransposes
from qcompiler.passes.unfuse_ops import UnfuseOps
from qcompiler.qdq.lift import DEQUANTIZE, QUANTIZE

_STEPS = (
    FoldConstants(),
    UnfuseOps(),
    LowerEinsums(),
    SimplifyControlFlow(),
    RemoveNoOps(),
    SinkTransposes(),
    NormalizeLinear(),
    FoldPads(),
    MergeWeights(),
)
_MOST_ROUNDS = 12


@dataclass(frozen=True)
class Canonicalize(Pass):
    """Repeat the clean-up passes until none finds work, then recognise Swish, HardSwish, GELU and LayerNorm."""

    runs_as = "once"
    needed_as = "foundation"

    def run(self, program: Program, context: Context) -> None:
        infer_types(program)
        use_float32(program, context.log)
        for _ in range(_MOST_ROUNDS):
            before = len(context.log.events)
            for step in _STEPS:
                step.run(program, context)
                program.tidy()
            if not any(event.kind == "changed" for event in context.log.events[before:]):
                break
            infer_types(program)
        # A target that can run Swish's two halves in integers, but not the whole, is better off with the halves.
        named = {op for members in context.target.sets.values() for op in members.ops}
        wanted = [op for op in composites.SINCE if op != "Swish" or op in named or "Sigmoid" not in named]
        for node in composites.recognise(program, wanted):
            context.log.changed(node.name, f"recognised as {node.op}")
        if foreign := sorted({kind(node) for node in program.nodes() if node.domain} - {*QUANTIZE, *DEQUANTIZE}):
            context.log.note(f"Ops from outside the ONNX standard pass through in float: {listing(foreign)}.")

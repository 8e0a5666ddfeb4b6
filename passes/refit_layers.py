"""For coarse grids and gated networks: fitting each layer in turn to the float model, to absorb earlier errors."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.fitting.decoders import refit_decoder
from qcompiler.fitting.layers import as_matrices, quantize_bias, refitted_layers
from qcompiler.fitting.refitting import refit
from qcompiler.fitting.rows import Rows, Sampler, Sampling
from qcompiler.ir.layers import Layer, slot_seen
from qcompiler.ir.plan import SQUARED, Slot
from qcompiler.ir.program import Program
from qcompiler.ir.sequel import sequel_of
from qcompiler.job.context import Context, Pass
from qcompiler.measure.floors import shortfall
from qcompiler.runtime.statistics import column_blocks

_FEWEST_ROWS = 2048
_THOROUGH = (65536, 4)  # the same with `effort = "max"`, and the float runs that it may take to gather them
_LAYER_BYTES = 200 << 20
_MOST_ABSORBED = 0.5  # of a shortcut's error: the grids of a faint branch have no room for a loud one's


@dataclass(frozen=True)
class RefitLayers(Pass):
    """Fit integers, scales and biases layer by layer, each on the input that the quantized layers before it give."""

    runs_as = "finish"

    samples: int = 256
    rows_per_column: int = 6
    block: int = 1152

    def run(self, program: Program, context: Context) -> None:
        found = refitted_layers(program, context)
        if not found or context.is_out_of_time():
            return
        if context.streams:
            refit_decoder(program, context, [pair for pair in found if not pair[0].kernel])
            return
        before, kept = program.plan.copy(), context.cache.setdefault(self, {})
        if (done := kept.get(key := _state(program))) is not None:  # a search has finished these very widths
            program.plan.slots, program.plan.corrections = done.copy().slots, dict(done.corrections)
        elif self._refit_all(program, context, found) and context.config.spends:
            kept[key] = program.plan.copy()
        if context.config.has_floor:
            quality = context.reference.compare(context.session(program))
            if shortfall(quality, context.config) > 0:
                context.log.declined(self.name, "the refitted model misses the quality floor")
                program.plan = before

    def _refit_all(self, program: Program, context: Context, found: list[tuple[Layer, Slot]]) -> bool:
        """Returns whether none was left out."""
        fewest, runs = _THOROUGH if context.config.effort == "max" else (_FEWEST_ROWS, 1)
        sampling = Sampling(self.samples, fewest, self.rows_per_column, 2 * self.block, _LAYER_BYTES, runs)
        sampler = Sampler(program, program, context, context.mode, sampling)
        sampled, is_whole = sampler.rows([layer for layer, _ in found], program.plan.slots), True
        for done, (layer, slot) in enumerate(found):
            context.progress(context.log.stage, done, len(found))
            if context.is_out_of_time():
                return False
            if (rows := next(sampled)) is None:
                context.log.declined(layer.name, "its float and quantized inputs cannot be paired")
                is_whole = False
                continue
            self._refit(program, layer, slot, rows)
            quantize_bias(program, layer, context)
        return is_whole

    def _refit(self, program: Program, layer: Layer, slot: Slot, rows: Rows) -> None:
        x, quantizer, source = rows.x, slot.quantizer, slot_seen(program, layer.node, layer.input)
        if quantizer is None:
            raise ValueError(f"'{slot.tensor}' has no quantizer yet")
        if source is not None and source.quantizer is not None and source.quantizer.axis is None:
            for start in range(0, len(x), 64):
                x[start : start + 64] = source.quantizer.fake(x[start : start + 64])
        y, opening = rows.targets(sequel := sequel_of(layer), _MOST_ABSORBED)
        x, y = (np.ascontiguousarray(layer.by_group(each)) for each in (x, y))
        opening = None if opening is None or (sequel.gain <= 0).any() else layer.by_group(opening)
        per_row = quantizer.axis is not None and not quantizer.block_size and quantizer.scale.size == layer.channels
        free = per_row and not (slot.format.power_of_two or slot.format.min_range or slot.search.method not in SQUARED)
        blocks = column_blocks(layer, self.block)
        grid = *as_matrices(layer, quantizer), quantizer
        fit = refit(x, y, opening, layer.matrix, *grid, blocks, layer.bias is not None, free)
        slot.integers = layer.from_matrix(fit.integers)
        if free:
            slot.quantizer = replace(quantizer, scale=quantizer.scale * fit.rescale.ravel())
        if (bias := layer.bias) is not None:
            corrections = program.plan.corrections
            for key in [key for key in corrections if key[0] == bias.name]:
                del corrections[key]
            program.plan.correct(bias.name, slot.tensor, fit.bias.ravel() - bias.values)


def _state(program: Program) -> Hashable:
    """All that a refit starts from."""
    slots = program.plan.slots.values()
    arrays = (each for s in slots if s.quantizer for each in (s.quantizer.scale, s.quantizer.zero_point, s.integers))
    sums = (zlib.crc32(np.ascontiguousarray(each).data) for each in arrays if each is not None)
    return *((slot.tensor, slot.format, slot.readers, slot.dynamic) for slot in slots), *sums

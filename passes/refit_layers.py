"""Under 7 bits: fitting each layer in turn to the float model's output, so that it absorbs the errors before it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from qcompiler.fitting.layers import as_matrices, quantize_bias, refitted_layers
from qcompiler.ir.layers import Layer, slot_seen
from qcompiler.ir.model import Array
from qcompiler.ir.patches import Window
from qcompiler.ir.plan import SQUARED, Slot
from qcompiler.ir.program import Program
from qcompiler.ir.sequel import sequel_of
from qcompiler.job.context import Context, Pass
from qcompiler.measure.floors import shortfall
from qcompiler.quantizers.refitting import refit
from qcompiler.resources.memory import Size
from qcompiler.runtime import padding
from qcompiler.runtime.session import Session
from qcompiler.runtime.sizes import sizes
from qcompiler.runtime.statistics import column_blocks
from qcompiler.runtime.stepping import Stepper
from qcompiler.runtime.taps import tapped

_INPUT_BYTES = 300 << 20
_OUTPUT_BYTES = 450 << 20  # of float outputs, for all layers together
_PATCH_BYTES = 200 << 20  # of one layer's patches
_MOST_ABSORBED = 0.5  # of a shortcut's error, over the size of the branch's output


@dataclass(frozen=True)
class RefitLayers(Pass):
    """Fit integers, scales and biases layer by layer, each on the input that the quantized layers before it give."""

    runs_as = "finish"

    samples: int = 256
    rows_per_column: int = 6
    block: int = 1152

    def run(self, program: Program, context: Context) -> None:
        found = refitted_layers(program, context)
        if not found:
            return
        sample_bytes = sum(array.nbytes for array in next(context.data.batches(1)).feeds.values())
        data = context.data.sample(min(self.samples, max(8, _INPUT_BYTES // max(sample_bytes, 1))))
        batches = list(data.batches(min(context.batch_size, 4)))
        feeds, counts = [batch.feeds for batch in batches], [batch.size for batch in batches]
        del batches
        stepper, shapes = Stepper(program, feeds, context.mode), sizes(program, feeds[0])
        aims = [_Aim.of(layer, stepper, shapes) for layer, _ in found]
        sampler = _Sampler(counts, self._counts(aims, len(data)))
        wanted = _float_outputs(program, aims, feeds, sampler)
        before = program.plan.copy()
        for done, (aim, (layer, slot)) in enumerate(zip(aims, found, strict=True)):
            context.progress(context.log.stage, done, len(found))
            x, *shortcut = sampler.inputs(layer, stepper.values_at(layer.node, [layer.input.name, *aim.shortcut]))
            y, *shortcuts = [np.concatenate(rows) for rows in wanted.pop(layer.name)] + shortcut
            if len(x) < 2 or not _are_paired(x, y):
                context.log.declined(layer.name, "its float and quantized inputs cannot be paired")
                continue
            self._refit(program, layer, slot, x, *(aim.targets(y, *shortcuts) if _are_paired(y, *shortcuts) else (y,)))
            quantize_bias(program, layer, context)
        if context.config.has_floor:
            quality = context.reference.compare(context.session(program))
            if shortfall(quality, context.config) > 0:
                context.log.declined(self.name, "the refitted model misses the quality floor")
                program.plan = before

    def _counts(self, aims: list[_Aim], samples: int) -> dict[str, int]:
        """How many positions of each sample each layer is fitted on."""
        layers = [aim.layer for aim in aims]
        widths = {layer.name: layer.in_channels * math.prod(layer.kernel) for layer in layers}
        rows = {
            layer.name: min(
                max(2048, self.rows_per_column * min(widths[layer.name] // layer.groups, 2 * self.block)),
                _PATCH_BYTES // (4 * widths[layer.name]),
            )
            for layer in layers
        }
        held = sum(4 * rows[aim.layer.name] * aim.layer.channels * len(aim.tensors) for aim in aims)
        share = min(1.0, _OUTPUT_BYTES / held)
        return {name: max(1, round(count * share / samples)) for name, count in rows.items()}

    def _refit(
        self, program: Program, layer: Layer, slot: Slot, x: Array, y: Array, opening: Array | None = None
    ) -> None:
        quantizer, source = slot.quantizer, slot_seen(program, layer.node, layer.input)
        if quantizer is None:
            raise ValueError(f"'{slot.tensor}' has no quantizer yet")
        if source is not None and source.quantizer is not None and source.quantizer.axis is None:
            for start in range(0, len(x), 64):
                x[start : start + 64] = source.quantizer.fake(x[start : start + 64])
        rows = (_grouped(x, layer), _grouped(y, layer), None if opening is None else _grouped(opening, layer))
        per_row = quantizer.axis is not None and not quantizer.block_size and quantizer.scale.size == layer.channels
        free = per_row and not (slot.format.power_of_two or slot.format.min_range or slot.search.method not in SQUARED)
        blocks = column_blocks(layer, self.block)
        fit = refit(
            *rows, layer.matrix, *as_matrices(layer, quantizer), quantizer, blocks, layer.bias is not None, free
        )
        slot.integers = layer.from_matrix(fit.integers)
        if free:
            slot.quantizer = replace(quantizer, scale=quantizer.scale * fit.rescale.ravel())
        if (bias := layer.bias) is not None:
            corrections = program.plan.corrections
            for key in [key for key in corrections if key[0] == bias.name]:
                del corrections[key]
            program.plan.correct(bias.name, slot.tensor, fit.bias.ravel() - bias.values)


def _are_paired(*rows: Array) -> bool:
    """Whether they are as many, and small enough to square: a mask is not."""
    return len(set(map(len, rows))) == 1 and all(np.isfinite(np.einsum("rc,rc->", each, each)) for each in rows)


def _grouped(rows: Array, layer: Layer) -> Array:
    return np.ascontiguousarray(layer.by_group(rows))


@dataclass(frozen=True)
class _Aim:
    """What a layer is fitted to. One that ends a residual branch takes on the shortcut's error too."""

    layer: Layer
    shortcut: tuple[str, ...] = ()  # its name, if it is there by the time of the layer and has the same positions
    rectified: bool = False

    @classmethod
    def of(cls, layer: Layer, stepper: Stepper, shapes: Mapping[str, Size]) -> _Aim:
        if (sequel := sequel_of(layer)).norm is not None:
            return cls(layer)
        if (shortcut := sequel.shortcut) is None:
            return cls(layer, (), sequel.rectified)
        usable = stepper.comes_before(shortcut, layer.node) and shapes[shortcut.name] == shapes[layer.output.name]
        return cls(layer, (shortcut.name,), sequel.rectified) if usable else cls(layer)

    @property
    def tensors(self) -> tuple[str, ...]:
        return self.layer.output.name, *self.shortcut

    def targets(self, y: Array, *shortcuts: Array) -> tuple[Array, Array | None]:
        """The output to give, and the one that opens a Relu. `shortcuts` are the float one and the quantized one."""
        if not shortcuts:
            return y, np.zeros_like(y) if self.rectified else None
        error = shortcuts[0] - shortcuts[1]
        # The grids of a faint branch have no room for a loud shortcut's error.
        error *= np.minimum(1, _MOST_ABSORBED * y.std(0) / np.maximum(error.std(0) + abs(error.mean(0)), 1e-30))
        return y + error, error - shortcuts[0] if self.rectified else None


@dataclass
class _Sampler:
    """Takes the same positions from a layer's input and from its output."""

    sizes: list[int]  # of the batches
    counts: dict[str, int]

    def __post_init__(self) -> None:
        self.firsts = np.cumsum([0, *self.sizes]).tolist()
        self.real: list[Array | None] = [None] * len(self.sizes)

    def _taken(self, window: Window, layer: Layer, index: int, values: Array) -> list[Array]:
        parts = padding.without_padding(values, None if layer.kernel else self.real[index])
        count, first = self.counts[layer.name], self.firsts[index]
        empty = np.zeros((0, values.shape[layer.axis] * math.prod(window.kernel)), np.float32)
        return [window.patches(part, count, first + offset) if part.size else empty for offset, part in parts]

    def outputs(self, layer: Layer, index: int, values: Array) -> list[Array]:
        return self._taken(Window.point(layer), layer, index, values)

    def inputs(self, layer: Layer, batches: Iterable[list[Array]]) -> list[Array]:
        """The layer's patches, from the first array of each batch. Any others are taken like its output."""
        window = Window.of(layer)
        taken = [
            [self._taken(window, layer, index, x), *(self.outputs(layer, index, each) for each in others)]
            for index, (x, *others) in enumerate(batches)
        ]
        return [np.concatenate([rows for parts in column for rows in parts]) for column in zip(*taken, strict=True)]


def _float_outputs(
    program: Program, aims: list[_Aim], feeds: list[dict[str, Array]], sampler: _Sampler
) -> dict[str, list[list[Array]]]:
    """By layer, the rows of each of its aim's tensors."""
    attention = padding.attention_tensor(program)
    names = [*(name for aim in aims for name in aim.tensors), *filter(None, [attention])]
    session = Session(tapped(program, [name for name in dict.fromkeys(names) if name not in feeds[0]])[0])
    rows = {aim.layer.name: [list[Array]() for _ in aim.tensors] for aim in aims}
    for index, batch in enumerate(feeds):
        results = batch | dict(zip(session.outputs, session.run(batch), strict=True))
        if attention is not None:
            sampler.real[index] = padding.real_positions(results[attention], sampler.sizes[index])
        for aim in aims:
            for own, name in zip(rows[aim.layer.name], aim.tensors, strict=True):
                own += sampler.outputs(aim.layer, index, results[name])
    return rows

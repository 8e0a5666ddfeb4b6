"""Refitting a decoder: each layer is solved for the float model's output, then rounded with error feedback (Qronos).

Both steps are regularized by the share of columns to rows: on little or repetitive text, they tend to plain rounding.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from qcompiler.fitting.in_step import InStep, Products, groups
from qcompiler.fitting.layers import as_matrices
from qcompiler.fitting.ridge import Ridge
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.plan import Choice, Slot
from qcompiler.ir.program import Program
from qcompiler.ir.sharing import are_tied
from qcompiler.job.context import Context
from qcompiler.measure.errors import decibels
from qcompiler.quantizers.rounding import regularized, round_with_feedback
from qcompiler.threads import cores, in_threads, one_blas_thread

_TOKENS, _NARROW_TOKENS = 4096, 12288
_RIDGE, _CHANCE = 0.03, 2.0
_DAMPING = 0.008  # of the mean variance, beyond what `regularized` adds: other text has other directions
_ROUNDED = 1 << 21  # weights at a time
_LEAST_DB = 28.0  # that a dynamic input leaves a layer, or the residual stream


def refit_decoder(program: Program, context: Context, found: list[tuple[Layer, Slot]]) -> None:
    """A table that is tied to the output layer stays in float meanwhile, as it is rounded last."""
    slots, layers = program.plan.slots, [layer for layer, _ in found]
    tables = {slot.tensor: table for _, slot in found if (table := _tied_table(program, slot)) is not None}
    sampler = InStep(program, context, layers, _NARROW_TOKENS if context.config.is_narrow else _TOKENS)
    for table in tables.values():
        del slots[table.tensor]
    for done, group in enumerate(every := list(groups(layers))):
        context.progress(context.log.stage, done, len(every))
        if context.is_out_of_time():
            break
        products = sampler.products(group)
        if not (np.isfinite(products.gram).all() and np.isfinite(products.lost).all()):
            context.log.declined(group[0].name, "its input is not finite")
            continue
        _spare_noisy_input(program, context, group, products)
        doubt = len(products.gram) / sampler.evidence
        with one_blas_thread():
            wanted = _solved(group, products, tables, doubt)
        for layer, integers in zip(group, _rounded(group, wanted, _metric(products, doubt)), strict=True):
            slots[layer.weight.name].integers = layer.from_matrix(integers)
            if (table := tables.get(layer.weight.name)) is not None:
                table.integers = integers[0]
    program.plan.slots = {table.tensor: table for table in tables.values()} | slots


def _tied_table(program: Program, head: Slot) -> Slot | None:
    for table in filter(None, (program.plan.slots.get(node.inputs[0].name) for node in program.nodes("Gather"))):
        if table.integers is not None and head.integers is not None and are_tied(table.integers, head.integers):
            return table
    return None


def _metric(products: Products, doubt: float) -> Array:
    metric = regularized(products.gram[None], products.rows)
    np.einsum("gii->gi", metric)[...] += np.float32(_DAMPING + doubt**2)
    return metric


def _solved(group: list[Layer], products: Products, tied: Collection[str], doubt: float) -> list[Array]:
    """The float weights that take back most of what earlier layers lost. Tied ones must serve their table too."""
    ridge = Ridge(products.gram[None], _RIDGE + _CHANCE * doubt + doubt**2)

    def solved(matrix: Array) -> Array:
        cross = products.lost @ matrix[0].T + (0 if products.drift is None else products.drift)
        return np.asarray(matrix + ridge.solve(cross[None]).swapaxes(1, 2))

    return [layer.matrix if layer.weight.name in tied else solved(layer.matrix) for layer in group]


def _rounded(group: list[Layer], wanted: list[Array], metric: Array) -> list[Array]:
    quantizers = [layer.program.plan.slots[layer.weight.name].quantizer for layer in group]
    found = [np.empty(each.shape, np.int16) for each in wanted]
    grids = [(*as_matrices(layer, own), own) for layer, own in zip(group, quantizers, strict=True) if own is not None]

    def round_part(part: tuple[int, slice]) -> None:
        (at, rows), (scale, zero_point, quantizer) = part, grids[part[0]]
        found[at][:, rows] = round_with_feedback(
            wanted[at][:, rows], scale[:, rows], zero_point[:, rows], quantizer, metric
        )

    total = sum(each.size for each in wanted)
    step = -(-min(_ROUNDED, -(-total // cores())) // len(metric[0]))
    parts = [(at, slice(row, row + step)) for at, layer in enumerate(group) for row in range(0, layer.channels, step)]
    list(in_threads(round_part, parts, total))
    return [each.astype(quantizer.dtype) for each, (*_, quantizer) in zip(found, grids, strict=True)]


def _spare_noisy_input(program: Program, context: Context, group: list[Layer], products: Products) -> None:
    """Where one scale for the whole input would be too coarse, it stays in float."""
    name, plan = group[0].input.name, program.plan
    if name not in plan.slots or any(layer.name in plan.selected for layer in group):
        return
    matrices = [layer.matrix[0, :: -(-layer.channels // 512)] for layer in group]
    noise = products.noise * np.array([np.square(each).mean() for each in matrices]) * len(products.gram)
    signal = [np.mean(np.sum(each @ products.gram * each, 1)) for each in matrices]
    level = decibels(float(np.max(noise / (signal if products.drift is None else products.rows))))
    if level < _LEAST_DB:
        del plan.slots[name]
        for layer in group:
            plan.choices[layer.name] = Choice(activation_bits="float")
        context.log.changed(name, f"stays in float, as one scale would leave its layers only {level:.0f} dB")

"""Refitting each layer in turn, from the input that the pruned network gives it to the original's output."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from qcompiler.fitting.ridge import Ridge
from qcompiler.fitting.rows import Rows, Sampler, Sampling
from qcompiler.ir.layers import Layer
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program, within
from qcompiler.ir.sequel import add_offset, sequel_of, takes_offset
from qcompiler.job.job import Job
from qcompiler.pruning.structure import Structure
from qcompiler.pruning.tracing import PROTECTED
from qcompiler.runtime.statistics import column_blocks

WIDEST = 4608  # columns that are refitted together
_FEWEST_ROWS, _ROWS_PER_COLUMN = 32768, 12
_LAYER_BYTES, _FLOAT_RUNS = 300 << 20, 16
_FEWEST_TO_TUNE = 5
_RECTIFIED_ROUNDS = 3


def repair(original: Program, pruned: Program, structure: Structure, kept: Array, job: Job) -> None:
    """Change the weights and offsets of `pruned`, but no shape."""
    found = list(_disturbed(pruned, structure, kept))
    sampling = Sampling(len(job.data), _FEWEST_ROWS, _ROWS_PER_COLUMN, WIDEST, _LAYER_BYTES, _FLOAT_RUNS)
    shrunk = {node.outputs[0].name for node in pruned.graph.nodes if _lost_inputs(node.name, structure, kept)}
    sampled = Sampler(original, pruned, job, "default", sampling).rows(found, shrunk)
    for done, layer in enumerate(found):
        job.progress(job.log.stage, done, len(found))
        if (rows := next(sampled)) is not None and len(rows.x) >= _FEWEST_TO_TUNE:
            _refit(layer, _remaining(rows, layer, structure, kept))
        else:
            job.log.warn(f"'{layer.name}' was not repaired: its inputs are too few, not finite, or vary in shape.")


def _lost_inputs(name: str, structure: Structure, kept: Array) -> bool:
    return name in structure.mixed and not kept[structure.mixed[name]].all()


def _disturbed(program: Program, structure: Structure, kept: Array) -> Iterator[Layer]:
    """The layers that have lost inputs, or come after one that has, and whose weights are theirs to change."""
    changed: set[str] = set()
    for node in program.graph.nodes:
        read = (tensor.name for reader in within(node) for tensor in reader.inputs)
        if _lost_inputs(node.name, structure, kept) or not changed.isdisjoint(read):
            changed.update(tensor.name for tensor in node.outputs if tensor.name)
            layer = Layer.of(program, node) if node.name in structure.made else None
            if layer and len(layer.weight.outputs) == 1 and structure.reasons.get(node.name) != PROTECTED:
                yield layer


def _remaining(rows: Rows, layer: Layer, structure: Structure, kept: Array) -> Rows:
    """With only the channels that stay, in all that was taken from the original."""
    x, outputs, taps = rows.x, kept[structure.made[layer.name]], math.prod(layer.kernel)
    if x.shape[1] != layer.in_channels * taps:
        mixed = structure.mixed.get(layer.name)  # in a depthwise layer, an input goes with its outputs
        inputs = outputs.reshape(x.shape[1] // taps, -1).any(1) if mixed is None else kept[mixed]
        x = x[:, np.repeat(inputs, taps)]
    return Rows(x, rows.y[:, outputs], rows.shortcuts and (rows.shortcuts[0][:, outputs], rows.shortcuts[1]))


def _refit(layer: Layer, rows: Rows) -> None:
    sequel, matrix, centred = sequel_of(layer), layer.matrix.copy(), takes_offset(layer)
    x = np.ascontiguousarray(layer.by_group(rows.x))
    got = x @ matrix.swapaxes(1, 2) + (0 if layer.bias is None else layer.by_group(layer.bias.values[None]))
    target, opening = rows.targets(sequel)
    wanted, zero = layer.by_group(target), None if opening is None else layer.by_group(opening)
    signs, weights = layer.by_group(np.sign(sequel.gain)[None]), np.square(sequel.gain).reshape(layer.groups, -1)
    mean = x.mean(1, keepdims=True) * centred
    x -= mean
    shift, ridges, added = np.zeros_like(got[:, :1]), dict[int, Ridge](), dict[int, Array]()
    blocks = column_blocks(layer, WIDEST)
    for turn in range(1 + (_RECTIFIED_ROUNDS if zero is not None else len(blocks) > 1)):
        aim = wanted
        if turn and zero is not None:  # where both are shut out by the Relu, there is no error
            aim = np.where(signs * (wanted - zero) > 0, wanted, np.where(signs * (got - zero) > 0, zero, got))
        step = (aim - got).mean(1, keepdims=True) * centred
        shift, got = shift + step, got + step
        for index, block in enumerate(blocks):
            part = x[..., block]
            got -= added.get(index, 0)
            if index not in ridges:
                ridges[index] = Ridge.tuned(part, aim - got, weights)
            change = ridges[index].solve(part.swapaxes(1, 2) @ (aim - got))
            matrix[..., block] = layer.matrix[..., block] + change.swapaxes(1, 2)
            added[index] = part @ change
            got += added[index]
    if centred:
        add_offset(layer, (shift - mean @ (matrix - layer.matrix).swapaxes(1, 2)).ravel())
    layer.program.set_input(layer.node, 1, layer.from_matrix(matrix))

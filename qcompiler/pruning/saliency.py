"""Hessian scores: the noise in the model's outputs that each unit's going leaves after the repair.

Units are ranked within a group from the covariances of the layers that read them, with errors weighted by the diagonal
of the Hessian. That is too rough to compare groups. So a few points of each group's curve are then measured with the
whole Hessian, on samples that the covariances have not seen. The curves need those samples most; once they
stand, the units are ranked again from all.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from qcompiler.data import Dataset
from qcompiler.errors import ModelError
from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program
from qcompiler.ir.sequel import takes_offset
from qcompiler.job.job import Job
from qcompiler.pruning.curvature import Changes, Curvature
from qcompiler.pruning.elimination import Piece, damped_inverse, eliminate
from qcompiler.pruning.repair import WIDEST
from qcompiler.pruning.scores import Ranking
from qcompiler.pruning.structure import Structure
from qcompiler.runtime.statistics import Moments

_MEASURED = (0.12, 0.3, 0.5, 0.75)  # shares of a group that have gone
_DIAGONAL_SAMPLES, _MOST_PROBES = 32, 128
_ENOUGH = 0.8  # the share of the samples from which the rest would change no ranking
_SMALL_MACS = 2e8  # for which more projections cost little


class _Moments(Moments):
    def __init__(self, layer: Layer, samples: int) -> None:
        super().__init__(layer, samples, WIDEST)
        self._WAITING = max(self._WAITING, self.blocks[0].stop ** 2 // 4)


@dataclass(frozen=True)
class _Reader:
    """A layer that sums over channels that can go."""

    layer: Layer
    units: Array  # (groups, patch)
    gains: Array  # (groups, outputs)
    mean: Array  # (groups, patch): what an offset can stand in for
    inverses: list[tuple[int, slice, Array]]  # by group of the layer and block of columns


def by_hessian(program: Program, structure: Structure, job: Job, repair: bool, macs: int) -> list[Ranking]:
    data, seed = job.data, job.config.seed
    rest, probes = data.split(min(0.5, _MOST_PROBES / len(data)), seed) if len(data.chunks(1)) > 1 else (data, data)
    with job.stage("hessian"):
        gains = _gains(program, structure, job, rest)

    def ranked(data: Dataset, shares: Sequence[float]) -> tuple[list[Ranking], list[list[int]], list[Changes]]:
        with job.stage("covariances"):
            readers = list(_readers(program, structure, job, data, gains, repair))
        with job.stage("rank"):
            rankings, points, changes = [], list[list[int]](), list[Changes]()
            for group, units in enumerate(structure.groups):
                job.progress("rank", group, len(structure.groups))
                own = [each for each in readers if group in structure.groups_in(structure.mixed[each.layer.name])]
                ranking, gone, more = _ranked(own, units, shares, sum(map(len, points)))
                rankings.append(ranking)
                points.append(gone)
                changes += more
            return rankings, points, changes

    rankings, points, changes = ranked(rest, _MEASURED)
    with job.stage("measure"):
        ends, runs = np.cumsum(list(map(len, points))), len(probes.chunks(1))
        measured = Curvature(program, probes, job, 1).along(
            changes, ends[-1], 8 if macs < _SMALL_MACS else 2, lambda done: job.progress("measure", done, runs)
        )
        del changes
        steps = _rescaled(rankings, points, np.split(measured, ends[:-1]))
    if len(rest) < _ENOUGH * len(data):
        rankings = ranked(data, ())[0]
    return [Ranking(ranking.order, scores) for ranking, scores in zip(rankings, steps, strict=True)]


def _gains(program: Program, structure: Structure, job: Job, data: Dataset) -> dict[str, Array]:
    """By layer that sums over channels that can go, what an error of unit variance costs in each of its outputs."""
    found = [layer for layer in layers(program) if layer.name in structure.mixed]
    try:
        diagonal = Curvature(program, data.sample(_DIAGONAL_SAMPLES), job, min(job.batch_size, 4))
    except ModelError as error:
        raise ModelError(f"{error}\nHessian scores need gradients. --score magnitude does not.") from error
    gains = diagonal.per_channel({layer.output.name: layer.axis for layer in found})
    return {layer.name: gains[layer.output.name] for layer in found}


def _readers(
    program: Program, structure: Structure, job: Job, data: Dataset, gains: dict[str, Array], repair: bool
) -> Iterator[_Reader]:
    found = [layer for layer in layers(program) if layer.name in gains]
    gathered = {layer.name: _Moments(layer, len(data)) for layer in found}
    job.observe(program, [(layer.input.name, gathered[layer.name]) for layer in found], data)
    for layer in found:
        if not (moments := gathered.pop(layer.name)).usable:
            raise ModelError(
                f"the input of '{layer.name}' is empty or not finite on this data, so its channels cannot be scored. "
                "Check the data, or --protect the layer."
            )
        mean = moments.mean * (repair and takes_offset(layer))
        inverses = []
        for index, block in enumerate(moments.blocks):
            for group, (covariance, offset) in enumerate(
                zip(moments.covariance(index), moments.mean - mean, strict=True)
            ):
                covariance += np.outer(offset[block], offset[block])
                usable = covariance if repair else np.diag(covariance.diagonal())
                inverses.append((group, block, damped_inverse(usable, moments.rows)))
        own = gains[layer.name].astype(np.float64)
        own = own + 0.1 * own.mean() if own.any() else np.ones_like(own)  # a few samples leave some channels quiet
        units = np.repeat(structure.mixed[layer.name], math.prod(layer.kernel)).reshape(layer.groups, -1)
        yield _Reader(layer, units, own.astype(np.float32).reshape(layer.groups, -1), mean, inverses)


def _ranked(
    readers: list[_Reader], units: Array, shares: Sequence[float], first_trial: int
) -> tuple[Ranking, list[int], list[Changes]]:
    """A group's ranking, how many units have gone at each point to measure, and what the readers are there."""
    pieces = [list(_pieces(reader, units)) for reader in readers]
    order, scores, points, trials = list[int](), list[float](), list[int](), [list[Array]() for _ in readers]
    for gone, losses in eliminate([piece for own in pieces for piece in own], len(units)):
        before = len(order)
        order += gone.tolist()
        scores += losses.tolist()
        if any(before < share * len(units) <= len(order) for share in shares):
            points.append(len(order))
            for reader, own, matrices in zip(readers, pieces, trials, strict=True):
                matrices.append(_change(reader, own))
    changes = []
    for reader, matrices in zip(readers, trials, strict=True) if points else ():
        weights = np.stack([reader.layer.from_matrix(matrix).ravel() for matrix in matrices])
        offsets = np.stack([-(matrix @ reader.mean[..., None]).ravel() for matrix in matrices])
        changes.append(Changes(reader.layer, first_trial + np.arange(len(points)), weights, offsets))
    return Ranking(units[order], np.array(scores)), points, changes


def _pieces(reader: _Reader, units: Array) -> Iterator[Piece]:
    matrix = reader.layer.matrix
    for group, block, inverse in reader.inverses:
        own = reader.units[group, block]
        numbers = np.where(np.isin(own, units), np.searchsorted(units, own), -1)
        weights = np.ascontiguousarray(matrix[group, :, block].T)
        yield Piece(weights, reader.gains[group], inverse.compress(numbers >= 0, 1), numbers, np.arange(len(own)))


def _change(reader: _Reader, pieces: list[Piece]) -> Array:
    change = -reader.layer.matrix
    for (group, block, _), piece in zip(reader.inverses, pieces, strict=True):
        change[group, :, block][:, piece.columns] += piece.weights.T
    return change


def _rescaled(rankings: list[Ranking], points: list[list[int]], measured: list[Array]) -> list[Array]:
    """The steps of each curve, bent through its measured points. One that no gradient sees counts as the dearest.

    Steps never fall. Where the first units to go prove the dearest, as quiet channels of rare classes do, the later
    ones are raised to them: averaging would sell the first too cheaply.
    """
    from scipy.optimize import isotonic_regression

    curves, blind, places = [], [], [np.array(gone, np.int64) - 1 for gone in points]
    for ranking, at, figures in zip(rankings, places, measured, strict=True):
        curve = np.cumsum(ranking.scores)
        seen = (figures > 0) & (curve[at] > 0)
        if seen.any():
            ratios = np.log(figures[seen] / curve[at][seen])
            curve = np.maximum.accumulate(curve * np.exp(np.interp(np.arange(len(curve)), at[seen], ratios)))
        curves.append(curve)
        blind.append(not seen.any() and curve[-1] > 0)
    dearest = max((curve[-1] for curve, unseen in zip(curves, blind, strict=True) if not unseen), default=0) or 1
    curves = [curve * (dearest / curve[-1] if unseen else 1) for curve, unseen in zip(curves, blind, strict=True)]
    steps = (isotonic_regression(np.diff(curve, prepend=0)).x for curve in curves)
    return [_lifted(own, curve[gone], gone) for own, curve, gone in zip(steps, curves, places, strict=True)]


def _lifted(steps: Array, losses: Array, places: Array) -> Array:
    """Rising `steps` whose sums reach the `losses` at those `places`: the level run that falls short is raised."""
    for loss, place in zip(losses, places, strict=True):
        run = steps[np.searchsorted(steps, steps[place]) : place + 1]
        run += max(loss - steps[: place + 1].sum(), 0) / len(run)
        steps = np.maximum.accumulate(steps)
    return steps

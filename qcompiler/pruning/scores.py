"""Scores from the weights alone: their magnitude, or what the user's function makes of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from qcompiler.errors import ConfigError, users_code
from qcompiler.ir.layers import Layer, layers
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program
from qcompiler.ir.sequel import sequel_of
from qcompiler.pruning.structure import Structure


@dataclass(frozen=True)
class Ranking:
    """The units of a group in the order in which they go, and what the going of each loses."""

    order: Array
    scores: Array

    def losses(self, kept: Array) -> Array:
        return np.asarray(np.concatenate([[0], np.cumsum(self.scores)])[len(self.order) - kept])


def by_magnitude(program: Program, structure: Structure) -> list[Ranking]:
    """A unit's share of its group's squared weights, as a BatchNormalization after them leaves them."""

    def squares(layer: Layer) -> Array:
        return np.asarray(np.square(_rows(layer), dtype=np.float64).sum(1) * np.square(sequel_of(layer).gain))

    rankings = _summed(program, structure, lambda layer: np.nan_to_num(squares(layer), posinf=1e100))
    return [Ranking(each.order, each.scores / (each.scores.sum() or 1)) for each in rankings]


def by_function(program: Program, structure: Structure, function: Callable[[str, Array], object]) -> list[Ranking]:
    advice = "It must take (name, weights) and return a finite number, 0 or more, for each row of the weights."

    def checked(layer: Layer) -> Array:
        with users_code(f"the score function failed on '{layer.name}'", advice):
            scores = np.asarray(function(layer.name, _rows(layer).copy()), np.float64)
        if scores.shape != (layer.channels,):
            found = f"shape {scores.shape} for the {layer.channels} channels"
            raise ConfigError(f"the score function returned {found} of '{layer.name}'. {advice}")
        if len(bad := scores[~(np.isfinite(scores) & (scores >= 0))]):
            raise ConfigError(f"the score function returned {bad[0]} for a channel of '{layer.name}'. {advice}")
        return scores

    return _summed(program, structure, checked)


def _rows(layer: Layer) -> Array:
    return layer.matrix.reshape(layer.channels, -1)


def _summed(program: Program, structure: Structure, scores_of: Callable[[Layer], Array]) -> list[Ranking]:
    totals = np.zeros(len(structure.group_of))
    for layer in layers(program):
        if layer.name in structure.made and structure.made[layer.name].any():
            np.add.at(totals, structure.made[layer.name], scores_of(layer))
    orders = (units[np.argsort(totals[units], kind="stable")] for units in structure.groups)
    return [Ranking(order, totals[order]) for order in orders]

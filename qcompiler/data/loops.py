"""Samples that are the steps of sequences, through which a model carries its states."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from qcompiler.data.decoders import Decoder

_FEWEST_STRETCHES = 8


@dataclass(frozen=True)
class Loop:
    states: Mapping[str, str]  # by output, the input that it becomes
    starts: frozenset[int]  # the samples at which a sequence begins
    decoder: Decoder | None = None  # each sample is then a whole sequence: a window of tokens, with an empty cache

    def follows(self, groups: NDArray[np.int64]) -> NDArray[np.bool_]:
        """For each run, whether it is the step after the run before it."""
        is_next = np.r_[False, groups[1:, 0] == groups[:-1, -1] + 1]
        return np.asarray(is_next & ~np.isin(groups[:, 0], list(self.starts)))

    def stretches(self, groups: NDArray[np.int64]) -> list[NDArray[np.int64]]:
        """The runs by sequence. A long one is cut, so that there are several to hold some out of."""
        longest = max(1, len(groups) // _FEWEST_STRETCHES)
        whole = np.split(np.arange(len(groups)), np.flatnonzero(~self.follows(groups))[1:])
        return [part for each in whole for part in np.array_split(each, max(1, len(each) // longest))]

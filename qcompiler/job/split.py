"""The one split of the data: what is fitted, what choices are judged on, and what vouches for the result."""

from __future__ import annotations

from dataclasses import dataclass, replace

from qcompiler.data import Dataset

MOST_SAMPLES = 2048  # more no longer move a range or a covariance


@dataclass(frozen=True)
class Share:
    """How many samples to hold out: a usual part, but more of a few, to judge by, and less of many, to be quick."""

    usual: float
    most: int
    few: int = 0

    def of(self, samples: int) -> float:
        return min(max(self.usual, min(self.few / samples, 0.25)), self.most / samples)


@dataclass(frozen=True)
class Split:
    fitting: Dataset  # all that statistics, fits and gradients may see
    judging: Dataset | None = None  # held out, to choose among variants
    vouching: Dataset | None = None  # held out, for the figures of the result
    training: Dataset | None = None  # what gradients learn from, where the user gave other samples for that
    made_up: bool = False  # good for shapes, and for seeing that a model runs

    def with_judging(self, share: float, seed: int) -> Split:
        fitting, judging = self.fitting.split(share, seed)
        return replace(self, fitting=fitting, judging=judging)

    def with_vouching(self, share: float, seed: int) -> Split:
        """Data that fills only one run of the model stays whole."""
        fitting, vouching = self.fitting.split(share, seed) if len(self.fitting.chunks(1)) > 1 else (self.fitting, None)
        return replace(self, fitting=fitting, vouching=vouching)

    @property
    def held_out(self) -> Dataset | None:
        """The samples that say most about new data."""
        return self.judging if self.vouching is None else self.vouching

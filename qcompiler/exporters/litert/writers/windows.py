"""How a convolution or a pool slides along one axis, and LiteRT's two kinds of padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from qcompiler.exporters.litert.builder import Builder
from qcompiler.exporters.litert.graph import Tensor
from qcompiler.exporters.litert.writers.table import Site

SAME, VALID = 0, 1  # the schema's numbers


@dataclass(frozen=True)
class Slide:
    size: int = 1
    steps: int = 1  # the size of the output
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # the padding in front

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def after(self) -> int:
        """The padding behind that some window covers."""
        return max(0, (self.steps - 1) * self.stride + self.reach - self.size - self.before)

    @property
    def is_valid(self) -> bool:
        return not self.before and not self.after

    @property
    def is_same(self) -> bool:
        total = max(0, (self.steps - 1) * self.stride + self.reach - self.size)
        return self.steps == -(-self.size // self.stride) and self.before == total // 2


def slides(site: Site, kernel: Sequence[int]) -> list[Slide]:
    """For each spatial axis of a Conv or a pool."""
    ones, auto = [1] * len(kernel), site.attribute("auto_pad", "NOTSET")
    strides, dilations = site.attribute("strides", ones), site.attribute("dilations", ones)
    found = []
    for axis, (size, steps) in enumerate(zip(site[0].shape[2:], site.shape[2:], strict=True)):
        sizes = size, steps, kernel[axis], strides[axis], dilations[axis]
        total = Slide(*sizes).after
        explicit = site.attribute("pads", [0] * len(kernel))[axis]
        found.append(Slide(*sizes, {"SAME_UPPER": total // 2, "SAME_LOWER": total - total // 2}.get(auto, explicit)))
    return found


def built_in(*axes: Slide) -> int | None:
    """The padding of LiteRT's own that does what the slides need, if there is one."""
    if all(slide.is_valid for slide in axes):
        return VALID
    return SAME if all(slide.is_same for slide in axes) else None


def with_padding(b: Builder, x: Tensor, rows: Slide, columns: Slide, fill: float = 0.0) -> tuple[Tensor, int]:
    """A batch of channels-last images, with a PAD where SAME would differ, and the padding that is left to do."""
    if (padding := built_in(rows, columns)) is not None:
        return x, padding
    return b.padded(x, [(0, 0), (rows.before, rows.after), (columns.before, columns.after), (0, 0)], fill), VALID

"""Pools over one, two or three axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from qcompiler.exporters.litert.builder import Builder, View, channels_last
from qcompiler.exporters.litert.graph import FLOAT, LOWEST, Tensor, Unwritable, constant
from qcompiler.exporters.litert.writers.table import Site, writes
from qcompiler.exporters.litert.writers.windows import SAME, VALID, Slide, built_in, slides, with_padding
from qcompiler.ir import ops
from qcompiler.ir.program import kind, producer

_Pool = Callable[[Tensor, Slide, Slide], Tensor]


@writes("GlobalAveragePool")
def global_average_pool(b: Builder, site: Site) -> View:
    order = channels_last(site[0].rank)
    return b.reduce("MEAN", View(b.arranged(site[0], order), order), range(2, site[0].rank))


@writes("MaxPool", "GlobalMaxPool")
def max_pool(b: Builder, site: Site) -> View:
    maker = producer(site.node.inputs[0])
    while maker is not None and kind(maker) == "Identity":
        maker = producer(maker.inputs[0])
    fill = 0.0 if maker is not None and ops.bounds(maker)[0] >= 0 else LOWEST  # more runtimes have PAD than PADV2

    def pool(x: Tensor, rows: Slide, columns: Slide) -> Tensor:
        return _pool(b, "MAX_POOL_2D", *with_padding(b, x, rows, columns, fill), rows, columns)

    return _over_axes(b, site, slides(site, site.attribute("kernel_shape", site[0].shape[2:])), pool)


@writes("AveragePool")
def average_pool(b: Builder, site: Site) -> View:
    axes = slides(site, site.attribute("kernel_shape"))
    if all(slide.is_valid and slide.kernel == slide.size for slide in axes):
        return global_average_pool(b, site)
    if site.attribute("count_include_pad", 0):  # but not what ceil_mode adds
        is_same = site.attribute("auto_pad", "NOTSET").startswith("SAME")
        behind = site.attribute("pads", [slide.after * is_same for slide in axes] * 2)[len(axes) :]
        amounts = [(slide.before, min(slide.after, most)) for slide, most in zip(axes, behind, strict=True)]
        order = channels_last(site[0].rank)
        site = replace(site, inputs=[View(b.padded(b.arranged(site[0], order), [(0, 0), *amounts, (0, 0)]), order)])
        axes = [replace(slide, size=size, before=0) for slide, size in zip(axes, site[0].shape[2:], strict=True)]
    return _over_axes(b, site, axes, lambda x, rows, columns: _average(b, x, rows, columns))


def _average(b: Builder, x: Tensor, rows: Slide, columns: Slide) -> Tensor:
    """Padding does not count."""
    if (padding := built_in(rows, columns)) is not None:
        return _pool(b, "AVERAGE_POOL_2D", x, padding, rows, columns)
    spans = {}
    for axis, slide in enumerate((rows, columns), 1):
        first = (slide.kernel - 1) // 2 - slide.before
        spans[axis] = range(first, first + slide.steps * slide.stride, slide.stride)
    if all(span[0] >= 0 and span[-1] < x.shape[axis] for axis, span in spans.items()):
        dense = (replace(slide, stride=1, steps=slide.size) for slide in (rows, columns))
        return b.sliced(_pool(b, "AVERAGE_POOL_2D", x, SAME, *dense), spans)
    diluted = _pool(b, "AVERAGE_POOL_2D", with_padding(b, x, rows, columns)[0], VALID, rows, columns)
    gains = []
    for slide in (rows, columns):
        starts = np.arange(slide.steps) * slide.stride - slide.before
        gains.append(slide.kernel / (np.minimum(starts + slide.kernel, slide.size) - np.maximum(starts, 0)))
    return b.op("MUL", [diluted, constant("", np.outer(*gains)[..., None].astype(FLOAT))], diluted.shape)


def _pool(b: Builder, code: str, x: Tensor, padding: int, rows: Slide, columns: Slide) -> Tensor:
    options = {"strideH": rows.stride, "strideW": columns.stride}
    options |= {"filterHeight": rows.kernel, "filterWidth": columns.kernel}
    return b.op(code, [x], (x.shape[0], rows.steps, columns.steps, x.shape[3]), padding=padding, **options)


def _over_axes(b: Builder, site: Site, axes: list[Slide], pool: _Pool) -> View:
    """A third axis is pooled after the other two."""
    if len(axes) > 3 or any(slide.reach != slide.kernel for slide in axes):
        raise Unwritable("LiteRT's pools have no dilation, and at most three axes. Export it without")
    order, (batch, channels) = channels_last(site[0].rank), site.shape[:2]
    rows, columns = [Slide(), *axes][-2:]
    x = pool(b.reshaped(b.arranged(site[0], order), (-1, rows.size, columns.size, channels)), rows, columns)
    if len(axes) == 3:
        x = b.reshaped(x, (batch, axes[0].size, -1, channels))
        x = pool(x, axes[0], Slide(x.shape[2], x.shape[2]))
    return View(b.reshaped(x, [site.shape[axis] for axis in order]), order)

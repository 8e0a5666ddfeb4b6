"""Conv and ConvTranspose, of any rank, on LiteRT's kernels for images."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qcompiler.exporters.litert.builder import Builder, View, channels_last
from qcompiler.exporters.litert.graph import FLOAT, Shape, Tensor, Unwritable, constant, indices
from qcompiler.exporters.litert.writers.table import Site, writes
from qcompiler.exporters.litert.writers.windows import SAME, VALID, Slide, slides, with_padding
from qcompiler.ir.model import Array


@writes("Conv")
def conv(b: Builder, site: Site) -> View:
    """Where the input is held with its rows and columns swapped, the kernel's are swapped too."""
    order = site[0].order if site[0].order == (0, 3, 2, 1) else channels_last(site[0].rank)
    x, weights, axes = b.arranged(site[0], order), b.arranged(site[1], order), slides(site, site[1].shape[2:])
    held = [axes[axis - 2] for axis in order[1:-1]]
    return _with_bias(b, site, order, lambda bias: _convolve(b, x, weights, bias, held))


def _with_bias(b: Builder, site: Site, order: Shape, layer: Callable[[Tensor], Tensor]) -> View:
    """Kernels want a bias, and a constant one."""
    bias, rank = site.given(2), site[0].rank
    own = bias.tensor if bias is not None and bias.is_constant else constant("", np.zeros(site.shape[1], FLOAT))
    result = View(layer(own), order)
    if bias is None or bias.is_constant:
        return result
    return b.apply("ADD", result, b.reshape(bias, (site.shape[1], *[1] * (rank - 2))))


def _convolve(b: Builder, x: Tensor, weights: Tensor, bias: Tensor, axes: list[Slide]) -> Tensor:
    """Both `x` and `weights` are channels-last."""
    shape = (x.shape[0], *(slide.steps for slide in axes), weights.shape[0])
    if len(axes) > 3:
        raise Unwritable("it has more than three spatial axes. Export it as several convolutions")
    if len(axes) == 1:
        x, weights = (b.reshaped(each, (each.shape[0], 1, *each.shape[1:])) for each in (x, weights))
    elif len(axes) == 3:
        x, weights = _depth_as_channels(b, x, weights, axes[0])
    rows, columns = [Slide(), *axes][-2:]
    x, padding = with_padding(b, x, rows, columns)
    options = {"padding": padding, "strideH": rows.stride, "strideW": columns.stride}
    options |= {"dilationHFactor": rows.dilation, "dilationWFactor": columns.dilation}
    code, channels = "CONV_2D", weights.shape[0]
    if weights.shape[3] == 1 and x.shape[3] > 1:
        code, weights = "DEPTHWISE_CONV_2D", b.arranged(View.plain(weights), (3, 1, 2, 0))
        options["depthMultiplier"] = channels // x.shape[3]
    result = b.op(code, [x, weights, bias], (x.shape[0], rows.steps, columns.steps, channels), **options)
    return b.reshaped(result, shape)


def _depth_as_channels(b: Builder, x: Tensor, weights: Tensor, depth: Slide) -> tuple[Tensor, Tensor]:
    """LiteRT's CONV_3D has only floats. So each output plane becomes an image, with its input planes as channels."""
    batch, _, height, width, _ = x.shape
    planes = b.reshaped(x, (batch, depth.size, -1, weights.shape[-1]))  # a row for each pixel and group
    planes = b.padded(planes, [(0, 0), (depth.before, depth.after), (0, 0), (0, 0)])
    starts = range(0, depth.reach, depth.dilation)
    taps = [b.sliced(planes, {1: range(start, start + depth.steps * depth.stride, depth.stride)}) for start in starts]
    weights = b.arranged(View.plain(weights), (0, 2, 3, 1, 4))
    images = b.reshaped(b.joined(taps, 3), (batch * depth.steps, height, width, -1))
    return images, b.reshaped(weights, (*weights.shape[:3], -1))


@writes("ConvTranspose")
def conv_transpose(b: Builder, site: Site) -> View:
    site.fixed(1, "weight")
    groups, order = site.attribute("group", 1), channels_last(site[0].rank)
    axes = [_spread(site, axis) for axis in range(site[0].rank - 2)]

    def by_output(weights: Array) -> Array:
        grouped = np.moveaxis(weights.reshape(groups, -1, *weights.shape[1:]), 1, -1)
        return grouped.reshape(-1, *grouped.shape[2:])

    x, weights = b.arranged(site[0], order), b.arranged(site[1]).rearranged(by_output)
    form = _native if groups == 1 and len(axes) < 3 and all(map(_suits_kernel, axes)) else _as_convolution
    return _with_bias(b, site, order, lambda bias: form(b, x, weights, bias, axes))


def _suits_kernel(slide: Slide) -> bool:
    """TRANSPOSE_CONV has no dilation, and adds less than a stride to the end of its output."""
    return slide.dilation == 1 and slide.size + slide.before < slide.steps * slide.stride + slide.reach


def _spread(site: Site, axis: int) -> Slide:
    """The convolution that a ConvTranspose is the transpose of: its `size` is that of this one's output."""
    ones = [1] * (site[0].rank - 2)
    stride, dilation = site.attribute("strides", ones)[axis], site.attribute("dilations", ones)[axis]
    sizes = site.shape[2 + axis], site[0].shape[2 + axis], site[1].shape[2 + axis], stride, dilation
    slide, auto = Slide(*sizes), site.attribute("auto_pad", "NOTSET")
    if not auto.startswith("SAME") and site.attribute("output_shape") is None:
        return Slide(*sizes, site.attribute("pads", [0] * len(ones))[axis])
    extra = site.attribute("output_padding", [0] * len(ones))[axis]
    total = max(0, (slide.steps - 1) * stride + slide.reach + extra - slide.size)
    return Slide(*sizes, total // 2 if auto == "SAME_UPPER" else total - total // 2)


def _native(b: Builder, x: Tensor, weights: Tensor, bias: Tensor, axes: list[Slide]) -> Tensor:
    """Padding other than SAME is cut off afterwards."""
    shape = (x.shape[0], *(slide.size for slide in axes), weights.shape[0])
    if len(axes) == 1:
        x, weights = (b.reshaped(each, (each.shape[0], 1, *each.shape[1:])) for each in (x, weights))
    plane = [Slide(), *axes][-2:]
    is_same = all(slide.is_same for slide in plane)
    sizes = [slide.size if is_same else slide.before + slide.size + slide.after for slide in plane]
    whole = (shape[0], *sizes, shape[-1])
    options = {"padding": SAME if is_same else VALID, "strideH": plane[0].stride, "strideW": plane[1].stride}
    result = b.op("TRANSPOSE_CONV", [indices(whole), weights, x, bias], whole, FLOAT, **options)
    if not is_same:
        result = b.sliced(result, {i: range(each.before, each.before + each.size) for i, each in enumerate(plane, 1)})
    return b.reshaped(result, shape)


def _as_convolution(b: Builder, x: Tensor, weights: Tensor, bias: Tensor, axes: list[Slide]) -> Tensor:
    """A convolution with the mirrored kernel, over the input with zeros between its elements."""
    plain = []
    for axis, slide in enumerate(axes, 1):
        shape, length = x.shape, slide.steps * slide.stride
        if slide.stride > 1:
            column = b.reshaped(x, (1, math.prod(shape[: axis + 1]), 1, -1))
            spaced = b.padded(column, [(0, 0), (0, 0), (0, slide.stride - 1), (0, 0)])
            x = b.reshaped(spaced, (*shape[:axis], length, *shape[axis + 1 :]))
        before = slide.reach - 1 - slide.before
        kept = range(max(0, -before), min(length, slide.size + slide.reach - 1 - before))
        x = b.sliced(x, {axis: kept})
        plain.append(Slide(len(kept), slide.size, slide.kernel, 1, slide.dilation, max(0, before)))
    return _convolve(b, x, weights.rearranged(lambda w: np.flip(w, tuple(range(1, w.ndim - 1)))), bias, plain)

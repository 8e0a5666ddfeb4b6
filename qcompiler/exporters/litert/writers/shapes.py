"""Ops that move values and compute none."""

from __future__ import annotations

import itertools

import numpy as np

from qcompiler.exporters.litert.builder import Builder, View, channels_last
from qcompiler.exporters.litert.graph import Unwritable, indices
from qcompiler.exporters.litert.writers.elementwise import cast_to
from qcompiler.exporters.litert.writers.table import Site, writes

_IMAGES = channels_last(4)


@writes("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(b: Builder, site: Site) -> View:
    site.fixed(1, "shape")
    return b.reshape(site[0], site.shape)


@writes("Transpose")
def transpose(b: Builder, site: Site) -> View:
    return site[0].transposed(site.attribute("perm", range(site[0].rank)[::-1]))


@writes("Concat")
def concat(b: Builder, site: Site) -> View:
    return b.join(site.operands, site.attribute("axis"))


@writes("Split")
def split(b: Builder, site: Site) -> list[View]:
    site.fixed(1, "list of sizes")
    axis = site.attribute("axis", 0)
    edges = itertools.accumulate((tensor.shape[axis] for tensor in site.node.outputs), initial=0)
    return [b.slice(site[0], {axis: range(start, stop)}) for start, stop in itertools.pairwise(edges)]


@writes("Slice")
def slice_(b: Builder, site: Site) -> View:
    x, starts, steps = site[0], np.asarray(site.fixed(1, "start")), site.fixed(4, "step")
    site.fixed(2, "end")
    spans = {}
    for index, axis in enumerate(site.axes(3) or range(len(starts))):
        start, step = int(starts[index]), 1 if steps is None else int(steps[index])
        start = min(max(start + x.shape[axis] * (start < 0), 0), x.shape[axis] - 1)
        step = step if site.shape[axis] > 1 else 1
        spans[axis] = range(start, start + site.shape[axis] * step, step)
    return b.slice(x, spans)


@writes("Pad")
def pad(b: Builder, site: Site) -> View:
    x, mode = site[0], site.attribute("mode", "constant")
    amounts = np.zeros((x.rank, 2), int)
    amounts[site.axes(3) or slice(None)] = np.reshape(np.asarray(site.fixed(1, "padding")), (2, -1)).T
    cut, amounts = np.maximum(-amounts, 0), np.maximum(amounts, 0)
    x = b.slice(x, {axis: range(cut[axis, 0], size - cut[axis, 1]) for axis, size in enumerate(x.shape)})
    if mode == "constant":
        fill = site.fixed(2, "value")
        return View(b.padded(x.tensor, x.held(list(amounts)), 0 if fill is None else fill.item()), x.order)
    if mode == "reflect" and (amounts.max(1) < x.shape).all():
        return View(b.op("MIRROR_PAD", [x.tensor, indices(x.held(list(amounts)))], x.held(site.shape)), x.order)
    for axis, size in enumerate(x.shape):
        x = b.take(x, axis, np.pad(np.arange(size), amounts[axis], mode))
    return x


@writes("Expand")
def expand(b: Builder, site: Site) -> View:
    site.fixed(1, "shape")
    x = b.reshape(site[0], (1,) * (len(site.shape) - site[0].rank) + site[0].shape)
    shape = x.held(site.shape)
    return x if x.shape == site.shape else View(b.op("BROADCAST_TO", [x.tensor, indices(shape)], shape), x.order)


@writes("Tile")
def tile(b: Builder, site: Site) -> View:
    x, repeats = site[0], np.asarray(site.fixed(1, "list of repeats")).tolist()
    if x.shape == site.shape:
        return x
    return View(b.op("TILE", [x.tensor, indices(x.held(repeats))], x.held(site.shape)), x.order)


@writes("DepthToSpace")
def depth_to_space(b: Builder, site: Site) -> View:
    x, block = View(b.arranged(site[0], _IMAGES), _IMAGES), site.attribute("blocksize")
    if site.attribute("mode", "DCR") == "CRD":
        x = b.take(x, 1, np.arange(x.shape[1]).reshape(-1, block**2).T.ravel())
    return View(b.op("DEPTH_TO_SPACE", [x.tensor], x.held(site.shape), blockSize=block), _IMAGES)


@writes("SpaceToDepth")
def space_to_depth(b: Builder, site: Site) -> View:
    if site.attribute("mode", "DCR") != "DCR":
        raise Unwritable("LiteRT has only the mode DCR. Export it as Reshape and Transpose")
    x, shape = b.arranged(site[0], _IMAGES), [site.shape[axis] for axis in _IMAGES]
    return View(b.op("SPACE_TO_DEPTH", [x], shape, blockSize=site.attribute("blocksize")), _IMAGES)


@writes("Gather")
def gather(b: Builder, site: Site) -> View:
    x, chosen, axis = site[0], site[1], site.attribute("axis", 0) % site[0].rank
    if chosen.is_constant:
        return b.reshape(b.take(x, axis, np.ravel(np.asarray(site.fixed(1, "index"))) % x.shape[axis]), site.shape)
    positions = b.arranged(cast_to(b, chosen, np.int32))
    positions, table = b.reshaped(positions, positions.shape or (1,)), b.arranged(x)
    shape = (*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :])
    return View.plain(b.reshaped(b.op("GATHER", [table, positions], shape, axis=axis), site.shape))


@writes("GatherND")
def gather_nd(b: Builder, site: Site) -> View:
    if site.attribute("batch_dims", 0):
        raise Unwritable("LiteRT's GATHER_ND has no batch axes. Export it without batch_dims")
    x, chosen = site[0], site[1]
    if not chosen.is_constant:
        return View.plain(b.op("GATHER_ND", [b.arranged(x), b.arranged(cast_to(b, chosen, np.int32))], site.shape))
    depth, places = chosen.shape[-1], np.moveaxis(np.asarray(site.fixed(1, "index")), -1, 0)
    rows = b.reshape(x, (int(np.prod(x.shape[:depth])), *x.shape[depth:]))
    return b.reshape(
        b.take(rows, 0, np.ravel(np.ravel_multi_index(tuple(places), x.shape[:depth], "wrap"))), site.shape
    )


@writes("GatherElements")
def gather_elements(b: Builder, site: Site) -> View:
    """A GATHER from the flattened tensor, at each element's own offset plus its index times the axis's stride."""
    x, axis = site[0], site.attribute("axis", 0) % site[0].rank
    places, stride = np.indices(site.shape), int(np.prod(x.shape[axis + 1 :]))
    places[axis] = 0
    offsets = View.plain(indices(np.ravel_multi_index(tuple(places), x.shape)))
    chosen = b.apply("FLOOR_MOD", cast_to(b, site[1], np.int32), x.shape[axis])
    flat = b.arranged(b.apply("ADD", b.apply("MUL", chosen, stride), offsets))
    return View.plain(b.op("GATHER", [b.reshaped(b.arranged(x), [-1]), flat], site.shape))

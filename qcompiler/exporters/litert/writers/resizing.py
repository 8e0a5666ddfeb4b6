"""Resize. LiteRT has three ways to map an output position to an input one, and ONNX has more."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qcompiler.exporters.litert.builder import Builder, View, channels_last
from qcompiler.exporters.litert.graph import FLOAT, Unwritable, constant, indices
from qcompiler.exporters.litert.writers.table import Site, writes
from qcompiler.ir.model import Array

# From output positions, the scale, and the two sizes.
_MAPPINGS: dict[str, Callable[[Array, np.float32, int, int], Array]] = {
    "asymmetric": lambda at, scale, old, new: at / scale,
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: ((at + 0.5) / scale - 0.5) * (new > 1),
    "half_pixel_symmetric": lambda at, scale, old, new: (old - new / scale) / 2 + (at + 0.5) / scale - 0.5,
    "tf_half_pixel_for_nn": lambda at, scale, old, new: (at + 0.5) / scale,
    "align_corners": lambda at, scale, old, new: at * (old - 1) / max(new - 1, 1),
}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}
_WAYS: tuple[dict[str, bool], ...] = ({}, {"halfPixelCenters": True}, {"alignCorners": True})


@writes("Resize")
def resize(b: Builder, site: Site) -> View:
    x, mode = site[0], site.attribute("mode", "nearest")
    wanted = _positions(site)
    if mode == "nearest":
        rounded = _ROUNDINGS[site.attribute("nearest_mode", "round_prefer_floor")]
        wanted = {axis: np.clip(rounded(at), 0, x.shape[axis] - 1) for axis, at in wanted.items()}
    if not wanted:
        return x
    for way in _WAYS if len(wanted) <= 2 else ():
        own = {axis: _own_positions(mode, way, x.shape[axis], len(at)) for axis, at in wanted.items()}
        if all(np.allclose(own[axis], at, rtol=0, atol=1e-3) for axis, at in wanted.items()):
            code = "RESIZE_NEAREST_NEIGHBOR" if mode == "nearest" else "RESIZE_BILINEAR"
            return _native(b, code, x, {axis: len(at) for axis, at in wanted.items()}, way)
    for axis, at in wanted.items():
        x = b.take(x, axis, at.astype(int)) if mode == "nearest" else _interpolated(b, x, axis, at)
    return x


def _positions(site: Site) -> dict[int, Array]:
    """For each axis that changes, where in the input each output lies."""
    x, mode = site[0], site.attribute("mode", "nearest")
    mapping = site.attribute("coordinate_transformation_mode", "half_pixel")
    shrinks = any(new < old for old, new in zip(x.shape, site.shape, strict=True))
    stretches = site.attribute("keep_aspect_ratio_policy", "stretch") == "stretch"
    if mode == "cubic" or mapping not in _MAPPINGS or (site.attribute("antialias", 0) and shrinks) or not stretches:
        raise Unwritable(
            "LiteRT resizes by nearest or linear, with no crop or antialiasing. Export it with one of those"
        )
    site.fixed(3, "size")
    scales = np.divide(site.shape, x.shape, dtype=FLOAT)
    if (given := site.fixed(2, "scale")) is not None:
        scales[site.attribute("axes", slice(None))] = given
    return {
        axis: np.clip(_MAPPINGS[mapping](np.arange(new, dtype=FLOAT), scale, old, new), 0, old - 1)
        for axis, (scale, old, new) in enumerate(zip(scales, x.shape, site.shape, strict=True))
        if scale != 1
    }


def _own_positions(mode: str, way: dict[str, bool], old: int, new: int) -> Array:
    """Where LiteRT's kernel reads, in its own float arithmetic."""
    corners, half = "alignCorners" in way, 0.5 * ("halfPixelCenters" in way)
    step = np.float32(old - 1) / np.float32(new - 1) if corners and new > 1 else np.float32(old) / np.float32(new)
    at = (np.arange(new, dtype=FLOAT) + half) * step
    return np.asarray(np.clip(np.floor(at + 0.5 * corners) if mode == "nearest" else at - half, 0, old - 1))


def _native(b: Builder, code: str, x: View, sizes: dict[int, int], way: dict[str, bool]) -> View:
    """Whatever is held in front of the resized axes counts as a batch or as rows, and what is behind as channels."""
    places = sorted(map(x.place, sizes))
    if (places[-1] == x.rank - 1 and min(sizes) >= 2) or places[-1] - places[0] > 1:
        rest = [axis for axis in channels_last(x.rank) if axis not in sizes]
        order = (*rest[:-1], *sizes, *rest[-1:])
        x = View(b.arranged(x, order), order)
        places = sorted(map(x.place, sizes))
    old, new = x.tensor.shape, [sizes.get(axis, x.shape[axis]) for axis in x.order]
    front, back = [1] * (2 - len(places)) + [math.prod(old[: places[0]])], math.prod(old[places[-1] + 1 :])
    before, after = ((*front, *(shape[place] for place in places), back) for shape in (old, new))
    resized = b.op(code, [b.reshaped(x.tensor, before), indices(after[1:3])], after, None, **way)
    return View(b.reshaped(resized, new), x.order)


def _interpolated(b: Builder, x: View, axis: int, at: Array) -> View:
    low = np.floor(at).astype(int)
    first, second = b.take(x, axis, low), b.take(x, axis, np.minimum(low + 1, x.shape[axis] - 1))
    share = constant("", (at - low).astype(FLOAT).reshape(-1, *[1] * (x.rank - axis - 1)))
    return b.apply("ADD", first, b.apply("MUL", b.apply("SUB", second, first), View.plain(share)))

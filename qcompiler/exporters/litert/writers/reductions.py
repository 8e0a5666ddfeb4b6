"""Reductions, and the normalizations that are made of them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qcompiler.exporters.litert.builder import Builder, View
from qcompiler.exporters.litert.graph import FLOAT, Op, Tensor, Unwritable, constant, indices
from qcompiler.exporters.litert.writers.elementwise import cast_to
from qcompiler.exporters.litert.writers.table import Site, writes
from qcompiler.ir.program import kind

_ALIKE = {
    "ReduceMean": "MEAN", "ReduceSum": "SUM", "ReduceMax": "REDUCE_MAX", "ReduceMin": "REDUCE_MIN",
    "ReduceProd": "REDUCE_PROD",
}  # fmt: skip
_INT32 = 2  # the schema's number


@writes(*_ALIKE, "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp")
def reduction(b: Builder, site: Site) -> View:
    x, op, keep = site[0], kind(site.node), bool(site.attribute("keepdims", 1))
    if not site.axes(1) and site.attribute("noop_with_empty_axes", 0):
        if op not in _ALIKE:
            raise Unwritable("it reduces no axis. Export it as an elementwise op")
        return x
    axes = site.axes(1) or range(x.rank)
    if op in _ALIKE:
        return b.reduce(_ALIKE[op], x, axes, keep)
    if op == "ReduceLogSumExp":
        top = b.reduce("REDUCE_MAX", x, axes)
        total = b.reduce("SUM", b.apply("EXP", b.apply("SUB", x, top)), axes)
        return b.reshape(b.apply("ADD", b.apply("LOG", total), top), site.shape)
    total = b.reduce("SUM", b.apply("ABS", x) if op == "ReduceL1" else b.apply("MUL", x, x), axes, keep)
    return b.apply("SQRT", total) if op == "ReduceL2" else total


@writes("ArgMax", "ArgMin")
def arg_extreme(b: Builder, site: Site) -> View:
    if site.attribute("select_last_index", 0):
        raise Unwritable("LiteRT picks the first of equal values. Export it without select_last_index")
    x, axis = site[0], site.attribute("axis", 0) % site[0].rank
    left = [each for each in x.order if each != axis]
    code = "ARG_MAX" if kind(site.node) == "ArgMax" else "ARG_MIN"
    found = b.op(code, [x.tensor, indices([x.place(axis)])], [x.shape[i] for i in left], np.int32, outputType=_INT32)
    if site.attribute("keepdims", 1):
        return View(b.reshaped(found, x.held(site.shape)), x.order)
    return View(found, tuple(sorted(left).index(each) for each in left))


@writes("TopK")
def top_k(b: Builder, site: Site) -> list[View]:
    site.fixed(1, "k")
    axis, largest = site.attribute("axis", -1), site.attribute("largest", 1)
    x = b.with_last(site[0] if largest else b.apply("MUL", site[0], -1), axis)
    shape = x.held(site.shape)
    outputs = [
        Tensor(b.name, shape, FLOAT if x.tensor.is_real else x.tensor.dtype),
        Tensor(b.name, shape, np.dtype("i4")),
    ]
    b.graph.ops.append(Op("TOPK_V2", [x.tensor, indices(np.array(shape[-1]))], outputs))
    values, places = (View(tensor, x.order) for tensor in outputs)
    return [values if largest else b.apply("MUL", values, -1), cast_to(b, places, np.int64)]


@writes("CumSum")
def cumulative_sum(b: Builder, site: Site) -> View:
    x, axis = site[0], np.asarray(site.fixed(1, "axis")).item()
    options = {name: bool(site.attribute(name, 0)) for name in ("exclusive", "reverse")}
    return View(b.op("CUMSUM", [x.tensor, indices(np.array(x.place(axis)))], x.tensor.shape, **options), x.order)


def _along_last(b: Builder, code: str, site: Site, **options: float) -> View:
    x = b.with_last(site[0], site.attribute("axis", -1))
    rows = b.reshaped(x.tensor, (-1, x.tensor.shape[-1])) if x.rank > 4 else x.tensor
    return View(b.reshaped(b.op(code, [rows], rows.shape, None, **options), x.tensor.shape), x.order)


@writes("Softmax")
def softmax(b: Builder, site: Site) -> View:
    return _along_last(b, "SOFTMAX", site, beta=1.0)


@writes("LogSoftmax")
def log_softmax(b: Builder, site: Site) -> View:
    return _along_last(b, "LOG_SOFTMAX", site)


@writes("LpNormalization")
def lp_normalization(b: Builder, site: Site) -> View:
    if site.attribute("p", 2) == 2:
        return _along_last(b, "L2_NORMALIZATION", site)
    total = b.reduce("SUM", b.apply("ABS", site[0]), [site.attribute("axis", -1)])
    return b.apply("DIV", site[0], b.apply("MAXIMUM", total, float(np.finfo(FLOAT).tiny)))


def _normalized(b: Builder, site: Site, x: View, axes: Sequence[int], centre: bool = True) -> View:
    if centre:
        x = b.apply("SUB", x, b.reduce("MEAN", x, axes))
    variance = b.reduce("MEAN", b.apply("MUL", x, x), axes)
    return b.apply("MUL", x, b.apply("RSQRT", b.apply("ADD", variance, site.attribute("epsilon", 1e-5))))


def _by_channel(b: Builder, x: View, gain: View, offset: View) -> View:
    gain, offset = (b.reshape(each, (x.shape[1], *[1] * (x.rank - 2))) for each in (gain, offset))
    return b.apply("ADD", b.apply("MUL", x, gain), offset)


@writes("LayerNormalization", "RMSNormalization")
def layer_normalization(b: Builder, site: Site) -> View:
    x, offset = site[0], site.given(2)
    axes = range(site.attribute("axis", -1) % x.rank, x.rank)
    scaled = b.apply("MUL", _normalized(b, site, x, axes, centre=kind(site.node) == "LayerNormalization"), site[1])
    return scaled if offset is None else b.apply("ADD", scaled, offset)


@writes("InstanceNormalization")
def instance_normalization(b: Builder, site: Site) -> View:
    return _by_channel(b, _normalized(b, site, site[0], range(2, site[0].rank)), site[1], site[2])


@writes("GroupNormalization")
def group_normalization(b: Builder, site: Site) -> View:
    (batch, channels), groups = site.shape[:2], site.attribute("num_groups")
    grouped = b.reshape(site[0], (batch, groups, channels // groups, int(np.prod(site.shape[2:]))))
    normalized = _normalized(b, site, grouped, (2, 3))
    if site[1].shape != (channels,):  # before opset 21, a group had one gain
        return b.reshape(_by_channel(b, normalized, site[1], site[2]), site.shape)
    return _by_channel(b, b.reshape(normalized, site.shape), site[1], site[2])


@writes("BatchNormalization")
def batch_normalization(b: Builder, site: Site) -> View:
    if site.attribute("training_mode", 0):
        raise Unwritable("it is in training mode. Export the model for inference")
    gain, offset, mean, variance = (np.asarray(site.fixed(index, "statistics"), np.float64) for index in range(1, 5))
    gain = gain / np.sqrt(variance + site.attribute("epsilon", 1e-5))
    return _by_channel(b, site[0], *(View.plain(constant("", v.astype(FLOAT))) for v in (gain, offset - gain * mean)))

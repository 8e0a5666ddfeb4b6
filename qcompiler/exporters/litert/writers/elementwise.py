"""Arithmetic, activations, comparisons and casts."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from qcompiler.exporters.litert.builder import Builder, View
from qcompiler.exporters.litert.graph import FLOAT, Unwritable, held_type
from qcompiler.exporters.litert.writers.table import Site, writes
from qcompiler.ir.program import kind

_ALIKE = {
    "Add": "ADD", "Sub": "SUB", "Mul": "MUL", "Abs": "ABS", "Exp": "EXP", "Log": "LOG", "Sqrt": "SQRT", "Sin": "SIN",
    "Cos": "COS", "Floor": "FLOOR", "Ceil": "CEIL", "Round": "ROUND", "Sign": "SIGN", "Relu": "RELU", "Tanh": "TANH",
    "Sigmoid": "LOGISTIC", "HardSwish": "HARD_SWISH", "And": "LOGICAL_AND", "Or": "LOGICAL_OR", "Not": "LOGICAL_NOT",
}  # fmt: skip
_COMPARISONS = {
    "Equal": "EQUAL", "Xor": "NOT_EQUAL", "Less": "LESS", "LessOrEqual": "LESS_EQUAL", "Greater": "GREATER",
    "GreaterOrEqual": "GREATER_EQUAL",
}  # fmt: skip
_CHAINS = {"Sum": "ADD", "Max": "MAXIMUM", "Min": "MINIMUM"}
# Abramowitz and Stegun, 7.1.26, which is good to 1.5e-7
_ERF_RATE, _ERF_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


@writes(*_ALIKE)
def alike(b: Builder, site: Site) -> View:
    return b.apply(_ALIKE[kind(site.node)], *site.operands)


@writes(*_COMPARISONS)
def comparison(b: Builder, site: Site) -> View:
    return b.apply(_COMPARISONS[kind(site.node)], site[0], site[1], dtype=bool)


@writes(*_CHAINS)
def chain(b: Builder, site: Site) -> View:
    return functools.reduce(functools.partial(b.apply, _CHAINS[kind(site.node)]), site.operands)


@writes("Mean")
def mean(b: Builder, site: Site) -> View:
    return b.apply("MUL", functools.reduce(functools.partial(b.apply, "ADD"), site.operands), 1 / len(site.operands))


def _single(view: View) -> float | None:
    """The value of a constant that is one number, however often repeated."""
    if not view.is_constant or (values := view.tensor.values).min() != values.max():
        return None
    return float(values.flat[0])


@writes("Div")
def div(b: Builder, site: Site) -> View:
    """Only MUL is sure to have integer kernels."""
    if site[0].tensor.is_real and site[0].shape == site.shape and (divisor := _single(site[1])):
        return b.apply("MUL", site[0], 1 / divisor)
    if site[0].tensor.dtype == np.int64:
        return cast_to(b, b.apply("DIV", *(cast_to(b, view, np.int32) for view in site.operands)), np.int64)
    return b.apply("DIV", site[0], site[1])


@writes("Pow")
def power(b: Builder, site: Site) -> View:
    x, exponent = site[0], _single(site[1]) if site[0].shape == site.shape else None
    if exponent in (2, 3):
        return functools.reduce(functools.partial(b.apply, "MUL"), [x] * int(exponent))
    if exponent in (0.5, -0.5):
        return b.apply("SQRT" if exponent > 0 else "RSQRT", x)
    return b.apply("POW", x, cast_to(b, site[1], FLOAT if x.tensor.is_real else x.tensor.dtype))


@writes("Clip")
def clip(b: Builder, site: Site) -> View:
    x, bounds = site[0], (site.given(1), site.given(2))
    low, high = (None if bound is None else _single(bound) for bound in bounds)
    if x.tensor.is_real and (low, high) == (0, 6):
        return b.apply("RELU6", x)
    if bounds[0] is not None and (low is None or low > -1e30):
        x = b.apply("RELU", x) if low == 0 and x.tensor.is_real else b.apply("MAXIMUM", x, bounds[0])
    return x if bounds[1] is None or (high is not None and high > 1e30) else b.apply("MINIMUM", x, bounds[1])


@writes("PRelu")
def prelu(b: Builder, site: Site) -> View:
    if (slope := _single(site[1])) is not None:
        return b.apply("LEAKY_RELU", site[0], alpha=slope)
    return b.apply("PRELU", site[0], site[1])


@writes("Where")
def where(b: Builder, site: Site) -> View:
    return b.apply("SELECT_V2", *site.operands, dtype=held_type(site.node.outputs[0].dtype))


@writes("Cast", "CastLike")
def cast(b: Builder, site: Site) -> View:
    return cast_to(b, site[0], held_type(site.node.outputs[0].dtype))


def cast_to(b: Builder, x: View, dtype: type | np.dtype[np.generic]) -> View:
    if dtype == (FLOAT if x.tensor.is_real else x.tensor.dtype):
        return x
    return b.apply("CAST", x, dtype=dtype)


@writes("Identity")
def identity(b: Builder, site: Site) -> View:
    return site[0]


@writes("Dropout")
def dropout(b: Builder, site: Site) -> View:
    if site.fixed(2, "training mode"):
        raise Unwritable("it is in training mode. Export the model for inference")
    return site[0]


def _leaky_relu(b: Builder, x: View, alpha: float = 0.01) -> View:
    return b.apply("LEAKY_RELU", x, alpha=alpha)


def _gelu(b: Builder, x: View, approximate: str = "none") -> View:
    return b.apply("GELU", x, approximate=approximate == "tanh")


def _selu(b: Builder, x: View, alpha: float = 1.6732632, gamma: float = 1.050701) -> View:
    return b.apply("MUL", _elu(b, x, alpha), gamma)


def _elu(b: Builder, x: View, alpha: float = 1.0) -> View:
    if alpha == 1:
        return b.apply("ELU", x)
    return b.apply("ADD", b.apply("RELU", x), b.apply("MUL", b.apply("ELU", b.apply("MINIMUM", x, 0)), alpha))


def _celu(b: Builder, x: View, alpha: float = 1.0) -> View:
    return b.apply("ELU", x) if alpha == 1 else b.apply("MUL", b.apply("ELU", b.apply("MUL", x, 1 / alpha)), alpha)


def _hard_sigmoid(b: Builder, x: View, alpha: float = 0.2, beta: float = 0.5) -> View:
    return b.apply("MINIMUM", b.apply("RELU", b.apply("ADD", b.apply("MUL", x, alpha), beta)), 1)


def _softplus(b: Builder, x: View) -> View:
    """max(x, 0) + log(1 + exp(-|x|)), which cannot overflow."""
    small = b.apply("EXP", b.apply("MUL", b.apply("ABS", x), -1))
    return b.apply("ADD", b.apply("RELU", x), b.apply("LOG", b.apply("ADD", small, 1)))


def _erf(b: Builder, x: View) -> View:
    t = b.apply("DIV", 1, b.apply("ADD", b.apply("MUL", b.apply("ABS", x), _ERF_RATE), 1))
    series = b.apply("MUL", t, _ERF_TERMS[0])
    for term in _ERF_TERMS[1:]:
        series = b.apply("MUL", b.apply("ADD", series, term), t)
    size = b.apply("SUB", 1, b.apply("MUL", series, b.apply("EXP", b.apply("MUL", b.apply("MUL", x, x), -1))))
    return b.apply("SELECT_V2", b.apply("LESS", x, 0, dtype=bool), b.apply("MUL", size, -1), size, dtype=FLOAT)


def _swish(b: Builder, x: View, alpha: float = 1.0) -> View:
    return b.apply("MUL", x, b.apply("LOGISTIC", x if alpha == 1 else b.apply("MUL", x, alpha)))


def _is_inf(b: Builder, x: View, detect_negative: int = 1, detect_positive: int = 1) -> View:
    if detect_negative and detect_positive:
        return b.apply("EQUAL", b.apply("ABS", x), math.inf, dtype=bool)
    return b.apply("EQUAL", x, math.inf if detect_positive else -math.inf if detect_negative else math.nan, dtype=bool)


# Each takes the builder, the input, and the node's attributes.
_CURVES: dict[str, Callable[..., View]] = {
    "Neg": lambda b, x: b.apply("MUL", x, -1),
    "Reciprocal": lambda b, x: b.apply("DIV", 1, x),
    "LeakyRelu": _leaky_relu,
    "Gelu": _gelu,
    "Elu": _elu,
    "Selu": _selu,
    "Celu": _celu,
    "HardSigmoid": _hard_sigmoid,
    "Swish": _swish,
    "Softplus": _softplus,
    "Softsign": lambda b, x: b.apply("DIV", x, b.apply("ADD", b.apply("ABS", x), 1)),
    "Mish": lambda b, x: b.apply("MUL", x, b.apply("TANH", _softplus(b, x))),
    "Erf": _erf,
    "IsNaN": lambda b, x: b.apply("NOT_EQUAL", x, x, dtype=bool),
    "IsInf": _is_inf,
}


@writes(*_CURVES)
def curve(b: Builder, site: Site) -> View:
    return _CURVES[kind(site.node)](b, site[0], **site.node.attrs)

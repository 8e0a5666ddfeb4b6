"""RNN, GRU and LSTM, unrolled: the length is fixed, and every step shares the weights."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import helper

from qcompiler.exporters.litert.builder import Builder, View
from qcompiler.exporters.litert.graph import FLOAT, Unwritable, constant
from qcompiler.exporters.litert.writers.products import product
from qcompiler.exporters.litert.writers.table import Site, writes
from qcompiler.ir.program import kind

_FUNCTIONS = {b"sigmoid": "LOGISTIC", b"tanh": "TANH", b"relu": "RELU"}
_USUAL = {"RNN": ["TANH"], "GRU": ["LOGISTIC", "TANH"], "LSTM": ["LOGISTIC", "TANH", "TANH"]}


class _Cell:
    """One direction of a layer. Its state is the hidden vector, and for an LSTM the cell's too."""

    def __init__(self, b: Builder, site: Site, direction: int, functions: list[str]) -> None:
        self.b, self.site, self.functions, self.size = b, site, functions, site[2].shape[2]

        def own(view: View) -> View:
            return b.reshape(b.slice(view, {0: range(direction, direction + 1)}), view.shape[1:])

        self.forward, self.back = (own(site[index]).transposed((1, 0)) for index in (1, 2))
        gates, biases = self.back.shape[1], site.given(3)
        self.biases = [None if biases is None else b.slice(own(biases), {0: range(i, i + gates)}) for i in (0, gates)]
        zeros = View.plain(constant("", np.zeros((site[0].shape[1], self.size), FLOAT)))
        given = [site.given(index) for index in ((5, 6) if kind(site.node) == "LSTM" else (5,))]
        self.state = [zeros if view is None else own(view) for view in given]

    def linear(self, x: View, weights: View, bias: View | None) -> View:
        result = product(self.b, x, weights)
        return result if bias is None else self.b.apply("ADD", result, bias)

    def part(self, view: View, first: int, count: int = 1) -> View:
        return self.b.slice(view, {-1: range(first * self.size, (first + count) * self.size)})

    def rnn(self, x: View) -> list[View]:
        total = self.b.apply("ADD", x, self.linear(self.state[0], self.back, self.biases[1]))
        return [self.b.apply(self.functions[0], total)]

    def gru(self, x: View) -> list[View]:
        apply, part, (hidden,), bias = self.b.apply, self.part, self.state, self.biases[1]
        back = self.linear(hidden, self.back, bias)
        gates = apply(self.functions[0], apply("ADD", part(x, 0, 2), part(back, 0, 2)))
        if self.site.attribute("linear_before_reset", 0):
            kept = apply("MUL", part(gates, 1), part(back, 2))
        else:
            kept = self.linear(apply("MUL", part(gates, 1), hidden), part(self.back, 2), bias and part(bias, 2))
        new = apply(self.functions[1], apply("ADD", part(x, 2), kept))
        return [apply("ADD", new, apply("MUL", part(gates, 0), apply("SUB", hidden, new)))]

    def lstm(self, x: View) -> list[View]:
        apply, part, (hidden, cell) = self.b.apply, self.part, self.state
        total = apply("ADD", x, self.linear(hidden, self.back, self.biases[1]))
        gates, new = apply(self.functions[0], part(total, 0, 3)), apply(self.functions[1], part(total, 3))
        cell = apply("ADD", apply("MUL", part(gates, 2), cell), apply("MUL", part(gates, 0), new))
        return [apply("MUL", part(gates, 1), apply(self.functions[2], cell)), cell]

    def run(self, backwards: bool) -> list[View]:
        """The node's outputs, for this direction."""
        b, (length, batch, _) = self.b, self.site[0].shape
        step: Callable[[View], list[View]] = getattr(self, kind(self.site.node).lower())
        inputs, outputs = self.linear(self.site[0], self.forward, self.biases[0]), {}
        for time in range(length)[:: -1 if backwards else 1]:
            self.state = step(b.reshape(b.slice(inputs, {0: range(time, time + 1)}), inputs.shape[1:]))
            outputs[time] = b.reshape(self.state[0], (1, 1, batch, self.size))
        sequence = b.join([outputs[time] for time in range(length)], 0)
        return [sequence, *(b.reshape(view, (1, batch, self.size)) for view in self.state)]


@writes(*_USUAL)
def recurrent(b: Builder, site: Site) -> list[View]:
    directions, usual = site[1].shape[0], _USUAL[kind(site.node)]
    named = site.attribute("activations")
    functions = [_FUNCTIONS.get(n.lower(), "") for n in helper.get_attribute_value(named)] if named else usual * 2
    lengths = site.fixed(4, "sequence length")
    is_cut = lengths is not None and (lengths != site[0].shape[0]).any()
    if is_cut or site.given(7) or not all(functions) or any(map(site.attribute, ("clip", "layout", "input_forget"))):
        raise Unwritable("only the plain form is written, with whole sequences and no peepholes or clip. Export it so")
    is_reversed = site.attribute("direction", "forward") == "reverse"
    runs = [_Cell(b, site, i, functions[i * len(usual) :]).run(is_reversed or i == 1) for i in range(directions)]
    return [b.join(views, -3) for views in zip(*runs, strict=True)]

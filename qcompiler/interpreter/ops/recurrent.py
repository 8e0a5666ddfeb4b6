"""LSTM, GRU and RNN: torch's fused kernels where the attributes allow, and otherwise step by step."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.interpreter.ops.elementwise import hard_sigmoid
from qcompiler.interpreter.ops.indexing import reverse_sequence
from qcompiler.interpreter.ops.registry import register_op

Activation = Literal[
    "Relu", "Tanh", "Sigmoid", "Softsign", "Softplus",
    "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh", "HardSigmoid", "Elu",
]  # fmt: skip
Gate = Callable[[Tensor], Tensor]

# Each function, with its default alpha and beta if it takes them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "Relu": (torch.relu, ()),
    "Tanh": (torch.tanh, ()),
    "Sigmoid": (torch.sigmoid, ()),
    "Softsign": (F.softsign, ()),
    "Softplus": (F.softplus, ()),
    "Affine": (lambda x, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "LeakyRelu": (F.leaky_relu, (0.01,)),
    "ThresholdedRelu": (lambda x, alpha: F.threshold(x, alpha, 0.0), (1.0,)),
    "ScaledTanh": (lambda x, alpha, beta: alpha * torch.tanh(beta * x), (1.0, 1.0)),
    "HardSigmoid": (lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta), (0.2, 0.5)),
    "Elu": (F.elu, (1.0,)),
}


class Cell(NamedTuple):
    """One direction's recurrent weights and gate functions. `variant` is input_forget or linear_before_reset."""

    weight: Tensor
    bias: Tensor
    peepholes: Tensor | None
    gates: list[Gate]
    clip: float | None
    variant: int

    def gate(self, index: int, x: Tensor) -> Tensor:
        return self.gates[index](x if self.clip is None else x.clamp(-self.clip, self.clip))


def _rnn_step(cell: Cell, projected: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.gate(0, projected + F.linear(h, cell.weight, cell.bias))]


def _gru_step(cell: Cell, projected: Tensor, h: Tensor) -> list[Tensor]:
    split = 2 * h.shape[-1]
    gates = cell.gate(0, projected[:, :split] + F.linear(h, cell.weight[:split], cell.bias[:split]))
    update, reset = gates.chunk(2, -1)
    weight, bias = cell.weight[split:], cell.bias[split:]
    past = reset * F.linear(h, weight, bias) if cell.variant else F.linear(reset * h, weight, bias)
    return [(1 - update) * cell.gate(1, projected[:, split:] + past) + update * h]


def _lstm_step(cell: Cell, projected: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    i, o, f, candidate = (projected + F.linear(h, cell.weight, cell.bias)).chunk(4, -1)
    peep_i, peep_o, peep_f = (0, 0, 0) if cell.peepholes is None else cell.peepholes.chunk(3)
    i = cell.gate(0, i + peep_i * c)
    f = 1 - i if cell.variant else cell.gate(0, f + peep_f * c)
    c = f * c + i * cell.gate(1, candidate)
    return [cell.gate(0, o + peep_o * c) * cell.gates[2](c), c]


class Kind(NamedTuple):
    step: Callable[..., list[Tensor]]
    state_count: int
    activations: list[str]
    kernel: Callable[..., Any]
    kernel_order: list[int]  # ONNX's gates in the order of torch's
    kernel_variant: int


_KINDS = {
    "RNN": Kind(_rnn_step, 1, ["Tanh"], torch.rnn_tanh, [0], 0),
    "GRU": Kind(_gru_step, 1, ["Sigmoid", "Tanh"], torch.gru, [1, 0, 2], 1),
    "LSTM": Kind(_lstm_step, 2, ["Sigmoid", "Tanh", "Tanh"], torch.lstm, [0, 2, 3, 1], 0),
}


def _recurrent(kind: Kind) -> Callable[..., tuple[Tensor, ...]]:
    def op(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        h: Tensor | None = None,
        c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        activation_alpha: list[float] | None = None,
        activation_beta: list[float] | None = None,
        activations: list[Activation] | None = None,
        clip: float | None = None,
        direction: Literal["forward", "reverse", "bidirectional"] = "forward",
        hidden_size: int = 0,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Tensor, ...]:
        x, variant, count = x.transpose(0, layout), input_forget or linear_before_reset, len(kind.activations)
        zeros = w.new_zeros(len(w), x.shape[1], hidden_size or r.shape[2])
        initial = [zeros if state is None else state.transpose(0, layout) for state in (h, c)[: kind.state_count]]
        biases = (w.new_zeros(len(w), 2 * w.shape[1]) if b is None else b).chunk(2, 1)
        names = list(activations or kind.activations * len(w))
        gates = _gates(names, activation_alpha or [], activation_beta or [])
        if lengths is not None and bool((lengths == len(x)).all()):
            lengths = None
        standard = clip is None and peepholes is None and lengths is None and variant == kind.kernel_variant
        runs = []
        for side in range(len(w)):
            backwards, own = side == 1 or direction == "reverse", slice(side * count, (side + 1) * count)
            steps, states = _reversed(x, lengths) if backwards else x, [state[side] for state in initial]
            if standard and names[own] == kind.activations:
                y, *states = _fused(kind, steps, states, [w[side], r[side], biases[0][side], biases[1][side]])
            else:
                peeps = None if peepholes is None else peepholes[side]
                step = partial(kind.step, Cell(r[side], biases[1][side], peeps, gates[own], clip, variant))
                y, *states = _stepwise(step, F.linear(steps, w[side], biases[0][side]), states, lengths)
            runs.append((_reversed(y, lengths) if backwards else y, *states))
        y, *final = (torch.stack(parts) for parts in zip(*runs, strict=True))
        return y.permute(2, 1, 0, 3) if layout else y.transpose(0, 1), *(state.transpose(0, layout) for state in final)

    return op


def _gates(names: list[str], alphas: list[float], betas: list[float]) -> list[Gate]:
    """Each function takes the next alpha and beta only if it has a use for them."""
    queues = iter(alphas), iter(betas)

    def bound(name: str) -> Gate:
        function, defaults = _ACTIVATIONS[name]
        values = [next(queue, default) for queue, default in zip(queues, defaults, strict=False)]
        return lambda x: function(x, *values)

    return [bound(name) for name in names]


def _reversed(x: Tensor, lengths: Tensor | None) -> Tensor:
    return x.flip(0) if lengths is None else reverse_sequence(x, lengths)


def _fused(kind: Kind, x: Tensor, states: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    gates = (weight.chunk(len(kind.kernel_order)) for weight in weights)
    weights = [torch.cat([parts[index] for index in kind.kernel_order]) for parts in gates]
    dtype = weights[0].dtype
    initial = [state[None].to(dtype).contiguous() for state in states]
    options = (
        True,
        1,
        0.0,
        torch.is_grad_enabled(),
        False,
        False,
    )  # biases, layers, dropout, train, two-way, batch first
    with torch.autocast("cpu", enabled=False):  # oneDNN has half-precision recurrent kernels for few processors
        y, *final = kind.kernel(x.to(dtype), initial if len(initial) > 1 else initial[0], weights, *options)
    return [y, *(state[0] for state in final)]


def _stepwise(
    step: Callable[..., list[Tensor]], projected: Tensor, states: list[Tensor], lengths: Tensor | None
) -> list[Tensor]:
    outputs = []
    for time, row in enumerate(projected.unbind()):
        new = step(row, *states)
        if lengths is None:
            states = new
            outputs.append(new[0])
        else:
            running = (time < lengths)[:, None]
            states = [torch.where(running, *pair) for pair in zip(new, states, strict=True)]
            outputs.append(torch.where(running, new[0], 0))
    if lengths is not None:
        states = [torch.where(lengths[:, None] > 0, state, 0) for state in states]
    return [torch.stack(outputs), *states]


for _op_type, _kind in _KINDS.items():
    register_op(_op_type)(_recurrent(_kind))

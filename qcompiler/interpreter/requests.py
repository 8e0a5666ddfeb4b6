"""From the tensors that a user names to requests for their Hessians."""

from __future__ import annotations

from typing import Literal

from qcompiler.errors import ConfigError, suggestion
from qcompiler.interpreter.hessian import Request
from qcompiler.ir.layers import Layer, weight_axes, weight_indices
from qcompiler.ir.program import Program, Tensor, is_constant, kind, position, producer, rank


def requests_for(
    program: Program, of: str | list[str], per: Literal["tensor", "channel", "element"], axis: int | None, each: bool
) -> dict[str, Request]:
    """By tensor name; with `each`, for every sample apart. Without an `axis`, channels are those of the layer."""
    return {
        tensor.name: Request(tensor.name, per, _channel_axis(program, tensor) if axis is None else axis, each)
        for tensor in _chosen(program, of)
    }


def _chosen(program: Program, of: str | list[str]) -> list[Tensor]:
    weighted = [node for node in program.nodes() if weight_indices(node)]
    if of == "weights":
        return [node.inputs[index] for node in weighted for index in weight_indices(node)]
    if of == "activations":
        outputs = (layer.output if (layer := Layer.of(program, node)) else node.outputs[0] for node in weighted)
        return [output for output in outputs if output.name]
    tensors, names = program.tensors(), [of] if isinstance(of, str) else of
    for name in (name for name in names if name not in tensors):
        raise ConfigError(f"the model has no tensor '{name}'.{suggestion(name, ['weights', 'activations', *tensors])}")
    return [tensors[name] for name in names]


def _channel_axis(program: Program, tensor: Tensor) -> int:
    if is_constant(tensor):
        users = (node for node in tensor.outputs if position(node.inputs, tensor) in weight_indices(node))
        axis = next((weight_axes(node, tensor.values)[0] for node in users), 0)
        return -1 if axis is None else axis
    neighbours = (Layer.making(program, tensor), *(Layer.of(program, node) for node in tensor.outputs))
    if layer := next(filter(None, neighbours), None):
        return layer.axis
    is_lookup = (node := producer(tensor)) is not None and kind(node) == "Gather"
    return 1 if (rank(tensor) or 0) > 3 and not is_lookup else -1

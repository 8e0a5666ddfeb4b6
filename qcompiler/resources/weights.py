"""The bytes that weights take in the target's memory, which may differ from what they take in the file."""

from __future__ import annotations

import math

from qcompiler.ir.kernels import all_weights
from qcompiler.ir.layers import Layer, weight_axes
from qcompiler.ir.program import Node, Program, Tensor
from qcompiler.ir.quantizer import Format


def stored_bytes(size: int, channels: int, format: Format | None, in_file: bool = False) -> int:
    """Of `size` weights in `channels` output channels: the packed integers and their codebook. None is float32.

    `in_file` is for a target that keeps them in the file's own type, which may be wider than the format.
    """
    if format is None:
        return 4 * size
    padded = math.ceil(channels / format.channel_group) * format.channel_group
    table = (1 << format.bits) * (format.table_bits or 0)
    return math.ceil((size // channels * padded * (format.storage_bits if in_file else format.bits) + table) / 8)


def weight_bytes(program: Program) -> dict[str, int]:
    """By the weight's name, so that a shared one counts once. Scales and biases are not counted."""
    found = {}
    for node in program.nodes():
        for _, weight in all_weights(node):
            slot = program.plan.slots.get(weight.name)
            channels = output_channels(program, node, weight)
            found[weight.name] = stored_bytes(weight.values.size, channels, None if slot is None else slot.format)
    return found


def output_channels(program: Program, node: Node, weight: Tensor) -> int:
    if (layer := Layer.of(program, node)) is not None:
        return layer.channels
    axis = weight_axes(node, weight.values)[0]
    return int(weight.shape[axis]) if axis is not None else int(weight.shape[-1]) if len(weight.shape) > 1 else 1

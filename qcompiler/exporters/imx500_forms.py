"""Bringing ops to the forms that torch exports as they are, and that Sony's converter takes. No value changes."""

from __future__ import annotations

import numpy as np
import torch

from qcompiler.errors import ModelError
from qcompiler.exporters.litert.source import Source
from qcompiler.interpreter.ops.convolution import Window
from qcompiler.ir import ops
from qcompiler.ir.layers import weight_indices
from qcompiler.ir.program import Node, Program, kind, producer, rank

_POOLS = ("MaxPool", "AveragePool")


def fit_to_converter(source: Source) -> None:
    """Every shape must be known."""
    program = source.program
    _refuse_shapes(program)
    for pool in program.nodes(*_POOLS):
        _pad_first(source, pool)
    for resize in program.nodes("Resize"):
        _repeat_as_torch(resize)
    for layer in program.nodes("MatMul"):
        if weight_indices(layer) and rank(layer.inputs[0]) == 3:
            _add_axis(source, layer)
    program.tidy()


def _refuse_shapes(program: Program) -> None:
    for tensor in program.graph.inputs:
        if tensor.shape[:1] != [1]:
            raise ModelError(
                f"input '{tensor.name}' has the shape {tuple(tensor.shape)}, and Sony's converter takes a batch of "
                "one. Export the float model with a first dimension that is 1 or free."
            )
    for node in program.nodes("Conv", "ConvTranspose", "Resize", *_POOLS):
        if rank(node.inputs[0]) != 4:
            raise ModelError(
                f"the {node.op} '{node.name}' is not two-dimensional, and Sony's converter takes no other. "
                "Give a 1-D layer a height of 1 in the float model."
            )


def _pad_first(source: Source, pool: Node) -> None:
    """torch's pools pad both ends alike, and the converter's round no size up. A Pad does either."""
    program, x, get = source.program, pool.inputs[0], pool.attrs.get
    shaped = torch.empty(x.shape, device="meta")
    window = Window.on(
        shaped, get("kernel_shape"), get("strides"), get("dilations"), get("pads"), get("auto_pad", "NOTSET")
    )
    overhang = window.overhang(shaped, get("ceil_mode", 0))
    pool.attrs["ceil_mode"] = 0
    if window.suits_torch_pools and not any(overhang):
        return
    if kind(pool) == "AveragePool" and (any(overhang) or not get("count_include_pad")):
        raise ModelError(
            f"the AveragePool '{pool.name}' has windows cut short at one end, which Sony's converter cannot average. "
            "In the float model, pad both ends alike, and turn ceil_mode off."
        )
    ends = [end + extra for end, extra in zip(window.ends, overhang, strict=True)]
    pads = program.constant(f"{pool.name}.pads", np.array([0, 0, *window.begins, 0, 0, *ends]))
    neutral = _lowest(source, pool) if kind(pool) == "MaxPool" else 0
    fill = program.constant(f"{pool.name}.fill", np.array(neutral, np.float32))
    pool.inputs[0] = program.add("Pad", [x, pads, fill], f"{x.name}_padded", pool)
    pool.attrs.update(auto_pad="NOTSET", pads=[0] * 4)


def _lowest(source: Source, node: Node | None) -> float:
    """The bottom of the grid that the node's input is on."""
    while node is not None and ops.op(node).keeps_grid:
        if (slot := source.snaps.get(node.name)) is not None and slot.quantizer is not None:
            return float(slot.quantizer.scale.max()) * slot.quantizer.low
        node = producer(node.inputs[0])
    return -np.inf


def _repeat_as_torch(resize: Node) -> None:
    """By whole factors, these ways to find the nearest pixel all repeat each one, and torch has one of them."""
    get, sizes = resize.attrs.get, zip(resize.inputs[0].shape, resize.outputs[0].shape, strict=True)
    way = get("coordinate_transformation_mode", "half_pixel"), get("nearest_mode", "round_prefer_floor")
    is_centred = way[0] in ("half_pixel", "pytorch_half_pixel") and way[1].startswith("round")
    if get("mode", "nearest") == "nearest" and is_centred and not any(after % before for before, after in sizes):
        resize.attrs.update(coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _add_axis(source: Source, layer: Node) -> None:
    """A dense layer takes 2 or 4 axes. The added one goes only after the quantizer, so that the kernel stays whole."""
    program, last = source.program, layer
    while last.name not in source.snaps:
        readers = last.outputs[0].outputs
        if not readers or not all(ops.op(reader).elementwise for reader in readers):
            return
        last = readers[0]
    x, (wide, y) = layer.inputs[0], program.detach_output(last, f"{last.outputs[0].name}_4d")
    shapes = [program.constant(f"{layer.name}.shape", np.array(shape)) for shape in ([1, *x.shape], y.shape)]
    layer.inputs[0], wide.shape = program.add("Reshape", [x, shapes[0]], f"{x.name}_4d", layer), None
    program.add("Reshape", [wide, shapes[1]], y, last)

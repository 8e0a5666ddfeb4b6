"""Putting a float graph on integer kernels, wherever its SNAPs say that the values are integers anyway.

An op computes on integers if its inputs are on grids and its result is rounded next. Any other computes in float,
between DEQUANTIZE and QUANTIZE. Either way the result is the QDQ model's, but for how a kernel rounds.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from qcompiler.exporters.litert import grids
from qcompiler.exporters.litert.fusing import ACTIVATION
from qcompiler.exporters.litert.graph import FLOAT, LOWEST, SNAP, Graph, Op, Tensor, constant
from qcompiler.exporters.litert.kernels import CLAMPS, LAYERS, kernel
from qcompiler.ir.quantizer import Quantizer

_WIDENED = 128  # int16 holds an int8 grid in steps this much finer, whatever its zero point
_COARSER = 2  # a kernel's own grid may stand in for one whose steps are finer by this much
_MOST_GAIN = 256  # from a layer's sums to its output, in XNNPACK
_SUM_SHIFT = {8: 20, 16: 15}  # ADD and SUB rescale by less than 2 to this power
_POINTWISE = {"strideH": 1, "strideW": 1}


class Integers:
    """Makes `graph` from a float one. The caller provides its inputs through `forms`, and collects its outputs."""

    def __init__(self, source: Graph, for_micro: bool) -> None:
        self.source, self.for_micro, self.graph = source, for_micro, Graph()
        self.wanted = _wanted(source)
        self.forms: dict[Tensor, Tensor] = {}  # what stands for each tensor of the source
        self._converted: dict[Tensor, list[Tensor]] = {}
        self._dynamic: set[Tensor] = set()

    def run(self) -> None:
        for op in self.source.ops:
            inputs = [self.form(tensor) for tensor in op.inputs]
            if op.code != SNAP:
                made = self._on_integers(op, inputs)
                self.forms.update(zip(op.outputs, self._in_float(op, inputs) if made is None else [made], strict=True))
            elif (grid := op.options["grid"]) is not None:
                self.forms[op.outputs[0]] = self.on(inputs[0], grid)
            else:
                self.forms[op.outputs[0]] = inputs[0]
                self._dynamic.add(op.outputs[0])

    def form(self, tensor: Tensor) -> Tensor:
        return self.forms.get(tensor, tensor)

    def on(self, tensor: Tensor, grid: Quantizer | None) -> Tensor:
        """The tensor's values rounded to `grid`, or without one as floats."""
        known = self._converted.setdefault(tensor, [tensor])
        found = next((each for each in known if each.grid is grid or grids.same(each.grid, grid)), None)
        if found is None:
            known.append(found := self._convert(tensor, grid))
        return found

    def _convert(self, tensor: Tensor, grid: Quantizer | None) -> Tensor:
        if tensor.data is not None and grid is not None:
            with np.errstate(over="ignore"):
                return constant(tensor.name, grid.quantize(tensor.values), grid)
        if (
            tensor.data is not None
            and tensor.grid is not None
            and (grids.bits(tensor.grid) > 8 or tensor.data.ndim < 2)
        ):
            return constant(tensor.name, tensor.values)
        converted = Tensor(tensor.name, tensor.shape, FLOAT if grid is None else grid.dtype, grid)
        return self.graph.add("DEQUANTIZE" if grid is None else "QUANTIZE", [tensor], converted)

    def _add(self, op: Op, inputs: list[Tensor], grid: Quantizer) -> Tensor:
        return self.graph.add(op.code, inputs, replace(op.outputs[0], dtype=grid.dtype, grid=grid), **op.options)

    def _in_float(self, op: Op, inputs: list[Tensor]) -> list[Tensor]:
        options = op.options
        if self._is_hybrid(op, inputs):
            inputs = [self.on(inputs[0], None), inputs[1], self.on(inputs[2], None)]
            options = {**options, "asymmetricQuantizeInputs": True}
        elif op.code not in ("ARG_MAX", "ARG_MIN") or inputs[0].dtype != np.int8:  # those need only the order
            inputs = [self.on(tensor, None) for tensor in inputs]
        self.graph.ops.append(Op(op.code, inputs, op.outputs, options))
        return op.outputs

    def _is_hybrid(self, op: Op, inputs: list[Tensor]) -> bool:
        """That kernel rounds each row to 8 bits by itself, multiplies integers, and gives floats.

        It stands in for a dynamic quantizer. After a fixed one it rounds a second time, which is worth it for a
        sequence's many rows.
        """
        if op.code != "FULLY_CONNECTED" or self.for_micro or not _is_weight(op, inputs[1]):
            return False
        return op.inputs[0] in self._dynamic or (inputs[0].dtype == np.int8 and math.prod(inputs[0].shape[:-1]) > 1)

    def _on_integers(self, op: Op, inputs: list[Tensor]) -> Tensor | None:
        if not op.outputs[0].is_real or not any(tensor.grid is not None for tensor in inputs):
            return None
        if kernel(op).grid == "moves":
            return self._move(op, inputs)
        variables = [tensor for tensor in inputs if tensor.is_real and tensor.data is None]
        given = [tensor.grid for tensor in variables if tensor.grid is not None]
        if not given or len(given) < len(variables):
            return None
        wanted = self.wanted.get(op.outputs[0]) or _exact_result(op, inputs, given[0])
        if wanted is None:
            return None
        if op.code in CLAMPS and grids.same(given[0], wanted) and _is_within(wanted, *CLAMPS[op.code]):
            return inputs[0]
        bits = max(map(grids.bits, (*given, wanted)))
        grid = kernel(op).fixed.get(bits) or _widened(given[0] if kernel(op).grid == "kept" else wanted, bits)
        if not _has_kernel(op, bits) or (kernel(op).fixed and grid.scale > _COARSER * wanted.scale):
            return None
        operands = self._layer(op, inputs, grid) if op.code in LAYERS else self._operands(op, inputs, grid)
        if operands is None:
            return None
        if self.for_micro and op.code == "FULLY_CONNECTED" and operands[1].is_int4:
            return self._as_convolution(op, operands, grid)
        return self._add(op, operands, grid)

    def _as_convolution(self, op: Op, operands: list[Tensor], grid: Quantizer) -> Tensor:
        """On microcontrollers, only convolutions read int4 weights that have a scale for each channel."""
        x, weights, bias = operands
        rows, (channels, width) = math.prod(x.shape[:-1]), weights.shape
        inputs = [self.graph.reshaped(x, (1, 1, rows, width)), self.graph.reshaped(weights, (channels, 1, 1, width))]
        options = {key: item for key, item in op.options.items() if key == ACTIVATION} | _POINTWISE
        result = Tensor(op.outputs[0].name, (1, 1, rows, channels), grid.dtype, grid)
        return self.graph.reshaped(self.graph.add("CONV_2D", [*inputs, bias], result, **options), op.outputs[0].shape)

    def _move(self, op: Op, inputs: list[Tensor]) -> Tensor | None:
        """On the inputs' grid if they share one. Else on the grid that comes next, since the order does not matter."""
        reals = [tensor for tensor in inputs if tensor.is_real]
        leaders = [tensor for tensor in reals if tensor.data is None] or reals
        grid = leaders[0].grid
        if grid is None or grid.axis is not None or not all(_lies_on(op, tensor, grid) for tensor in reals):
            grid = self.wanted.get(op.outputs[0]) if any(t.grid and t.grid.axis is None for t in leaders) else None
        if grid is None or not _has_kernel(op, max(grids.bits(grid), 8)):
            return None
        if grids.bits(grid) == 4:
            grid = replace(grid, low=-128, high=127)
        inputs = [self.on(tensor, grid) if tensor.is_real else tensor for tensor in inputs]
        last = inputs[-1].data
        if op.code in ("MAXIMUM", "MINIMUM") and last is not None and inputs[0].shape == op.outputs[0].shape:
            if (last == (grid.low if op.code == "MAXIMUM" else grid.high)).all():
                return inputs[0]
        elif op.code == "PADV2" and last == grid.zero_point:
            op, inputs = replace(op, code="PAD"), inputs[:2]
        return self._add(op, inputs, grid)

    def _operands(self, op: Op, inputs: list[Tensor], result: Quantizer) -> list[Tensor] | None:
        bits, chosen = grids.bits(result), []
        for tensor in inputs:
            grid = _operand_grid(tensor, bits) if tensor.is_real else None
            if tensor.is_real and grid is None:
                return None
            chosen.append(grid)
        largest = max(float(grid.scale) for grid in chosen if grid is not None)
        if op.code in ("ADD", "SUB") and 2 * largest >= float(result.scale) * 2 ** _SUM_SHIFT[bits]:
            return None
        return [self.on(tensor, grid) for tensor, grid in zip(inputs, chosen, strict=True)]

    def _layer(self, op: Op, inputs: list[Tensor], result: Quantizer) -> list[Tensor] | None:
        bits, place, weights = grids.bits(result), kernel(op).data, inputs[1]
        source = inputs[place].grid
        if source is None or weights.grid is None or not _is_weight(op, weights):
            return None
        source = _widened(source, bits)
        scale = source.scale * weights.grid.scale
        bias = _bias(inputs[-1], grids.grid(scale, np.zeros_like(scale), 32, 0 if scale.ndim else None), bits)
        if bias is None or (scale >= _MOST_GAIN * result.scale).any():
            return None
        operands = [*inputs[:-1], bias]
        operands[place] = self.on(inputs[place], source)
        is_read = op.code != "TRANSPOSE_CONV" if bits == 8 else op.code == "FULLY_CONNECTED" and not self.for_micro
        operands[1] = weights if is_read else _unpacked(weights)  # not every kernel reads int4
        return operands


def _wanted(graph: Graph) -> dict[Tensor, Quantizer | None]:
    """For each tensor, the grid that all its readers round it to: at once, or after ops that rounding commutes with."""
    wanted: dict[Tensor, Quantizer | None] = dict.fromkeys(graph.outputs)
    for op in reversed(graph.ops):
        commutes = kernel(op).grid == "moves" or op.code in CLAMPS
        grid = op.options["grid"] if op.code == SNAP else wanted.get(op.outputs[0]) if commutes else None
        for tensor in (tensor for tensor in op.inputs if tensor.is_real):
            wanted[tensor] = grid if tensor not in wanted or grids.same(wanted[tensor], grid) else None
    return wanted


def _exact_result(op: Op, inputs: list[Tensor], grid: Quantizer) -> Quantizer | None:
    """A grid that holds the op's results as they are, so that it can stay on integers though no rounding follows."""
    if op.code == "RELU":
        return grid
    factor = next((_single(tensor) for tensor in inputs if tensor.data is not None), None)
    if op.code != "MUL" or not factor or op.options or (factor < 0 and grids.bits(grid) > 8):
        return None
    return grids.grid(
        grid.scale * abs(factor), grid.zero_point if factor > 0 else -1 - grid.zero_point, grids.bits(grid)
    )


def _single(tensor: Tensor) -> float | None:
    values = tensor.values
    return float(values.flat[0]) if values.min() == values.max() and np.isfinite(values.flat[0]) else None


def _has_kernel(op: Op, bits: int) -> bool:
    return {8: kernel(op).int8, 16: kernel(op).int16}.get(bits) is not None


def _is_within(grid: Quantizer, low: float, high: float) -> bool:
    return tuple(grid.quantize(np.array([low, high], FLOAT))) == (grid.low, grid.high)


def _lies_on(op: Op, tensor: Tensor, grid: Quantizer) -> bool:
    if tensor.data is None or grids.same(tensor.grid, grid):
        return grids.same(tensor.grid, grid) and not (grids.bits(grid) == 16 and grid.zero_point)
    values = tensor.values
    if op.code == "PADV2" and values == LOWEST:
        return True
    with np.errstate(over="ignore"):
        return bool((grid.fake(values) == values).all())


def _widened(grid: Quantizer, bits: int) -> Quantizer:
    return grid if grids.bits(grid) == bits else grids.grid(grid.scale / _WIDENED, bits=16)


def _operand_grid(tensor: Tensor, bits: int) -> Quantizer | None:
    """A grid of that width which holds the operand exactly. A single number always has one."""
    if (grid := _unpacked(tensor).grid) is not None and grid.axis is None and grids.bits(grid) <= bits:
        return None if grids.bits(grid) == 16 and grid.zero_point else _widened(grid, bits)
    if tensor.data is None or (value := _single(tensor)) is None:
        return None
    return grids.grid(abs(value) / (2 ** (bits - 1) - 1) or 1.0, bits=bits)


def _is_weight(op: Op, weights: Tensor) -> bool:
    """Whether a layer's integer kernel reads them."""
    grid, axis = weights.grid, 3 if op.code == "DEPTHWISE_CONV_2D" else 0
    if weights.data is None or grid is None:
        return False
    return grids.bits(grid) <= 8 and grid.axis in (None, axis) and not grid.zero_point.any()


def _unpacked(tensor: Tensor) -> Tensor:
    if tensor.grid is None or not tensor.is_int4:
        return tensor
    return replace(tensor, grid=replace(tensor.grid, low=-128, high=127))


def _bias(bias: Tensor, grid: Quantizer, bits: int) -> Tensor | None:
    """In steps of the layer's sums, as int32, or as int64 beside 16-bit activations. None if it does not fit."""
    steps = bias.values / grid.scale.astype(np.float64)
    is_in_steps = bias.grid is not None and np.allclose(bias.grid.scale, grid.scale, rtol=1e-6, atol=0)
    if is_in_steps and bias.grid is not None and bias.data is not None:  # float32 would lose a large one's last bits
        steps = bias.data - bias.grid.zero_point
    dtype = np.int32 if bits == 8 else np.int64
    if not (np.abs(steps.astype(np.float64)) <= np.iinfo(dtype).max).all():
        return None
    return constant(bias.name, np.rint(steps).astype(dtype), grid)

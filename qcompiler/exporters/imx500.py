"""What Sony's converter takes: torch's own export of the model, with the quantizer ops of `mct_quantizers`.

Those ops hold a threshold where QDQ holds a scale: the real that lies one step past the highest integer.
"""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from mct_quantizers import pytorch_quantizers as sony
from torch.overrides import TorchFunctionMode

from qcompiler import targets
from qcompiler.errors import ModelError
from qcompiler.exporters.imx500_forms import fit_to_converter
from qcompiler.exporters.litert.grids import span
from qcompiler.exporters.litert.source import Source
from qcompiler.frontends.silence import gist, silenced
from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.opsets import upgrade
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Node, Program, rewrite, value
from qcompiler.ir.quantizer import Quantizer
from qcompiler.log import listing
from qcompiler.targets.conformance import refusals
from qcompiler.targets.matching import Matcher
from qcompiler.targets.predicates import holds

_OPSET = 20  # the converter's last, and the first with Gelu
_DOMAIN = "mct_quantizers"
_TABLE_BITS = 8
_AGAIN = "Quantize the float model with --target imx500."


def write(model: Model, feeds: Mapping[str, Array]) -> tuple[bytes, dict[str, tuple[float, float]]]:
    """The file for one sample of the shapes in `feeds`, and the range of each quantized input."""
    source = Source.of(upgrade(model, _OPSET))
    if not source.snaps:
        raise ModelError(f"the model has no quantized activation, and the IMX500 has no floats. {_AGAIN}")
    source.settle(feeds)
    program = source.program
    _refuse_ops(program)
    fit_to_converter(source)
    module, tensors = Interpreter(serialize.write(program).to_proto()), program.tensors()
    for node in program.nodes("Identity"):
        if node.name in source.snaps:
            module.attach(node.outputs[0].name, _activation_quantizer(source.snaps[node.name]))
    for slot in program.plan.of("weight", "constant"):
        if slot.tensor in tensors:
            module.attach(slot.tensor, _weight_quantizer(slot, tensors[slot.tensor].values))
    outputs = [info.name for info in model.proto.graph.output]
    ends = (slot for slot in source.snaps.values() if slot.tensor in module.input_names)
    ranges = {slot.tensor: span(_symmetric(slot)) for slot in ends}
    return _exported(module, {name: feeds[name] for name in module.input_names}, outputs), ranges


def has_shifts(model: Model) -> bool:
    """Whether a constant is added to an activation before it is quantized."""
    return any(holds("shift", node) for node in Source.of(model).program.nodes("Add"))


def _refuse_ops(program: Program) -> None:
    if refused := list(refusals(program, Matcher(targets.load("imx500")))):
        ops = {node.name: node.op for node in program.nodes()}
        names = [each.node for each in refused]
        lacked = " or ".join(dict.fromkeys(ops[name] for name in names))
        raise ModelError(f"Sony's converter has no {lacked} ({listing(names)}). Build the float model with other ops.")


Hook = Callable[[torch.Tensor], torch.Tensor]


def _activation_quantizer(slot: Slot) -> Hook:
    grid, bits = _symmetric(slot), slot.format.bits
    is_whole = (grid.low, grid.high) == _levels(bits, grid.signed) and grid.table is None
    if grid.axis is not None or not is_whole or not _is_power_of_two(grid):
        raise ModelError(f"'{slot.tensor}' is {slot.format}, and the IMX500 has power-of-two activations. {_AGAIN}")
    threshold = float(grid.scale) * (grid.high + 1)
    return _traceable(sony.ActivationPOTInferableQuantizer(bits, [threshold], grid.signed))


def _weight_quantizer(slot: Slot, values: Array) -> Hook:
    grid, bits = _symmetric(slot), slot.format.bits
    low, high = _levels(bits if grid.table is None else _TABLE_BITS, signed=True)
    integers = grid.quantize(values)
    if grid.block_size or integers.min(initial=0) < low or integers.max(initial=0) > high:
        raise ModelError(f"'{slot.tensor}' is {slot.format}, and the IMX500 has signed weights in no blocks. {_AGAIN}")
    thresholds = (grid.scale.ravel().astype(np.float64) * (high + 1)).tolist()
    layout = {"threshold": thresholds, "per_channel": grid.axis is not None, "channel_axis": grid.axis}
    if grid.table is not None:
        table = np.pad(grid.table, (0, 2**bits - len(grid.table)), "edge").tolist()
        return _traceable(sony.WeightsLUTSymmetricInferableQuantizer(bits, table, input_rank=values.ndim, **layout))
    kind = sony.WeightsPOTInferableQuantizer if _is_power_of_two(grid) else sony.WeightsSymmetricInferableQuantizer
    return _traceable(kind(bits, **layout))


def _symmetric(slot: Slot) -> Quantizer:
    if slot.quantizer is None or slot.quantizer.zero_point.any():
        raise ModelError(f"'{slot.tensor}' has a zero point, and the IMX500 has none. {_AGAIN}")
    return slot.quantizer


def _levels(bits: int, signed: bool) -> tuple[int, int]:
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if signed else (0, 2**bits - 1)


def _is_power_of_two(grid: Quantizer) -> bool:
    return bool(np.all(np.frexp(grid.scale)[0] == 0.5))


def _traceable(quantizer: Any) -> Hook:
    """It is then exported as one op of its own domain, and not as QuantizeLinear."""
    quantizer.enable_custom_impl()
    hook: Hook = quantizer
    return hook


class _FixedSizes(TorchFunctionMode):
    """The tracer would record every look at a size as ops, where the converter wants constants."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Size):
            return torch.Size([int(size) for size in result])
        return int(result) if func in (torch.Tensor.numel, torch.Tensor.size) else result


class _Traced(torch.nn.Module):
    def __init__(self, module: Interpreter) -> None:
        super().__init__()
        self.model = module

    def forward(self, *inputs: torch.Tensor) -> Any:
        with _FixedSizes():
            return self.model(*inputs)


def _exported(module: Interpreter, feeds: Mapping[str, Array], outputs: list[str]) -> bytes:
    """Only the tracing exporter knows the quantizers' ops."""
    file, inputs = io.BytesIO(), tuple(torch.tensor(array) for array in feeds.values())
    names: dict[str, Any] = {"input_names": list(feeds), "output_names": outputs}
    try:
        with silenced():
            torch.onnx.export(_Traced(module).eval(), inputs, file, opset_version=_OPSET, dynamo=False, **names)  # type: ignore[arg-type]
    except RuntimeError as error:
        raise ModelError(f"torch cannot export the model: {gist(error)}. Build it without that op.") from error
    return file.getvalue()


def in_standard_ops(content: bytes) -> Model:
    """An exported file with each of Sony's quantizers spelled out, so that any runtime can run it."""
    program = serialize.read(Model.from_proto(onnx.load_from_string(content)))
    for node in program.nodes("Identity"):  # torch stores equal constants once
        if value(node, 0) is not None:
            program.bypass(node)
    for node in (node for node in program.nodes() if node.domain == _DOMAIN):
        attributes, is_table = node.attrs, "lut_values_bitwidth" in node.attrs
        signed = bool(attributes["signed"])
        low, high = _levels(attributes["lut_values_bitwidth" if is_table else "num_bits"], signed)
        scale = np.asarray(attributes.get("threshold", value(node, len(node.inputs) - 1)), np.float32) / (high + 1)
        axis = attributes["channel_axis"] if attributes.get("per_channel") else None
        scale = scale.reshape(() if axis is None else -1)
        table = np.unique(node.inputs[1].values) if is_table else None
        grid = Quantizer(scale, np.zeros(scale.shape, np.int32), low, high, signed, axis, table=table)
        if (weights := value(node, 0)) is not None:
            program.redirect(node.outputs[0], program.constant(node.outputs[0].name, grid.fake(weights)))
        else:
            _spell_out(program, node, grid)
    program.tidy()
    standard = serialize.write(program)
    imports = [entry for entry in standard.proto.opset_import if entry.domain != _DOMAIN]
    del standard.proto.opset_import[:]
    standard.proto.opset_import.extend(imports)
    return standard


def _spell_out(program: Program, node: Node, grid: Quantizer) -> None:
    scale, low, high = (
        program.constant("grid", np.asarray(each, np.float32)) for each in (grid.scale, grid.low, grid.high)
    )
    steps = program.add("Round", [program.add("Div", [node.inputs[0], scale], "steps", node)], "rounded", node)
    rewrite(node, "Mul", [program.add("Clip", [steps, low, high], "integers", node), scale])

"""From a trained module back into a Program, refusing whatever a file could not reproduce."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from qcompiler.errors import VerificationError
from qcompiler.ir import serialize
from qcompiler.ir.model import Array, Model
from qcompiler.ir.plan import Slot
from qcompiler.ir.program import Program, is_constant
from qcompiler.ir.quantizer import Format, Quantizer
from qcompiler.qdq.emit import emit
from qcompiler.training.module import QuantizedModule
from qcompiler.training.quantizers import TrainableQuantizer

_PROBES = 512
_OFF_GRID = 0.02  # of a step


def to_model(module: QuantizedModule) -> Model:
    """The module's graph with its present integers and scales, not yet verified."""
    held = [tensor for tensor in module.skeleton.proto.graph.initializer if tensor.external_data]
    types = {tensor.name: onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type) for tensor in held}
    weights = {name: as_array(module.constant(name)).astype(dtype, copy=False) for name, dtype in types.items()}
    program = serialize.read(Model(module.skeleton.proto, weights))
    serialize.infer_types(program)
    program.plan = module.plan.copy()
    write_back(module, program)
    return emit(program, module.target) if program.plan.slots else serialize.write(program)


def write_back(module: QuantizedModule, program: Program) -> None:
    """Put the module's parameters and grids into the program that it was made from."""
    with evaluating(module):
        for name, tensor in program.tensors().items():
            if is_constant(tensor) and (name in program.plan.slots or tensor.values.dtype.kind == "f"):
                values = as_array(module.constant(name)).astype(tensor.values.dtype)
                if module.constant(name).requires_grad and (np.isfinite(values) < np.isfinite(tensor.values)).any():
                    raise _diverged(name)
                tensor.values = values
        program.plan.corrections = {}
        for slot in program.plan.slots.values():
            if isinstance(quantizer := module.quantizer(slot.tensor), TrainableQuantizer):
                if slot.role == "activation" and slot.format.bits != quantizer.start.format.bits:
                    program.plan.schedule = None  # its cuts were counted at the other width
                _update(slot, quantizer, None if slot.role == "activation" else module.constant(slot.tensor))


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradients; then every part is in the mode that it had."""
    modes = [(each, each.training) for each in module.modules()]
    try:
        module.eval()
        with torch.no_grad():
            yield
    finally:
        for each, training in modes:
            each.training = training


def as_array(tensor: Tensor) -> Array:
    """It may share the tensor's memory."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).detach().cpu().contiguous().numpy()


def _update(slot: Slot, trained: TrainableQuantizer, values: Tensor | None) -> None:
    quantizer, earlier = trained.export(), slot.integers
    if not np.isfinite(quantizer.scale).all() or (values is not None and values.isnan().any()):
        raise _diverged(slot.tensor)
    slot.format, slot.quantizer = trained.start.format, quantizer
    if fault := _fault(quantizer, slot.format, trained.start.quantizer):
        raise VerificationError(f"the quantizer of '{slot.tensor}' must be {slot.format}, but {fault}.")
    if values is None:
        probe = _probe(quantizer)
        got, wanted = as_array(trained(torch.from_numpy(probe).to(trained.initial_scale.device))), quantizer.fake(probe)
    else:
        got = as_array(trained(values.float()))
        slot.integers = quantizer.quantize(got)
        if earlier is not None and slot.role == "bias":  # a float32 cannot tell all int32s apart
            slot.integers = np.where(quantizer.dequantize(earlier) == as_array(values), earlier, slot.integers)
        wanted = quantizer.dequantize(slot.integers)
    step = np.abs(quantizer.spread(quantizer.scale, got.shape))
    if not (np.abs(got - wanted) <= _OFF_GRID * step + 1e-6 * np.abs(wanted)).all():
        raise VerificationError(
            f"the {type(trained).__name__} of '{slot.tensor}' computes what QuantizeLinear cannot. In eval mode, it "
            "must round to the grid of its scale() and zero_point()."
        )


def _fault(quantizer: Quantizer, format: Format, start: Quantizer) -> str | None:
    if quantizer.scale.shape != start.scale.shape or quantizer.zero_point.shape != start.scale.shape:
        return f"its scale and zero point do not both have the shape {start.scale.shape}"
    if (quantizer.scale * np.sign(start.scale) <= 0)[start.scale != 0].any():
        return "its scale has reached zero"
    if format.power_of_two and (np.frexp(quantizer.scale)[0] != 0.5).any():
        return "its scale is not a power of two"
    if format.symmetric and quantizer.zero_point.any():
        return "its zero point is not 0"
    return None


def _probe(quantizer: Quantizer) -> Array:
    """Values across the range and past its ends, none near a tie, in a shape that the quantizer takes."""
    steps = np.rint(np.linspace(quantizer.low - 2, quantizer.high + 2, _PROBES)) + np.resize([-0.3, 0.3], _PROBES)
    if quantizer.axis is None:
        shape: tuple[int, ...] = (_PROBES,)
    elif quantizer.block_size:
        shape = tuple(np.repeat(quantizer.scale, quantizer.block_size, quantizer.axis).shape)
    elif quantizer.axis < 0:
        shape = (_PROBES, quantizer.scale.size, *[1] * (-quantizer.axis - 1))
    else:
        shape = (*[1] * quantizer.axis, quantizer.scale.size, _PROBES)
    return quantizer.dequantize(np.resize(steps, shape))


def _diverged(name: str) -> VerificationError:
    return VerificationError(f"training has diverged: '{name}' or its scale is not finite. Lower the learning rate.")

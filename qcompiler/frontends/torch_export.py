"""Exporting a torch model with the freest batch size under which it still matches its source."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.utils import _pytree as pytree

from qcompiler.data.spec import Array, InputSpec
from qcompiler.errors import DataError, ModelError
from qcompiler.frontends import dynamo
from qcompiler.frontends.equivalence import (
    TOLERANCE,
    ExampleFn,
    Feeds,
    Runner,
    output_difference,
    random_batch,
    resized,
    sample_count,
)
from qcompiler.frontends.naming import name_graph
from qcompiler.frontends.silence import gist
from qcompiler.frontends.torch_blame import first_wrong_module
from qcompiler.frontends.torch_module import ROOT, Arguments, Flat, bind, borrowed, to_array, to_tensors, unwrapped
from qcompiler.frontends.torch_qat import freeze, unrounded
from qcompiler.ir.model import graphs, rename_tensors
from qcompiler.ir.program import Names

# A model, and why its batch size is fixed, if it is.
Converted = tuple[onnx.ModelProto, str | None]

_FIXED_SIZES = (1, 2, 3, 4, 8, 16, 32, 64)
_WEIGHTED_OPS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "GRU", "RNN")
_HALF_TOLERANCE = 3e-2


def convert_module(module: torch.nn.Module, example: ExampleFn | None, nones: Sequence[str] = ()) -> Converted:
    """`nones` are the keys under which the data has None."""
    if example is None:
        raise DataError("an nn.Module does not say what input it takes. Pass data too: one batch is enough.")
    module = unwrapped(module)
    given = example(None)
    names, arrange = bind(module, list(given), nones)
    batch = {
        name: array.astype(np.float32) if array.dtype.kind == "f" or "float" in array.dtype.name else array
        for name, array in zip(names, given.values(), strict=True)
    }
    source = Flat(module, arrange)
    with borrowed(module):
        module.eval()
        is_qat = freeze(module)
        # torch takes an axis of size 1 for a constant, so trace with more and check with 1.
        traced, single = resized(batch, max(sample_count(batch), 2)), resized(batch, 1)
        try:
            model = _export(source, traced, dynamic=True)
            other = single if _failure(source, single) is None else resized(batch, sample_count(traced) + 1)
            _check(source, unrounded(model) if is_qat else model, [traced, other])
        except ModelError:
            fixed = _batch_that_runs(source, batch)
            model = _export(source, fixed, dynamic=False)
            batches = [resized(batch, sample_count(fixed), start) for start in range(sample_count(batch))]
            _check(source, unrounded(model) if is_qat else model, batches)
            return model, "the module depends on it. Look for a size written into forward, or a loop over the batch."
        return model, None


def convert_program(program: torch.export.ExportedProgram, example: ExampleFn | None) -> Converted:
    _refuse_training_mode(program)
    program = _on_cpu(program)
    specs = _input_specs(program)
    given = example(specs) if example else _stored_example(program, specs)
    given = {spec.name: given[spec.name] for spec in specs}
    source = Flat(program.module(check_guards=False), lambda tensors: _arguments(program, tensors))
    source.wrapped.validate_inputs = False  # type: ignore[assignment]
    sizes = {spec.shape[0] for spec in specs if spec.shape}
    size = next(iter(sizes)) if len(sizes) == 1 else None
    with borrowed(source.wrapped, as_float32=False):
        if isinstance(size, int) and (model := _with_free_batch(source, specs, given, size)):
            return model, None
        batch = resized(given, size) if isinstance(size, int) else given
        batches = _batches_in_range(program, batch, size) if isinstance(size, str) else [batch]
        model = _finish(source, _translate(program, ""), batches[0])
        _check(source, model, batches)
    advice = "the program was exported for that size. Export it with dynamic_shapes, or pass the nn.Module."
    return model, advice if isinstance(size, int) else None


def _export(source: Flat, batch: Feeds, *, dynamic: bool) -> onnx.ModelProto:
    _run(source, batch)
    count = sample_count(batch)
    axes = [[0] if dynamic and array.shape[:1] == (count,) else [] for array in batch.values()]
    try:
        program = dynamo.capture(source, to_tensors(batch), axes)
    except Exception as error:
        raise ModelError(
            f"torch cannot export {_culprit(error, source)}: {dynamo.reason(error)}. "
            "Its forward must not branch on a tensor's values or leave torch; torch.where and torch.cond can be used."
        ) from error
    model = _translate(program, ROOT)
    return _finish(source, model, batch, shared_batch=True)


def _translate(program: torch.export.ExportedProgram, root: str) -> onnx.ModelProto:
    try:
        return dynamo.translate(program, root)
    except Exception as error:
        raise ModelError(
            f"torch cannot turn the model into ONNX: {dynamo.reason(error)}. Write that part with other operators."
        ) from error


def _finish(source: Flat, model: onnx.ModelProto, batch: Feeds, *, shared_batch: bool = False) -> onnx.ModelProto:
    """Name everything, and refuse a model that is not plain ONNX."""
    outputs = [name for name, _ in _run(source, batch)]
    if not outputs:
        raise ModelError("the module returns no tensor. Return tensors, or tuples, lists or dicts of them.")
    if len(outputs) != len(model.graph.output) or len(batch) != len(model.graph.input):
        raise ModelError(
            "the exported model has other inputs or outputs than its source: it writes to a buffer or an input, "
            "or returns plain numbers. Make forward a pure function from tensors to tensors."
        )
    name_graph(model.graph, list(batch), outputs)
    _name_weights(model.graph, source.wrapped)
    for node in (node for graph in graphs(model.graph) for node in graph.node):
        if node.domain not in ("", "ai.onnx"):
            raise ModelError(f"'{node.name}' needs the custom op {node.domain}::{node.op_type}. Use standard ops.")
    firsts = [dim.dim_param for value in model.graph.input for dim in value.type.tensor_type.shape.dim[:1]]
    symbols = [symbol for symbol in firsts if symbol]
    _name_batch_axis(model.graph, set(symbols if shared_batch else symbols[:1]))
    return model


def _name_weights(graph: onnx.GraphProto, module: torch.nn.Module) -> None:
    """Parameters and buffers go by their paths; what was computed from them goes by the node that reads it."""
    paths = {
        *dict(module.named_parameters(remove_duplicate=False)),
        *dict(module.named_buffers(remove_duplicate=False)),
    }
    nodes = [node for part in graphs(graph) for node in part.node]
    unique = Names([*(value.name for value in graph.input), *(name for node in nodes for name in node.output)], first=1)
    roles = {
        name: f"{node.name}/{'weight' if index == 1 and node.op_type in _WEIGHTED_OPS else 'constant'}"
        for node in reversed(nodes)
        for index, name in enumerate(node.input)
    }
    names = {}
    for weight in graph.initializer:
        path = dynamo.below(ROOT, weight.name)
        names[weight.name] = unique.fresh(path if path in paths else roles.get(weight.name, path))
    rename_tensors(graph, names)


def _name_batch_axis(graph: onnx.GraphProto, symbols: set[str]) -> None:
    for part in graphs(graph):
        for value in (*part.input, *part.output, *part.value_info):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param in symbols:
                    dim.dim_param = "batch"


def _culprit(error: BaseException, source: Flat) -> str:
    """The innermost module that was running when `error` was raised."""
    paths = {id(module): path for path, module in source.wrapped.named_modules()}
    path, trace = "", error.__traceback__
    while trace:
        path, trace = paths.get(id(trace.tb_frame.f_locals.get("self")), path), trace.tb_next
    return _describe(path)


def _describe(path: str) -> str:
    return f"module '{path}'" if path else "the top module"


def _run(source: Flat, batch: Feeds) -> list[tuple[str, Array]]:
    try:
        return source.run(batch)
    except Exception as error:
        given = ", ".join(f"'{name}' {array.dtype}{list(array.shape)}" for name, array in batch.items())
        raise ModelError(
            f"{_culprit(error, source)} fails on the input {given}: {gist(error)}. "
            "Check the data's shape, type and layout."
        ) from error


def _failure(source: Flat, batch: Feeds) -> ModelError | None:
    try:
        _run(source, batch)
    except ModelError as error:
        return error
    return None


def _batch_that_runs(source: Flat, batch: Feeds) -> Feeds:
    for size in _FIXED_SIZES:
        if _failure(source, resized(batch, size)) is None:
            return resized(batch, size)
    raise DataError(str(_failure(source, batch)))


def _check(source: Flat, model: onnx.ModelProto, batches: Sequence[Feeds]) -> None:
    runner = Runner(model)
    for batch in batches:
        expected, actual = [array for _, array in _run(source, batch)], runner(batch)
        if sample_count(batch) == 1:  # a bare squeeze() in the module drops a batch axis that the model keeps
            pairs = zip(expected, actual.values(), strict=True)
            expected = [old[None] if (1, *old.shape) == new.shape else old for old, new in pairs]
        if how := _difference(expected, actual):
            raise ModelError(
                f"the converted model differs from PyTorch, first in "
                f"{_describe(first_wrong_module(source, model, batch))}: {how}. Make sure that this module is "
                "deterministic in eval mode and keeps no state, or write it with other operators."
            )


def _difference(expected: Sequence[Array], actual: Feeds) -> str | None:
    is_half = any(array.dtype == np.float16 for array in expected)
    return output_difference(expected, actual, _HALF_TOLERANCE if is_half else TOLERANCE)


def _with_free_batch(source: Flat, specs: Sequence[InputSpec], batch: Feeds, size: int) -> onnx.ModelProto | None:
    """Trace a fixed-size program again, and keep that if at other sizes each sample gets the answer it got before."""
    count = max(sample_count(batch), 2)
    count += count == size
    try:
        tensors = to_tensors(resized(batch, count))
        shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        for tensor, spec in zip(tensors, specs, strict=True):
            axes = [axis for axis, length in enumerate(spec.shape or ()) if axis == 0 or isinstance(length, str)]
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        args, kwargs = source.arrange(tensors)
        # Traced without a wrapper around it, a graph module keeps its nodes' module paths.
        program = torch.export.export(source.wrapped, tuple(args), dict(kwargs), dynamic_shapes=shapes, strict=False)
        model = _finish(source, _translate(program, ""), resized(batch, size), shared_batch=True)
        runner = Runner(model)
        chunks = [[array for _, array in _run(source, resized(batch, size, at))] for at in range(0, count, size)]
        if any(array.shape[:1] != (size,) for array in chunks[0]):
            return None
        expected = [np.concatenate(parts) for parts in zip(*chunks, strict=True)]
        same = not any(_difference([rows[:n] for rows in expected], runner(resized(batch, n))) for n in (1, count))
    except Exception:  # torch has many ways to say that a size is baked in
        return None
    return model if same else None


def _batches_in_range(program: torch.export.ExportedProgram, batch: Feeds, symbol: str) -> list[Feeds]:
    """Two batch sizes that the program allows."""
    limits = next((limits for name, limits in program.range_constraints.items() if str(name) == symbol), None)
    if limits is None:  # the size is an expression, such as 2 * s0
        return [batch]
    low, high = max(int(limits.lower), 1), int(min(limits.upper, 1 << 30))
    size = min(max(sample_count(batch), low), high)
    return [resized(batch, size), resized(batch, size + 1 if size < high else low)]


def _refuse_training_mode(program: torch.export.ExportedProgram) -> None:
    for node in program.graph.nodes:
        schema = getattr(node.target, "_schema", None)
        given = dict(zip((arg.name for arg in schema.arguments), node.args, strict=False)) if schema else {}
        drops = given.get("train") is True and (given.get("p") or given.get("dropout"))
        if drops or (given.get("training") is True and given.get("running_mean") is not None):
            raise ModelError(
                f"the program was exported in training mode (see its '{node.name}'). "
                "Call model.eval() before torch.export.export."
            )


def _on_cpu(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    from torch.export.passes import move_to_device_pass

    if all(tensor.device.type == "cpu" for tensor in program.state_dict.values()):
        return program
    return move_to_device_pass(copy.deepcopy(program), "cpu")


def _user_inputs(program: torch.export.ExportedProgram) -> list[Any]:
    return [spec.arg for spec in program.graph_signature.input_specs if spec.kind == InputKind.USER_INPUT]


def _input_specs(program: torch.export.ExportedProgram) -> list[InputSpec]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes if node.op == "placeholder"}
    specs = []
    for argument in _user_inputs(program):
        if isinstance(argument, ConstantArgument):
            continue
        value = values[argument.name]
        if not isinstance(value, torch.Tensor) or value.dtype == torch.bfloat16:
            raise ModelError(f"input '{argument.name}' is not a tensor that ONNX Runtime takes. Export with float32.")
        shape = tuple(size if isinstance(size, int) else str(size) for size in value.shape)
        specs.append(InputSpec(argument.name, torch.empty(0, dtype=value.dtype).numpy().dtype, shape))
    return specs


def _arguments(program: torch.export.ExportedProgram, tensors: Sequence[torch.Tensor]) -> Arguments:
    remaining = iter(tensors)
    leaves = [arg.value if isinstance(arg, ConstantArgument) else next(remaining) for arg in _user_inputs(program)]
    args, kwargs = pytree.tree_unflatten(leaves, program.call_spec.in_spec)
    return args, kwargs


def _stored_example(program: torch.export.ExportedProgram, specs: Sequence[InputSpec]) -> Feeds:
    stored = [leaf for leaf in pytree.tree_leaves(program.example_inputs) if isinstance(leaf, torch.Tensor)]
    if len(stored) != len(specs):
        return random_batch(specs)
    batch = {spec.name: to_array(tensor) for spec, tensor in zip(specs, stored, strict=True)}
    # People export with torch.empty and torch.zeros, on which a check would prove nothing.
    noise = random_batch([InputSpec(name, array.dtype, array.shape) for name, array in batch.items()])
    return {
        name: noise[name] if array.dtype.kind == "f" and _is_blank(array) else array for name, array in batch.items()
    }


def _is_blank(array: Array) -> bool:
    return array.size > 1 and (not np.isfinite(array).all() or array.min() == array.max())

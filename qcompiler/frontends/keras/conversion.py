"""From a Keras model object to ONNX: its inputs and outputs, the trace between them, and the check."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import onnx
import torch

from qcompiler.data.spec import Array, InputSpec
from qcompiler.errors import DataError, ModelError
from qcompiler.frontends.equivalence import (
    TOLERANCE,
    ExampleFn,
    Feeds,
    Runner,
    difference,
    output_difference,
    random_batch,
    resized,
    sample_count,
)
from qcompiler.frontends.keras.graph import Graph, Traced, as_array, channels_first, onnx_type, storage_type
from qcompiler.frontends.keras.interception import intercepted
from qcompiler.frontends.keras.tracing import Tracer, describe
from qcompiler.frontends.naming import name_graph
from qcompiler.frontends.silence import gist

# Keras computes a mixed-precision model in 16 bits, and the converted one runs in float32.
_HALF_TOLERANCE = 0.1


@dataclass(frozen=True)
class _Source:
    """A model, its inputs, and how a list of those becomes the arguments of its call."""

    model: Any
    specs: list[InputSpec]
    arrange: Callable[[list[Any]], Sequence[Any]]

    def call(self, inputs: list[Any]) -> Any:
        options = {"training": False} if "training" in inspect.signature(self.model.call).parameters else {}
        return self.model(*self.arrange(inputs), **options)

    def run(self, batch: Feeds) -> list[Array]:
        try:
            outputs = self.call([keras.ops.convert_to_tensor(array.copy(), array.dtype) for array in batch.values()])
        except Exception as error:
            given = ", ".join(f"'{name}' {array.dtype}{list(array.shape)}" for name, array in batch.items())
            raise DataError(
                f"the Keras model fails on the input {given}: {gist(error)}. "
                "Give data of the shape, type and range that it takes."
            ) from error
        return [as_array(output) for output in keras.tree.flatten(outputs) if output is not None]


def convert_model(model: Any, example: ExampleFn | None) -> onnx.ModelProto:
    if not isinstance(model, keras.Layer):
        raise ModelError(f"this {type(model).__name__} is not a Keras 3 model. Save it as .h5, and pass that file.")
    source, batch = _with_example(model, example)
    if not model.built:
        source.run(batch)
    sizes = {spec.shape[0] for spec in source.specs if spec.shape}
    size = next((size for size in sizes if isinstance(size, int)), None) if None not in sizes else None
    count = sample_count(batch)
    batches = [resized(batch, size)] if size else [batch, resized(batch, 1 if count > 1 else 2)]
    # In this scope, what a layer assigns to its weights or seeds is forgotten afterwards.
    with keras.StatelessScope(), torch.no_grad():
        source.run(batches[0])  # so that data that does not fit is reported as such
        tracer = Tracer()
        converted, names = _trace(source, tracer)
        # Real runs come last: a layer that keeps its latest result must not be left with a traced one.
        expected = [source.run(feeds) for feeds in batches]
        runner, tolerance = Runner(converted), _tolerance(model)
        for feeds, outputs in zip(batches, expected, strict=True):
            if how := output_difference(outputs, runner(feeds), tolerance):
                raise ModelError(
                    f"the converted model differs from Keras, first in "
                    f"{first_wrong_layer(source, tracer, converted, names, feeds) or describe(model, '')}: {how}. "
                    "Make sure that this layer is deterministic at inference, or write it with other operations."
                )
    _name_output_axes(converted.graph, batches, expected)
    return converted


def _with_example(model: Any, example: ExampleFn | None) -> tuple[_Source, Feeds]:
    graph = model._functional if isinstance(model, keras.Sequential) else model
    if isinstance(graph, keras.Function):
        if unfit := [x.name for x in graph.inputs if x.dtype in ("string", "bfloat16") or x.sparse]:
            raise ModelError(f"input '{unfit[0]}' is not a dense tensor of numbers. Convert the model after that step.")
        specs = [InputSpec(_input_name(x), np.dtype(x.dtype), tuple(x.shape)) for x in graph.inputs]
        given = example(specs) if example else random_batch(specs)
        source = _Source(model, specs, lambda inputs: [keras.tree.pack_sequence_as(graph._inputs_struct, inputs)])
        return source, {spec.name: given[spec.name] for spec in specs}

    given = example(None) if example else _batch_from_build(model)
    signature = inspect.signature(model.call).parameters.values()
    required = [p.name for p in signature if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    unnamed = all(key.isdigit() for key in given)
    if len(required) > 1 and set(required) == set(given):
        given = {name: given[name] for name in required}
    defaults = required if len(required) == len(given) else [f"input_{index}" for index in range(len(given))]
    names = defaults if unnamed else list(given)
    batch = {
        name: array.astype(np.float32) if "float" in array.dtype.name else array
        for name, array in zip(names, given.values(), strict=True)
    }
    specs = [InputSpec(name, array.dtype, (None, *array.shape[1:])) for name, array in batch.items()]
    forms: list[Callable[[list[Any]], Sequence[Any]]] = [
        lambda inputs: inputs,
        lambda inputs: [dict(zip(names, inputs, strict=True))],
        lambda inputs: [inputs],
    ]
    # A subclass does not say whether it takes a tensor, a dict or a list: use the first form that runs.
    usable = [len(required) == len(batch), not unnamed, len(batch) > 1]
    sources = [_Source(model, specs, form) for form, fits in zip(forms, usable, strict=True) if fits]
    for source in sources[:-1]:
        if _runs(source, batch):
            return source, batch
    return (sources[-1] if sources else _Source(model, specs, forms[0])), batch


def _runs(source: _Source, batch: Feeds) -> bool:
    try:
        with keras.StatelessScope():
            source.run(batch)
    except DataError:
        return False
    return True


def _input_name(x: Any) -> str:
    return str(x._keras_history.operation.name if x.name.startswith("keras_tensor") else x.name)


def _batch_from_build(model: Any) -> Feeds:
    shapes = list((getattr(model, "_build_shapes_dict", None) or {}).values())
    if len(shapes) != 1 or not all(size is None or isinstance(size, int) for size in shapes[0]):
        raise DataError(f"model '{model.name}' does not say what input it takes. Pass data too: one batch is enough.")
    return random_batch([InputSpec("0", np.dtype(np.float32), (None, *shapes[0][1:]))])


def _trace(source: _Source, tracer: Tracer) -> tuple[onnx.ModelProto, dict[str, str]]:
    """The ONNX model, and the names that it has for the traced tensors."""
    g = tracer.graph
    inputs = [_value_info(g.names.fresh("#"), spec.dtype, _input_dims(spec)) for spec in source.specs]
    traced = [_entered(g, value.name, spec, source.model) for value, spec in zip(inputs, source.specs, strict=True)]
    with tracer.tracing():
        results = source.call(traced)
    named = [(name, y) for name, y in _named_outputs(source.model, results) if y is not None]
    if not named:
        raise ModelError(f"model '{source.model.name}' returns no tensor.")
    outputs: list[onnx.ValueInfoProto] = []
    for _, y in named:
        dtype = keras.backend.standardize_dtype(y.dtype)
        value = g.held(y)
        if dtype in ("float16", "float64"):
            value = g.add("Cast", value, to=onnx_type(np.dtype(dtype)))
        elif not isinstance(y, Traced) or value in (known.name for known in (*inputs, *outputs)):
            value = g.add("Identity", value)
        outputs.append(_value_info(value, storage_type(dtype) if dtype == "bfloat16" else np.dtype(dtype), y.shape))
    model = g.finish(inputs, outputs)
    names = name_graph(model.graph, [spec.name for spec in source.specs], [name for name, _ in named], tracer.labels())
    return model, names


def _value_info(name: str, dtype: np.dtype[Any], shape: Sequence[int | str | None]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, onnx_type(dtype), list(shape))


def _input_dims(spec: InputSpec) -> list[int | str]:
    return [size or (f"{spec.name}_axis{axis}" if axis else "batch") for axis, size in enumerate(spec.shape or ())]


def _entered(g: Graph, value: str, spec: InputSpec, model: Any) -> Traced:
    """An input. An image is transposed at once, so that preprocessing and padding are not cut off from their Conv."""
    if spec.dtype != storage_type(spec.dtype.name):
        value = g.add("Cast", value, to=onnx_type("float32"))
    x = Traced(value, [size if isinstance(size, int) else None for size in spec.shape or ()], spec.dtype.name)
    layers = [layer for layer in model._flatten_layers() if getattr(layer, "data_format", "") == "channels_last"]
    if not any(len(getattr(layer, "kernel_size", ())) == x.ndim - 2 > 0 for layer in layers):
        return x
    order = channels_first(x.ndim)
    image = Traced(g.held(x, order), x.shape, x.dtype, order)
    image.views |= x.views
    return image


def _named_outputs(model: Any, results: Any) -> list[tuple[str, Any]]:
    """Outputs are named by their dict keys, or else by the layers that a functional model ends in."""
    graph = model._functional if isinstance(model, keras.Sequential) else model
    layers = graph.output_names if isinstance(graph, keras.Function) and isinstance(graph, keras.Model) else None
    return [
        (
            ".".join(map(str, path))
            if any(isinstance(key, str) for key in path)
            else layers[index]
            if layers
            else "output",
            y,
        )
        for index, (path, y) in enumerate(keras.tree.flatten_with_path(results))
    ]


def _name_output_axes(graph: onnx.GraphProto, batches: Sequence[Feeds], results: Sequence[Sequence[Array]]) -> None:
    counts = [(sample_count(batch),) for batch in batches]
    for output, *arrays in zip(graph.output, *results, strict=True):
        for axis, dim in enumerate(output.type.tensor_type.shape.dim):
            if not dim.HasField("dim_value"):
                is_batch = axis == 0 and [array.shape[:1] for array in arrays] == counts
                dim.dim_param = "batch" if is_batch else f"{output.name}_axis{axis}"


def _tolerance(model: Any) -> float:
    is_half = any(str(layer.compute_dtype).endswith("float16") for layer in model._flatten_layers())
    return _HALF_TOLERANCE if is_half else TOLERANCE


def first_wrong_layer(
    source: _Source, tracer: Tracer, converted: onnx.ModelProto, names: dict[str, str], batch: Feeds
) -> str | None:
    """Compare each layer's result in Keras with its tensor in ONNX, in the sequence in which the layers finish."""
    results: dict[Any, list[list[Any]]] = defaultdict(list)

    def record(op: Any, proceed: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outputs = proceed(*args, **kwargs)
        results[op].append([y if y is None else as_array(y) for y in keras.tree.flatten(outputs)])
        return outputs

    with intercepted(record):
        source.run(batch)
    tensors = [y for call in tracer.calls for y in call.outputs if isinstance(y, Traced)]
    values = Runner(converted, (names.get(y.value, "") for y in tensors))(batch)
    for call in tracer.calls:
        for y, expected in zip(call.outputs, results[call.op].pop(0) if results[call.op] else (), strict=False):
            if isinstance(y, Traced) and y.value in names:
                actual = values[names[y.value]].transpose(np.argsort(y.order))
                if difference(expected, actual, _tolerance(source.model)):
                    return describe(call.op, call.scope)
    return None

"""A graph as the bytes of a .tflite file."""

from __future__ import annotations

from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qcompiler.errors import ModelError
from qcompiler.exporters.litert.graph import Graph, Op, Tensor
from qcompiler.exporters.litert.kernels import kernel, version
from qcompiler.version import __version__

_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # kernels read weights where they lie in the file
_MOST_BYTES = 2**31 - 2**24
_LAST_OLD_CODE = 127  # older runtimes read an op's code from a signed byte


class _Buffer:
    """The schema's own class does not align its data."""

    def __init__(self, content: bytes) -> None:
        self.content = content

    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, len(self.content))
        data = builder.CreateByteVector(self.content)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, data)
        return schema.BufferEnd(builder)


def serialize(graph: Graph) -> bytes:
    """With one signature, whose names are those of the graph's inputs and outputs."""
    used = (*graph.inputs, *graph.outputs, *(tensor for op in graph.ops for tensor in (*op.inputs, *op.outputs)))
    numbers = {tensor: number for number, tensor in enumerate(dict.fromkeys(used))}
    buffers: dict[bytes, int] = {}  # equal constants share one
    codes: dict[tuple[str, int], int] = {}
    names: set[str] = set()
    subgraph = schema.SubGraphT(name="main")
    subgraph.tensors = [_tensor(tensor, buffers, names) for tensor in numbers]
    subgraph.inputs, subgraph.outputs = ([numbers[tensor] for tensor in ends] for ends in (graph.inputs, graph.outputs))
    subgraph.operators = [_operator(op, numbers, codes) for op in graph.ops]
    signature = schema.SignatureDefT(signatureKey="serving_default")
    signature.inputs, signature.outputs = (
        [schema.TensorMapT(name=tensor.name, tensorIndex=numbers[tensor]) for tensor in ends]
        for ends in (graph.inputs, graph.outputs)
    )
    model = schema.ModelT(version=_SCHEMA_VERSION, description=f"qcompiler {__version__}")
    model.subgraphs, model.signatureDefs = [subgraph], [signature]
    model.operatorCodes = [_code(*key) for key in codes]
    model.buffers = [schema.BufferT(), *map(_Buffer, buffers)]
    if (size := sum(map(len, buffers))) > _MOST_BYTES:
        raise ModelError(f"the weights take {size / 1e9:.1f} GB, and a .tflite file holds 2. Quantize them further.")
    builder = flatbuffers.Builder(size + 512 * len(numbers))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _tensor(tensor: Tensor, buffers: dict[bytes, int], names: set[str]) -> Any:
    grid = tensor.grid
    written = schema.TensorT(shape=list(tensor.shape), hasRank=True)
    written.type = getattr(schema.TensorType, "INT4" if tensor.is_int4 else tensor.dtype.name.upper())
    written.name = tensor.name if tensor.name and tensor.name not in names else f"{tensor.name}:{len(names)}"
    while written.name in names:
        written.name += "'"
    names.add(written.name)
    if tensor.data is not None:
        content = _two_to_a_byte(tensor.data) if tensor.is_int4 else tensor.data.tobytes()
        written.buffer = buffers.setdefault(content, len(buffers) + 1)
    if grid is not None:
        written.quantization = schema.QuantizationParametersT(
            scale=grid.scale.astype(np.float32).ravel(),
            zeroPoint=grid.zero_point.astype(np.int64).ravel(),
            quantizedDimension=grid.axis or 0,
        )
    return written


def _two_to_a_byte(integers: np.ndarray[Any, Any]) -> bytes:
    nibbles = np.pad(integers.ravel(), (0, integers.size % 2)).view(np.uint8) & 15
    return bytes((nibbles[::2] | nibbles[1::2] << 4).tobytes())


def _operator(op: Op, numbers: dict[Tensor, int], codes: dict[tuple[str, int], int]) -> Any:
    written = schema.OperatorT(opcodeIndex=codes.setdefault((op.code, version(op)), len(codes)))
    written.inputs, written.outputs = ([numbers[tensor] for tensor in side] for side in (op.inputs, op.outputs))
    if (table := kernel(op).options) is not None:
        extra = {"potScaleInt16": False} if op.code in ("ADD", "SUB") else {}
        written.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
        written.builtinOptions = getattr(schema, f"{table}OptionsT")(**op.options, **extra)
    return written


def _code(name: str, revision: int) -> Any:
    code = getattr(schema.BuiltinOperator, name)
    return schema.OperatorCodeT(deprecatedBuiltinCode=min(code, _LAST_OLD_CODE), builtinCode=code, version=revision)

"""Computing in float32, the one type that Q/DQ nodes take at every opset."""

from __future__ import annotations

import ml_dtypes
import numpy as np
from onnx import AttributeProto, TensorProto, TypeProto, helper, numpy_helper

from qcompiler.ir.layers import LINEAR
from qcompiler.ir.model import Array
from qcompiler.ir.program import Node, Program, Tensor, is_constant, kind, position, producer
from qcompiler.ir.serialize import element_type, infer_types
from qcompiler.log import Log

_WEIGHTED = (*LINEAR, "LSTM", "GRU", "RNN")


def use_float32(program: Program, log: Log) -> None:
    """Turn a model whose layers are float16, bfloat16 or float64 into float32, with Casts that keep its interface."""
    others = {np.dtype(dtype) for dtype in (np.float16, ml_dtypes.bfloat16, np.float64)}
    found = {np.dtype(t.dtype) for n in program.nodes(*_WEIGHTED) for t in n.inputs if t.dtype is not None} & others
    codes = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in found}
    if not found:
        return

    def affected(tensor: Tensor) -> bool:
        return tensor.dtype is not None and np.dtype(tensor.dtype) in found

    interface = {tensor.name for tensor in (*program.graph.inputs, *program.graph.outputs)}
    for tensor in program.graph.outputs:
        if tensor.dtype is None and _elements(program.declared[tensor.name].type).elem_type in codes:
            log.warn(f"The model keeps its types, as '{tensor.name}' is no tensor. Export it in float32.")
            return
    for node in program.nodes():
        _retype_attributes(node, found)
    for tensor in filter(affected, program.tensors().values()):
        if is_constant(tensor):
            tensor.values = _as_float32(tensor.values)
        elif tensor.name not in interface:
            tensor.dtype = np.dtype(np.float32)
    for name, info in program.declared.items():
        if name not in interface and (inner := _elements(info.type)).elem_type in codes:
            inner.elem_type = TensorProto.FLOAT

    for tensor in filter(affected, {tensor.name: tensor for tensor in program.graph.outputs}.values()):
        if (maker := producer(tensor)) is not None:
            inner, _ = program.detach_output(maker, f"{tensor.name}_float32", position(maker.outputs, tensor))
            program.redirect(tensor, inner)
            program.add("Cast", [inner], tensor, maker, to=helper.np_dtype_to_tensor_dtype(tensor.dtype))
    anchor = program.graph.nodes[0]
    for tensor in filter(affected, program.graph.inputs):
        readers = list(tensor.outputs)
        wide = program.add("Cast", [tensor], f"{tensor.name}_float32", anchor, to=TensorProto.FLOAT)
        program.redirect(tensor, wide, readers)
    program.tidy()
    infer_types(program)
    names = " and ".join(sorted(dtype.name for dtype in found))
    log.note(f"The model's {names} arithmetic is now float32. Its inputs and outputs keep their types.")


def _as_float32(values: Array) -> Array:
    """A mask of the lowest float64 stays finite."""
    largest = np.finfo(np.float32).max
    if values.dtype == np.float64:
        values = np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
    return values.astype(np.float32)


def _elements(declared: TypeProto) -> TypeProto.Tensor:
    """The tensor type within any sequences and optionals."""
    which = declared.WhichOneof("value")
    return (
        _elements(getattr(declared, which).elem_type)
        if which in ("sequence_type", "optional_type")
        else declared.tensor_type
    )


def _retype_attributes(node: Node, old: set[np.dtype]) -> None:
    for key in {"to", "dtype", "output_dtype"} & set(node.attrs):
        if not node.domain and element_type(node.attrs[key]) in list(old):
            node.attrs[key] = TensorProto.FLOAT
    fill = node.attrs.get("value") if kind(node) == "ConstantOfShape" else None
    if isinstance(fill, AttributeProto) and (values := numpy_helper.to_array(fill.t)).dtype in old:
        node.attrs["value"] = helper.make_attribute("value", numpy_helper.from_array(_as_float32(values)))

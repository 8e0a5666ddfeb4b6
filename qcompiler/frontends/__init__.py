"""The ways in. Frameworks end here: every model leaves as ONNX."""

from __future__ import annotations

import os
import sys
from pathlib import Path
from typing import Any

import onnx

from qcompiler.data import InputSpec, Source
from qcompiler.errors import ModelError
from qcompiler.frontends import onnx_file
from qcompiler.ir.model import Model
from qcompiler.ir.serialize import tensor_type

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_TORCH_SUFFIXES = (".pt2", ".pt", ".pth")


def load(source: object, data: Source | None = None, decodes: bool = False) -> tuple[Model, list[Path]]:
    """The float model, and the files that it came from. `data` gives PyTorch and Keras their example input.

    With `decodes`, a `transformers` model that is given text, or no data, is exported with a cache.
    """
    if isinstance(source, onnx.ModelProto):
        return onnx_file.from_proto(source), []
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    suffix = path.suffix.lower() if path else ""
    is_folder = path is not None and (path / "config.json").is_file()
    if is_folder or (decodes and (data is None or data.texts) and _is_causal(source)):
        from qcompiler.frontends import causal

        files = sorted(path.iterdir()) if path else []
        return onnx_file.from_proto(causal.convert(path or source)), files
    if path is not None and not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise ModelError(f"the model '{path}' {problem}. Give an .onnx, .pt2, .keras or .h5 file.")
    given: Any = path or source
    example = None if data is None else data.example
    if suffix in _KERAS_SUFFIXES or _is_instance(source, "keras", "Model"):  # on torch, those are Modules too
        from qcompiler.frontends import keras

        proto = keras.convert(given, example)
    elif suffix in _TORCH_SUFFIXES or _is_torch(source):
        from qcompiler.frontends import pytorch

        proto = pytorch.convert(
            given, example, data.nones() if data and _is_instance(source, "torch.nn", "Module") else ()
        )
    elif path is not None:
        return onnx_file.read(path)
    else:
        raise ModelError(
            f"a {type(source).__name__} is not a model. "
            "Give a path, an onnx.ModelProto, a torch.nn.Module or a keras.Model."
        )
    return onnx_file.from_proto(proto), [path] if path else []


def is_onnx(source: object) -> bool:
    """Whether `load` would read it as ONNX, with no framework."""
    if isinstance(source, str | os.PathLike):
        return Path(source).suffix.lower() not in (*_KERAS_SUFFIXES, *_TORCH_SUFFIXES)
    return isinstance(source, onnx.ModelProto)


def input_specs(model: Model) -> list[InputSpec]:
    specs = []
    for info in model.inputs:
        dtype, shape = tensor_type(info)
        if dtype is None:
            raise ModelError(f"input '{info.name}' is not a tensor. Export the model with tensors as its inputs.")
        specs.append(InputSpec(info.name, dtype, None if shape is None else tuple(shape)))
    return specs


def _is_torch(source: object) -> bool:
    return _is_instance(source, "torch.nn", "Module") or _is_instance(source, "torch.export", "ExportedProgram")


def _is_causal(source: object) -> bool:
    return _is_torch(source) and _is_instance(source, "transformers", "GenerationMixin")


def _is_instance(source: object, module: str, name: str) -> bool:
    """Without importing: an object of a framework's class means that the framework is loaded."""
    return module in sys.modules and isinstance(source, getattr(sys.modules[module], name))

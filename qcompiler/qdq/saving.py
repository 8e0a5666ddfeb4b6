"""Writing a model to disk, whole or not at all."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from qcompiler.files import Files, PathLike
from qcompiler.ir.model import Model

PROTOBUF_LIMIT = 2**31 - 2**24
_ALIGNMENT = 1 << 16  # lets a runtime map the file on every system


def save(model: Model, path: PathLike, inputs: Iterable[PathLike] = (), limit: int = PROTOBUF_LIMIT) -> None:
    """Write `model` by itself to `path`, which must be none of `inputs`."""
    with Files(inputs) as files:
        files.writes(path)
        write_model(model, path, files, limit)


def write_model(model: Model, path: PathLike, files: Files, limit: int = PROTOBUF_LIMIT) -> None:
    """Past `limit` bytes, the weights get a file beside `path`.

    That file is named for its contents and takes its place first, so an earlier model stays whole until the end.
    """
    proto, data = (model.to_proto(), None) if model.nbytes < limit else _write_weights(model, Path(path), files)
    for stale in _own_data_files(Path(path)) - {data}:
        files.removes(stale)
    with files.open(path) as file:
        file.write(proto.SerializeToString(deterministic=True))


def _write_weights(model: Model, path: Path, files: Files) -> tuple[onnx.ModelProto, Path]:
    proto = model.copy().proto
    tensors = [
        tensor for tensor in proto.graph.initializer if tensor.name in model.weights or len(tensor.raw_data) > 1024
    ]
    contents = [
        model.weights[t.name].ravel().view("u1").data if t.name in model.weights else t.raw_data for t in tensors
    ]
    digest = hashlib.sha256()
    for content in contents:
        digest.update(content)
    data = path.with_name(f"{path.name}.{digest.hexdigest()[:12]}.data")
    with files.open(data) as file:
        for tensor, content in zip(tensors, contents, strict=True):
            file.write(bytes(-file.tell() % _ALIGNMENT if len(content) > 16 * _ALIGNMENT else -file.tell() % 64))
            del tensor.external_data[:]
            tensor.ClearField("raw_data")
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, text in (("location", data.name), ("offset", file.tell()), ("length", len(content))):
                tensor.external_data.add(key=key, value=str(text))
            file.write(content)
    return proto, data


def _own_data_files(path: Path) -> set[Path]:
    """The weight files that an earlier `save` wrote for the model now at `path`."""
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{12}}\.data")
    with contextlib.suppress(OSError, DecodeError):
        if any(pattern.fullmatch(sibling.name) for sibling in path.parent.iterdir()):
            tensors = onnx.ModelProto.FromString(path.read_bytes()).graph.initializer
            named = {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
            return {path.with_name(name) for name in named if pattern.fullmatch(name)}
    return set()

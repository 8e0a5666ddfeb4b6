"""LiteRT's interpreter, with its default delegate, on one thread."""

from __future__ import annotations

from collections.abc import Mapping
from importlib.metadata import version

from qcompiler.errors import ModelError, brief
from qcompiler.ir.model import Array
from qcompiler.runtime.adapters.base import Adapter, Placement, muted
from qcompiler.runtime.adapters.flatbuffer import Flatbuffer


class LiteRt(Adapter):
    extra, title, timed = "litert", "LiteRT", True

    def __init__(self, file: Flatbuffer) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self.name, self.outputs = f"{self.title} {version('ai-edge-litert')}", [end.name for end in file.outputs]
        self._file = file
        try:
            with muted():
                self._interpreter = Interpreter(model_content=file.content, num_threads=1)
                self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise ModelError(f"{self.title} cannot load the model: {brief(error)}") from error
        self._inputs = [details["index"] for details in self._interpreter.get_input_details()]
        self._outputs = [details["index"] for details in self._interpreter.get_output_details()]

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        for index, end in zip(self._inputs, self._file.inputs, strict=True):
            self._interpreter.set_tensor(index, end.encoded(feeds[end.name]))
        try:
            self._interpreter.invoke()
        except RuntimeError as error:
            raise ModelError(f"the model fails on {self.title}: {brief(error)}") from error
        results = map(self._interpreter.get_tensor, self._outputs)
        return [end.decoded(result) for end, result in zip(self._file.outputs, results, strict=True)]

    def placement(self, feeds: Mapping[str, Array]) -> Placement:
        return Placement(self._file.float_ops)

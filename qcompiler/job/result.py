"""What a command that makes a model hands back."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Generic, TypeVar

import onnx

from qcompiler.config import Config, Io
from qcompiler.files import Files, PathLike, is_tflite
from qcompiler.ir.model import Model
from qcompiler.job.exporting import to_litert
from qcompiler.job.saved_config import config_text
from qcompiler.qdq.saving import write_model
from qcompiler.report.records import Paged
from qcompiler.report.schema import Report

R = TypeVar("R", bound=Paged)


class Outcome(Generic[R]):
    """A verified model, and the report on it."""

    def __init__(self, model: Model, report: R, inputs: Sequence[Path] = ()) -> None:
        self._model, self.report, self._inputs = model, report, inputs
        self._page = report
        self._tflite: bytes | None = None  # that was verified

    @cached_property
    def model(self) -> onnx.ModelProto:
        return self._model.to_proto()

    def save(self, path: PathLike) -> None:
        """Write the model, whole or not at all, and never over one of its own inputs. Edits to `model` are kept.

        A name that ends in .tflite gives LiteRT's format, checked as `export` checks it.
        """
        with Files(self._inputs) as files:
            files.writes(path)
            self._write(path, files)

    def _write(self, path: PathLike | None, files: Files) -> None:
        """As one of a run's outputs."""
        if path is None:
            return
        model = Model.from_proto(self.model) if "model" in vars(self) else self._model
        if is_tflite(path):
            is_verified = model is self._model or self.model == self._model.to_proto()
            content = (self._tflite if is_verified else None) or self._exported(model)
            with files.open(path) as file:
                file.write(content)
        else:
            write_model(model, path, files)

    def _exported(self, model: Model, io: Io | None = None) -> bytes:
        content, report = to_litert(model, None, io)
        for warning in report.warnings:
            logging.getLogger("qcompiler").warning("%s", warning)
        return content

    def __repr__(self) -> str:
        return str(self.report)

    def _repr_html_(self) -> str:
        return self._page._repr_html_()


class Result(Outcome[Report]):
    """A verified model, the report on it, and the config that makes it again with no search."""

    def __init__(
        self,
        model: Model,
        report: Report,
        inputs: Sequence[Path] = (),
        config: Config | None = None,
        tflite: bytes | None = None,
    ) -> None:
        super().__init__(model, report, inputs)
        self.config, self._tflite = config or Config(), tflite

    def _exported(self, model: Model, io: Io | None = None) -> bytes:
        return super()._exported(model, io or self.config.io)

    def save_config(self, path: PathLike) -> None:
        """Write `config`, with the widths that a search chose, as TOML or JSON."""
        with Files(self._inputs) as files:
            self._write_config(path, files)

    def _write_config(self, path: PathLike | None, files: Files) -> None:
        if path is not None:
            text = config_text(self.config, path)
            with files.open(path) as file:
                file.write(text.encode())

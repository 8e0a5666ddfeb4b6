"""What `finetune` puts into the loop: its loss on a step's samples, and its judgement of a written model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qcompiler.data import Dataset
from qcompiler.errors import ConfigError, DataError, ModelError
from qcompiler.interpreter.batches import Batches
from qcompiler.interpreter.ops.dtypes import as_tensor
from qcompiler.ir.model import Array, Model
from qcompiler.measure.quality import Quality, Reference
from qcompiler.report.training import Validation
from qcompiler.runtime.session import Mode, Session
from qcompiler.training.augmentation import KINDS, Augmentation, are_images
from qcompiler.training.module import QuantizedModule
from qcompiler.training.objective import Head, Imitation, Labels, Objective

_TRIAL_SAMPLES = 128
_HARMLESS = 0.85  # the share of its accuracy that a model keeps on images changed in a way that keeps their class


class Finetuning:
    """`given` is the model as it came, and `teacher` a float model as a module and as ONNX."""

    def __init__(
        self,
        module: QuantizedModule,
        given: Model,
        teacher: tuple[QuantizedModule, Model] | None,
        held_out: Dataset,
        batch_size: int,
        mode: Mode,
    ) -> None:
        self.module, self.teacher, self._mode = module, None if teacher is None else teacher[0], mode
        self._given = Session(given, mode)
        self._own = Reference(self._given, held_out, batch_size)
        self._taught: Reference | None = None
        imitations: tuple[Imitation, ...] = ()
        heads = _heads(module, self._own)
        if teacher is not None:
            _check_interfaces(module, teacher[0])
            renamed = _Renamed(teacher[1], dict(zip(module.input_names, teacher[0].input_names, strict=True)))
            self._taught = taught = Reference(renamed, held_out, batch_size)
            imitations = tuple(
                Imitation.fitting(
                    heads[index], head, [batch[index] for batch in taught.wanted], taught.readings[index].groups
                )
                for index, head in _heads(teacher[0], taught).items()
                if index in heads
            )
        self.objective = Objective(self._labels(heads), imitations)
        if not self.objective.needs:
            raise ModelError("the model has no float output to learn from. Export it with its scores as an output.")
        self.samples = min(reference.samples for reference in (self._own, self._taught) if reference)
        self.before = self._validation(self._own.wanted)
        self.augmentation = Augmentation()

    def _labels(self, heads: Mapping[int, Head]) -> Labels | None:
        if not self._own.data.has_labels or not heads:
            return None
        index, pairs = (
            min(heads),
            list(zip(self._own.wanted, self._own.data.batches(self._own.batch_size), strict=False)),
        )
        alike = [
            (run[index], batch.labels) for run, batch in pairs if run[index].shape[1:] == pairs[0][0][index].shape[1:]
        ]
        outputs, labels = (
            np.concatenate([np.atleast_1d(each) for each in column]) for column in zip(*alike, strict=True)
        )
        return Labels.fitting(heads[index], outputs, labels)

    def augment(self, kinds: tuple[str, ...] | None, data: Dataset) -> None:
        """With None, use what is safe. A teacher labels any image; but a label holds only where the model says so."""
        batch = next(data.batches(1))
        has_layout = batch.labels is not None and batch.labels.ndim > 2
        if kinds and (not are_images(batch.feeds) or has_layout):
            raise ConfigError(
                "--augment needs a model whose one input is images, and labels that do not say where things are. "
                "Use --augment none."
            )
        if kinds is None and are_images(batch.feeds) and not has_layout:
            kinds = KINDS if self.objective.labels is None else self._harmless(data.sample(_TRIAL_SAMPLES))
        self.augmentation = Augmentation(kinds or ())

    def _harmless(self, data: Dataset) -> tuple[str, ...]:
        labels = self.objective.labels
        if labels is None or labels.kind == "values":
            return ()

        def accuracy(*kinds: str) -> float:
            right = 0.0
            for batch in data.batches(self._own.batch_size):
                assert batch.labels is not None
                tensors = {name: as_tensor(array) for name, array in batch.feeds.items()}
                changed = Augmentation(kinds)(tensors, np.zeros((batch.size, 3)))  # mirrored, or shifted the furthest
                feeds = {name: x.numpy().astype(batch.feeds[name].dtype, order="C") for name, x in changed.items()}
                right += self._right(self._given.run(feeds, [labels.head.output])[0], batch.labels) or 0.0
            return right

        plain = accuracy()
        return tuple(kind for kind in KINDS if plain and accuracy(kind) >= _HARMLESS * plain)

    def losses(self, batches: Batches, step: int) -> Iterator[Tensor]:
        for share in batches.at(step):
            feeds, taught = self.augmentation(share.feeds, share.draws), {}
            if self.teacher is not None:
                inputs = (feeds[name] for name in self.module.input_names)
                with torch.no_grad():
                    taught = self.teacher.run(
                        dict(zip(self.teacher.input_names, inputs, strict=True)), self.objective.teacher_needs
                    )
            yield self.objective.loss(self.module.run(feeds, self.objective.needs), share.labels, taught) * share.weight

    def validate(self, model: Model) -> Validation:
        """How the file does, in the session that its user would run."""
        return self._validation(Reference(Session(model, self._mode), self._own.data, self._own.batch_size).wanted)

    def quality(self, model: Model) -> Quality | None:
        """Against the teacher, if there is one."""
        runs = Reference(Session(model, self._mode), self._own.data, self._own.batch_size).wanted
        return None if self._taught is None else self._taught.judge(runs)

    def _validation(self, runs: list[list[Array]]) -> Validation:
        objective, names = self.objective, self._own.names
        teacher_runs = self._taught.wanted if self._taught else [[] for _ in runs]
        losses, rights, agreements, count = 0.0, [], [], 0
        for run, teacher_run, batch in zip(
            runs, teacher_runs, self._own.data.batches(self._own.batch_size), strict=False
        ):
            values = _tensors(names, run)
            taught = _tensors(self._taught.names, teacher_run) if self._taught else {}
            labels = None if batch.labels is None else as_tensor(batch.labels)
            losses, count = losses + float(objective.loss(values, labels, taught)) * batch.size, count + batch.size
            if objective.labels is not None and batch.labels is not None:
                rights.append(self._right(run[names.index(objective.labels.head.output)], batch.labels))
            if teacher_run and run[0].ndim == 2 and run[0].shape[1] > 1 and run[0].shape == teacher_run[0].shape:
                agreements += list(run[0].argmax(1) == teacher_run[0].argmax(1))
        if not np.isfinite(losses) and runs is self._own.wanted:
            raise DataError("the loss of the model as it came is not finite on this data. Check the data's scale.")
        accuracy = None if not rights or None in rights else round(100 * sum(filter(None, rights)) / count, 9)
        return Validation(
            loss=losses / count, top1=accuracy, agreement=100 * np.mean(agreements) if agreements else None
        )

    def _right(self, output: Array, labels: Array) -> float | None:
        """The number of samples that are predicted right."""
        own = self.objective.labels
        if own is None or own.kind == "values":
            return None
        if own.kind == "flags":
            predicted = output > (0.5 if own.head.squashed else 0)
            return float(np.mean(predicted.ravel() == (labels.ravel() > 0.5))) * len(labels)
        classes = labels.reshape(output.shape).argmax(own.axis) if labels.size == output.size else labels
        predicted = output.argmax(own.axis).ravel()
        return float(np.mean(predicted == classes.ravel())) * len(labels) if predicted.size == classes.size else 0.0


class _Renamed(Session):
    """A session that takes the student's names for its inputs."""

    def __init__(self, model: Model, names: Mapping[str, str]) -> None:
        super().__init__(model)
        self._names = names

    def run(self, feeds: Mapping[str, Array], outputs: Any = None) -> list[Any]:
        return super().run({self._names[name]: array for name, array in feeds.items()}, outputs)


def _heads(module: QuantizedModule, reference: Reference) -> dict[int, Head]:
    """Of the float outputs, by position."""
    outputs = enumerate(zip(module.output_names, reference.wanted[0], strict=True))
    return {index: Head.of(module, name, example) for index, (name, example) in outputs if example.dtype.kind == "f"}


def _tensors(names: list[str], arrays: list[Array]) -> dict[str, Tensor]:
    return {name: as_tensor(array) for name, array in zip(names, arrays, strict=True) if array.dtype.kind == "f"}


def _check_interfaces(module: QuantizedModule, teacher: QuantizedModule) -> None:
    for what, own, other in (
        ("inputs", module.input_names, teacher.input_names),
        ("outputs", module.output_names, teacher.output_names),
    ):
        if len(own) != len(other) or (own != other and set(own) == set(other)):
            raise ModelError(
                f"the model has the {what} {list(own)}, and the teacher {list(other)}. They are matched by position: "
                "give the float model that this one was made from."
            )

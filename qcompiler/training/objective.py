"""The loss of `finetune`: against labels, against a teacher's outputs, or both."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from qcompiler.errors import DataError, ModelError
from qcompiler.interpreter.ops.dtypes import mask_of
from qcompiler.ir.masks import masked
from qcompiler.ir.model import Array
from qcompiler.training.module import QuantizedModule

Kind = Literal["classes", "flags", "values"]  # one of several; each on or off; any numbers

TEMPERATURE = 2.0
TEACHER_SHARE = 0.5  # of the loss, where there are labels too
_LEAST_PROBABILITY = 1e-7
_IGNORED = -100  # torch's label for a position that does not count


@dataclass(frozen=True)
class Head:
    """One output of a model, and where its logits are."""

    output: str
    logits: str
    squashed: bool  # the output holds probabilities
    kind: Kind
    axis: int = -1

    @classmethod
    def of(cls, module: QuantizedModule, output: str, example: Array) -> Head:
        logits, op, axis = module.logits_of(output)
        if op:
            return cls(output, logits, op != "LogSoftmax", "flags" if op == "Sigmoid" else "classes", axis)
        for axis in (-1, 1) if example.ndim > 1 and example.min(initial=0) >= 0 else ():
            if example.shape[axis] > 1 and np.allclose(example.sum(axis), 1, atol=0.05):  # a Softmax further back
                return cls(output, output, True, "classes", axis)
        return cls(output, output, False, "values")

    def read(self, values: Mapping[str, Tensor]) -> Tensor:
        """The logits. Where only the output is at hand, they are worked back from it."""
        if self.logits != self.output and self.logits in values:
            return values[self.logits].float()
        output = values[self.output].float()
        if not self.squashed:
            return output
        return (output + _LEAST_PROBABILITY).log() if self.kind == "classes" else output.logit(_LEAST_PROBABILITY)


@dataclass(frozen=True)
class Labels:
    """The loss of the first output against the labels. What they are is told from a sample of them."""

    head: Head
    kind: Kind
    axis: int = -1
    variance: float = 1.0

    @classmethod
    def fitting(cls, head: Head, output: Array, labels: Array) -> Labels:
        """`output` and `labels` are of the same samples."""
        whole = bool(np.all(labels == np.rint(labels.astype(np.float64))))
        if labels.size == output.size:
            values = labels.reshape(output.shape).astype(np.float64)
            within = values.min() >= 0 and values.max() <= 1
            sums_to_one = (
                values.ndim > 1 and values.shape[head.axis] > 1 and np.allclose(values.sum(head.axis), 1, 1e-3)
            )
            if within and sums_to_one and head.kind != "flags":
                return cls(head, "classes", head.axis)
            if within and (head.kind == "flags" or (whole and head.kind == "values")):
                return cls(head, "flags")
            if head.kind == "values":
                return cls(head, "values", variance=float(values.var()) or 1.0)
        elif whole and output.ndim > 1:
            for axis in (head.axis, 1):
                if _squeezed(np.delete(output.shape, axis)) == _squeezed(labels.shape):
                    return cls(head, "classes", axis)
        raise DataError(
            f"labels of shape {labels.shape} do not fit the output '{head.output}' of shape {output.shape}. Give a "
            "class for each prediction, or values of the output's shape; or leave the labels out and give --teacher."
        )

    def loss(self, values: Mapping[str, Tensor], labels: Tensor) -> Tensor:
        logits = self.head.read(values)
        if not labels.isfinite().all():
            raise DataError("some labels are not finite numbers. Remove those samples.")
        if self.kind == "values":
            return F.mse_loss(logits, labels.reshape(logits.shape).float()) / self.variance
        if self.kind == "flags":
            if labels.min() < 0 or labels.max() > 1:
                raise DataError(f"the output '{self.head.output}' is one probability, so labels must be from 0 to 1.")
            return F.binary_cross_entropy_with_logits(logits, labels.reshape(logits.shape).float())
        rows = _rows(logits, self.axis)
        if labels.numel() == logits.numel():
            return F.cross_entropy(rows, _rows(labels.reshape(logits.shape).float(), self.axis))
        indices, count = labels.reshape(-1).long(), rows.shape[1]
        if (wrong := indices[((indices < 0) | (indices >= count)) & (indices != _IGNORED)]).numel():
            raise DataError(
                f"the data has the label {int(wrong[0])}, but the model has {count} classes. "
                f"Number them from 0 to {count - 1}."
            )
        return F.cross_entropy(rows, indices, reduction="sum") / (indices != _IGNORED).sum().clamp(min=1)


@dataclass(frozen=True)
class Imitation:
    """The distance of one output from the teacher's: KL divergence for probabilities, else noise over signal."""

    head: Head
    teacher: Head
    weights: Tensor  # of each element's squared error

    @classmethod
    def fitting(
        cls, head: Head, teacher: Head, wanted: Sequence[Array], groups: Sequence[tuple[int, Array]]
    ) -> Imitation:
        """Each group of channels (scores beside boxes) is held to its own signal, as in verification."""
        weights = np.array(1 / _power(wanted), np.float32)
        for axis, channels in (group for group in groups if group[0] == groups[0][0]):
            shape = [size if each == axis else 1 for each, size in enumerate(wanted[0].shape)]
            weights = np.array(np.broadcast_to(weights, shape))
            weights.reshape(-1)[channels] = 1 / _power([batch.take(channels, axis) for batch in wanted])
        return cls(head, teacher, torch.from_numpy(weights))

    def loss(self, values: Mapping[str, Tensor], taught: Mapping[str, Tensor]) -> Tensor:
        got, wanted = self.head.read(values), self.teacher.read(taught)
        if got.shape != wanted.shape:
            raise ModelError(
                f"output '{self.head.output}' has shape {tuple(got.shape)}, and the teacher's {tuple(wanted.shape)}. "
                "Give the float model that this one was made from, without steps whose size depends on the data."
            )
        kind = self.head.kind if self.teacher.kind == "values" else self.teacher.kind
        if kind == "values":
            error = torch.where(mask_of(wanted), 0, got - wanted)
            return (error.square() * self.weights.to(got.device)).mean()
        axis = self.head.axis if self.head.kind == "classes" else self.teacher.axis
        pair = [
            _rows(each, axis) if kind == "classes" else F.pad(each.reshape(-1, 1), (0, 1)) for each in (got, wanted)
        ]
        student, teacher = (F.log_softmax(each / TEMPERATURE, 1) for each in pair)
        return F.kl_div(student, teacher, reduction="batchmean", log_target=True) * TEMPERATURE**2


@dataclass(frozen=True)
class Objective:
    labels: Labels | None
    imitations: tuple[Imitation, ...]

    @property
    def needs(self) -> list[str]:
        """The model's tensors that the loss reads."""
        heads = [*([self.labels.head] if self.labels else []), *(each.head for each in self.imitations)]
        return list(dict.fromkeys(head.logits for head in heads))

    @property
    def teacher_needs(self) -> list[str]:
        return list(dict.fromkeys(each.teacher.logits for each in self.imitations))

    def loss(self, values: Mapping[str, Tensor], labels: Tensor | None, taught: Mapping[str, Tensor]) -> Tensor:
        terms = []
        if self.imitations:
            terms.append(torch.stack([each.loss(values, taught) for each in self.imitations]).mean())
        if self.labels is not None and labels is not None:
            terms.append(self.labels.loss(values, labels))
        return terms[0] if len(terms) == 1 else TEACHER_SHARE * terms[0] + (1 - TEACHER_SHARE) * terms[1]


def _rows(scores: Tensor, axis: int) -> Tensor:
    return scores.movedim(axis, -1).reshape(-1, scores.shape[axis])


def _squeezed(shape: Sequence[int] | Array) -> list[int]:
    return [int(size) for size in shape if size != 1]


def _power(batches: Sequence[Array]) -> float:
    values = np.concatenate([batch.ravel() for batch in batches]).astype(np.float64)
    values = values[~masked(values)]
    return float(np.square(values).sum() / max(values.size, 1)) or 1.0

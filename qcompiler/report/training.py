"""The report of a training run."""

from __future__ import annotations

from qcompiler.log import Curve
from qcompiler.report.records import Paged, Record
from qcompiler.report.tables import labelled


class Validation(Record):
    """How a file did on the held-out samples, in ONNX Runtime."""

    loss: float
    top1: float | None  # percent; None without class labels
    agreement: float | None  # percent of predictions equal to the teacher's

    @property
    def cost(self) -> tuple[float, float]:
        """Lower is better."""
        return -(self.top1 or 0.0), self.loss


class TrainingReport(Paged):
    """What `finetune` did, and what it gained."""

    learned_from: tuple[str, ...]  # "labels", "teacher"
    augmentation: tuple[str, ...]
    training_samples: int
    validation_samples: int
    steps: int
    epochs: float
    seconds: float  # of training, over all resumed runs
    processes: int
    resumed_at: int  # the step; 0 for a fresh run
    kept_step: int  # the one that the result is of; 0 if none was better than the model as it came
    before: Validation
    after: Validation
    curves: tuple[Curve, ...] = ()

    def __str__(self) -> str:
        return labelled(self._rows())

    def _rows(self) -> list[tuple[str, str]]:
        how = [
            f"{self.steps} steps ({self.epochs:.3g} epochs of {self.training_samples} samples) in {self.seconds:.0f} s"
        ]
        how += [f"on {self.processes} processes"] * (self.processes > 1)
        how += [f"resumed at step {self.resumed_at}"] * (self.resumed_at > 0)
        images = f", with images at random {' and '.join(_DONE[kind] for kind in self.augmentation)}"
        rows = [
            ("Trained", ", ".join(how)),
            ("From", " and ".join(f"the {each}" for each in self.learned_from) + images * bool(self.augmentation)),
            ("Checked", f"ONNX checker; ONNX Runtime on {self.validation_samples} held-out samples"),
        ]
        for label, key in (("Top-1", "top1"), ("Agrees", "agreement")):
            if (before := getattr(self.before, key)) is not None:
                rows.append((label, f"{before:.1f}% → {getattr(self.after, key):.1f}%"))
        rows.append(("Loss", f"{self.before.loss:.4g} → {self.after.loss:.4g}"))
        if 0 < self.kept_step < self.steps:
            rows.append(("Note", f"The result is from step {self.kept_step}, which did better than the last."))
        return [*self._verdict(), *rows, *self._remarks()]


_DONE = {"flip": "mirrored", "shift": "shifted"}

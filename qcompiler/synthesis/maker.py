"""One run of synthesis: its options and checks, the samples, and what is said about them. It imports torch late."""

from __future__ import annotations

import math
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from qcompiler import extras
from qcompiler.config import Config, resolve
from qcompiler.data import Preprocess, open_data
from qcompiler.data.preprocess import states_scale
from qcompiler.data.spec import fixed
from qcompiler.documents import Document
from qcompiler.errors import ConfigError, ModelError
from qcompiler.files import Files
from qcompiler.fitting import runner
from qcompiler.frontends import input_specs
from qcompiler.ir.model import Array
from qcompiler.job.opening import open_job
from qcompiler.job.split import Split
from qcompiler.passes.canonicalize import Canonicalize
from qcompiler.progress import ProgressOption
from qcompiler.report.tables import labelled
from qcompiler.synthesis.inputs import Range, check_inputs, form_of, shapes_of

SAMPLES, EPOCHS, MOST_EPOCHS = 32, 40, 200
_BATCH_ELEMENTS, _LARGEST_BATCH = 600_000, 256
_MOST_BYTES = 4 << 30  # of samples; optimizing them takes four times that
_FEW_EPOCHS = 5
_POOR_MATCH = 1.0  # in deviations
_HOW_TO_SAY = "--preprocess, or --mean and --std (for `synthesize`, also --range)"


def _ends(given: Any) -> Any:
    return re.split(r"\s*(?:,|\.\.|:)\s*", given.strip("()[] ")) if isinstance(given, str) else given


def _ordered(ends: tuple[float, float]) -> tuple[float, float]:
    if not -1e30 < ends[0] < ends[1] < 1e30:
        raise ValueError("should be LOW,HIGH, with low under high")
    return ends


class Options(Document):
    samples: int = Field(default=SAMPLES, ge=1)
    epochs: int | None = Field(default=None, ge=1)
    input_range: Annotated[tuple[float, float], BeforeValidator(_ends), AfterValidator(_ordered)] | None = None


class SyntheticData(dict[str, Array]):
    """Samples by input name, ready for the model. It prints as a summary of how they were made."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def __repr__(self) -> str:
        rows = [("Made", f"'{name}': {array.dtype} {array.shape}") for name, array in self.items()]
        rows += [*(("Note", text) for text in self.notes), *(("Warning", text) for text in self.warnings)]
        return labelled(rows)


class Synthesis:
    """Everything that can be checked is checked on construction, before any long work."""

    def __init__(
        self,
        model: object,
        config: Config,
        options: Options,
        progress: ProgressOption,
        files: Files,
    ) -> None:
        extras.require("torch", "synthesizing data")
        self.options, self.preprocess = options, config.preprocess or Preprocess()
        if self.preprocess.resize or self.preprocess.crop or self.preprocess.letterbox:
            raise ConfigError("synthetic images are not resized or cropped. Give their size with --shape.")
        example = _example_for(model, config.shape)
        plain = resolve(None, {"seed": config.seed, "device": config.device, "target": config.target})
        self.program, self.job = open_job(model, example, plain, progress, files)
        check_inputs(specs := input_specs(self.job.source))
        shapes = shapes_of(specs, config.shape)
        self.forms = [form_of(self.program, spec, shapes[spec.name], self.preprocess.layout) for spec in specs]
        self.ranges = self._given_ranges()
        elements = sum(math.prod(form.shape) for form in self.forms)
        if 4 * elements * options.samples > _MOST_BYTES:
            most = _MOST_BYTES // (4 * elements)
            raise ConfigError(f"{options.samples} samples would take too much memory. Ask for {most} or fewer.")
        self.fixed_batch = next((size for spec in specs if spec.shape and (size := fixed(spec.shape[0]))), None)
        random = np.random.default_rng(0)
        trial = {s.name: random.random((self.fixed_batch or 2, *shapes[s.name][1:])).astype(s.dtype) for s in specs}
        self.job = replace(self.job, split=Split(open_data(trial).bind(specs)))
        if self.job.batch_size == 1:  # asking runs the model
            self.fixed_batch = self.fixed_batch or 1
        self.batch = self.fixed_batch or min(max(_BATCH_ELEMENTS // elements, 1), _LARGEST_BATCH)

    def _given_ranges(self) -> dict[str, Range]:
        ends, images = self.options.input_range, [form for form in self.forms if form.is_image]
        if not states_scale(self.preprocess):
            ones = {form.name: np.ones(form.shape[0]) for form in self.forms}
            return {name: Range(ends[0] * each, ends[1] * each) for name, each in ones.items()} if ends else {}
        if ends:
            raise ConfigError("--range and --preprocess, --mean or --std both say how inputs are scaled. Give one.")
        if not images:
            raise ConfigError(
                "--preprocess, --mean and --std describe images, and no input of the model is one. "
                "Leave them out, or give `qcompiler synthesize` the inputs' --range."
            )
        return {form.name: Range.of(self.preprocess, form.shape[0]) for form in images}

    def run(self, time_limit: float | None) -> SyntheticData:
        import torch

        from qcompiler.distributed.devices import find_device
        from qcompiler.synthesis.descent import descend
        from qcompiler.synthesis.network import Network
        from qcompiler.synthesis.scaling import find_scalings
        from qcompiler.training.schedule import Schedule

        job, count = self.job, self.options.samples
        device, random = find_device(job.config.device), np.random.default_rng(job.config.seed)
        deadline = job.log.began + (time_limit or math.inf)
        sizes = [self.fixed_batch or min(self.batch, count - start) for start in range(0, count, self.batch)]
        runner.run([Canonicalize()], self.program, job)
        with torch.inference_mode(False), torch.enable_grad():
            with job.stage("find_range"):
                network, late = Network(self.program, self.forms, device), (time.monotonic() + deadline) / 2
                scalings = find_scalings(network, self.ranges, self.fixed_batch, random, late)
            with job.stage("synthesize"):
                epochs = self.options.epochs or (MOST_EPOCHS if time_limit else EPOCHS)
                seconds = _seconds_left(time_limit, time.monotonic() - job.log.began) if time_limit else None
                schedule = Schedule(epochs * len(sizes), seconds)
                outcome = descend(network, scalings, sizes, schedule, random, self._advance)
        data = SyntheticData({name: array[:count] for name, array in outcome.samples.items()})
        self._check(outcome.samples)
        notes, warnings = [], []
        for form, scaling in zip(self.forms, scalings, strict=True):
            self.ranges[form.name] = span = scaling.range
            about = f"The range of '{form.name}', {span},"
            if span.basis == "guessed":
                warnings.append(f"{about} is a guess. If it is wrong, so is the data: give {_HOW_TO_SAY}.")
            elif scaling.doubt is not None:
                warnings.append(f"{about} is as given, but the model's statistics point to {scaling.doubt}. Check it.")
            else:
                how = "as given" if span.basis == "given" else "inferred from the first BatchNormalization"
                notes.append(f"{about} is {how}.")
        done, norms = f"in {outcome.epochs:.3g} epochs", len(network.norms)
        if outcome.mismatch is not None:
            first, last = outcome.mismatch
            notes.append(f"The mismatch at {norms} BatchNormalization(s) went from {first:.2f} to {last:.2f} {done}.")
            if not last < _POOR_MATCH:
                warnings.append("The samples match the stored statistics poorly. Check the inputs' range and shape.")
        if not network.has_statistics:
            warnings.append(
                f"The model has {f'only {norms}' if norms else 'no'} BatchNormalization with stored statistics, so the "
                "data rests on priors and the outputs' confidence, and is weaker. If the export folded them, give the "
                "PyTorch or Keras model itself."
            )
        if outcome.epochs < _FEW_EPOCHS and outcome.is_cut_short:
            warnings.append(f"The time limit allowed only {outcome.epochs:.2g} epochs. Give more, or fewer samples.")
        data.notes, data.warnings = tuple(notes), tuple(warnings)
        return data

    def _advance(self, fraction: float) -> None:
        self.job.progress("synthesize", round(1000 * fraction), 1000)

    def _check(self, samples: Mapping[str, Array]) -> None:
        """That the model as it came runs on the samples, and gives numbers."""
        size = self.fixed_batch or 1
        outputs = self.job.original.session().run({name: array[:size] for name, array in samples.items()})
        floats = [each for each in outputs if isinstance(each, np.ndarray) and each.dtype.kind == "f"]
        if any(np.isnan(each).any() for each in floats) or not all(np.isfinite(x).all() for x in samples.values()):
            raise ModelError(
                "the model gives NaN on the synthetic samples, so they are outside the range that it takes. "
                f"Give that range with {_HOW_TO_SAY}."
            )


def _seconds_left(limit: float, spent: float) -> float:
    """Starting the process, checking and writing need some too: about half of what setting up took on this machine."""
    return 0.99 * limit - spent - min(0.6 * spent, 0.3 * limit)


def _example_for(model: object, shapes: Mapping[str, tuple[int, ...]]) -> object | None:
    """A torch module cannot be exported without an input. Every other kind of model says what it takes."""
    torch, keras = sys.modules.get("torch"), sys.modules.get("keras")
    if torch is None or not isinstance(model, torch.nn.Module) or (keras and isinstance(model, keras.Model)):
        return None
    if not shapes:
        raise ConfigError(
            "an nn.Module does not say what input it takes. Pass its shape, as in shape=(1, 3, 224, 224)."
        )
    random = np.random.default_rng(0)
    arrays = {name: random.random((max(shape[0], 2), *shape[1:]), np.float32) for name, shape in shapes.items()}
    return arrays.get("", arrays)

"""Writing a model in another runtime's format, and holding that file to the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from qcompiler import extras, targets
from qcompiler.config import Io
from qcompiler.data import Dataset, InputSpec, open_data
from qcompiler.data.spec import fixed, is_float, shape_text
from qcompiler.errors import ConfigError, DataError, VerificationError
from qcompiler.exporters.litert.source import unrounded
from qcompiler.exporters.litert.writing import write
from qcompiler.frontends import input_specs
from qcompiler.ir.model import Array, Model
from qcompiler.log import Log
from qcompiler.measure.quality import Quality, Reference
from qcompiler.measure.tally import OutputQuality
from qcompiler.qdq import metadata
from qcompiler.qdq.checking import violations
from qcompiler.report.deployment import Export
from qcompiler.runtime.adapters.base import Adapter
from qcompiler.runtime.adapters.flatbuffer import Flatbuffer
from qcompiler.runtime.adapters.litert import LiteRt
from qcompiler.runtime.adapters.micro import Micro
from qcompiler.runtime.session import Session
from qcompiler.runtime.speed import latencies_ms
from qcompiler.targets.schema import Target

TIMED_SECONDS = 0.4
_CHECKED_SAMPLES, _MADE_UP_SAMPLES = 32, 8
_SAME_DB = 45.0  # float16 models move nearly this much just by computing in float32
# Kernels that round another way add about as much noise as rounding did. All a step off, they would add 11 dB more.
_WRONG_DB = 12.0
_AGREEMENT = 10.0  # points that an integer output may lose besides


def first_sample(data: Dataset) -> dict[str, Array]:
    return next(data.batches(1)).feeds


def flatbuffer(model: Model, feeds: Mapping[str, Array], io: Io | None, target: Target | None) -> Flatbuffer:
    """Unless told, its ends are int8 for a target that has only integers."""
    default: Io = "int8" if target is not None and target.runtime.integers_only else "float"
    return write(model, feeds, io or default, for_micro=_is_micro(target))


def _is_micro(target: Target | None) -> bool:
    return target is not None and target.runtime.engine == "litert_micro"


def interpreter(file: Flatbuffer, target: Target | None, log: Log) -> Adapter:
    if not _is_micro(target):
        return LiteRt(file)
    if (needed := extras.lacking(Micro.extra)) is None:
        return Micro(file)
    log.note(f"It was not run on {Micro.title}, so its arena is unknown. That needs {needed}")
    return LiteRt(file)


def facts(runtime: Adapter, quality: Quality, feeds: Mapping[str, Array], file: Flatbuffer | None) -> dict[str, Any]:
    """The fields of a `Deployment`."""
    found = {"runtime": runtime.name, "samples": quality.samples, "outputs": quality.outputs}
    if file is not None:
        found |= {"input_tensors": file.inputs, "output_tensors": file.outputs, "file_bytes": len(file.content)}
    return found | asdict(runtime.placement(feeds))


def astray(found: Quality, expected: Quality, decibels: float = _WRONG_DB) -> list[OutputQuality]:
    """The outputs that are worse than a runtime's own way of rounding can explain."""

    def is_astray(own: OutputQuality, other: OutputQuality) -> bool:
        if own.worst_channels_db is None or other.worst_channels_db is None:
            return 100 - (own.agreement or 0) > 4 * (100 - (other.agreement or 0)) + _AGREEMENT + 100 / found.samples
        return own.worst_channels_db < min(other.worst_channels_db - decibels, _SAME_DB)

    return [own for own, other in zip(found.outputs, expected.outputs, strict=True) if is_astray(own, other)]


def to_litert(model: Model, data: Dataset | None, io: Io | None, target: Target | None = None) -> tuple[bytes, Export]:
    """The file, and what running it showed. Without `data`, it runs on noise over the range of each input's grid."""
    log, specs, target = Log(), input_specs(model), target or _target_of(model)
    feeds = _noise(specs, {}, 0) if data is None else first_sample(data)
    file = flatbuffer(model, feeds, io, target)
    _tell_of_fixed_sizes(specs, feeds, log)
    for warning in file.warnings:
        log.warn(warning)
    samples = data or _made_up(specs, file.ranges)
    runtime = interpreter(file, target, log)
    samples = samples.sample(min(_CHECKED_SAMPLES, runtime.most_samples or _CHECKED_SAMPLES))
    quality = _held_to(model, runtime, samples, f"on {runtime.name}, the .tflite file")
    feeds = first_sample(samples)
    return file.content, Export(
        **facts(runtime, quality, feeds, file),
        made_up=data is None,
        latency_ms=latencies_ms([runtime], feeds, TIMED_SECONDS)[0] if runtime.timed else None,
        notes=tuple(log.notes),
        warnings=tuple(log.warnings),
    )


def to_imx500(model: Model, data: Dataset | None, io: Io | None) -> tuple[bytes, Export]:
    """As `to_litert`. Sony's tools are not run: the file is, with their quantizer ops spelled out."""
    if io not in (None, "float"):
        raise ConfigError(f"--io {io} is for .tflite files: Sony's converter takes float inputs and outputs. Drop it.")
    extras.require("imx500", "exporting for Sony's converter")
    from qcompiler.exporters import imx500

    log, specs = Log(), input_specs(model)
    feeds = _noise(specs, {}, 0) if data is None else first_sample(data)
    content, ranges = imx500.write(model, feeds)
    _tell_of_fixed_sizes(specs, feeds, log)
    if broken := violations(model, targets.load("imx500")):
        log.warn(f"Sony's converter may refuse it. `qcompiler check --target imx500` finds, first: {broken[0]}")
    if imx500.has_shifts(model):
        log.warn(
            "Sony's converter has refused layers whose activation is shifted, as some here are. "
            "If it does, quantize again with the pass 'shift_negative_activations' off."
        )
    samples = (data or _made_up(specs, ranges)).sample(_CHECKED_SAMPLES)
    quality = _held_to(model, Session(imx500.in_standard_ops(content)), samples, "torch's export")
    return content, Export(
        runtime="the export, on ONNX Runtime,",
        samples=quality.samples,
        outputs=quality.outputs,
        file_bytes=len(content),
        made_up=data is None,
        notes=(*log.notes, "It holds weights as floats on their grids, and Sony's converter packs them."),
        warnings=tuple(log.warnings),
    )


def _held_to(model: Model, exported: Adapter | Session, samples: Dataset, what: str) -> Quality:
    reference = Reference(Session(model, "exact"), samples, 1)
    quality = reference.compare(exported)
    # How far rounding moves the outputs is only worth finding if they have moved.
    if quality.level_db < _SAME_DB and (wrong := astray(quality, reference.compare(Session(unrounded(model))))):
        raise VerificationError(
            f"{what} differs from the ONNX model by more than rounding explains: "
            f"'{wrong[0].name}' has {', '.join(wrong[0].figures)}."
        )
    return quality


def _tell_of_fixed_sizes(specs: list[InputSpec], feeds: Mapping[str, Array], log: Log) -> None:
    if free := [spec.name for spec in specs if spec.shape is None or None in map(fixed, spec.shape)]:
        sizes = ", ".join(f"'{name}' to {feeds[name].shape}" for name in free)
        log.note(f"The file has no free dimensions: it fixes {sizes}.")


def _made_up(specs: list[InputSpec], ranges: Mapping[str, tuple[float, float]]) -> Dataset:
    return open_data([_noise(specs, ranges, seed) for seed in range(_MADE_UP_SAMPLES)]).bind(specs)


def _target_of(model: Model) -> Target | None:
    """Only a shipped one: a name in a file is no path to follow."""
    about = metadata.read(model.proto)
    return targets.load(about.target) if about is not None and about.target in targets.names() else None


def _noise(specs: list[InputSpec], ranges: Mapping[str, tuple[float, float]], seed: int) -> dict[str, Array]:
    """One run's feeds. Integers that are on no grid may be indices or a mask, for both of which 1 is safe."""
    random, feeds = np.random.default_rng(seed), {}
    for spec in specs:
        if spec.shape is None or None in map(fixed, spec.shape[1:]):
            raise DataError(
                f"input '{spec.name}' takes {shape_text(spec.shape)}, and an exported file has fixed sizes. "
                "Give `qcompiler export` --data, with samples of the size that you will run."
            )
        shape = [fixed(size) or 1 for size in spec.shape]
        values: Array
        if is_float(spec.dtype):
            values = random.uniform(*ranges.get(spec.name, (0, 1)), shape)
        else:
            values = random.integers(0, 256, shape) if spec.name in ranges else np.ones(shape)
        feeds[spec.name] = np.asarray(values).astype(spec.dtype)
    return feeds

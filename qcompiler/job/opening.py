"""From what the user gave to a Program and the Job that it belongs to."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from onnx.checker import ValidationError
from onnx.shape_inference import InferenceError

from qcompiler import frontends, targets
from qcompiler.config import Config
from qcompiler.data import Dataset, open_data
from qcompiler.data.dataset import FEW_SAMPLES
from qcompiler.errors import ConfigError, DataError, ModelError, brief
from qcompiler.files import Files
from qcompiler.frontends import input_specs
from qcompiler.ir import serialize
from qcompiler.ir.cutting import join
from qcompiler.ir.model import Model
from qcompiler.ir.opsets import downgrade, upgrade
from qcompiler.ir.program import Program
from qcompiler.job.decoding import decoder_of, refuse_options, tokens_of, windows
from qcompiler.job.job import Job
from qcompiler.job.refining import check_torch, open_refinement
from qcompiler.job.runnable import make_runnable
from qcompiler.job.split import MOST_SAMPLES, Share, Split
from qcompiler.job.states import unrolled
from qcompiler.log import Log
from qcompiler.measure.original import Original
from qcompiler.measure.perplexity import TextReference
from qcompiler.progress import ProgressOption, silent
from qcompiler.qdq import metadata
from qcompiler.qdq.lift import restore_dequantizers
from qcompiler.runtime.session import SURE_OPSET, LoadError, Session, has_cuda, newest_opset
from qcompiler.runtime.static_shapes import with_static_shapes
from qcompiler.runtime.validation import complaint
from qcompiler.targets.loading import descriptor_files

_ENOUGH = 128
_FLOOR_SHARE = 0.25
_MOST_WINDOWS = 16
_REFINEMENT = Share(0.1, 256, few=32)


def open_job(
    model: object,
    data: object | None,
    config: Config,
    progress: ProgressOption = None,
    files: Files | None = None,
    may_cut: bool = False,
    decodes: bool = False,
) -> tuple[Program, Job]:
    """Read and check everything that can be, before any long work. `files` is told of all that is read.

    With `may_cut`, the program may be only the part that ONNX Runtime can run: pass what comes of it to `completed`.
    With `decodes`, a decoder runs on windows of tokens.
    """
    log, progress, files = Log(), progress or silent, files or Files()
    check_torch(config)
    target = targets.load(config.target)
    files.reads(model, data, config.refinement.data, *descriptor_files(config.target))
    files.writes_in(config.cache, "the cache")
    files.writes_in(config.dump, "the dump")
    progress("read", 0, 0)
    source = None if data is None else open_data(data, config.preprocess)
    loaded, parts = frontends.load(model, source, decodes)
    files.reads(*parts, *(source.paths if source else ()))
    if loaded.opset > SURE_OPSET and loaded.opset > newest_opset():
        log.note(f"Opset {loaded.opset} is too new for ONNX Runtime, so the model now has {newest_opset()}.")
        loaded = downgrade(loaded, newest_opset())
    split, original = None, None
    if decodes and (decoder := decoder_of(loaded, source, config)) is not None:
        refuse_options(config, target)
        original = Original(loaded)
        tokens = None if source is None else tokens_of(source, decoder, model, config, files)
        split = replace(_split(windows(original.session(), decoder, tokens), config, log), made_up=source is None)
    elif source is not None:
        dataset = unrolled(loaded, source, config.state, log) if config.state else source.bind(input_specs(loaded))
        if not target.runtime.dynamic_shapes:
            loaded, shapes = with_static_shapes(loaded, dataset, target.name)
            if fixed := ", ".join(f"'{name}' to {shape}" for name, shape in shapes.items()):
                log.note(f"The target takes no free dimensions, so the data fixed {fixed}.")
        split = _split(dataset, config, log)
    if config.tokenizer is not None and not (source and source.texts):
        raise ConfigError("--tokenizer is for a decoder's text, and the data is none. Give a .txt or .jsonl file.")
    job = open_refinement(Job(target, config, original or Original(loaded), split, files, progress, log))
    if config.device != "cpu" and not has_cuda():
        job.log.warn(
            "Statistics were gathered on the CPU. For the GPU, install onnxruntime-gpu in place of onnxruntime."
        )
    for note in target.notes:
        job.log.note(note)
    with _damage_reported():
        program = serialize.read(upgrade(loaded))
    if metadata.is_in(program.header):
        restore_dequantizers(program)
    if not any(program.nodes("DequantizeLinear")):
        metadata.remove(program.header)
    if source is not None or may_cut:
        try:
            _try_out(job)
        except LoadError:
            with _damage_reported():
                program, job = make_runnable(program, job, may_cut)
            _try_out(job)
    return program, job


def completed(model: Model, job: Job) -> Model:
    """`model`, joined to what `open_job` cut off."""
    if job.remainder is None:
        return model
    whole = join(model, job.remainder)
    if fault := complaint(whole):
        job.log.warn(f"ONNX's checker refuses the result, which holds ops that it may not know: {fault}")
    return whole


def _try_out(job: Job) -> None:
    """So that a broken model is reported as such, and not as the fault of a pass."""
    if job.split is None:
        Session(job.source, "unoptimized")
    else:
        job.batch_size  # noqa: B018 - runs the model


@contextlib.contextmanager
def _damage_reported() -> Iterator[None]:
    """Until the runtime has loaded a model, nothing in it is known to be well formed."""
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, ValidationError, InferenceError) as error:
        raise ModelError(f"the model is damaged: {brief(error)}. Export or copy it again.") from error


def _split(data: Dataset, config: Config, log: Log) -> Split:
    """A fit does better on its own samples than on others, by 10 dB at few bits, so some are held out."""
    for warning in data.warnings:
        log.warn(warning[0].upper() + warning[1:])
    if config.max_drop is not None and config.metric is None and not data.has_labels:
        raise DataError("--max-drop needs labels: add a `labels` array to the data, or a sub-folder for each class.")
    judging = _FLOOR_SHARE * config.has_floor
    if config.effort == "max":
        judging = max(judging, config.refinement.validation or _REFINEMENT.of(len(data)))
    split = Split(data).with_judging(judging, config.seed) if judging else Split(data)
    if len(split.fitting) > MOST_SAMPLES:
        log.note(f"Calibration reads at most {MOST_SAMPLES} samples, evenly spread over the {len(data)} given.")
    return split


def with_vouching(job: Job) -> Job:
    """With samples set aside for the figures of a compile, if there are enough: a quarter of all."""
    config, split = job.config, job.samples
    if job.decoder is not None:  # the text's end: windows beside fitted ones share their subject, and would flatter
        fitting, vouching = split.fitting.cut(min(_MOST_WINDOWS, len(split.fitting) // 4))
        job = replace(job, split=Split(fitting, vouching=vouching))
        if isinstance(reference := job.final_reference, TextReference) and reference.is_guessing:
            job.log.warn(
                f"The float model's perplexity on the text is {reference.perplexity:,.0f}, so it is only guessing. "
                "Check that the tokenizer is its own, and that it knows the language."
            )
            job.log.doubts.append("The figures are from text that the float model cannot read.")
        return job
    # Each is run twice more, which only a plain compile of a large model would notice.
    most = 32 if config.effort == "fast" else 64
    most = MOST_SAMPLES if config.has_floor or config.state or job.original.is_small else most * (1 + config.is_narrow)
    # At 8 bits, few samples do more good in the ranges than in the figures. A narrow fit flatters itself far more.
    is_needed = config.is_narrow and split.judging is None
    if len(split.fitting) + len(split.judging or ()) < (FEW_SAMPLES if is_needed else _ENOUGH):
        return job
    share = Share(1 / 4 if split.judging is None else 1 / 3, most).of(len(split.fitting))
    split = split.with_vouching(share, config.seed)
    if config.spends and split.judging is None and split.vouching and len(split.vouching.chunks(1)) >= FEW_SAMPLES:
        # Trials of few bits flatter themselves most. They share the quarter, and so fit on what one width would.
        vouching, judging = split.vouching.split(0.5, config.seed)
        split = replace(split, judging=judging, vouching=vouching)
    job = replace(job, split=split)
    job.final_reference  # noqa: B018 - runs the float model, while its session is at hand
    return job

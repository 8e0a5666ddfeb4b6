"""Opening a decoder's job: text becomes windows of tokens, each a sample with an empty cache."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from qcompiler.config import Config
from qcompiler.data import Dataset, Source, open_data
from qcompiler.data.decoders import MASK, TOKENS, Decoder
from qcompiler.data.loops import Loop
from qcompiler.data.spec import shape_text
from qcompiler.data.text import Tokens, open_tokenizer, tokenized
from qcompiler.errors import ConfigError, DataError, ModelError
from qcompiler.files import Files
from qcompiler.frontends import input_specs
from qcompiler.ir.model import Array, Model
from qcompiler.job.states import check_fit, check_names
from qcompiler.runtime.session import Session
from qcompiler.targets.schema import Target

_LENGTHS = (256, 128, 64, 32, 16)  # of a window: the first that the model has positions for
_FEWEST_TOKENS, _FEW_TOKENS = 128, 4096
_FEWEST_WINDOWS, _MOST_WINDOWS = 4, 1024
_UNUSED_SHARE = 0.25  # of a model's vocabulary, that its tokenizer may lack


def decoder_of(model: Model, source: Source | None, config: Config) -> Decoder | None:
    """The model's interface, if it is to run on tokens. Samples that hold the caches are single steps, as for any."""
    specs, outputs = input_specs(model), [output.name for output in model.proto.graph.output]
    check_names(config.state, [spec.name for spec in specs], outputs)
    try:
        decoder = Decoder.of(specs, outputs, config.state)
    except ModelError as error:
        if source is not None and source.texts:
            raise ModelError(f"text is data for a decoder, and the model is none: {error}.") from error
        return None
    if source is None or source.texts:
        return decoder if decoder.states or source is not None else None
    with contextlib.suppress(DataError):
        source.bind(specs)
        return None
    return decoder if decoder.states else None


def refuse_options(config: Config, target: Target) -> None:
    if not (target.runtime.dynamic_shapes and target.runtime.float_fallback):
        raise ConfigError(
            f"a decoder's cache grows and its attention runs in float, which target '{target.name}' does not allow. "
            "Use ort-cpu, or export one step of fixed sizes and give samples that hold the cache."
        )
    asked = {
        "a quality floor": config.has_floor,
        "a budget, or a search for widths,": config.searches or config.races_float,
        "--effort max": config.effort == "max",
    }
    for what in (what for what, is_asked in asked.items() if is_asked):
        raise ConfigError(
            f"{what} does not work on a decoder's tokens. Choose with --weight-bits, --block-size and rules, and "
            "read the perplexity in the summary."
        )


def tokens_of(source: Source, decoder: Decoder, given: object, config: Config, files: Files) -> Tokens:
    """`given` is the model as the user gave it. Arrays of tokens are joined, without their padding."""
    if source.texts:
        origin = given if isinstance(given, str | os.PathLike) else getattr(given, "name_or_path", None)
        tokenizer, read = open_tokenizer(config.tokenizer, Path(origin) if origin and Path(origin).exists() else None)
        files.reads(*read)
        return tokenized(source.texts, tokenizer)
    spec = replace(decoder.inputs[TOKENS], shape=("batch", "tokens"))
    try:
        rows = source.bind([spec, replace(spec, name=MASK)] if MASK in source.example() else [spec])
    except DataError as error:
        raise DataError(f"a decoder's data is a text file, or sequences of tokens: {error}") from error
    feeds = (batch.feeds for batch in rows.sample(_MOST_WINDOWS).batches(1))
    return Tokens(np.concatenate([each[TOKENS][each.get(MASK, 1 + 0 * each[TOKENS]) > 0] for each in feeds]))


def windows(session: Session, decoder: Decoder, tokens: Tokens | None) -> Dataset:
    """With no `tokens`, one window of made-up ones."""
    vocabulary = _vocabulary(session, decoder)
    if tokens is None:
        rows = np.random.default_rng(0).integers(vocabulary, size=(1, _length(session, decoder, _LENGTHS[1])))
    else:
        _check_tokens(tokens, vocabulary)
        length = _length(session, decoder, len(tokens.ids) // _FEWEST_WINDOWS) - len(tokens.start)
        rows = tokens.ids[: len(tokens.ids) // length * length].reshape(-1, length)
        rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), _MOST_WINDOWS), dtype=int)]
        rows = np.hstack([np.tile(np.array(tokens.start, rows.dtype), (len(rows), 1)), rows])
    data = open_data([decoder.feeds(row) for row in rows]).bind(list(decoder.inputs.values()))
    data.origin.loop = Loop(decoder.states, frozenset(range(len(rows))), decoder)
    few = f"The text has only {rows.size:,} tokens, too few for a close fit and sure figures. Give 30,000 or more."
    data.warnings = [few] * (tokens is not None and rows.size < _FEW_TOKENS)
    return data


def _vocabulary(session: Session, decoder: Decoder) -> int:
    """A short run shows it, and that the model is causal and takes its own cache."""
    texts = np.array([[1, 0, 1], [1, 0, 0]])
    (logits, *made), (other, *_) = (
        session.run(decoder.feeds(each), [decoder.logits, *decoder.states]) for each in texts
    )
    if logits.shape[:-1] != (1, 3):
        raise ModelError(
            f"a decoder gives logits for each token, and '{decoder.logits}' has {shape_text(logits.shape)} for three. "
            "Export the model with all of them."
        )
    if np.abs(logits - other)[0, :2].max() > 0.01 * np.abs(logits - other)[0, 2].max():
        raise ModelError("text is data for a decoder, and this model looks ahead. Give arrays of tokens and masks.")
    for (output, name), values in zip(decoder.states.items(), made, strict=True):
        check_fit(output, values, decoder.inputs[name])
    return int(logits.shape[-1])


def _check_tokens(tokens: Tokens, vocabulary: int) -> None:
    size, highest = tokens.vocabulary, int(tokens.ids.max(initial=0))
    if size is not None and (highest >= vocabulary or abs(size - vocabulary) > _UNUSED_SHARE * vocabulary):
        raise ConfigError(
            f"the tokenizer does not fit the model: it has {size:,} tokens, and the model {vocabulary:,}. "
            "Give the model's own as --tokenizer."
        )
    if highest >= vocabulary or tokens.ids.min(initial=0) < 0:
        raise DataError(f"the data holds tokens outside the model's 0 to {vocabulary - 1:,}. Use its own tokenizer.")
    if len(tokens.ids) < _FEWEST_TOKENS:
        raise DataError(
            f"the text is too short: it has {len(tokens.ids)} tokens, and {_FEWEST_TOKENS} are the fewest. "
            "Give some pages, or no --data at all."
        )


def _length(session: Session, decoder: Decoder, most: int) -> int:
    def run(length: int) -> list[Array]:
        return session.run(decoder.feeds(np.zeros(length, np.int64)), [decoder.logits])

    for length in (length for length in _LENGTHS[:-1] if length <= most):
        with contextlib.suppress(ModelError):
            run(length)
            return length
    run(_LENGTHS[-1])
    return _LENGTHS[-1]

"""Running the float model along sequences, so that each step becomes a sample with the states that it met."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qcompiler.data import Dataset, open_data
from qcompiler.data.loops import Loop
from qcompiler.data.source import Source
from qcompiler.data.spec import InputSpec, fits, fixed, shape_text
from qcompiler.errors import ConfigError, DataError, suggestion
from qcompiler.frontends import input_specs
from qcompiler.ir.model import Array, Model
from qcompiler.log import Log
from qcompiler.runtime.session import Session

_MOST_STEPS, _MOST_SEQUENCES = 4096, 64


def unrolled(model: Model, source: Source, states: Mapping[str, str], log: Log) -> Dataset:
    """An input of two axes or more has its steps along a second axis in the data. A smaller one is a setting."""
    specs, session = {spec.name: spec for spec in input_specs(model)}, Session(model)
    check_names(states, list(specs), session.outputs)
    given = [spec for name, spec in specs.items() if name not in states.values()]
    stepped = {spec.name: _with_steps(spec) for spec in given if len(spec.shape or ()) > 1}
    if not stepped:
        raise ConfigError("--state leaves no input of two axes or more, along which the data's steps could lie.")
    try:
        whole = source.bind([stepped.get(spec.name, spec) for spec in given])
    except DataError as error:
        raise DataError(f"with --state, the data is (sequences, steps, ...) and holds no states: {error}") from error
    sequences = [batch.feeds for batch in whole.sample(_MOST_SEQUENCES).batches(1)]
    steps: list[dict[str, Array]] = []
    starts, is_cut = [], len(whole) > _MOST_SEQUENCES
    for sequence in sequences:
        if len(lengths := {sequence[name].shape[1] for name in stepped}) > 1:
            raise DataError(f"the inputs of a sequence have {sorted(lengths)} steps. Give each the same number.")
        count = min(*lengths, _MOST_STEPS // len(sequences))
        feeds = [{name: x[:, at] if name in stepped else x for name, x in sequence.items()} for at in range(count)]
        is_cut |= count not in lengths
        starts.append(len(steps))
        steps += _with_states(session, feeds, states, specs)
    if len(steps) <= len(sequences):
        raise DataError("with --state, a sequence needs two steps or more, along the second axis of the data.")
    if is_cut:
        log.note(f"Of the data, {len(steps)} steps are read, from the starts of {len(sequences)} sequences.")
    data = open_data(steps).bind(list(specs.values()))
    data.origin.loop = Loop(states, frozenset(start * len(data) // len(steps) for start in starts))
    data.warnings = [*whole.warnings, *["With --state, the labels are not used."] * whole.has_labels]
    return data


def check_names(states: Mapping[str, str], inputs: Sequence[str], outputs: Sequence[str]) -> None:
    for names, known, what in ((states, outputs, "output"), (states.values(), inputs, "input")):
        for name in (name for name in names if name not in known):
            hint = suggestion(name, known) or f" The {what}s are {', '.join(map(repr, known))}."
            raise ConfigError(f"--state OUTPUT=INPUT names '{name}', which is no {what} of the model.{hint}")
    if len(set(states.values())) < len(states):
        raise ConfigError("--state feeds two outputs into one input. Give each its own.")


def check_fit(output: str, values: Array, spec: InputSpec) -> None:
    if values.dtype != spec.dtype or not fits(values.shape, spec.shape or ()):
        raise ConfigError(
            f"the output '{output}' is {values.dtype} {shape_text(values.shape)}, and cannot be fed into "
            f"'{spec.name}', which takes {spec.dtype} {shape_text(spec.shape)}. Check the pairs of --state."
        )


def _with_steps(spec: InputSpec) -> InputSpec:
    first, *rest = spec.shape or ()
    return replace(spec, shape=(first, "steps", *rest))


def _with_states(
    session: Session, steps: list[dict[str, Array]], states: Mapping[str, str], specs: Mapping[str, InputSpec]
) -> Iterator[dict[str, Array]]:
    now = {name: _zeros(specs[name]) for name in states.values()}
    for feeds in steps:
        yield feeds | now
        made = session.run(feeds | now, list(states))
        for (output, name), values in zip(states.items(), made, strict=True):
            check_fit(output, values, specs[name])
            if values.shape != now[name].shape:
                raise ConfigError(
                    f"the state '{name}' grows from {shape_text(now[name].shape)} to {shape_text(values.shape)}, and "
                    "--state takes only states that keep their shape. Drop it, and give samples that hold the states."
                )
        now = dict(zip(states.values(), made, strict=True))


def _zeros(spec: InputSpec) -> Array:
    if spec.shape is None:
        raise ConfigError(
            f"the state '{spec.name}' has no shape in the model, so it cannot start at zero. Give it one."
        )
    return np.zeros([fixed(dim) or 1 for dim in spec.shape], spec.dtype)

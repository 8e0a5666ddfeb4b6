"""The list of passes for a config, and holding a list that a user has edited to the order of the standard one."""

from __future__ import annotations

from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import SupportsIndex

from qcompiler.config import Config
from qcompiler.documents import word
from qcompiler.errors import ConfigError, brief, suggestion
from qcompiler.job.context import Pass
from qcompiler.passes import STANDARD
from qcompiler.targets.schema import Target

ENTRY_POINTS = "qcompiler.passes"
_ALWAYS = ("foundation", "required", "rules")


class Pipeline(list[Pass]):
    """A list of passes that prints as a table, and finds a pass by its name."""

    def index(self, value: Pass | str, /, *span: SupportsIndex) -> int:
        if not isinstance(value, str):
            return super().index(value, *span)
        names = [step.name for step in self]
        if word(value) not in names:
            raise ConfigError(f"the pipeline has no pass '{value}'.{suggestion(value, names)}")
        return names.index(word(value), *span)

    def __str__(self) -> str:
        width = max((len(step.name) for step in self), default=0)
        summaries = [(type(step).__doc__ or "").strip().partition("\n")[0] for step in self]
        return "\n".join(f"{n:2}  {self[n].name:{width}}  {text}".rstrip() for n, text in enumerate(summaries))


def passes_for(config: Config, target: Target) -> Pipeline:
    """The passes that are on: those not optional, and those that the target lists; then as the config says."""
    known = Pipeline(STANDARD)
    implied = {"refine": config.effort == "max", "choose_regions": config.races_float}
    switches = {**dict.fromkeys(target.passes, True), **implied, **config.passes}
    are_standard = switches.keys() <= {step.name for step in known}  # or else every installed package is looked at
    registered = {} if are_standard else {word(entry.name): entry for entry in entry_points(group=ENTRY_POINTS)}
    for name, on in list(switches.items()):
        names = [step.name for step in known]
        if name not in (*names, *registered):
            hint = suggestion(name, [*names, *registered]) or f" The passes are {', '.join([*names, *registered])}."
            raise ConfigError(f"there is no pass '{name}'.{hint}")
        if not on and name in names and known[known.index(name)].needed_as in _ALWAYS:
            raise ConfigError(f"the pass '{name}' cannot be turned off.")
        if on and name not in names:
            try:
                if not isinstance(step := registered[name].load()(), Pass):
                    raise TypeError("it is not a subclass of qcompiler.Pass")
                known.insert(known.index(step.after) + 1, step)
            except Exception as error:  # another package's code
                raise ConfigError(f"the registered pass '{name}' cannot be used: {brief(error)}") from error
            switches[step.name] = True
    return Pipeline(step for step in known if switches.get(step.name, not step.optional))


def checked(passes: Iterable[Pass], config: Config, whole: bool) -> list[Pass]:
    """The passes, if they can run in that order and, where they are to be `whole`, leave nothing undone."""
    steps = list(passes) if isinstance(passes, Iterable) else [passes]
    for step in (step for step in steps if not isinstance(step, Pass)):
        raise ConfigError(f"a pipeline is a list of qcompiler.Pass objects, such as MyPass(), but holds {step!r}.")
    order = [step.name for step in STANDARD]
    rewriting = next(index for index, step in enumerate(STANDARD) if step.runs_as == "rewrite")
    ranks = {step.name: rewriting if step.runs_as == "rewrite" else index for index, step in enumerate(STANDARD)}
    foundations = [step.name for step in STANDARD if step.needed_as == "foundation"]
    seen: list[str] = []
    for step in filter(None, map(_standard, steps)):
        name = step.name
        seen = [each for each in seen if step.runs_as != "place" or ranks[each] < ranks[name]]  # placing starts afresh
        if later := [each for each in seen if ranks[each] > ranks[name]]:
            raise ConfigError(f"the pass '{name}' must come before '{later[0]}'. Move it in the pipeline.")
        if missing := [each for each in foundations if ranks[each] < ranks[name] and each not in seen]:
            raise ConfigError(f"the pass '{name}' needs '{missing[0]}' before it in the pipeline.")
        seen.append(name)
    by_rules = config.rules and any(step.runs_as == "place" for step in steps)
    asked = (*["search"] * config.searches, *["speed"] * config.races_float)
    needs = (*_ALWAYS, *asked) if whole else ("rules",) if by_rules else ()
    if missing := [step.name for step in STANDARD if step.needed_as in needs and step.name not in seen]:
        hint = " To run a part of it, use run_passes." if whole else ""
        raise ConfigError(f"the pipeline lacks '{missing[0]}', which it cannot do without.{hint}")
    for name, on in config.passes.items() if whole else ():
        if name in order and on != (name in seen):
            states = ("on", "off") if on else ("off", "on")
            raise ConfigError(
                f"the options turn '{name}' {states[0]}, but the pipeline that was given has it {states[1]}."
            )
    return steps


def _standard(step: Pass) -> Pass | None:
    """The standard pass that `step` is, or is derived from."""
    return next((own for own in STANDARD if isinstance(step, type(own))), None)

"""The public names, signatures, fields and flags are a promise: they may grow, but nothing may go or change.

`python -m tests.test_public_api` adds what is new to the frozen list, and never takes anything out.
"""

import dataclasses
import functools
import inspect
import json
import subprocess
import sys
import typing
from pathlib import Path

import pytest
import typer
from pydantic import BaseModel

import qcompiler as qc
from qcompiler.cli import app
from tests.networks import compiled, residual
from tests.plans import activation_ranges

FROZEN = Path(__file__).parent / "fixtures" / "public_api.json"
COMMANDS = typer.main.get_command(app).commands
HEAVY = {"numpy", "scipy", "onnx", "onnxruntime", "torch", "keras", "cvxpy", "PIL", "jinja2", "tensorboard"}
# Of these, only what the manual describes is public. Of the other classes, every name without an underscore is.
DESCRIBED = {"Program": "program", "Context": "context"}
MANUAL = (Path(__file__).parents[1] / "docs" / "passes.md").read_text(encoding="utf-8")


def of_function(name, function):
    """Facts by name. Those that end in "requires" are lists that may shrink; all others must stay as they are."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
    facts = {f"{name} requires": [each.name for each in named if each.default is each.empty]}
    for place, each in enumerate(parameters):
        facts[f"{name}({each.name})"] = (
            f"argument {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.name
        )
        if each.default is not each.empty:
            facts[f"{name}({each.name}) default"] = repr(each.default)
    return facts


def records_in(annotation):
    if inspect.isclass(annotation) and (issubclass(annotation, BaseModel) or dataclasses.is_dataclass(annotation)):
        yield annotation
    for inner in typing.get_args(annotation):
        yield from records_in(inner)


def of_class(name, kind, within=()):
    """With the records that it holds, which go by the path to them."""
    own = {
        key: item
        for base in kind.__mro__[::-1]
        if base.__module__.startswith("qcompiler")
        for key, item in vars(base).items()
    }
    facts = {
        f"{name}.{key}": "attribute"
        for key, item in own.items()
        if isinstance(item, property | functools.cached_property)
    }
    if issubclass(kind, BaseModel):
        fields = {key: field.annotation for key, field in kind.model_fields.items()}
        if kind.model_config.get("extra") == "forbid":  # users write these, so their defaults are a promise too
            facts = {}  # but not the properties that we work out from them
            facts[f"{name} requires"] = [key for key, field in kind.model_fields.items() if field.is_required()]
            plain = {key: field.default for key, field in kind.model_fields.items() if key != "format_version"}
            facts |= {
                f"{name}.{key} default": repr(item)
                for key, item in plain.items()
                if isinstance(item, str | int | float)
            }
    else:
        fields = dict.fromkeys(getattr(kind, "__dataclass_fields__", ()))
        fields |= dict.fromkeys({"report", "config"} & set(getattr(kind.__init__, "__annotations__", ())))
        for key, item in own.items():
            facts |= of_function(f"{name}.{key}", item) if inspect.isfunction(item) else {}
    for key, annotation in fields.items():
        facts[f"{name}.{key}"] = "attribute"
        for inner in (inner for inner in records_in(annotation) if inner not in (*within, kind)):
            facts |= {} if inner.__name__ in qc.__all__ else of_class(f"{name}.{key}", inner, (*within, kind))
    return {key: fact for key, fact in facts.items() if "._" not in key}


def of_result(name, function):
    """The class that a function returns, where it has no public name of its own."""
    kind = inspect.unwrap(function).__globals__.get(function.__annotations__.get("return"))
    if not inspect.isclass(kind) or not kind.__module__.startswith("qcompiler") or kind.__name__ in qc.__all__:
        return {}
    facts = of_class(f"{name}()", kind)
    for report in records_in(next(iter(vars(kind).get("__orig_bases__", ())), None)):
        facts |= of_class(f"{name}().report", report)
    return facts


def of_command(name, command):
    facts = {f"{name} requires": [each.opts[0] for each in command.params if each.required]}
    for place, each in enumerate(command.params):
        if not each.opts[0].startswith("-"):
            facts[f"{name} argument {place}"] = each.name
            continue
        kind = "switch" if each.is_flag else "values" if each.multiple else "value"
        facts |= {f"{name} {flag}": f"{kind}, default {each.default}" for flag in (*each.opts, *each.secondary_opts)}
    return facts


def surface():
    facts = {f"target {name}": "installed" for name in qc.targets.names()}
    for name in qc.__all__:
        item = getattr(qc, name)
        facts[name] = "class" if inspect.isclass(item) else "function" if callable(item) else "value"
        if inspect.isfunction(item):
            facts |= of_function(name, item) | of_result(name, item)
        elif inspect.isclass(item) and issubclass(item, Exception):
            facts[f"{name} is a QCompilerError"] = issubclass(item, qc.QCompilerError)
        elif inspect.isclass(item):
            for key, fact in of_class(name, item).items():
                member = key.partition(".")[2].partition("(")[0].partition(" ")[0].partition(".")[0]
                facts |= {key: fact} if name not in DESCRIBED or f"{DESCRIBED[name]}.{member}" in MANUAL else {}
    for name in ("load", "names"):
        facts |= of_function(f"targets.{name}", getattr(qc.targets, name))
    for name, command in COMMANDS.items():
        facts |= of_command(f"qcompiler {name}", command)
    return facts


def breaches(frozen, now):
    def holds(key, fact):
        return key in now and (set(now[key]) <= set(fact) if key.endswith(" requires") else now[key] == fact)

    return [f"{key}: was {fact}, is {now.get(key, 'gone')}" for key, fact in frozen.items() if not holds(key, fact)]


def test_nothing_public_has_gone_or_changed():
    assert breaches(json.loads(FROZEN.read_text()), surface()) == []


@pytest.mark.parametrize(
    ("later", "allowed"),
    [
        (lambda model, data=None, *, seed=0, more=1: None, True),
        (lambda model=None, data=None, extra=2, *, seed=0: None, True),
        (lambda model, data=None: None, False),
        (lambda model, data=None, *, seed=1: None, False),
        (lambda model, *, data=None, seed=0: None, False),
        (lambda model, extra=2, data=None, *, seed=0: None, False),
        (lambda model, data=None, *, seed=0, needed: None, False),
        (lambda network, data=None, *, seed=0: None, False),
    ],
)
def test_an_addition_is_allowed_and_a_change_is_not(later, allowed):
    frozen = of_function("f", lambda model, data=None, *, seed=0: None)
    assert (breaches(frozen, of_function("f", later)) == []) == allowed


def test_what_pass_authors_rely_on():
    """The names of passes only grow, and those that were there keep their order."""
    released = """canonicalize apply_rules fold_batch_norm collapse_linear collapse_residuals rescale_bounded_relus
        balance_channels shift_negative_activations shift_softmax_inputs scale_inputs adopt_quantizers refuse_ops place
        check_rules calibrate share_concat_ranges weigh_by_hessian search_bits fit_ranges round_weights
        correct_second_moments correct_biases correct_activation_biases quantize_biases repair refit_layers refine
        schedule"""
    names = [step.name for step in qc.default_pipeline(effort="max", passes=dict.fromkeys(released.split(), True))]
    assert [name for name in names if name in released.split()] == released.split()
    assert qc.Pass.after == "fold_batch_norm"

    class Author(qc.Pass):
        def run(self, program, context):
            slots = program.plan.slots
            assert [(slots[name].role, slots[name].format.bits) for name in ("x", "w1")] == [
                ("activation", 8),
                ("weight", 8),
            ]
            slots["x"].bounds = (-8.0, 8.0)
            context.log.changed("x", "pinned")
            context.log.declined("w1", "no need")
            context.log.note("A note.")
            context.log.warn("A warning.")

    pipeline = qc.default_pipeline()
    pipeline.insert(pipeline.index("calibrate"), Author())
    result = compiled(residual(), pipeline=pipeline)
    assert activation_ranges(result.model)["x"][:2] == pytest.approx((-8, 8), abs=0.05)
    events = [(each.kind, each.subject, each.text) for each in result.report.events if each.stage == "author"]
    assert events == [("changed", "x", "pinned"), ("declined", "w1", "no need")]
    assert "A note." in result.report.notes
    assert "A warning." in result.report.warnings


def test_each_command_is_a_function():
    assert [name for name in COMMANDS if not callable(getattr(qc, name, None))] == []


HELP = """
import contextlib, io, json, sys
from qcompiler.__main__ import main
texts = {}
for name in sys.argv[1:]:
    sys.argv[1:] = [name, "--help"]
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main()
    texts[name] = shown.getvalue()
print(json.dumps([texts, list(sys.modules)]))
"""


def test_each_help_shows_an_example_and_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-c", HELP, *COMMANDS], capture_output=True, text=True, check=True)
    texts, modules = json.loads(done.stdout)
    assert [name for name in COMMANDS if f"Example: qcompiler {name}" not in texts[name]] == []
    assert sorted(HEAVY & set(modules)) == []


if __name__ == "__main__":
    earlier = json.loads(FROZEN.read_text()) if FROZEN.exists() else {}
    lines = (f"{json.dumps(key)}: {json.dumps(fact)}" for key, fact in sorted((surface() | earlier).items()))
    FROZEN.write_text("{\n" + ",\n".join(lines) + "\n}\n")

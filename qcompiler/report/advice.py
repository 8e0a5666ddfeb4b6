"""For the verdict and each warning, the option or command that addresses it, with values that suit this run."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, replace

from qcompiler.data import Preprocess
from qcompiler.log import Kind
from qcompiler.report.records import Paged
from qcompiler.report.run import CONFIG_FILE, Run, beside

_OF_DATA = ("--data", "--preprocess", *(f"--{key}" for key in Preprocess.model_fields))
_OPTIONS: dict[Kind, tuple[str, str]] = {
    "slower_pruned": ("Kernels are fastest on whole groups of channels.", "--channel-group 16"),
    "sums_clip": ("This target gives the same answers on every CPU.", "--target ort-cpu"),
    "overrun": ("Round to nearest, which takes less time.", "--effort fast"),
    "idle_refinement": ("Turn refinement on.", "--effort max"),
}


@dataclass(frozen=True)
class Advice:
    problem: str
    remedy: str = ""  # what to do with `paste`; empty where the problem's own words say all
    paste: str = ""
    layer: str | None = None


@dataclass(frozen=True)
class Situation:
    """What the values depend on."""

    run: Run | None = None
    target: str | None = None
    float_latency_ms: float | None = None
    seconds: float = 0.0  # that the run took
    has_labels: bool = False

    def setting(self, *keys: str) -> object:
        found: object = {} if self.run is None else self.run.settings
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return found

    def number(self, *keys: str, default: float) -> float:
        return float(found) if isinstance(found := self.setting(*keys), int | float) else default


def advised(record: Paged, now: Situation) -> tuple[Advice, ...]:
    """One for each warning. An option that the run was given is no remedy."""
    found = []
    for text in record.warnings:
        remedy, paste = _remedy(record.warning_kinds.get(text, "other"), now)
        if record.verdict is not None and text == str(record.verdict):
            remedy, paste = "", record.verdict.paste or paste
        is_given = now.run is not None and paste.split() in now.run.options
        needs_labels = paste.startswith("--max-drop") and not now.has_labels
        found.append(Advice(text) if is_given or needs_labels else Advice(text, remedy, paste))
    return tuple(found)


def runnable(advice: Advice, run: Run | None) -> Advice:
    """An option becomes the whole command that gives it, where the run's command can be given again."""
    if run is not None and "budget" in run.settings and re.search(r"_bits = |quantize = false", advice.paste):
        return replace(advice, remedy=f"The budget may need raising for this. {advice.remedy}")
    if run is None or not run.is_whole or not advice.paste.startswith("--"):
        return advice
    option, model = shlex.split(advice.paste), run.model or ""
    match run.command[1]:
        case "compare":
            paste = _command(run, "quantize", model, *option, "-o", beside(run.output or model, "new"), data=True)
            remedy = f"{advice.remedy} Add any other options that you need, such as --target."
            return replace(advice, remedy=remedy, paste=paste)
        case "sweep":
            output = beside(model, option[-1].replace("=", "-"))
            paste = run.again(*option, "--output", output, without=["--points"], command="quantize")
        case _:
            paste = run.again(*option, without=["--epochs"] * ("--time-limit" in option))
    first = f" First save {CONFIG_FILE}, from Settings below." * (CONFIG_FILE in run.command)
    return replace(advice, remedy=advice.remedy + first, paste=paste)


def _command(run: Run | None, *words: str | None, data: bool = False) -> str:
    """Empty if it would name a Python object, or a file that is not ONNX."""
    if run is None or (data and not run.is_whole) or any(not word or word.endswith(".tflite") for word in words):
        return ""
    return shlex.join(["qcompiler", *filter(None, words), *run.words(_OF_DATA if data else ())])


def _remedy(kind: Kind, now: Situation) -> tuple[str, str]:
    run, remedy, paste = now.run, "", ""
    model, output = (run.model, run.output) if run else (None, None)
    match kind:
        case "untrained" | "far_pruned" if output:
            remedy = "This trains it to follow the original."
            paste = _command(run, "finetune", output, "--teacher", model, "-o", beside(output, "trained"), data=True)
        case "slower" if now.float_latency_ms and now.setting("budget", "latency") is None:
            remedy = "With this budget, regions where integers lose run in float. Their weights stay integers."
            paste = "--budget latency=float"
        case "no_gain" if model:
            remedy = "Unless the target needs integers, keep the model in float."
            paste = _command(run, "convert", model, "-o", beside(model, "float"))
        case "broken_rules" if now.target:
            remedy = "This lists every violation."
            paste = _command(run, "check", output, "--target", str(now.setting("target") or now.target))
        case "nothing_quantized":
            remedy, paste = "This lists the layers that have weights.", _command(run, "inspect", model, data=True)
        case "refinement_diverges":
            rate = now.number("refinement", "learning_rate", default=1) / 4
            remedy, paste = "Put this in the file given as --config.", f"[refinement]\nlearning_rate = {rate:g}"
        case "training_diverges":
            remedy, paste = "Take smaller steps.", f"--learning-rate {now.number('learning_rate', default=1) / 4:g}"
        case "short_training":
            seconds = 4 * max(now.number("time_limit", default=0), now.seconds, 15)
            remedy, paste = "Train for longer, in place of any number of epochs.", f"--time-limit {seconds:.0f}"
    return (remedy, paste) if paste else _OPTIONS.get(kind, ("", ""))

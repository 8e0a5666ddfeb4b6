"""For each warning, the option that addresses it, with a value that suits this run."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass

from qcompiler.log import Kind
from qcompiler.report.records import Paged
from qcompiler.report.run import Run
from qcompiler.report.tables import milliseconds

GOOD_DB = 30  # no result above it is called far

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
    worst_db: float | None = None
    float_latency_ms: float | None = None
    seconds: float = 0.0  # that the run took

    def setting(self, *keys: str, default: float) -> float:
        found: object = {} if self.run is None else self.run.settings
        for key in keys:
            found = found.get(key) if isinstance(found, dict) else None
        return float(found) if isinstance(found, int | float) else default


def advised(record: Paged, situation: Situation) -> tuple[Advice, ...]:
    kinds = record.warning_kinds
    return tuple(Advice(text, *_remedy(kinds.get(text, "other"), situation)) for text in record.warnings)


def _remedy(kind: Kind, now: Situation) -> tuple[str, str]:
    model, output = (now.run and now.run.model) or "MODEL", (now.run and now.run.output) or "OUT.onnx"
    match kind:
        case "far" if now.worst_db is None:
            return "With labels in the data, set a floor on top-1.", "--max-drop 1"
        case "far" if now.worst_db is not None:
            floor = max(GOOD_DB, 5 * math.ceil(now.worst_db / 5 + 0.5))
            return "With this floor, the worst tensors are repaired until it holds.", f"--min-sqnr {floor}"
        case "untrained":
            words = now.run.command if now.run else ()
            data = words[words.index("--data") + 1] if "--data" in words else "DATA"
            command = ["qcompiler", "finetune", output, "--data", data, "--teacher", model, "-o", "trained.onnx"]
            return "This trains it to follow the original.", shlex.join(command)
        case "slower" if now.float_latency_ms:
            budget = f"--budget latency={milliseconds(now.float_latency_ms).replace(' ', '')}"
            return "With this budget, formats are chosen by their measured speed.", budget
        case "no_gain":
            command = ["qcompiler", "convert", model, "-o", "float.onnx"]
            return "Unless the target needs integers, keep the model in float.", shlex.join(command)
        case "broken_rules" if now.target:
            target = str((now.run and now.run.settings.get("target")) or now.target)
            return "This lists every violation.", shlex.join(["qcompiler", "check", output, "--target", target])
        case "nothing_quantized":
            return "This lists the layers that have weights.", shlex.join(["qcompiler", "inspect", model])
        case "refinement_diverges":
            rate = now.setting("refinement", "learning_rate", default=1) / 4
            return "Put this in the file given as --config.", f"[refinement]\nlearning_rate = {rate:g}"
        case "training_diverges":
            return "Take smaller steps.", f"--learning-rate {now.setting('learning_rate', default=1) / 4:g}"
        case "short_training":
            seconds = 4 * max(now.setting("time_limit", default=0), now.seconds, 15)
            return "Train for longer, in place of any number of epochs.", f"--time-limit {seconds:.0f}"
    return _OPTIONS.get(kind, ("", ""))

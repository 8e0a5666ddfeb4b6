"""qcompiler makes trained networks small and fast for edge runtimes, and checks what it wrote.

Names are imported when first used, so that `import qcompiler` and `qcompiler --help` are quick.
"""

TYPE_CHECKING = False  # not typing's: until the command has started, Ctrl-C during an import gives a traceback
if TYPE_CHECKING:
    from typing import Any

    from qcompiler import targets
    from qcompiler.api.check import check
    from qcompiler.api.compare import compare
    from qcompiler.api.convert import convert
    from qcompiler.api.demo import demo
    from qcompiler.api.finetune import finetune
    from qcompiler.api.hessian import hessian
    from qcompiler.api.inspect import inspect
    from qcompiler.api.prune import prune
    from qcompiler.api.quantize import default_pipeline, quantize, run_passes
    from qcompiler.api.retraining import prepare_qat, to_onnx, to_torch
    from qcompiler.api.sweep import sweep
    from qcompiler.api.synthesize import synthesize
    from qcompiler.budget import Budget
    from qcompiler.config import Config, RangeSearch, Rule, Select
    from qcompiler.data import Preprocess
    from qcompiler.errors import (
        ConfigError,
        DataError,
        ModelError,
        OutputError,
        QCompilerError,
        RequirementError,
        VerificationError,
    )
    from qcompiler.interpreter.ops import register_op
    from qcompiler.ir.program import Program
    from qcompiler.job.context import Context, Pass
    from qcompiler.job.result import Result
    from qcompiler.report.schema import Report
    from qcompiler.targets.conformance import Violation
    from qcompiler.targets.schema import Target
    from qcompiler.training.quantizers import TrainableQuantizer, register_quantizer
    from qcompiler.version import __version__

_HOMES = {
    **dict.fromkeys(("ConfigError", "DataError", "ModelError", "OutputError", "QCompilerError"), "errors"),
    **dict.fromkeys(("RequirementError", "VerificationError"), "errors"),
    "__version__": "version",
    "Budget": "budget",
    "Config": "config",
    "Context": "job.context",
    "Pass": "job.context",
    "Preprocess": "data",
    "Program": "ir.program",
    "RangeSearch": "config",
    "Report": "report.schema",
    "Result": "job.result",
    "Rule": "config",
    "Select": "config",
    "Target": "targets.schema",
    "TrainableQuantizer": "training.quantizers",
    "Violation": "targets.conformance",
    "check": "api.check",
    "compare": "api.compare",
    "convert": "api.convert",
    "default_pipeline": "api.quantize",
    "demo": "api.demo",
    "finetune": "api.finetune",
    "prepare_qat": "api.retraining",
    "hessian": "api.hessian",
    "inspect": "api.inspect",
    "prune": "api.prune",
    "quantize": "api.quantize",
    "register_op": "interpreter.ops",
    "register_quantizer": "training.quantizers",
    "run_passes": "api.quantize",
    "sweep": "api.sweep",
    "synthesize": "api.synthesize",
    "to_onnx": "api.retraining",
    "to_torch": "api.retraining",
}

__all__ = [
    "Budget",
    "Config",
    "ConfigError",
    "Context",
    "DataError",
    "ModelError",
    "OutputError",
    "Pass",
    "Preprocess",
    "Program",
    "QCompilerError",
    "RangeSearch",
    "Report",
    "RequirementError",
    "Result",
    "Rule",
    "Select",
    "Target",
    "TrainableQuantizer",
    "VerificationError",
    "Violation",
    "__version__",
    "check",
    "compare",
    "convert",
    "default_pipeline",
    "demo",
    "finetune",
    "hessian",
    "inspect",
    "prepare_qat",
    "prune",
    "quantize",
    "register_op",
    "register_quantizer",
    "run_passes",
    "sweep",
    "synthesize",
    "targets",
    "to_onnx",
    "to_torch",
]


def __getattr__(name: str) -> "Any":
    import importlib

    if name in ("targets", "errors"):
        return importlib.import_module(f"qcompiler.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'qcompiler' has no attribute '{name}'")
    if _HOMES[name].startswith(("interpreter", "training")):
        from qcompiler import extras

        extras.require("torch", f"qcompiler.{name}")
    return getattr(importlib.import_module(f"qcompiler.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

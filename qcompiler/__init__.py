"""qcompiler makes trained networks small and fast for edge runtimes, and checks what it wrote.

Names are imported when first used, so that `import qcompiler` and `qcompiler --help` are quick.
"""

TYPE_CHECKING = False  # not typing's: until the command has started, Ctrl-C during an import gives a traceback
if TYPE_CHECKING:
    from typing import Any

    from qcompiler import targets as targets
    from qcompiler.api.check import check as check
    from qcompiler.api.compare import compare as compare
    from qcompiler.api.convert import convert as convert
    from qcompiler.api.demo import demo as demo
    from qcompiler.api.export import export as export
    from qcompiler.api.finetune import finetune as finetune
    from qcompiler.api.hessian import hessian as hessian
    from qcompiler.api.inspect import inspect as inspect
    from qcompiler.api.prune import prune as prune
    from qcompiler.api.quantize import default_pipeline as default_pipeline
    from qcompiler.api.quantize import quantize as quantize
    from qcompiler.api.quantize import run_passes as run_passes
    from qcompiler.api.retraining import prepare_qat as prepare_qat
    from qcompiler.api.retraining import to_onnx as to_onnx
    from qcompiler.api.retraining import to_torch as to_torch
    from qcompiler.api.sweep import sweep as sweep
    from qcompiler.api.synthesize import synthesize as synthesize
    from qcompiler.budget import Budget as Budget
    from qcompiler.config import Config as Config
    from qcompiler.config import RangeSearch as RangeSearch
    from qcompiler.config import Rule as Rule
    from qcompiler.config import Select as Select
    from qcompiler.data import Preprocess as Preprocess
    from qcompiler.errors import ConfigError as ConfigError
    from qcompiler.errors import DataError as DataError
    from qcompiler.errors import ModelError as ModelError
    from qcompiler.errors import OutputError as OutputError
    from qcompiler.errors import QCompilerError as QCompilerError
    from qcompiler.errors import RequirementError as RequirementError
    from qcompiler.errors import VerificationError as VerificationError
    from qcompiler.interpreter.ops import register_op as register_op
    from qcompiler.ir.program import Program as Program
    from qcompiler.job.context import Context as Context
    from qcompiler.job.context import Pass as Pass
    from qcompiler.job.result import Result as Result
    from qcompiler.report.schema import Report as Report
    from qcompiler.targets.conformance import Violation as Violation
    from qcompiler.targets.schema import Target as Target
    from qcompiler.training.quantizers import TrainableQuantizer as TrainableQuantizer
    from qcompiler.training.quantizers import register_quantizer as register_quantizer
    from qcompiler.version import __version__ as __version__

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
    "export": "api.export",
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
    return sorted([*_HOMES, "targets"])


if not TYPE_CHECKING:  # type checkers go by the imports above
    __all__ = __dir__()

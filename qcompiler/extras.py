"""Late imports of optional dependencies."""

from __future__ import annotations

import importlib.util

from qcompiler.errors import ConfigError

_MODULES = {
    "torch": ("torch", "onnxscript", "safetensors"),
    "keras": ("keras", "h5py", "torch", "onnxscript"),
    "tensorboard": ("tensorboard",),
    "tokenizers": ("tokenizers",),
    "transformers": ("torch", "onnxscript", "transformers", "tokenizers"),
    "litert": ("ai_edge_litert",),
    "micro": ("ai_edge_litert", "tflite_micro"),
    "imx500": ("torch", "mct_quantizers"),
    "openvino": ("openvino",),
    "qnn": ("onnxruntime_qnn",),
}


def lacking(extra: str) -> str | None:
    """The module of `extra` that is not installed and the command that installs it, if any. Imports nothing."""
    module = next((module for module in _MODULES[extra] if importlib.util.find_spec(module) is None), None)
    return module and f'{module}: in the qcompiler checkout, run pip install ".[{extra}]"'


def require(extra: str, purpose: str) -> None:
    """Stop with the command that installs `extra`, unless it is there."""
    if needed := lacking(extra):
        raise ConfigError(f"{purpose} needs {needed}")

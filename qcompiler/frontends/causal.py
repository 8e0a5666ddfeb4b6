"""A causal model of `transformers`, or its folder, as ONNX with a cache, under the names that Optimum gives."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnx

from qcompiler.errors import ModelError
from qcompiler.extras import require
from qcompiler.frontends.silence import gist, silenced


def convert(source: Any) -> onnx.ModelProto:
    require("transformers", "a causal model of transformers")
    with silenced():
        from qcompiler.frontends.causal_export import export

        return export(_loaded(source) if isinstance(source, Path) else source)


def _loaded(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, local_files_only=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # another package's
        files = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
        fix = f"Give the ONNX file, such as '{files[0]}'" if files else "Save one there with save_pretrained"
        raise ModelError(
            f"'{folder}' holds no causal model that transformers can load: {gist(error)}. {fix}."
        ) from error
    module, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise ModelError(f"'{folder}' lacks weights of a causal model, such as '{missing[0]}'. Give a language model.")
    return module

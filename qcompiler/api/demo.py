"""`demo`: the main job, on a small CNN and images that ship in the package."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from qcompiler.api.quantize import default_pipeline
from qcompiler.config import resolve
from qcompiler.data import open_data
from qcompiler.files import PathLike
from qcompiler.fitting.runner import run
from qcompiler.frontends import input_specs
from qcompiler.job.finishing import finish
from qcompiler.job.opening import open_job
from qcompiler.job.reporting import together
from qcompiler.job.result import Result
from qcompiler.progress import ProgressOption, shows_progress

_ASSETS = Path(__file__).parents[1] / "assets"


@shows_progress
def demo(*, output: PathLike | None = None, progress: ProgressOption = None) -> Result:
    """Quantize a depthwise Fashion-MNIST classifier. The report's score is top-1 on 1,000 test images."""
    config = resolve(None, {"preprocess": "unit"})
    test = _ASSETS / "fashion_test.npz"
    given = _ASSETS / "fashion_cnn.onnx", _ASSETS / "fashion_calibration.npz"
    with together(output, reads=[test]) as files:
        program, job = open_job(*given, config, progress, files)
        tested = open_data(test, config.preprocess).bind(input_specs(job.source))
        job = replace(job, split=replace(job.samples, vouching=tested))
        result = finish(program, run(default_pipeline(config), program, job))
        result._write(output, files)
    return result

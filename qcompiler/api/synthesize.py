"""`synthesize`: calibration data from the model alone."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qcompiler import documents
from qcompiler.config import resolve
from qcompiler.data import Preprocess
from qcompiler.errors import ConfigError, OutputError
from qcompiler.files import PathLike
from qcompiler.job.reporting import together
from qcompiler.progress import ProgressOption, shows_progress
from qcompiler.synthesis.maker import SAMPLES, Options, Synthesis, SyntheticData
from qcompiler.synthesis.saving import PICTURES, save_contact_sheet, save_samples


@shows_progress
def synthesize(
    model: object,
    samples: int = SAMPLES,
    *,
    time_limit: float | str | None = None,
    epochs: int | None = None,
    shape: Any = None,
    preprocess: Preprocess | Mapping[str, Any] | str | None = None,
    input_range: tuple[float, float] | str | None = None,
    seed: int = 0,
    device: str = "cpu",
    output: PathLike | None = None,
    contact_sheet: PathLike | None = None,
    progress: ProgressOption = None,
) -> SyntheticData:
    """Make calibration data with no real samples: a dict of arrays, by input name, that `quantize` takes as it is.

    The samples are optimized until each BatchNormalization sees the statistics that it stores, for `epochs` passes
    over them or until `time_limit` seconds have passed. `shape` sizes the free dimensions, and an `nn.Module`'s input.
    The inputs' range is inferred from the first BatchNormalization, unless `preprocess` says how the model's pixels
    are scaled, or `input_range` gives the lowest and highest value. `output` is an .npz file to write, and
    `contact_sheet` a picture of the images.
    """
    options = documents.validate(Options, {"samples": samples, "epochs": epochs, "input_range": input_range}, "options")
    given = {"time_limit": time_limit, "shape": shape, "preprocess": preprocess, "seed": seed, "device": device}
    config = resolve(None, given)
    if output is not None and Path(output).suffix.lower() != ".npz":
        raise OutputError(f"the samples are written as an .npz file, but the output is '{output}'. Name it so.")
    if contact_sheet is not None and Path(contact_sheet).suffix.lower() not in PICTURES:
        raise OutputError(f"the contact sheet '{contact_sheet}' must end in .png or .jpg.")
    with together(output) as files:
        files.writes(contact_sheet, "the contact sheet")
        maker = Synthesis(model, config, options, progress, files)
        picture = next((form for form in maker.forms if form.is_image), None)
        if contact_sheet is not None and picture is None:
            raise ConfigError("no input of the model is an image, so there is no contact sheet. Leave that option out.")
        data = maker.run(config.time_limit)
        if contact_sheet is not None and picture is not None:
            save_contact_sheet(data[picture.name], picture, maker.ranges[picture.name], contact_sheet, files)
        if output is not None:
            save_samples(data, output, files)
    return data

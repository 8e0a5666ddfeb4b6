"""Writing samples: as calibration data, and as a picture."""

from __future__ import annotations

import math
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from qcompiler.files import Files, PathLike
from qcompiler.ir.model import Array
from qcompiler.synthesis.inputs import Form, Range

PICTURES = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_MOST_SHOWN, _TILE, _GAP = 64, 160, 4


def save_samples(samples: Mapping[str, Array], path: PathLike, files: Files) -> None:
    """As `np.savez` would, which takes some names for its own arguments."""
    with files.open(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in samples.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)


def save_contact_sheet(images: Array, form: Form, span: Range, path: PathLike, files: Files) -> None:
    """The first images in a grid, with the range running from black to white."""
    shown = np.moveaxis(images[:_MOST_SHOWN], form.channel_axis, -1)
    pixels = np.clip((shown - span.low) / (span.high - span.low) * 255, 0, 255).round().astype(np.uint8)
    zoom = _TILE / max(form.shape[1:])
    height, width = (max(1, round(side * zoom)) for side in form.shape[1:])
    columns = min(len(pixels), 8)
    rows = math.ceil(len(pixels) / columns)
    sheet = Image.new("RGB", (columns * (width + _GAP) + _GAP, rows * (height + _GAP) + _GAP), "white")
    for number, image in enumerate(pixels):
        row, column = divmod(number, columns)
        tile = Image.fromarray(image[..., 0] if form.shape[0] == 1 else image[..., :3])
        tile = tile.resize((width, height), Image.Resampling.NEAREST if zoom > 1 else Image.Resampling.LANCZOS)
        sheet.paste(tile, (_GAP + column * (width + _GAP), _GAP + row * (height + _GAP)))
    with files.open(path) as file:
        sheet.save(file, PICTURES[Path(path).suffix.lower()])

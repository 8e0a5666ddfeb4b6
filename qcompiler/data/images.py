"""Image files as a model's input."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from qcompiler.data.archives import signature
from qcompiler.data.columns import Column, Spool
from qcompiler.data.preprocess import (
    CHOICES,
    IMAGE_CHANNELS,
    Layout,
    Preprocess,
    changes_values,
    layout_of,
    normalize,
    states_scale,
)
from qcompiler.data.spec import Array, InputSpec, fixed, is_float, shape_text
from qcompiler.errors import DataError, QCompilerError, brief

MAX_PIXELS = 150_000_000
# Raster formats only: some of Pillow's others start outside programs.
_FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
    "AVIF": (".avif",),
    "JPEG2000": (".jp2",),
}
IMAGE_SUFFIXES = frozenset(suffix for suffixes in _FORMATS.values() for suffix in suffixes)
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_IMAGENET_SIDE, _IMAGENET_MARGIN = 224, 256 / 224
_LARGEST_GUESSED_SIDE = 1024
_FILL = 114

Size = tuple[int, int]  # height, width


@dataclass(frozen=True)
class _Form:
    """What an input asks of an image. No layout means a grey image without a channel axis."""

    layout: Layout | None
    channels: int
    height: int | None
    width: int | None
    preprocess: Preprocess

    def sizes(self, own: Size) -> tuple[Size, Size]:
        """The size that an image is scaled to, and the size that is then cut from its centre."""
        resize, crop = self.preprocess.resize, _pair(self.preprocess.crop)
        height, width = crop or (self.height, self.width)
        if isinstance(resize, tuple):
            scaled = resize
        else:
            if resize:
                factor = resize / min(own)
            else:
                factor = max((height or 0) / own[0], (width or 0) / own[1]) or 1
                if self.preprocess.preset == "imagenet" and height and width and own != (height, width):
                    factor *= _IMAGENET_MARGIN
            scaled = max(1, round(own[0] * factor)), max(1, round(own[1] * factor))
        return scaled, (height or scaled[0], width or scaled[1])


class _ImageFile(Column):
    """One image, as a batch of one. It is decoded when first read, and kept at its final size in the spool."""

    def __init__(self, path: Path, form: _Form, spool: Spool) -> None:
        self._path, self._form, self._spool = path, form, spool
        size = (form.height, form.width) if form.height and form.width else None
        with _opened(path) as image:
            height, width = size or form.sizes(_upright_size(image))[1]
        if height * width > MAX_PIXELS:
            raise DataError(f"'{path}' would be resized to over {MAX_PIXELS:,} pixels. Pass a smaller --resize HxW.")
        shapes = {"nchw": (form.channels, height, width), "nhwc": (height, width, form.channels), None: (height, width)}
        self.shape = (1, *shapes[form.layout])
        self.dtype = np.dtype(np.float32 if changes_values(form.preprocess) else np.uint8)

    def whole(self) -> Array:
        pixels = self._pixels.whole()
        axis = -1 if self._form.layout == "nhwc" else 0
        if changes_values(self._form.preprocess):
            pixels = normalize(pixels, axis, self._form.preprocess)
        return pixels.reshape(self.shape)

    def contents(self) -> Iterator[bytes]:
        """The file, since a short run may never have to decode it."""
        yield self._path.read_bytes()

    @functools.cached_property
    def _pixels(self) -> Column:
        with _opened(self._path) as file:
            image = _in_mode(ImageOps.exif_transpose(file) or file, _MODES[self._form.channels])
            pixels = np.atleast_3d(np.asarray(self._fitted(image)))
        if self._form.preprocess.bgr:
            pixels = pixels[..., [2, 1, 0, 3][: self._form.channels]]
        return self._spool.keep(pixels if self._form.layout == "nhwc" else pixels.transpose(2, 0, 1))

    def _fitted(self, image: Image.Image) -> Image.Image:
        if self._form.preprocess.letterbox:
            return self._letterboxed(image)
        (rows, columns), (height, width) = self._form.sizes((image.height, image.width))
        if rows < height or columns < width:
            raise DataError(
                f"--resize makes '{self._path}' {rows}x{columns}, smaller than the {height}x{width} that the model "
                "takes. Leave it out, or make it at least that large."
            )
        # Only the part that is kept gets scaled, so that a long thin image costs no more than any other.
        top, left = (rows - height) // 2, (columns - width) // 2
        box = (
            left * image.width / columns,
            top * image.height / rows,
            (left + width) * image.width / columns,
            (top + height) * image.height / rows,
        )
        return image.resize((width, height), Image.Resampling.BILINEAR, box)

    def _letterboxed(self, image: Image.Image) -> Image.Image:
        """Like ImageOps.pad, which fails on an image so thin that a side rounds to nothing."""
        height, width, fill = self._form.height or 1, self._form.width or 1, self._form.preprocess.fill
        factor = min(height / image.height, width / image.width)
        columns, rows = (max(1, round(side * factor)) for side in image.size)
        grey = _FILL if fill is None else fill
        boxed = Image.new(image.mode, (width, height), (grey, grey, grey, 255)[: self._form.channels])
        scaled = image.resize((columns, rows), Image.Resampling.BILINEAR)
        boxed.paste(scaled, ((width - columns) // 2, (height - rows) // 2))
        return boxed


def image_columns(
    paths: Sequence[Path], specs: Sequence[InputSpec] | None, preprocess: Preprocess, spool: Spool
) -> list[Column]:
    """Each image as the model's one input takes it. A model whose inputs are unknown takes float RGB, NCHW."""
    if specs is not None and len(specs) != 1:
        raise DataError(
            f"images feed one input, but the model takes {len(specs)}: {', '.join(repr(s.name) for s in specs)}. "
            "Give an .npz with one array per input."
        )
    floats = specs is None or is_float(np.dtype(specs[0].dtype))
    if floats and not states_scale(preprocess):
        raise DataError(f"the data is images, and a model does not say how it wants them scaled. Pass {CHOICES}.")
    if specs and not floats and changes_values(preprocess):
        raise DataError(
            f"input {specs[0].name!r} takes {np.dtype(specs[0].dtype)} pixels, which cannot be normalized. "
            "Pass --preprocess raw, and no --mean or --std."
        )
    form = _form(specs[0], preprocess) if specs else _guessed_form(paths, preprocess)
    if preprocess.bgr and form.channels == 1:
        raise DataError("--bgr orders colour channels, but the images are read as grey. Leave it out.")
    if preprocess.fill is not None and not preprocess.letterbox:
        raise DataError("--fill is the padding of --letterbox. Give both, or neither.")
    form = _boxed(form) if preprocess.letterbox else form
    return [_ImageFile(path.absolute(), form, spool) for path in paths]


def _form(spec: InputSpec, preprocess: Preprocess) -> _Form:
    takes = f"input {spec.name!r} takes {shape_text(spec.shape)}"
    dims = [None] * 4 if spec.shape is None else [fixed(dim) for dim in spec.shape]
    layout = layout_of(spec)
    if len(dims) == 3 and layout is None:
        form = _Form(None, 1, dims[1], dims[2], preprocess)
    else:
        layout = layout or preprocess.layout
        ends = (dims[-3], dims[-1]) if len(dims) in (3, 4) else ()
        if not any(dim is None or dim in IMAGE_CHANNELS for dim in ends):
            raise DataError(f"{takes}, which is not an image of 1, 3 or 4 channels. Give the data as an .npz.")
        if layout is None:
            raise DataError(f"{takes}, which does not tell where the channels are. Pass --layout nchw or nhwc.")
        channels, height, width = dims[-3:] if layout == "nchw" else (dims[-1], dims[-3], dims[-2])
        if (channels or 3) not in IMAGE_CHANNELS:
            raise DataError(f"{takes}, which as {layout} is not an image of 1, 3 or 4 channels. Check --layout.")
        form = _Form(layout, channels or 3, height, width, preprocess)
    crop = _pair(preprocess.crop)
    if crop and (form.height not in (None, crop[0]) or form.width not in (None, crop[1])):
        raise DataError(f"the crop is {crop[0]}x{crop[1]}, but {takes}. Leave the crop out.")
    return form


def _boxed(form: _Form) -> _Form:
    """The form, with the size of the letterbox: the model's own, or else `resize`."""
    given = _pair(form.preprocess.resize)
    height, width = given or (form.height, form.width)
    if not height or not width:
        raise DataError("--letterbox needs a size, and the model does not state its own. Pass --resize N or HxW.")
    if form.height not in (None, height) or form.width not in (None, width):
        raise DataError(
            f"--resize makes the letterbox {height}x{width}, but the model takes "
            f"{form.height or '?'}x{form.width or '?'}. Leave --resize out."
        )
    return replace(form, height=height, width=width)


def _guessed_form(paths: Sequence[Path], preprocess: Preprocess) -> _Form:
    sizes, grey = set(), True
    for path in paths[:16]:
        with _opened(path) as image:
            sizes.add(_upright_size(image))
            grey = grey and image.mode in ("1", "L", "I", "I;16")
    size = _pair(preprocess.crop or preprocess.resize)
    if size is None and len(sizes) == 1 and max(*sizes.copy().pop()) <= _LARGEST_GUESSED_SIDE:
        size = sizes.pop()
    if size is None and preprocess.preset != "imagenet":
        raise DataError("the images are large or differ in size, and the model does not state its own. Pass --resize.")
    stated = max(len(preprocess.mean or ()), len(preprocess.std or ()))
    channels = 1 if grey and stated <= 1 and preprocess.preset != "imagenet" else 3
    return _Form(preprocess.layout or "nchw", channels, *(size or (_IMAGENET_SIDE, _IMAGENET_SIDE)), preprocess)


def _pair(size: int | Size | None) -> Size | None:
    return (size, size) if isinstance(size, int) else size


@functools.cache
def _known_formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    signature(path)
    too_large = DataError(f"'{path}' has more than {MAX_PIXELS:,} pixels, the limit. Shrink or remove it.")
    try:
        # Pillow warns of large images, which have a limit here, and of odd metadata, which does no harm.
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_known_formats()) as image:
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError as error:
        raise too_large from error
    except (QCompilerError, MemoryError):
        raise
    except Exception as error:  # each decoder has errors of its own
        raise DataError(f"'{path}' is damaged or not an image ({brief(error)}). Replace or remove it.") from error


def _upright_size(image: Image.Image) -> Size:
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image) or image
    return image.height, image.width


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255 instead of scaling them
        values = np.asarray(image, np.float32)
        top = values.max()
        full = 65535 if image.mode.startswith("I;16") or top > 255 else 1 if image.mode == "F" and top <= 1 else 255
        image = Image.fromarray(np.rint(values * (255 / full)).clip(0, 255).astype(np.uint8))
    return image.convert(mode)

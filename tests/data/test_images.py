"""Image files, and preprocessing for files and arrays."""

import struct
import zlib

import numpy as np
import onnx
import pytest
from PIL import Image
from pydantic import ValidationError
from typer.testing import CliRunner

from qcompiler.cli import app
from qcompiler.config import resolve
from qcompiler.data import InputSpec, Preprocess, open_data
from qcompiler.errors import DataError
from qcompiler.job.runs import run_of
from tests.graphs import model

PIXELS = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
CHW = PIXELS.transpose(2, 0, 1)
MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def bind(data, shape=("batch", 3, 8, 8), dtype="float32", **options):
    return open_data(data, Preprocess(**options)).bind([InputSpec("x", np.dtype(dtype), shape)])


def feed(*args, **options):
    return next(bind(*args, **options).batches(100)).feeds["x"]


@pytest.fixture
def folder(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "one.png")
    return tmp_path


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preset": "raw"}, PIXELS),
        ({"preset": "Unit"}, PIXELS / 255),
        ({"preset": "IMAGENET"}, (PIXELS / 255 - MEAN) / STD),
        ({"mean": 0.5, "std": "0.5"}, PIXELS / 127.5 - 1),
        ({"mean": 127.5, "std": 127.5}, PIXELS / 127.5 - 1),
        ({"mean": "104, 117,123"}, PIXELS - np.array([104, 117, 123])),
        ({"preset": "raw", "mean": 1}, PIXELS - 1.0),
    ],
)
def test_files_and_arrays_are_normalized_alike(folder, options, expected):
    for data, layout in ((folder, None), (PIXELS[None], "nhwc"), (CHW[None], "nchw"), ([PIXELS], "nhwc")):
        np.testing.assert_allclose(feed(data, layout=layout, **options)[0], expected.transpose(2, 0, 1), atol=1e-5)
        np.testing.assert_allclose(feed(data, ("batch", 8, 8, 3), layout=layout, **options)[0], expected, atol=1e-5)


def test_any_mode_format_size_and_letter_case(tmp_path):
    grey = Image.new("RGB", (20, 11), (100, 100, 100))
    for name, mode in {"a.JPG": "RGB", "b.jpeg": "CMYK", "c.Png": "RGBA", "d.bmp": "L", "e.tiff": "LA"}.items():
        grey.convert(mode).save(tmp_path / name)
    grey.resize((3, 50)).quantize().save(tmp_path / "f.gif")
    grey.save(tmp_path / "g.webp", lossless=True)
    grey.save(tmp_path / "really_png.jpg", "PNG")
    Image.fromarray(np.full((9, 9), 100 * 257, np.uint16)).save(tmp_path / "sixteen_bits.png")
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    np.testing.assert_allclose(feed(tmp_path, preset="raw"), np.full((9, 3, 8, 8), 100), atol=1)


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_exif_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(PIXELS[:4]).save(tmp_path / f"turned.{suffix}", exif=exif)
    np.testing.assert_array_equal(feed(tmp_path, ("batch", "h", "w", 3), preset="raw")[0], np.rot90(PIXELS[:4], -1))


def test_scales_to_cover_and_cuts_the_centre(tmp_path):
    Image.fromarray(np.pad(PIXELS, ((0, 0), (6, 6), (0, 0)))).save(tmp_path / "wide.png")
    np.testing.assert_array_equal(feed(tmp_path, preset="raw")[0], CHW)
    stretched = Image.open(tmp_path / "wide.png").resize((8, 8), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(feed(tmp_path, ("batch", 8, 8, 3), preset="raw", resize="8x8")[0], stretched)


def test_imagenet_scales_to_256_for_a_crop_of_224(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (256, 300, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "photo.png")
    expected = (pixels[16:240, 38:262] / 255 - MEAN) / STD
    np.testing.assert_allclose(feed(tmp_path, (1, 224, 224, 3), preset="imagenet")[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        (("batch", 3, "h", "w"), {}, (1, 3, 8, 16)),
        (("batch", 3, "h", "w"), {"resize": 4}, (1, 3, 4, 8)),
        (("batch", 3, "h", "w"), {"resize": 6, "crop": 4}, (1, 3, 4, 4)),
        (("batch", 1, 32, "w"), {}, (1, 1, 32, 64)),
        (("batch", "num_channels", "height", "width"), {}, (1, 3, 8, 16)),
        ((None, None, None, None), {"layout": "nhwc"}, (1, 8, 16, 3)),
        (None, {"layout": "nchw"}, (1, 3, 8, 16)),
        (("batch", 6, 6), {}, (1, 6, 6)),
        ((3, 6, 6), {}, (3, 6, 6)),
        ((2, 6, 6, 4), {}, (2, 6, 6, 4)),
    ],
)
def test_the_shape_follows_the_model(tmp_path, shape, options, expected):
    Image.new("RGB", (16, 8)).save(tmp_path / "wide.png")
    assert feed(tmp_path, shape, preset="unit", **options).shape == expected


def test_a_uint8_input_needs_no_preset(folder):
    np.testing.assert_array_equal(feed(folder, dtype="uint8")[0], CHW, strict=True)


def test_an_example_for_a_model_of_unknown_inputs(folder):
    np.testing.assert_array_equal(open_data(folder, Preprocess(preset="raw")).example(None)["0"], [CHW, CHW])
    Image.new("RGB", (16, 8)).save(folder / "wide.png")
    assert open_data(folder, Preprocess(preset="imagenet")).example(None)["0"].shape == (2, 3, 224, 224)
    with pytest.raises(DataError, match="Pass --resize"):
        open_data(folder, Preprocess(preset="unit")).example(None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "--preprocess imagenet .*--preprocess unit .*--preprocess raw"),
        ({"preset": "unit", "dtype": "uint8"}, "cannot be normalized"),
        ({"preset": "unit", "shape": (None,) * 4}, "Pass --layout"),
        ({"preset": "unit", "shape": ("batch", 16)}, "not an image"),
        ({"preset": "unit", "shape": ("batch", 64, 8, 8)}, "not an image"),
        ({"preset": "unit", "resize": 4}, "smaller than the 8x8"),
        ({"preset": "unit", "crop": 4}, "Leave the crop out"),
        ({"preset": "imagenet", "shape": ("batch", 1, 8, 8)}, "1 channel"),
    ],
)
def test_options_that_do_not_fit_the_model(folder, options, message):
    with pytest.raises(DataError, match=message):
        bind(folder, **options)


def test_a_damaged_image_is_named(folder):
    whole = (folder / "one.png").read_bytes()
    for content in (b"text", whole[:100]):
        (folder / "two.png").write_bytes(content)
        with pytest.raises(DataError, match=r"two\.png' is damaged"):
            bind(folder, preset="unit")


@pytest.mark.parametrize("side", [13_000, 100_000])
def test_refuses_a_huge_image_from_its_header(folder, side):
    content = (folder / "one.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + content[24:29]
    (folder / "one.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(DataError, match="more than 150,000,000 pixels"):
        bind(folder, preset="unit")


def test_layout_moves_any_number_of_channels():
    x = np.random.default_rng(0).normal(size=(2, 5, 6, 7)).astype(np.float32)
    np.testing.assert_array_equal(feed(x, ("batch", 7, 5, 6), layout="nhwc"), x.transpose(0, 3, 1, 2))


def test_warns_of_arrays_normalized_never_or_twice():
    assert "fed as it is" in bind(CHW[None]).warnings[0]
    assert "normalized already" in bind(CHW[None] / 255, preset="imagenet").warnings[0]
    assert len(bind(CHW[None], preset="raw").warnings) == 1  # too few samples


def test_options_that_cannot_apply_to_arrays_are_errors():
    with pytest.raises(DataError, match="apply to image files"):
        bind(CHW[None], resize=8)
    with pytest.raises(DataError, match="apply to float images"):
        bind(np.ones((4, 2)), ("batch", 2), preset="unit")
    with pytest.raises(DataError, match="--layout says that it is nhwc"):
        bind(CHW[None], layout="nhwc")


def test_preprocess_survives_a_config_file():
    assert Preprocess.model_validate("ImageNet") == Preprocess(preset="imagenet")
    preprocess = Preprocess(mean=np.array([0.5, 0.25, 0]), resize=[6, 8], layout="NHWC")
    assert Preprocess.model_validate_json(preprocess.model_dump_json()) == preprocess


@pytest.mark.parametrize(
    "options",
    [{"preset": "caffe"}, {"size": 8}, {"std": 0}, {"mean": "nan"}, {"resize": 0}, {"preset": "unit", "mean": 128}],
)
def test_preprocess_rejects(options):
    with pytest.raises(ValidationError):
        Preprocess(**options)


@pytest.mark.parametrize(("options", "grey"), [({}, 114), ({"fill": 0}, 0)])
def test_a_letterbox_keeps_the_whole_image(tmp_path, options, grey):
    Image.fromarray(PIXELS[:4]).save(tmp_path / "wide.png")
    expected = np.pad(CHW[:, :4], [(0, 0), (2, 2), (0, 0)], constant_values=grey)
    np.testing.assert_array_equal(feed(tmp_path, preset="raw", letterbox=True, **options)[0], expected)
    free = feed(tmp_path, ("batch", 3, "h", "w"), preset="raw", letterbox=True, resize=8, **options)
    np.testing.assert_array_equal(free[0], expected)


def test_a_letterbox_scales_by_the_longer_side(tmp_path):
    Image.new("RGB", (3, 400), (9, 9, 9)).save(tmp_path / "thin.png")
    assert (feed(tmp_path, preset="raw", letterbox=True) == 9).sum((0, 1, 2)).tolist() == [0, 0, 0, 24, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preset": "imagenet"}, ((PIXELS / 255 - MEAN) / STD)[..., ::-1]),
        ({"mean": "104,117,123"}, PIXELS[..., ::-1] - np.array([104, 117, 123])),
    ],
)
def test_bgr(folder, options, expected):
    np.testing.assert_allclose(feed(folder, bgr=True, **options)[0], expected.transpose(2, 0, 1), atol=1e-5)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        (("batch", 3, "h", "w"), {"letterbox": True}, "needs a size"),
        (("batch", 3, 8, 8), {"letterbox": True, "resize": 16}, "but the model takes 8x8"),
        (("batch", 3, 8, 8), {"fill": 0}, "padding of --letterbox"),
        (("batch", 1, 8, 8), {"bgr": True}, "read as grey"),
    ],
)
def test_framing_that_cannot_be_met(folder, shape, options, message):
    with pytest.raises(DataError, match=message):
        bind(folder, shape, preset="raw", **options)
    with pytest.raises(DataError, match="this data is arrays"):
        bind(CHW[None], preset="raw", **options)


def test_framing_survives_a_saved_config_and_the_reports_command(folder, tmp_path_factory):
    given, out = {"preset": "unit", "letterbox": True, "fill": 0, "bgr": True}, tmp_path_factory.mktemp("out")
    onnx.save(model("g (float[N,3,8,8] x) => (float[N,2,8,8] y) { y = Conv(x, w) }", w=(2, 3, 1, 1)), out / "m.onnx")
    flags = run_of("quantize", out / "m.onnx", data=folder, output=out / "q.onnx", preprocess=given).command[1:]
    assert CliRunner().invoke(app, [*flags, "--save-config", str(out / "saved.toml")]).exit_code == 0
    assert resolve(out / "saved.toml", {}).preprocess == Preprocess(**given)

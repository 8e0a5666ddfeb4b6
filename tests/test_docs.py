"""Every example in the README and the manual runs, on tiny stand-ins for the files and variables that it names."""

import functools
import inspect
import re
import shlex
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from PIL import Image
from typer.testing import CliRunner

import qcompiler as qc
from qcompiler.budget import Sensitivity
from qcompiler.cli import app
from qcompiler.passes import STANDARD
from qcompiler.targets.schema import Formats
from tests import decoders
from tests.conftest import load_script
from tests.graphs import model, positive
from tests.job.test_states import frames, stream

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
SHELL = re.compile(r"(\$ )?(qcompiler|torchrun|python|make|pip|tensorboard) ")

# What other tests run, and check more closely.
RUN_ELSEWHERE = {
    "options.md": ("python", "toml"),  # passes/test_apply_rules.py
    "passes.md": ("python", "# file:"),  # test_pipeline.py
    "states.md": ("import transformers",),  # frontends/test_causal.py
    "report.md": ("python", "sh"),  # api/test_reporting.py
    "targets.md": ("toml",),  # targets/test_loading.py
}

X = np.random.default_rng(0).normal(size=(40, 3, 8, 8)).astype(np.float32)
LABELS = np.arange(40) % 4


def text_of(page):
    return PAGES[page].read_text(encoding="utf-8")


def examples(page):
    """(language, code) for each block that is neither a picture nor output, nor run elsewhere."""
    for language, code in FENCE.findall(text_of(page)):
        language = language or ("sh" if SHELL.match(code) else "text")
        skipped = RUN_ELSEWHERE.get(page, ())
        if language != "text" and language not in skipped and not code.startswith(skipped):
            yield language, code


def network():
    return model(
        """g (float[N,3,8,8] x) => (float[N,4] y) {
        [conv1] a = Conv<pads=[1,1,1,1]>(x, w1)
        [bn1] n = BatchNormalization(a, gamma, beta, mean, variance)
        stem_out = Relu(n)
        [conv2] b = Conv<strides=[2,2]>(stem_out, w2)
        s = Relu(b)
        p = GlobalAveragePool(s)
        f = Flatten(p)
        [head] y = MatMul(f, w3) }""",
        w1=(32, 3, 3, 3), gamma=positive(32), beta=32, mean=32, variance=positive(32), w2=(128, 32, 3, 3), w3=(128, 4),
    )  # fmt: skip


@functools.cache
def torch_module():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4)).eval()


@functools.cache
def keras_model():
    import keras

    keras.utils.set_random_seed(0)
    layers = keras.layers
    return keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(4)])


@functools.cache
def quantized():
    return qc.quantize(network(), X, weight_bits=4).model


def save_pt2(path):
    import torch

    torch.export.save(torch.export.export(torch_module(), (torch.from_numpy(X[:2]),)), path)


def save_images(folder):
    folder.mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{number}.png")


FILES = {
    "model.onnx": lambda path: onnx.save(network(), path),
    **dict.fromkeys(("model.qdq.onnx", "theirs.onnx"), lambda path: onnx.save(quantized(), path)),
    **dict.fromkeys(("model.keras", "model.h5"), lambda path: keras_model().save(path)),
    "model.pt2": save_pt2,
    "stream.onnx": lambda path: onnx.save(stream(), path),
    "decoder.onnx": lambda path: (onnx.save(decoders.decoder(), path), decoders.tokenizer().save("tokenizer.json")),
    "text.txt": lambda path: path.write_text(decoders.text()[:2000]),
    "sequences.npz": lambda path: np.savez(path, x=frames(4, 20)),
    "model.toml": lambda path: path.write_text("seed = 1"),
    **dict.fromkeys(("calibration.npz", "data.npz", "samples.npz"), lambda path: np.savez(path, x=X)),
    **dict.fromkeys(("train.npz", "test.npz", "validation.npz"), lambda path: np.savez(path, x=X, labels=LABELS)),
    **dict.fromkeys(("photos", "images"), save_images),
}


def variables(page, code):
    """Frameworks are imported only for the pages that need them."""
    scope = {"qc": qc, "np": np, "model": network(), "data": X, "inputs": X, "x": X, "y": LABELS}
    if page == "accuracy.md":
        scope["labels"] = np.zeros((len(X), 4), np.float32)
    if page == "keras.md":
        scope |= {"model": keras_model(), "data": X.transpose(0, 2, 3, 1)}
    if "torch" in code or page == "pytorch.md":
        import torch

        scope |= {"torch": torch, "loader": [(torch.from_numpy(X[:8]), torch.from_numpy(LABELS[:8]))]}
        if page == "pytorch.md":
            scope |= {"module": torch_module(), "model": torch_module(), "example": torch.zeros(2, 5, 8)}
    if page == "no-data.md":
        import torch

        scope["module"] = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 8, 8), torch.nn.BatchNorm2d(2)).eval()
    if "keras." in code:
        import keras

        scope |= {"keras": keras, "network": keras_model(), "x": X.transpose(0, 2, 3, 1)}
    return scope


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    """An empty folder, in which training takes one epoch however much time an example gives it."""

    def briefly(function, shorten):
        return lambda *arguments, **options: function(*arguments, **shorten(options))

    def one_epoch(options):
        return options | {"epochs": 1}

    def refined_once(options):
        refinement = one_epoch(options.get("refinement") or {})
        return options | {"refinement": refinement} if options.get("effort") == "max" else options

    for name, shorten in {"quantize": refined_once, "finetune": one_epoch, "synthesize": one_epoch}.items():
        monkeypatch.setitem(vars(qc), name, briefly(getattr(qc, name), shorten))
    monkeypatch.chdir(tmp_path)


def provide(code):
    """Afresh, as an earlier example may have written another model under the name."""
    for name, make in FILES.items():
        if re.search(rf"(?<![\w.])(?<!-o ){re.escape(name)}(?![\w.])", code) and not Path(name).is_dir():
            make(Path(name))


def run_shell(code):
    is_transcript = code.startswith("$ ")
    lines = re.findall(r"^\$ (.*)", code, re.MULTILINE) if is_transcript else code.replace("\\\n", " ").splitlines()
    for line in filter(None, (re.sub(r"\[--[^]]*\]|(^|\s)#.*", "", line).strip() for line in lines)):
        program, *words = shlex.split(line)
        if program == "torchrun":  # as one process on this CPU; others test several
            program, *words = (word.replace("cuda", "cpu") for word in words[words.index("-m") + 1 :])
        if program == "qcompiler":
            provide(line)
            done = CliRunner().invoke(app, words[: words.index(">")] if ">" in words else words)
            assert done.exit_code in ((0, 1) if words[0] == "check" else (0,)), f"{line}\n{done.output}"
        elif program == "python":  # too slow for a test, but it must be there, and know its flags
            script = (ROOT / words[0]).read_text(encoding="utf-8")
            assert [word for word in words if word.startswith("--") and word not in script] == [], line
        elif program == "make":
            assert re.search(rf"^{words[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE), line
        elif program == "pip":
            extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert {name for each in re.findall(r"\[(.*?)\]", line) for name in each.split(",")} <= set(extras), line
        else:
            assert program == "tensorboard", f"nothing checks `{line}`"


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))])
def test_the_examples_run(page, workspace):
    made = {}
    for language, code in examples(page):
        if language == "sh":
            run_shell(code)
        elif language == "toml":
            table = tomllib.loads(code)
            qc.Config.model_validate({"budget": {"weights": "50%"}} | table if "sensitivity" in table else table)
        else:
            assert language == "python", f"nothing checks a block of {language}"
            provide(code)
            exec(compile(code, page, "exec"), made := made | variables(page, code))


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", path.read_text(encoding="utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    prose = FENCE.sub("", text_of(page))
    found = [*re.findall(r"\]\(([^)\s]+)\)", prose), *re.findall(r'(?:src|srcset|href)="([^"]+)"', prose)]
    return [link for link in found if "://" not in link]


@pytest.mark.parametrize("page", PAGES)
def test_the_links_resolve(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        path = PAGES[page].parent / name if name else PAGES[page]
        assert path.exists(), link
        assert not anchor or anchor in anchors(path), link


@pytest.mark.parametrize("page", PAGES)
def test_the_public_names_exist(page):
    assert set(re.findall(r"\bqc\.(\w+)", text_of(page))) <= set(qc.__all__)


def test_the_reference_is_up_to_date():
    written = load_script(ROOT / "scripts" / "write_reference.py").page()
    assert text_of("reference.md") == written, "run `python scripts/write_reference.py`"


def test_the_migration_tables_name_only_what_exists():
    tables = (qc.Config, qc.Rule, qc.Select, qc.Budget, qc.RangeSearch, Sensitivity, Formats)
    ours = {key for table in tables for key in table.model_fields}
    ours |= {key for each in (qc.quantize, qc.compare, qc.prepare_qat) for key in inspect.signature(each).parameters}
    ours |= {step.name for step in STANDARD}
    rows = re.findall(r"^\| (`.*) \| (.*) \|$", text_of("migrating.md"), re.MULTILINE)
    assert {name for _, right in rows for name in re.findall(r"`([a-z_]+)[`=]", right)} <= ours

    theirs = inspect.getsource(quantization.quantize_static) + " ".join(
        [
            *dir(quantization),
            *dir(quantization.CalibrationMethod),
            *(path.stem for path in Path(quantization.__file__).parent.iterdir()),
        ]
    )
    cells = re.findall(r"^\| (`.*) \| .* \|$", text_of("migrating.md").partition("## From ONNX")[2], re.MULTILINE)
    assert [name for cell in cells for name in re.findall(r"`(\w+)[`=]", cell) if name not in theirs] == []

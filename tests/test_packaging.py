"""A wheel, and an install from a git URL, each run the demo outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def call(*command, cwd):
    env = {key: text for key, text in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository that holds the working tree's source, links included."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in ("qcompiler", "passes", "targets"):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    call("git", "init", "-q", cwd=folder)
    call("git", "add", "-A", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "All", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, checkout, cwd=folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_under_one_package(wheel):
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    walked = os.walk(ROOT / "qcompiler", followlinks=True)
    files = [Path(folder, name) for folder, _, names in walked for name in names if "__pycache__" not in folder]
    assert held == {file.relative_to(ROOT).as_posix() for file in files}
    assert sum(file.stat().st_size for file in files if file.parent.name == "assets") < 1.5e6


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_demo(source, wheel, checkout, tmp_path):
    environment = tmp_path / "environment"
    venv.create(environment)
    python = environment / "bin" / "python"
    packages = Path(call(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))", cwd=tmp_path).strip())
    # The dependencies come from this environment. Its own .pth files, and so the checkout, stay out.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    what = wheel if source == "wheel" else f"git+{checkout.as_uri()}"
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", "pip", "install", *options, what, cwd=tmp_path)
    assert str(packages) in call(python, "-c", "import qcompiler.passes as p; print(p.__file__)", cwd=tmp_path)
    assert not {"passes", "targets"} & {path.name for path in packages.iterdir()}
    printed = call(environment / "bin" / "qcompiler", "demo", cwd=tmp_path)
    assert all(word in printed for word in ("Top-1 accuracy", "Size", "Latency", "12 of 12"))

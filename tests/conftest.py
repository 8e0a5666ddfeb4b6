import gc
import importlib.util
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("KERAS_BACKEND", "torch")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared"


def unavailable(reason):
    """Skip on a developer's machine; in CI everything must be there."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    """The folder of real models, data and judges beside the checkout."""
    if not (SHARED / "reference.py").exists():
        unavailable("needs the ../shared folder")
    return SHARED


def load_script(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def reference(shared):
    """`../shared/reference.py`, whose `prepare` and `torch_model` skip the test when the model hub is out of reach."""
    module = load_script(shared / "reference.py")
    download = module.torch_model

    def torch_model(name):
        try:
            return download(name)
        except OSError as error:
            return unavailable(f"needs the model hub: {error}")

    module.torch_model = torch_model
    return module


def pytest_collection_finish():
    """The frameworks' millions of objects would be walked again at every full collection."""
    gc.freeze()

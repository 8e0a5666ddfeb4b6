"""constraints.txt pins all that pyproject.toml asks for."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
LINES = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


def unmet(requirements, lines):
    pins = [Requirement(line) for line in lines]

    def is_met(wanted):
        versions = [
            each.version for pin in pins if pin.name == canonicalize_name(wanted.name) for each in pin.specifier
        ]
        return versions and all(wanted.specifier.contains(version, prereleases=True) for version in versions)

    return [text for text in requirements if not is_met(Requirement(text))]


def test_every_requirement_has_a_pin_that_meets_it():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    named = [text for group in groups for text in group if Requirement(text).name != project["name"]]
    assert unmet(named, LINES) == [], "run `make lock UPGRADE=`"


def test_a_missing_pin_and_a_contradicted_one_are_found():
    pins = ["ml-dtypes==0.7.0", "numpy==2.4.6 ; python_version < '3.12'", "numpy==2.5.0 ; python_version >= '3.12'"]
    assert unmet(["ml_dtypes>=0.5", "numpy>=2", "numpy>=2.5", "scipy"], pins) == ["numpy>=2.5", "scipy"]


def test_each_line_is_one_public_release():
    """An index, a path or a local build would not be found on another machine."""
    pins = [Requirement(line) for line in LINES]
    assert [pin.name for pin in pins if pin.url or "+" in str(pin.specifier) or "==" not in str(pin.specifier)] == []


def test_a_later_python_is_held_to_no_pin():
    assert [line for line in LINES if Requirement(line).marker.evaluate({"python_full_version": "3.99.0"})] == []

"""What the layers in pyproject.toml cannot say."""

import ast
import graphlib
import importlib
import pkgutil
from pathlib import Path

import grimp

import qcompiler as qc
from qcompiler import passes


def test_no_module_is_on_an_import_cycle():
    """Late imports and those for types count too. The top package only names what it exports."""
    graph = grimp.build_graph("qcompiler", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules - {"qcompiler"}}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 300


def test_each_file_in_passes_is_one_pass_that_declares_its_role():
    for name in (each.name for each in pkgutil.iter_modules(passes.__path__)):
        module = importlib.import_module(f"qcompiler.passes.{name}")
        (own,) = (
            kind
            for kind in qc.Pass.__subclasses__()
            if vars(module).get(kind.__name__) is kind and kind.__module__ == module.__name__
        )
        assert own().name == name
        assert own.runs_as != "foreign"


def test_the_runner_and_the_fitter_name_no_pass():
    known = {name for step in passes.STANDARD for name in (step.name, type(step).__name__)} - {"place"}  # a role too
    for file in ("runner.py", "fitter.py"):
        tree = ast.parse((Path(qc.__file__).parent / "fitting" / file).read_text(encoding="utf-8"))
        assert not known & {getattr(node, "id", None) or str(getattr(node, "value", "")) for node in ast.walk(tree)}

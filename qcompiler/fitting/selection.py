"""Finding the nodes that a `Select` means, and saying why where it finds none."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterator
from typing import Any

from qcompiler.config import Select
from qcompiler.errors import ConfigError, suggestion
from qcompiler.ir import composites, serialize
from qcompiler.ir.opsets import upgrade
from qcompiler.ir.program import Node, Program, in_scope, kind, producer
from qcompiler.job.job import Job
from qcompiler.log import listing

_BY_TEXT: dict[str, Callable[[Any, Node], object]] = {
    "name": lambda name, node: name == node.name,
    "glob": lambda pattern, node: fnmatch.fnmatchcase(node.name, pattern),
    "regex": lambda pattern, node: pattern.search(node.name),
    "scope": in_scope,
}


class Selector:
    """Users know their model as they wrote it, so a MatMul that is a Gemm by now answers to both."""

    def __init__(self, program: Program, job: Job) -> None:
        self.program, self.log = program, job.log
        self.written = {node.name: node for node in serialize.read(upgrade(job.source)).nodes()}

    def nodes(self, select: Select, where: str) -> list[Node]:
        present = {node.name: node for node in self.program.nodes()}
        self._check_names(select, [*present.values(), *self.written.values()], where)
        found = [node for node in present.values() if self.matches(select, node)]
        gone = [node for node in self.written.values() if node.name not in present and self.matches(select, node)]
        named = [node for node in gone if any(node.name in part.name for part in _parts(select))]
        if named or (gone and not found):
            raise ConfigError(f"{where} selects '{(named or gone)[0].name}', {self._fate((named or gone)[0], present)}")
        if not found:
            raise ConfigError(f"{where} selects no node.{_near_ops(select, {kind(n) for n in present.values()})}")
        if merged := [node.name for node in gone if any(kind(node) in part.op for part in _parts(select))]:
            self.log.note(f"{where} does not reach {listing(merged)}: folded away, or merged into other nodes.")
        return found

    def matches(self, select: Select, node: Node) -> bool:
        written = node if kind(node) in composites.SINCE else self.written.get(node.name, node)
        texts = [(test, getattr(select, key)) for key, test in _BY_TEXT.items()]
        return (
            (not select.op or not {"*", kind(node), kind(written)}.isdisjoint(select.op))
            and all(any(test(item, node) for item in items) for test, items in texts if items)
            and (not select.any_of or any(self.matches(inner, node) for inner in select.any_of))
            and all(self.matches(inner, node) for inner in select.all_of)
            and not any(self.matches(inner, node) for inner in select.none_of)
        )

    def _check_names(self, select: Select, nodes: list[Node], where: str) -> None:
        """A misspelt name in a list, or under a `not`, would otherwise go unseen."""
        items = ((key, item) for part in _parts(select) for key in _BY_TEXT for item in getattr(part, key))
        for key, item in items:
            if not any(_BY_TEXT[key](item, node) for node in nodes):
                text = item if isinstance(item, str) else item.pattern
                raise ConfigError(f"{where}: the {key} '{text}' matches no node.{self._near(key, text)}")

    def _near(self, key: str, text: str) -> str:
        nodes = list(self.program.nodes())
        paths = [node.scope.split(".") for node in nodes if node.scope]
        scopes = list(dict.fromkeys(".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)))
        if key == "scope":
            known = f" The scopes are {listing(scopes, 6)}." if scopes else " The model has no scopes: select by name."
            return suggestion(text, scopes) or known
        if text in scopes:
            return f" It is a module or layer: use scope = '{text}'."
        tensor = self.program.tensors().get(text)
        if tensor is not None and (node := producer(tensor) or next(iter(tensor.outputs), None)) is not None:
            return f" It is a tensor: select its node, '{node.name}'."
        names = [node.name for node in nodes]
        return suggestion(text, names) or f" The nodes are {listing(names, 6)}."

    def _fate(self, node: Node, present: dict[str, Node]) -> str:
        if events := [event.text for event in self.log.events if (event.subject, event.kind) == (node.name, "changed")]:
            return f"which is gone: {events[-1]}. Select another node."
        tensors, heir = self.program.tensors(), node
        while heir is not None and heir.name not in present:
            output = heir.outputs[0]
            maker = producer(tensors[output.name]) if output.name in tensors else None
            heir = maker or next(iter(output.outputs), None)
        if heir is None:
            return "which is gone. Select another node."
        return f"which is now part of the {present[heir.name].op} node '{heir.name}'. Select that."


def _parts(select: Select) -> Iterator[Select]:
    yield select
    for inner in (*select.all_of, *select.any_of, *select.none_of):
        yield from _parts(inner)


def _near_ops(select: Select, ops: set[str]) -> str:
    if any(set(part.op) - ops for part in _parts(select)):
        return f" The model's ops are {', '.join(sorted(ops))}."
    return " No node meets all of its conditions."

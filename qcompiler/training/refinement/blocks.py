"""Cutting the main graph into blocks where few tensors cross, and keeping those tensors for one block at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from qcompiler.interpreter.interpreter import Interpreter
from qcompiler.ir import program as ir
from qcompiler.ir.layers import weight_indices
from qcompiler.ir.model import Array
from qcompiler.ir.program import Program

_FEWEST_LAYERS, _MOST_LAYERS = 2, 6


@dataclass(frozen=True)
class Block:
    inputs: tuple[str, ...]  # all that is made before it and read in it or later
    outputs: tuple[str, ...]  # likewise for the next block; or the model's ends
    compared: tuple[str, ...]  # the outputs that its weights reach
    tensors: frozenset[str]  # all that its nodes read or make


@dataclass(frozen=True)
class Run:
    """Samples for one run: what the student reads, what the teacher reads, and what the teacher made of it."""

    feeds: Mapping[str, Any]
    teacher_feeds: Mapping[str, Any]
    weight: float
    numbers: Array
    wanted: Mapping[str, Any] | None = None


def cut(program: Program, ends: Sequence[str]) -> list[Block]:
    """Each cut is just before a layer, where the fewest tensors are live: so a residual block stays whole."""
    nodes = _needed(program, ends)
    reads = [{t.name for inner in ir.within(node) for t in inner.inputs} for node in nodes]
    born = {t.name: -1 for t in program.graph.inputs} | {t.name: i for i, n in enumerate(nodes) for t in n.outputs}
    dies = {name: index for index, names in enumerate(reads) for name in names} | dict.fromkeys(ends, len(nodes))
    born.pop("", None)
    reached = reached_by_weights(program)

    def live(index: int) -> tuple[str, ...]:
        return tuple(name for name, made in born.items() if made < index <= dies.get(name, -1))

    starts = [index for index, node in enumerate(nodes) if any(map(weight_indices, ir.within(node)))]
    edges, at = [0], 0
    while choices := range(at + _FEWEST_LAYERS, min(at + _MOST_LAYERS, len(starts) - 1) + 1):
        at = min(choices, key=lambda each: len(reached.intersection(live(starts[each]))))
        edges.append(starts[at])
    blocks = []
    for first, last in itertools.pairwise([*edges, len(nodes)]):
        made = {t.name for node in nodes[first:last] for inner in ir.within(node) for t in inner.outputs}
        compared = tuple(name for name in live(last) if name in made and name in reached)
        blocks.append(Block(live(first), live(last), compared, frozenset(made.union(*reads[first:last]))))
    return blocks


def reached_by_weights(program: Program) -> set[str]:
    """The float tensors of the main graph that are computed from the output of a weighted op."""
    found: set[str] = set()
    for node in program.graph.nodes:
        inner = ir.within(node)
        if any(map(weight_indices, inner)) or any(t.name in found for each in inner for t in each.inputs):
            found.update(t.name for t in node.outputs if ir.is_float(t))
    return found


def _needed(program: Program, ends: Sequence[str]) -> list[ir.Node]:
    wanted, nodes = set(ends), []
    for node in reversed(program.graph.nodes):
        if any(output.name in wanted for output in node.outputs):
            nodes.append(node)
            wanted.update(t.name for inner in ir.within(node) for t in inner.inputs if t.name)
    return nodes[::-1]


class Cache:
    """The runs of `count` steps, brought as far as one block: the student's input to it, and the teacher's output."""

    def __init__(
        self,
        blocks: Sequence[Block],
        student: Interpreter,
        teacher: Interpreter,
        runs: Callable[[int], Iterator[Run]],
        count: int,
    ) -> None:
        self._blocks, self._student, self._teacher = blocks, student, teacher
        self._steps, self._at = [list(runs(step)) for step in range(count)], -1

    @torch.no_grad()
    def advance(self, block: int) -> None:
        while self._at < block:
            self._at += 1
            for runs in self._steps:
                runs[:] = map(self._advanced, runs)

    def _advanced(self, run: Run) -> Run:
        feeds = run.feeds if run.wanted is None else _through(self._student, self._blocks[self._at - 1], run.feeds)
        wanted = _through(self._teacher, self._blocks[self._at], run.teacher_feeds)
        return replace(run, feeds=feeds, teacher_feeds=wanted, wanted=wanted)

    def at(self, step: int) -> list[Run]:
        return self._steps[step % len(self._steps)]

    @property
    def nbytes(self) -> int:
        tables = (table for runs in self._steps for run in runs for table in (run.feeds, run.teacher_feeds))
        return sum(value.nbytes for table in tables for value in table.values() if isinstance(value, Tensor))


def _through(module: Interpreter, block: Block, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """What only passes by is not asked for: a model input would go through its quantizer twice."""
    made = module.run(feeds, [name for name in block.outputs if name not in feeds])
    return {name: made[name] if name in made else feeds[name] for name in block.outputs}

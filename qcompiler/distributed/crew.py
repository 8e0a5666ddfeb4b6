"""Sharing out the heavy steps of a compile: the leading process runs it, and hands the others jobs.

Only the leader decides anything, so machines whose arithmetic differs in the last bit cannot drift apart.
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from qcompiler.data.samples import Samples
from qcompiler.distributed.ranks import Ranks
from qcompiler.errors import QCompilerError, RankError
from qcompiler.ir import serialize
from qcompiler.ir.program import Program

T = TypeVar("T")


@dataclass
class Crew:
    """A job is a module's function. It is called with a process's own state, its `Ranks`, and the leader's arguments.

    Every process has its own copy of the `common` objects, in the same order: they are named in a job, and not sent.
    """

    ranks: Ranks = Ranks()  # noqa: RUF009 - frozen
    common: Sequence[object] = ()
    _busy: bool = False

    def merged(self, state: Any, job: Callable[..., T], merge: Callable[[T, T], T], *arguments: Any) -> T:
        """Each process does its share of the job. One that cannot be sent, as with a user's own data, is done here."""
        ranks = self._announced(job, merge, arguments)
        try:
            result: Any = ranks.merged(partial(job, state, ranks, *arguments), merge)
        except QCompilerError as error:
            self._busy = isinstance(error, RankError)
            raise
        self._busy = False
        return result  # type: ignore[no-any-return]

    def together(self, state: Any, job: Callable[..., None], *arguments: Any) -> None:
        """All run a job that exchanges messages of its own."""
        job(state, self._announced(job, None, arguments), *arguments)
        self._busy = False

    def run(self, state: Any, work: Callable[[], T]) -> T:
        """The leader does the `work`, while the others serve it. All get its result or its error, if all are alive."""
        if self.ranks.leads:
            try:
                outcome: Any = work()
            except QCompilerError as error:
                if self._busy:
                    raise
                outcome = error
            self.ranks.broadcast(None)
        else:
            outcome = None
            while (order := self.ranks.broadcast(None)) is not None:
                self._serve(state, *_Unpacker(order, self.common).load())
        outcome = self.ranks.broadcast(outcome)
        if isinstance(outcome, QCompilerError):
            raise outcome
        self.ranks.merged(lambda: None, lambda first, second: None)
        return outcome  # type: ignore[no-any-return]

    def _serve(self, state: Any, job: Callable[..., Any], merge: Any, arguments: Sequence[Any]) -> None:
        if merge is None:
            job(state, self.ranks, *arguments)
        else:
            self.ranks.merged(partial(job, state, self.ranks, *arguments), merge)

    def _announced(self, *order: Any) -> Ranks:
        """The processes that have the order."""
        if self.ranks.size == 1:
            return self.ranks
        try:
            _Packer(packed := io.BytesIO(), self.common).dump(order)
        except (pickle.PicklingError, AttributeError, TypeError):
            return Ranks()
        self._busy = True
        self.ranks.broadcast(packed.getvalue())
        return self.ranks


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, common: Sequence[object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._places = {id(each): place for place, each in enumerate(common)}

    def persistent_id(self, item: Any) -> int | None:
        if isinstance(item, Samples) and id(item) not in self._places:
            raise pickle.PicklingError("only this process has these samples")
        return self._places.get(id(item))

    def reducer_override(self, item: Any) -> Any:
        """A graph is too deeply linked for pickle."""
        return (serialize.unpacked, serialize.packed(item)) if isinstance(item, Program) else NotImplemented


class _Unpacker(pickle.Unpickler):
    def __init__(self, packed: bytes, common: Sequence[object]) -> None:
        super().__init__(io.BytesIO(packed))
        self._common = common

    def persistent_load(self, place: Any) -> object:
        return self._common[place]

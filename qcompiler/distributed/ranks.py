"""This process's place among those that torchrun started, and the messages between them."""

from __future__ import annotations

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from qcompiler import extras
from qcompiler.errors import ConfigError, QCompilerError, RankError, brief

T = TypeVar("T")

_PATIENCE = datetime.timedelta(days=7)  # one process may work alone for long; the loss of one is noticed at once


@dataclass(frozen=True)
class Ranks:
    """Processes that work together. Every one of them must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None  # of torch.distributed, on the CPU

    @property
    def leads(self) -> bool:
        """Whether this is the process that reports and writes."""
        return self.rank == 0

    def broadcast(self, item: T) -> T:
        """The leader's `item`."""
        box = [item]
        if self.size > 1:
            with messages() as distributed:
                distributed.broadcast_object_list(box, 0, self.group)
        return box[0]

    def ask_leader(self, work: Callable[[], T]) -> T:
        """Run `work` in the leading process alone. All get its result, or its error."""
        if self.size == 1:
            return work()
        result: T = _opened(self.broadcast(_attempt(work) if self.leads else None))
        return result

    def merged(self, work: Callable[[], T], merge: Callable[[T, T], T]) -> T | None:
        """The results of all, merged in the order of the ranks, or the first error. Only the leader gets either.

        They are merged in pairs, so that no process takes more than log₂(size) messages.
        """
        own, step = _attempt(work), 1
        while step < self.size and not self.rank % (2 * step):
            if self.rank + step < self.size:
                box: list[Any] = [None]
                with messages() as distributed:
                    distributed.recv_object_list(box, self.rank + step, self.group)
                failed = [each for each in (own, box[0]) if isinstance(each, QCompilerError)]
                own = failed[0] if failed else _attempt(merge, own, box.pop())
            step *= 2
        if self.leads:
            result: T = _opened(own)
            return result
        with messages() as distributed:
            distributed.send_object_list([own], self.rank - step, self.group)
        return None


def _attempt(work: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return work(*arguments)
    except QCompilerError as error:
        return error


def _opened(outcome: Any) -> Any:
    if isinstance(outcome, QCompilerError):
        raise outcome
    return outcome


@contextlib.contextmanager
def messages() -> Iterator[Any]:
    """torch.distributed, with its errors turned into ours."""
    import torch.distributed

    try:
        yield torch.distributed
    except RuntimeError as error:
        raise RankError(
            f"another process of this job has stopped, so nothing was written. See its output. ({brief(error)})"
        ) from error


def launched() -> bool:
    """Whether torchrun started this process, and others beside it."""
    return "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") not in ("", "1")


@contextlib.contextmanager
def joined_ranks(device: str = "cpu") -> Iterator[Ranks]:
    """The processes of the group that the caller has set up, or else those that torchrun's variables describe."""
    extras.require("torch", "running under torchrun")
    import torch.distributed as distributed

    with contextlib.ExitStack() as stack:
        if launched() and not distributed.is_initialized():
            on_gpu = device != "cpu" and distributed.is_nccl_available()
            try:
                distributed.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
            except (RuntimeError, ValueError) as error:
                raise ConfigError(
                    f"cannot join the other processes: {brief(error)}. Start them with torchrun."
                ) from error
            stack.callback(distributed.destroy_process_group)
        if not (distributed.is_available() and distributed.is_initialized()):
            yield Ranks()
            return
        with messages():
            group = distributed.new_group(backend="gloo", timeout=_PATIENCE)
        stack.callback(distributed.destroy_process_group, group)
        yield Ranks(distributed.get_rank(), distributed.get_world_size(), group)

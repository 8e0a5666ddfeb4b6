"""Using every core for numpy's work, which mostly runs on one, and overlapping it with the runtime's."""

from __future__ import annotations

import contextvars
import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 8  # each has temporaries of its own
_FEWEST_ELEMENTS = 1 << 14  # for an item; on smaller arrays, threads only queue for the interpreter
_MOST_ELEMENTS = 250_000_000  # in all; beyond that, memory matters more than time


def cores() -> int:
    """Those that this process may use, which in a container are fewer than the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(function: Callable[[T], R], items: Sequence[T], elements: int) -> Iterator[R]:
    """Like `map`, for items that share nothing and hold that many array `elements` together.

    The threads take the place of BLAS's own, so `OMP_NUM_THREADS` limits them too.
    """
    if len(items) < 2 or not _FEWEST_ELEMENTS * len(items) <= elements <= _MOST_ELEMENTS:
        yield from map(function, items)
        return
    blas = _blas("scipy.linalg" in sys.modules)
    count = min(_MOST_THREADS, cores(), max((library["num_threads"] for library in blas.info()), default=cores()))
    if count < 2:
        yield from map(function, items)
        return
    with blas.limit(limits=1):
        pool = ThreadPoolExecutor(count)
        try:  # numpy's error state lives in the context
            futures = [pool.submit(contextvars.copy_context().run, function, item) for item in items][::-1]
            while futures:
                yield futures.pop().result()
        finally:
            pool.shutdown(cancel_futures=True)


def one_blas_thread() -> AbstractContextManager[object]:
    """For a short factorization, whose threads mostly wait for each other, and on a busy machine for long."""
    import scipy.linalg  # noqa: F401 - brings its own BLAS

    limited: AbstractContextManager[object] = _blas(True).limit(limits=1)
    return limited


def one_ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, but each result is made in another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming: list[Future[R]] = []
        for item in items:
            coming.append(pool.submit(function, item))
            if len(coming) > 1:
                yield coming.pop(0).result()
        if coming:
            yield coming.pop().result()


@functools.cache
def _blas(with_scipy: bool) -> Any:
    """scipy brings a second copy of the library, so the search is repeated once that is loaded."""
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")

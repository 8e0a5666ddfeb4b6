"""Making Ctrl-C end the command promptly and in one line, whatever it is doing.

A KeyboardInterrupt alone is not enough: an extension module that is loading turns it into an ImportError, a finalizer
swallows it, and a running model does not see it.
"""

from __future__ import annotations

import contextlib
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

STATUS = 130
MESSAGE = "interrupted. The inputs are as they were, and no output is half written."
_SIGNALS = (signal.SIGINT, signal.SIGTERM)

requested = threading.Event()
stoppers: list[Callable[[], None]] = []  # each ends some work outside the interpreter; called from another thread


@contextlib.contextmanager
def watched() -> Iterator[None]:
    """If the body was interrupted, raises KeyboardInterrupt, whatever became of it. For the main thread, once."""
    listener, sender = socket.socketpair()
    sender.setblocking(False)
    signal.set_wakeup_fd(sender.fileno())
    sys.unraisablehook = _unraisable
    try:
        try:
            for number in _SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, _interrupt)
            threading.Thread(target=_watch, args=(listener,), daemon=True).start()
            yield
        finally:
            for number in _SIGNALS:
                signal.signal(number, signal.SIG_IGN)
            signal.set_wakeup_fd(-1)
    except BaseException as error:
        if not requested.is_set() or (isinstance(error, SystemExit) and not error.code):
            raise
        raise KeyboardInterrupt from None


def ignore_from_now() -> None:
    """Before the outputs are replaced: a command that says it was interrupted must have left them as they were."""
    for number in _SIGNALS:
        if signal.getsignal(number) is _interrupt:
            signal.signal(number, signal.SIG_IGN)
    if requested.is_set():
        raise KeyboardInterrupt


def _interrupt(number: int, frame: object) -> None:
    requested.set()
    if not isinstance(sys.exception(), KeyboardInterrupt):  # else it would cut short the clean-up after the first
        raise KeyboardInterrupt


def _unraisable(event: Any) -> None:
    if not requested.is_set():
        sys.__unraisablehook__(event)


def _watch(listener: socket.socket) -> None:
    while listener.recv(1)[:1] not in (b"", *(bytes([number]) for number in _SIGNALS)):
        pass
    while signal.getsignal(signal.SIGTERM) is _interrupt:
        for stop in stoppers:
            stop()
        time.sleep(0.5)
        signal.raise_signal(signal.SIGTERM)  # in case the last one was swallowed

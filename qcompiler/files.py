"""Writing files so that nothing is lost or half written."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Self

from qcompiler.errors import OutputError

PathLike = str | os.PathLike[str]


class Files:
    """What one run reads and writes. Name each as soon as it is known, and a clash is refused before the work.

    What is written waits beside its place until the `with` block ends. Then all take their places, or none does.
    """

    def __init__(self, inputs: Iterable[object] = ()) -> None:
        self.inputs: list[Path] = []
        self.output: Path | None = None  # the main one, which a checkpoint is named for
        self._roles: dict[Path, str] = {}  # of outputs and of the folders made for them, with links resolved
        self._identities: set[tuple[int, int] | None] = set()  # of the inputs
        self._waiting: dict[Path, Path] = {}
        self._stale: list[Path] = []
        self._made: list[Path] = []
        self.reads(*inputs)

    def reads(self, *given: object) -> None:
        """Those that are paths are kept from harm."""
        paths = [Path(each).absolute() for each in given if isinstance(each, str | os.PathLike)]
        self.inputs += paths
        self._identities |= set(map(_identity, paths)) - {None}
        for path in filter(Path.is_file, self._roles):
            self._spare_inputs(path)

    def writes(self, path: PathLike | None, role: str = "the output") -> None:
        """Refuse a file that is an input, has another role already, or cannot be written."""
        if path is None:
            return
        with _reported(path := Path(path)):
            self._claim(path, role)
            if path.is_dir():
                raise OutputError(f"the output '{path}' is a folder. Give a file name.")
            if not path.resolve().parent.is_dir():
                raise OutputError(f"cannot write '{path}': there is no folder '{path.parent}'. Create it first.")
            if path.exists() and not path.is_file():
                raise OutputError(f"the output '{path}' is not a regular file. Choose another path.")
            self._spare_inputs(path)
            if path.exists() and not os.access(path, os.W_OK):
                raise OutputError(f"the output '{path}' is read-only. Choose another path.")
            _probe(path.resolve().parent)

    def writes_in(self, folder: PathLike | None, role: str, names: Iterable[str] = ()) -> list[Path]:
        """Make the folder, and return the paths of these files in it. One that a failed run leaves empty goes again."""
        if folder is None:
            return []
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise OutputError(f"{folder!r} is not the path of a folder. Give one, such as 'report'.")
        with _reported(folder := Path(folder), "make the folder"):
            if folder.is_file():
                self._spare_inputs(folder)
            for part in reversed([part for part in (folder, *folder.parents) if not part.is_dir()]):
                self._claim(part, role)
                part.mkdir(exist_ok=True)
                self._made.append(part.resolve())
        with _reported(folder):
            _probe(folder)
        for path in (paths := [folder / name for name in names]):
            self.writes(path, role)
        return paths

    def removes(self, path: PathLike) -> None:
        """Once the outputs are in their places, unless it is an input."""
        if _identity(Path(path)) not in self._identities:
            self._stale.append(Path(path))

    @contextlib.contextmanager
    def open(self, path: PathLike) -> Iterator[BinaryIO]:
        """A binary file that will take the place of `path`. A link keeps pointing at it."""
        with _reported(path):
            final = Path(path).resolve()
            self.writes(path, self._roles.get(final, "the output"))
            partial = self._waiting.setdefault(final, _temporary(final.parent))
            with partial.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if final.exists():
                partial.chmod(final.stat().st_mode & 0o777)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                self._replace()
        finally:
            for partial in self._waiting.values():
                with contextlib.suppress(OSError):
                    partial.unlink()
            for folder in reversed(self._made):
                with contextlib.suppress(OSError):
                    folder.rmdir()

    def _replace(self) -> None:
        """Each earlier file is set aside until the last new one is in its place."""
        with contextlib.ExitStack() as undo:
            for count, (final, partial) in enumerate(self._waiting.items(), 1):
                with _reported(final):
                    if not final.exists():
                        undo.callback(final.unlink, missing_ok=True)
                    elif final.is_file() and count < len(self._waiting):
                        self._stale.append(earlier := final.replace(_temporary(final.parent)))
                        undo.callback(earlier.replace, final)
                    partial.replace(final)
            undo.pop_all()
        self._made.clear()
        for path in self._stale:
            with contextlib.suppress(OSError):
                path.unlink()

    def _claim(self, path: Path, role: str) -> None:
        if (other := self._roles.setdefault(path.resolve(), role)) != role:
            raise OutputError(f"'{path}' is both {role} and {other}. Choose another path for one of them.")

    def _spare_inputs(self, path: Path) -> None:
        if _identity(path) in self._identities:
            raise OutputError(f"the output '{path}' is also an input, and would be lost. Choose another path.")


def is_tflite(path: PathLike | None) -> bool:
    return path is not None and Path(path).suffix.lower() == ".tflite"


@contextlib.contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """For a file that is saved alone, while the run goes on."""
    with Files() as files, files.open(path) as file:
        yield file


def _identity(path: Path) -> tuple[int, int] | None:
    """The same for every name of a file."""
    with contextlib.suppress(OSError, ValueError):
        return (status := path.stat()).st_dev, status.st_ino
    return None


def _temporary(folder: Path) -> Path:
    return folder / f".qcompiler-{secrets.token_hex(6)}.partial"


def _probe(folder: Path) -> None:
    try:
        (probe := _temporary(folder)).touch(exist_ok=False)
    finally:
        probe.unlink(missing_ok=True)


@contextlib.contextmanager
def _reported(path: PathLike, action: str = "write") -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, ValueError) as error:  # the others: a loop of links, and a null in the name
        is_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space or choose another path" if is_full else "Choose another path"
        raise OutputError(f"cannot {action} '{path}': {getattr(error, 'strerror', None) or error}. {fix}.") from error

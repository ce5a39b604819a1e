"""Files are written so that a failure names its file, and costs no earlier result."""

import contextlib
import errno
import itertools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO, cast

from phases.errors import InvalidInputError


@contextlib.contextmanager
def writing_to(name: object) -> Iterator[None]:
    """The `OSError` stays as the cause, from which a command takes its exit status."""
    try:
        yield
    except OSError as error:
        raise InvalidInputError(f"cannot write {name}: {error.strerror}") from error


class _NamedStream:
    def __init__(self, stream: TextIO, name: object) -> None:
        self._stream, self._name = stream, name

    def write(self, text: str) -> int:
        with writing_to(self._name):
            return self._stream.write(text)

    def flush(self) -> None:
        with writing_to(self._name):
            self._stream.flush()

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._stream, attribute)


def named(stream: TextIO, name: object) -> TextIO:
    """Wrap a stream so that a failed write names it, whoever does the writing."""
    return cast(TextIO, _NamedStream(stream, name))


def check_output(path: Path, inputs: Iterable[Path | None] = ()) -> None:
    """Refuse, before the work starts, a path that cannot be written or that is one of the inputs."""
    with writing_to(path):
        if path.is_file() and any(other and other.exists() and path.samefile(other) for other in inputs):
            raise InvalidInputError(f"cannot write {path}: it is an input of this command")
        directory = Path(os.path.realpath(path)).parent
        if path.is_dir():
            raise OSError(errno.EISDIR, "it is a directory")
        if not path.exists() and not directory.is_dir():
            raise OSError(errno.ENOENT, "no such directory")
        needed = [path] * path.exists() + [directory] * (not _is_device(path))
        if not all(os.access(each, os.W_OK) for each in needed):
            raise OSError(errno.EACCES, "permission denied")


def create_unused(path: Path) -> Path:
    """Create `case.json`, or else `case-2.json` and so on. Two processes never get the same name."""
    if _is_device(path):
        return path
    names = (path.with_stem(f"{path.stem}-{n}") if n > 1 else path for n in itertools.count(1))
    with writing_to(path):
        while True:
            with contextlib.suppress(FileExistsError):
                (name := next(names)).touch(exist_ok=False)
                return name


@contextlib.contextmanager
def replacing(path: Path, *, keep_partial: bool = False) -> Iterator[TextIO]:
    """Open a UTF-8 file that takes the place of an earlier one only if the block succeeds.

    After a failure, what was written is deleted, unless `keep_partial` asks to leave it.
    """
    check_output(path)
    earlier = Path(os.path.realpath(path)) if path.is_file() else None
    written = create_unused(earlier.with_name(f"{earlier.name}.partial")) if earlier else path
    with writing_to(path):
        if earlier:
            shutil.copymode(earlier, written)
        file = written.open("w", encoding="utf-8", newline="\n")
    try:
        yield named(file, path)
        with writing_to(path):
            file.close()
            if earlier:
                written.replace(earlier)
    except BaseException:
        with contextlib.suppress(OSError):
            file.close()
        if written.is_file() and not (keep_partial and written.stat().st_size):
            written.resolve().unlink()
        elif earlier:
            logging.getLogger("specphase").warning("%s is unchanged; this run wrote %s", path, written)
        raise


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


def _is_device(path: Path) -> bool:
    """A device or a pipe holds no earlier result, and is written in place."""
    return path.exists() and not path.is_file()

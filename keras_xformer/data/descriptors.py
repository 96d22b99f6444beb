"""Outputs that are no stored file: pipes, devices, and open files with names like /dev/stdout."""

import os
import re
import shutil
import sys
from pathlib import Path

_DESCRIPTOR = re.compile(r"/(dev|proc/(?P<process>\d+)(/task/\d+)?)/fd/(?P<number>\d+)")
_MAX_LINKS = 40


def is_stream(path: Path) -> bool:
    """Whether `path` can only be written through, and not replaced."""
    return _descriptor(path) is not None or path.is_fifo() or path.is_char_device()


def check_stream(path: Path) -> None:
    """It is not opened, since the reader of a named pipe would take the closing for the end."""
    if not os.access(path, os.W_OK) and (_descriptor(path) is None or not path.exists()):
        raise OSError(f"Cannot write {path}: it is not open for writing.")


def write_through(temporary: Path, path: Path) -> None:
    """Send a file's bytes. An open file is not opened anew, so `>> log` appends."""
    number = _descriptor(path)
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    if number == 2 and sys.stderr is not sys.__stderr__:  # The command line has moved it.
        number = sys.stderr.fileno()
    with (
        temporary.open("rb") as source,
        path.open("wb") if number is None else os.fdopen(os.dup(number), "wb") as sink,
    ):
        shutil.copyfileobj(source, sink)


def _descriptor(path: Path) -> int | None:
    """The number of this process's open file that `path` leads to, if it does."""
    for _ in range(_MAX_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        found = _DESCRIPTOR.fullmatch(path.as_posix())
        if found and found["process"] in (None, str(os.getpid())):
            return int(found["number"])
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None

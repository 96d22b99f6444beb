"""Text files, as lines."""

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from keras_xformer._progress import counted_bytes, shows_progress
from keras_xformer.data.parts import as_part
from keras_xformer.data.streams import as_text, as_utf8, whole_lines

Item = TypeVar("Item")


class Stream(Generic[Item]):
    """Items that are not kept in memory. Each iteration calls `read` again."""

    def __init__(self, read: Callable[[], Iterable[Item]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Item]:
        return iter(self._read())


class InputFile:
    """A file or a pipe that can be read again and again, as bytes at `local` or as text."""

    def __init__(self, path: str | os.PathLike[str], encoding: str | None = None) -> None:
        self.path, self.part, self.local = path, as_part(path), Path(path)
        self._encoding = encoding
        if not self.local.is_file():  # A pipe can be read only once.
            with self.local.open("rb") as pipe, tempfile.NamedTemporaryFile(delete=False) as copy:
                self.local = Path(copy.name)
                weakref.finalize(self, self.local.unlink, missing_ok=True)
                shutil.copyfileobj(pipe, copy)

    def _utf8(self) -> Iterator[bytes]:
        with self.local.open("rb") as file:
            yield from counted_bytes(as_utf8(file, str(self.path), self._encoding), file)

    def chunks(self) -> Iterator[str]:
        """Its text as it is, in parts of a bounded size."""
        return map(as_text, self._utf8())

    def byte_blocks(self, keep_ends: bool = False) -> Iterator[bytes]:
        """Runs of whole lines, in UTF-8. Unless they `keep_ends`, all but the last end in LF."""
        return whole_lines(self._utf8(), str(self.path), keep_ends=keep_ends)

    def blocks(self) -> Iterator[str]:
        """The same as text."""
        return map(as_text, self.byte_blocks())

    def __iter__(self) -> Iterator[str]:
        for text in self.blocks():
            yield from text.removesuffix("\n").split("\n")


class TextFile(InputFile):
    """A text file of any size. Iterating gives its lines, and reads it again each time.

    Args:
        path: A plain file, or one compressed with gzip, xz or bz2. It must not be empty.
        encoding: Needed only if the file is not UTF-8 and has no byte order mark.
    """

    def __init__(self, path: str | os.PathLike[str], encoding: str | None = None) -> None:
        super().__init__(path, encoding)
        if not any(text.strip() for text in self.blocks()):
            raise ValueError(f"{path} is empty.")


@shows_progress("Reading")
def read_lines(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The lines of a plain or compressed text file, blank ones included, without their line ends.

    A file that is not UTF-8 and has no byte order mark needs its `encoding`, such as `"cp1252"`.
    """
    return list(TextFile(path, encoding))


@shows_progress("Reading")
def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file that must not be empty, with LF for its line ends. See `read_lines`."""
    return "".join(TextFile(path, encoding).blocks())


def in_runs(items: Iterable[Item], size: int = 4096) -> Iterator[list[Item]]:
    """Lists of `size` items, and then the rest."""
    items = iter(items)
    while run := list(itertools.islice(items, size)):
        yield run

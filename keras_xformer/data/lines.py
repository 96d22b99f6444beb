"""Text files, as lines."""

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from keras_xformer.data.streams import text_blocks

Item = TypeVar("Item")


class Stream(Generic[Item]):
    """Items that are not kept in memory. Each iteration calls `read` again."""

    def __init__(self, read: Callable[[], Iterable[Item]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[Item]:
        return iter(self._read())


class TextFile:
    """A text file of any size. Iterating gives its lines, and reads it again each time.

    Args:
        path: A plain or a gzipped file, which must not be empty.
        encoding: By default UTF-8, UTF-16 with a byte order mark, or Windows-1252.
    """

    def __init__(self, path: str | os.PathLike[str], encoding: str | None = None) -> None:
        self.path, self._encoding, self._source = path, encoding, Path(path)
        if not self._source.is_file():  # A pipe can be read only once.
            with self._source.open("rb") as pipe, tempfile.NamedTemporaryFile(delete=False) as copy:
                self._source = Path(copy.name)
                weakref.finalize(self, self._source.unlink, missing_ok=True)
                shutil.copyfileobj(pipe, copy)
        if not any(text.strip() for text in self.blocks()):
            raise ValueError(f"{path} is empty.")

    def blocks(self) -> Iterator[str]:
        """Its text, in runs of whole lines that end in LF, as the last one may not."""
        with self._source.open("rb") as file:
            yield from text_blocks(file, str(self.path), self._encoding)

    def __iter__(self) -> Iterator[str]:
        for text in self.blocks():
            yield from text.removesuffix("\n").split("\n")


def read_lines(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The lines of a plain or gzipped text file, blank ones included, without their line ends.

    Without `encoding`, it reads UTF-8, UTF-16 with a byte order mark, and Windows-1252.
    """
    return list(TextFile(path, encoding))


def read_text(path: str | os.PathLike[str], encoding: str | None = None) -> str:
    """The text of a file that must not be empty, with LF for its line ends. See `read_lines`."""
    return "".join(TextFile(path, encoding).blocks())


def in_runs(items: Iterable[Item], size: int = 4096) -> Iterator[list[Item]]:
    """Lists of `size` items, and then the rest."""
    items = iter(items)
    while run := list(itertools.islice(items, size)):
        yield run

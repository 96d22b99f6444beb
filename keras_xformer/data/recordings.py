"""Recordings with their texts, from a table of paths."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer.data.images import beside
from keras_xformer.data.lines import Stream
from keras_xformer.data.parts import as_part
from keras_xformer.data.table_finding import read_table
from keras_xformer.data.tables import Table, Wanted

_PATH = (
    "path audio file filename file_name filepath file_path audio_path audio_file audio_filepath "
    "recording wav wav_filename"
)
_TEXT = "text transcript transcription sentence words"
_RECORDINGS = Wanted("recordings", [("path", "text")], [(_PATH, _TEXT)])

_START = re.compile(r"offset|(start|begin)([_ ]?(time|s|sec|seconds|ms))?")

# Common Voice keeps its recordings in this folder, and its tables give only their names.
_CLIPS = "clips"


class Recordings(NamedTuple):
    """Paths of recordings, and what is said in each."""

    recordings: list[str]
    texts: list[str]


@shows_progress("Reading")
def read_recordings(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    sheet: str | None = None,
    split: str | None = None,
) -> Recordings:
    """Read a table, in any of our formats, with a recording's path and its text in each row.

    A path is relative to the table. The arguments are those of `read_classes`.
    """
    found = stream_recordings(as_part(path, sheet, split), columns, encoding)
    return Recordings(*map(list, found))


def stream_recordings(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[Iterable[str], Iterable[str]]:
    """`read_recordings`, with each column read again on every pass. Each path names a file."""
    if Path(path).is_dir():
        raise ValueError(f"{path} is a folder. Give a table of its recordings' paths and texts.")
    table = read_table(path, _RECORDINGS, columns, encoding)
    table.explain(_RECORDINGS)
    _check_whole(table)
    cells = table.texts(0)
    first = next(iter(cells)).strip()
    is_in_clips = not _is_file(beside(path, first)) and _is_file(beside(path, f"{_CLIPS}/{first}"))
    folder = f"{_CLIPS}/" if is_in_clips else ""
    paths = Stream(lambda: (beside(path, folder + cell.strip()) for cell in cells))
    for (number, _), found in zip(table.rows, paths, strict=True):
        if not _is_file(found):
            raise table.fault(
                number,
                f"names {found!r:.200}, which is no file. The paths are read from "
                f"{table.name(table.chosen[0])}, and are relative to the table.",
            )
    return paths, table.texts(1)


def _check_whole(table: Table) -> None:
    """A column of starts may only tell where a clip came from. NeMo's `offset` never does."""
    for index in table.unused():
        if not _START.fullmatch(title := table.title(index)):
            continue
        starts: dict[str, str] = {}
        for number, cells in table.all_rows:
            path, start = str(cells[table.chosen[0]]), "".join(map(str, cells[index : index + 1]))
            is_offset = title == "offset" and start.strip("0. ")
            if is_offset or starts.setdefault(path, start) != start:
                raise table.fault(
                    number,
                    f"means a part of {path!r:.200}, by its {table.name(index)}. A text must hold "
                    "all that its file says, so cut the recordings into a file for each row.",
                )


def _is_file(path: str) -> bool:
    return os.path.isfile(path)  # noqa: PTH113  `Path` raises for a text that is too long a name.

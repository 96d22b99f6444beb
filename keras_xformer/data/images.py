"""Images with their classes: a folder for each class, or a table of paths and labels."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keras_xformer._progress import counted, shows_progress
from keras_xformer.data.columns import Choice, Column
from keras_xformer.data.explaining import explain
from keras_xformer.data.labelled import stream_classes
from keras_xformer.data.layouts import LABEL
from keras_xformer.data.lines import Stream
from keras_xformer.data.parts import Part, as_part, kept_splits, split_of, use_of
from keras_xformer.data.run_files import is_run_folder
from keras_xformer.data.tables import Wanted

# A phone's HEIC photos cannot be read. They are listed so as to be refused, and not left out.
SUFFIXES = frozenset(
    """
    .jpg .jpeg .jpe .jfif .png .webp .avif .gif .bmp .tif .tiff .pbm .pgm .ppm .pnm .heic .heif
    """.split()
)

_PATH = (
    "path image file filename file_name filepath file_path image_path img img_path photo picture "
    "image_name image_file"
)
# What macOS, Windows and Synology's servers leave in a folder, beside names that begin with a dot.
_HIDDEN = frozenset({"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"})

_log = logging.getLogger(__name__)


def _suffix(path: str) -> str:
    return f".{path.rpartition('.')[2].lower()}"


def _choose_path_and_label(columns: list[Column]) -> Choice:
    """The one column that names images, and the one other whose values come again."""
    paths = [x for x in columns if any(_suffix(value) in SUFFIXES for value in x.values)]
    others = [x for x in columns if x not in paths and x.varies and not x.names_split]
    labels = [x for x in others if not (x.is_id or x.all_differ)]
    return Choice([*paths[:1], *labels[-1:]], len(paths) == len(labels) == 1)


_IMAGES = Wanted("images", [("path", "label")], [(_PATH, LABEL)], _choose_path_and_label)


class LabelledImages(NamedTuple):
    """Paths of images, and for each a label or, if multi-label, a list of labels."""

    images: list[str]
    labels: list[Any]


@shows_progress("Reading")
def read_images(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    encoding: str | None = None,
    *,
    multi_label: bool = False,
    sheet: str | None = None,
    split: str | None = None,
) -> LabelledImages:
    """List labelled images. None is opened yet.

    Args:
        path: A folder that holds a folder of images for each class. Or a table, in any of our
            formats, with a path and a label in each row. A path is relative to the table.
        columns: A table's column of paths and then that of labels, by name or by number from 1.
        encoding: As for `read_classes`, like the next two.
        multi_label: Whether a cell lists its labels.
        sheet: The name of a workbook's sheet.
        split: Of a column of splits, or of folders such as `train` and `test` that each hold the
            classes: the one to read, or `"all"`. By default `train`.
    """
    found = stream_images(as_part(path, sheet, split), columns, encoding, multi_label)
    return LabelledImages(*map(list, found))


def stream_images(
    path: str | os.PathLike[str],
    columns: Sequence[str] | None,
    encoding: str | None,
    multi_label: bool = False,
) -> tuple[Iterable[str], Iterable[Any]]:
    """`read_images`, with a table's columns read again on every pass."""
    part = as_part(path)
    if not Path(path).is_dir():
        if Path(path).suffix.lower() in SUFFIXES:
            raise ValueError(f"{path} is one image. Give a folder of classes, or a table.")
        cells, labels = stream_classes(part, columns, encoding, multi_label, _IMAGES)
        return Stream(lambda: (beside(part, cell) for cell in cells)), labels
    if columns or part.sheet:
        raise ValueError(f"{path} is a folder, so `columns` and `sheet` do not apply.")
    images, names = _in_class_folders(part)
    explain(f"Read {path} as a folder for each class.")
    return images, [[name] for name in names] if multi_label else names


def beside(table: str | os.PathLike[str], cell: str) -> str:
    """The path in a table's cell. A pipe has no folder, so its paths are relative to ours."""
    is_placed = Path(table).is_file() and not os.fspath(table).startswith(("/dev/", "/proc/"))
    folder, name = Path(table).parent if is_placed else Path(), cell.strip()
    if not name or "://" in name:  # So that the refusal shows what the cell holds.
        return name
    if "\\" in name and not os.path.exists(folder / name):  # noqa: PTH110  It never raises.
        name = name.replace("\\", "/")  # The table was written on Windows.
    return str(folder / name)


def files_in(folder: str | os.PathLike[str], suffixes: frozenset[str] = SUFFIXES) -> list[str]:
    """Those with these suffixes, at any depth, sorted by path. The others are counted aloud."""
    found, others = list[str](), list[str]()
    for path in counted(visible_files(folder), unit="files"):
        (found if _suffix(path) in suffixes else others).append(path)
    if not found:
        raise ValueError(f"{folder} holds no file that ends in {', '.join(sorted(suffixes))}.")
    if others:
        _log.warning(f"Files left out for their suffix, such as {min(others)}: {len(others):,}.")
    return sorted(found)


def visible_files(folder: str | os.PathLike[str], above: Sequence[Path] = ()) -> Iterator[str]:
    """All but the hidden ones and those of a training run. Links are followed, unless they loop."""
    if (real := Path(folder).resolve()) in above or is_run_folder(real):
        return
    with os.scandir(folder) as listing:
        entries = [x for x in listing if x.name[0] != "." and x.name.lower() not in _HIDDEN]
    for entry in entries:
        if entry.is_dir():
            yield from visible_files(entry.path, [*above, real])
        else:
            yield entry.path


def _in_class_folders(part: Part) -> tuple[list[str], list[str]]:
    root = os.path.join(part, "")  # noqa: PTH118  With its separator at the end.
    folders = {x: x.removeprefix(root).split(os.sep)[:-1] for x in files_in(root)}  # noqa: PTH206
    _check_in_folders(folders)
    if (level := _level_of_splits(part, {*map(tuple, folders.values())})) is not None:
        splits = {path: split_of(names.pop(level)) for path, names in folders.items()}
        if kept := kept_splits(part, Counter(splits.values())):
            folders = {path: names for path, names in folders.items() if splits[path] in kept}
        _check_in_folders(folders)
    elif part.split:
        raise ValueError(f"{part} has no folders that name splits, so `split` does not apply.")
    return list(folders), [names[0] for names in folders.values()]


def _check_in_folders(folders: dict[str, list[str]]) -> None:
    if loose := [path for path, names in folders.items() if not names]:
        raise ValueError(
            f"{loose[0]} is in no class's folder, so it has no label. Put each image into a folder "
            "that is named after its class, or give a table of paths and labels."
        )


def _level_of_splits(part: Part, places: set[tuple[str, ...]]) -> int | None:
    """0 for `train/cat`, 1 for `cat/train`, or None. A place is the folders around an image."""
    tops, nested = {names[0] for names in places}, {names[0] for names in places if names[1:]}
    for level in (0, 1):
        if nested and all(names[level:] and use_of(names[level]) for names in places):
            return level
    if part.use == "train" and not nested and len(tops) > 1 and all(map(use_of, tops)):
        raise ValueError(f"The folders in {part} name splits. Each needs a folder for each class.")
    # A lone `train` may be a class. Names such as `seg_train` count too.
    uses = {x: use_of(x) or use_of(re.split("[-_ .]", x)[-1]) for x in sorted(tops)}
    if "train" in map(uses.get, nested) and {*uses.values()} - {"train", None}:
        raise ValueError(
            f"{part} holds the folders {', '.join(uses):.200}, of which some look like splits and "
            "not like classes. Give the folder of one split."
        )
    return None

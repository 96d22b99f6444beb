"""Images with their classes: a folder for each class, or a table of paths and labels."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from keras_xformer._progress import counted, shows_progress
from keras_xformer.data.columns import choose_texts_and_label
from keras_xformer.data.explaining import explain
from keras_xformer.data.labelled import stream_classes
from keras_xformer.data.layouts import LABEL
from keras_xformer.data.lines import Stream
from keras_xformer.data.parts import Part, as_part, kept_splits, split_of, use_of
from keras_xformer.data.run_files import is_run_folder
from keras_xformer.data.tables import Wanted

SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .avif .gif .bmp .tif .tiff .pbm .pgm .ppm .pnm".split()
)

_PATH = "path image file filename file_name filepath file_path image_path img img_path photo"
_IMAGES = Wanted("images", [("path", "label")], [(_PATH, LABEL)], choose_texts_and_label)

_log = logging.getLogger(__name__)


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
    return str(Path(table).parent / cell.strip()) if is_placed else cell.strip()


def files_in(folder: str | os.PathLike[str], suffixes: frozenset[str] = SUFFIXES) -> list[str]:
    """Those with these suffixes, at any depth, sorted by path. The others are counted aloud."""
    found, others = list[str](), list[str]()
    for path in counted(visible_files(folder), unit="files"):
        (found if f".{path.rpartition('.')[2].lower()}" in suffixes else others).append(path)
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
        entries = [x for x in listing if not x.name.startswith((".", "__MACOSX"))]
    for entry in entries:
        if entry.is_dir():
            yield from visible_files(entry.path, [*above, real])
        else:
            yield entry.path


def _in_class_folders(part: Part) -> tuple[list[str], list[str]]:
    root = os.path.join(part, "")  # noqa: PTH118  With its separator at the end.
    places = {x: x.removeprefix(root).split(os.sep) for x in files_in(root)}  # noqa: PTH206
    if all(use_of(names[0]) and names[2:] for names in places.values()):
        kept = kept_splits(part, Counter(split_of(names[0]) for names in places.values()))
        places = {k: x[1:] for k, x in places.items() if not kept or split_of(x[0]) in kept}
    elif part.split:
        raise ValueError(f"{part} has no folders that name splits, so `split` does not apply.")
    if loose := [path for path, names in places.items() if not names[1:]]:
        raise ValueError(
            f"{loose[0]} is in no class's folder, so it has no label. Put each image into a folder "
            "that is named after its class, or give a table of paths and labels."
        )
    labels = [names[0] for names in places.values()]
    if part.use == "train" and len({*labels}) > 1 and all(map(use_of, {*labels})):
        raise ValueError(f"The folders in {part} name splits. Each needs a folder for each class.")
    return list(places), labels

"""The names in a training run's folder. No other file there is ever touched."""

import itertools
import os
import re
from pathlib import Path

CHECKPOINT, BEST_MODEL, FINISHED = "checkpoint.npz", "best.keras", "finished"
HISTORY, CURVES = "history.csv", "curves.png"
EPOCH_WEIGHTS = "epoch-*.npz"
EVENTS_FOLDER, EVENTS_SUFFIX = "tensorboard", ".keras_xformer"
MARKER = "run.keras_xformer"  # An empty file, by which a run that has no such logs is known.

_ASIDE = "stopped"


def event_files(folder: Path) -> list[Path]:
    """Our logs for TensorBoard."""
    return list(folder.glob(f"{EVENTS_FOLDER}/*{EVENTS_SUFFIX}"))


def _first_files(folder: Path) -> list[Path]:
    """A run writes one of them before anything else, and no other program does."""
    return [*event_files(folder), *folder.glob(MARKER)]


def epoch_files(folder: Path) -> list[Path]:
    """The weights that are kept for averaging."""
    return [x for x in folder.glob(EPOCH_WEIGHTS) if re.fullmatch(r"epoch-\d+", x.stem)]


def result_files(folder: Path) -> list[Path]:
    """All that a run has written, but for those first files."""
    named = (folder / name for name in (CHECKPOINT, BEST_MODEL, FINISHED, HISTORY, CURVES))
    return [*filter(os.path.lexists, named), *epoch_files(folder)]


def is_run_folder(folder: Path) -> bool:
    """Whether a run has used it."""
    return any(map(_first_files, [folder, *folder.glob(f"{_ASIDE}*")]))


def set_aside(folder: Path) -> Path | None:
    """Move an earlier run's files to a new subfolder, which is returned if there were any."""
    if not (results := result_files(folder)):
        return None
    if not is_run_folder(folder):
        raise FileExistsError(f"This run would replace {results[0]}. Choose another folder.")
    names = itertools.chain([_ASIDE], (f"{_ASIDE}-{number}" for number in itertools.count(2)))
    aside = next(folder / name for name in names if not os.path.lexists(folder / name))
    for path in (*results, *_first_files(folder)):
        (moved := aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    return aside

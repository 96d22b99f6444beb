"""The names in a training run's folder. No other file there is ever touched."""

from pathlib import Path

CHECKPOINT, BEST_MODEL = "checkpoint.npz", "best.keras"
HISTORY, CURVES = "history.csv", "curves.png"
EPOCH_WEIGHTS = "epoch-*.npz"
EVENTS_FOLDER, EVENTS_SUFFIX = "tensorboard", ".keras_xformer"


def event_files(folder: Path) -> list[Path]:
    """Our logs for TensorBoard. They are the first thing that a run writes."""
    return list(folder.glob(f"{EVENTS_FOLDER}/*{EVENTS_SUFFIX}"))


def run_files(folder: Path) -> list[Path]:
    """All that a run has written."""
    names = (CHECKPOINT, BEST_MODEL, HISTORY, CURVES, EPOCH_WEIGHTS)
    return [*(path for name in names for path in folder.glob(name)), *event_files(folder)]

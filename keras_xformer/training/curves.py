"""What a run has measured so far, as a table, for TensorBoard, and as a picture.

The last two need the `plots` extra. Each is left out if its package is missing.
"""

import csv
import logging
import secrets
import time
from pathlib import Path
from typing import Any

from keras_xformer._extras import is_installed
from keras_xformer.data.output import staged
from keras_xformer.data.run_files import (
    CURVES,
    EVENTS_FOLDER,
    EVENTS_SUFFIX,
    HISTORY,
    MARKER,
    event_files,
)

Epochs = list[dict[str, float]]  # Keras's logs, with each one's `epoch` and `step`.
Losses = list[tuple[int, float]]  # Steps, and the mean training loss since the one before.

# Drawing takes up to a second, which is more than a small model's epoch.
_SECONDS_BETWEEN_PICTURES = 15

_log = logging.getLogger(__name__)


class Curves:
    """The logs in a run's folder. It begins them anew, so no step of a lost stretch stays."""

    def __init__(self, folder: Path, epochs: Epochs, losses: Losses) -> None:
        earlier, self._folder = event_files(folder), folder
        self._writer, self._can_draw = _event_writer(folder), is_installed("matplotlib")
        if not self._writer:
            (folder / MARKER).touch()
        written = {CURVES: self._can_draw, "TensorBoard's logs": self._writer}
        if skipped := [name for name, is_written in written.items() if not is_written]:
            _log.info(
                f"Each epoch's figures go to {folder / HISTORY}. For {' and '.join(skipped)}, "
                "install the extra keras-xformer[plots]."
            )
        self._drawn_at = time.monotonic()
        self._undrawn: tuple[Epochs, Losses] | None = None
        if self._writer or not (epochs or losses):  # Else they are this run's, and the only ones.
            for path in earlier:
                path.unlink()
        for step, loss in losses:
            self.add_loss(step, loss)
        for logs in epochs:
            self._add_scalars(logs)

    def add_loss(self, step: int, loss: float) -> None:
        """Within an epoch."""
        self._add_scalar("step/loss", loss, step)

    def add_epoch(self, epochs: Epochs, losses: Losses) -> None:
        """The last of `epochs` is new."""
        self._add_scalars(epochs[-1])
        if self._writer:
            self._writer.flush()
        with staged(self._folder / HISTORY) as temporary, temporary.open("w", newline="") as file:
            table = csv.DictWriter(file, _names(epochs))
            table.writeheader()
            table.writerows(epochs)
        self._undrawn = epochs, losses
        if time.monotonic() - self._drawn_at >= _SECONDS_BETWEEN_PICTURES:
            self._draw()

    def close(self) -> None:
        """Write what is left."""
        if self._writer:
            self._writer.close()
        self._draw()

    def _draw(self) -> None:
        if self._undrawn and self._can_draw:
            figure, self._undrawn = _figure(*self._undrawn), None
            with staged(self._folder / CURVES) as temporary:
                figure.savefig(temporary)
            self._drawn_at = time.monotonic()

    def _add_scalars(self, logs: dict[str, float]) -> None:
        for name, value in logs.items():
            if name not in ("epoch", "step"):
                self._add_scalar(f"epoch/{name}", value, int(logs["step"]))

    def _add_scalar(self, name: str, value: float, step: int) -> None:
        if self._writer:
            self._writer.add_scalar(name, value, step)


def _event_writer(folder: Path) -> Any:
    if not is_installed("tensorboardX"):
        return None
    from tensorboardX import SummaryWriter

    suffix = f".{secrets.token_hex(4)}{EVENTS_SUFFIX}"
    return SummaryWriter(str(folder / EVENTS_FOLDER), filename_suffix=suffix)


def _names(epochs: Epochs) -> list[str]:
    return list(dict.fromkeys(name for logs in epochs for name in logs))


def _figure(epochs: Epochs, losses: Losses) -> Any:
    from matplotlib.figure import Figure

    measures = list(dict.fromkeys(name.removeprefix("val_") for name in _names(epochs)[2:]))
    figure = Figure(figsize=(3.6 * len(measures), 3))
    panels = figure.subplots(1, len(measures), squeeze=False)[0]
    figure.subplots_adjust(0.14 / len(measures), 0.16, 0.99, 0.9, wspace=0.25)
    for panel, measure in zip(panels, measures, strict=True):
        if measure == "loss" and losses:
            panel.plot(*zip(*losses, strict=True), color="C0", alpha=0.35)
        for name, label, colour in (
            (measure, "training", "C0"),
            (f"val_{measure}", "held out", "C1"),
        ):
            if points := [(logs["step"], logs[name]) for logs in epochs if name in logs]:
                panel.plot(*zip(*points, strict=True), ".-", color=colour, label=label)
        panel.set(
            title=measure, xlabel="step", yscale="log" if measure == "perplexity" else "linear"
        )
        panel.legend(frameon=False)
    return figure

"""The folder in which `train` keeps its checkpoints and logs."""

import shutil
from pathlib import Path
from typing import Any

import click

from keras_xformer.cli.options import PATH, POSITIVE

RUN_OPTIONS = [
    click.Option(["--resume"], is_flag=True, help="Go on with the same command's stopped run."),
    click.Option(["--patience"], type=POSITIVE, help="Stop so many epochs after the best."),
    click.Option(["--average"], type=POSITIVE, help="Keep the mean weights of so many epochs."),
    click.Option(["--run-folder"], type=PATH, help="[default: OUTPUT, ending in .run]"),
    click.Option(
        ["--save-minutes"], type=click.FloatRange(0), help="Between checkpoints.  [default: 10]"
    ),
]

FINISHED = "finished"


def run_folder(output: Path, given: Path | None) -> Path:
    """Where the run goes: a new or empty folder, or one that a run has used."""
    folder = given or output.with_suffix(".run")
    if folder.exists() and not (folder.is_dir() and _holds_only_a_run(folder)):
        raise FileExistsError(f"{folder} exists, and is not a run's. Choose another `run_folder`.")
    return folder


def _holds_only_a_run(folder: Path) -> bool:
    return (folder / "tensorboard").is_dir() or not any(folder.iterdir())


def new_run(folder: Path, resume: bool = False, **options: Any) -> Any:
    """The callback. A stopped run that is not resumed is moved aside, and not lost."""
    from keras_xformer.backend.devices import is_chief
    from keras_xformer.cli.display import say
    from keras_xformer.training.runs import BEST_MODEL, CHECKPOINT, TrainingRun

    if is_chief():
        if not (folder / CHECKPOINT).exists():
            for name in (FINISHED, BEST_MODEL):
                (folder / name).unlink(missing_ok=True)
            if resume:
                say(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
        elif not resume:
            aside = folder.with_name(f"{folder.name}.old")
            if aside.is_dir() and _holds_only_a_run(aside):
                shutil.rmtree(aside)
            folder.rename(aside)
            say(f"Starting over, as --resume was not given. The stopped run is now in {aside}.")
    return TrainingRun(folder, resume=resume, **options)

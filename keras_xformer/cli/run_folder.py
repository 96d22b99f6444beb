"""The folder in which `train` keeps its checkpoints and logs."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from keras_xformer.cli.apart import check_not_inputs
from keras_xformer.cli.display import say
from keras_xformer.cli.flags import PATH, POSITIVE
from keras_xformer.cli.origin import Origin, has_made
from keras_xformer.data.descriptors import is_stream
from keras_xformer.data.locks import owning_file, owning_folder
from keras_xformer.data.output import check_folder, check_output, staged
from keras_xformer.data.run_files import (
    BEST_MODEL,
    CHECKPOINT,
    FINISHED,
    is_run_folder,
    result_files,
    set_aside,
)

RUN_OPTIONS = [
    click.Option(["--resume"], is_flag=True, help="Go on with the same command's stopped run."),
    click.Option(["--patience"], type=POSITIVE, help="Stop so many epochs after the best."),
    click.Option(["--average"], type=POSITIVE, help="Keep the mean weights of so many epochs."),
    click.Option(["--run-folder"], type=PATH, help="[default: OUTPUT, ending in .run]"),
    click.Option(
        ["--save-minutes"], type=click.FloatRange(0), help="Between checkpoints.  [default: 10]"
    ),
]


def run_folder(output: Path, given: Path | None) -> Path:
    """Where the run goes: a new or empty folder, or one that a run has used."""
    folder = given or output.with_suffix(".run")
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
    if not (is_free or is_run_folder(folder)):
        raise FileExistsError(f"{folder} exists, and is not a run's. Choose another `run_folder`.")
    if output.resolve() == (folder / BEST_MODEL).resolve():
        raise ValueError(f"The run keeps its best epoch in {output}. Choose another `output`.")
    if is_stream(output):
        raise ValueError(f"`output` must be a file that can be stored, but is {output}.")
    check_not_inputs([output, *result_files(folder)])
    return folder


@contextlib.contextmanager
def owning(output: Path, folder: Path) -> Iterator[None]:
    """Refuse a second run on either, and an output that could not be written."""
    check_output(output)
    check_folder(folder)
    with owning_file(output), owning_folder(folder):
        yield


def has_finished(folder: Path, output: Path, origin: Origin) -> bool:
    """Whether this very command has run to its end on these very files, and its model is there."""
    from keras_xformer.backend.devices import from_chief, is_chief

    path, verdict = folder / FINISHED, ""
    if is_chief() and path.exists() and output.exists() and output.stat().st_size:
        verdict = origin.difference_from(path, output) or FINISHED
    verdict = from_chief(verdict.encode()).decode()
    if verdict not in ("", FINISHED):
        raise ValueError(
            f"The run in {folder} has finished, and {verdict}. To train its model further, give "
            "that in --from. To start over, leave out --resume."
        )
    return bool(verdict)


def new_run(folder: Path, output: Path, resume: bool = False, **options: Any) -> Any:
    """The callback. An earlier run is moved aside, unless it made the model that is to go."""
    from keras_xformer.backend.devices import is_chief
    from keras_xformer.training.runs import TrainingRun

    if is_chief() and (folder / CHECKPOINT).exists():
        if not resume:
            aside = set_aside(folder)
            say(f"Starting over, as --resume was not given. The stopped run is now in {aside}.")
        (folder / FINISHED).unlink(missing_ok=True)
    elif is_chief():
        if has_made(folder / FINISHED, output):
            for path in result_files(folder):
                path.unlink()
        if resume:
            say(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    run = TrainingRun(folder, resume=resume, **options)
    run.is_locked = True
    return run


def copy_best(run: Any, output: Path) -> None:
    """The whole file, so that the optimizer's state is that of the same epoch as the weights."""
    if not (best := run.folder / BEST_MODEL).exists():
        raise FileNotFoundError(
            f"{best}, which held the best epoch, is gone. Put it back, and repeat the command with "
            "--resume."
        )
    with staged(output) as temporary:
        shutil.copyfile(best, temporary)


def finish(run: Any, output: Path, origin: Origin) -> None:
    """Once the model is saved."""
    with staged(run.folder / FINISHED) as temporary:
        temporary.write_text(origin.record(output))
    run.remove_checkpoints()

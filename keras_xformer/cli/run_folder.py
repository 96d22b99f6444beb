"""The folder in which `train` keeps its checkpoints and logs."""

import json
from pathlib import Path
from typing import Any

import click

from keras_xformer.cli.display import say
from keras_xformer.cli.flags import PATH, POSITIVE
from keras_xformer.data.run_files import BEST_MODEL, CHECKPOINT, event_files, run_files

RUN_OPTIONS = [
    click.Option(["--resume"], is_flag=True, help="Go on with the same command's stopped run."),
    click.Option(["--patience"], type=POSITIVE, help="Stop so many epochs after the best."),
    click.Option(["--average"], type=POSITIVE, help="Keep the mean weights of so many epochs."),
    click.Option(["--run-folder"], type=PATH, help="[default: OUTPUT, ending in .run]"),
    click.Option(
        ["--save-minutes"], type=click.FloatRange(0), help="Between checkpoints.  [default: 10]"
    ),
]

_FINISHED, _ASIDE = "finished", "stopped"

# They may change when a run is resumed.
_FREE = "resume run_folder save_minutes xla devices coordinator num_processes process_id".split()


def run_folder(output: Path, given: Path | None, start: str | None) -> Path:
    """Where the run goes: a new or empty folder, or one that a run has used."""
    folder = given or output.with_suffix(".run")
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.glob("[!.]*")))
    if not (is_free or event_files(folder)):
        raise FileExistsError(f"{folder} exists, and is not a run's. Choose another `run_folder`.")
    if start and Path(start).resolve() == (folder / BEST_MODEL).resolve():
        raise ValueError(f"This run would replace {start}. Choose another `run_folder`.")
    return folder


def _command() -> str:
    given = click.get_current_context().params.items()
    return json.dumps({k: str(x) for k, x in sorted(given) if x and k not in _FREE})


def has_finished(folder: Path, output: Path) -> bool:
    """Whether this very command has run to its end."""
    from keras_xformer.backend.devices import from_chief

    path = folder / _FINISHED
    command = from_chief(path.read_bytes() if path.exists() and output.exists() else b"").decode()
    if command and command != _command():
        raise ValueError(
            f"The run in {folder} has finished, and had other options. To train its model further, "
            "give that in --from."
        )
    return bool(command)


def new_run(folder: Path, resume: bool = False, **options: Any) -> Any:
    """The callback. A stopped run that is not resumed is moved aside, and not lost."""
    from keras_xformer.backend.devices import is_chief
    from keras_xformer.training.runs import TrainingRun

    if is_chief() and not (folder / CHECKPOINT).exists():
        for name in (_FINISHED, BEST_MODEL):
            (folder / name).unlink(missing_ok=True)
        if resume:
            say(f"{folder} has no checkpoint yet, so the run starts from the beginning.")
    elif is_chief() and not resume:
        aside = folder / _ASIDE
        for path in run_files(aside):
            path.unlink()
        for path in run_files(folder):
            (moved := aside / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
        say(f"Starting over, as --resume was not given. The stopped run is now in {aside}.")
    return TrainingRun(folder, resume=resume, **options)


def finish(run: Any) -> None:
    """Once the model is saved."""
    (run.folder / _FINISHED).write_text(_command())
    run.remove_checkpoints()

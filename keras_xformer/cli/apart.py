"""Keeping a command from writing over anything that it reads."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from keras_xformer.cli.opening import as_checkpoint
from keras_xformer.data.output import check_apart
from keras_xformer.pretrained.files import files_read, open_checkpoint
from keras_xformer.runtime.files import export_files

_MODELS, _OUTPUTS = ("model", "start", "like"), ("output", "folder", "run_folder")


def check_not_inputs(outputs: Iterable[Path]) -> None:
    """Refuse these files if the running command's model or any of its other paths is among them."""
    check_apart(outputs, _inputs(with_hub=True))


def check_standard_output(*, reads_standard_input: bool = False) -> None:
    """The same for a file that the shell has opened, as `>> a.txt` does."""
    more = _number(sys.stdin) if reads_standard_input else []
    check_apart(_number(sys.stdout), [*more, *_inputs(with_hub=False)])


def _number(stream: Any) -> list[int]:
    with contextlib.suppress(OSError, AttributeError):
        return [stream.fileno()]
    return []


def _inputs(with_hub: bool) -> Iterator[Path]:
    for name, value in click.get_current_context().params.items():
        if isinstance(value, Path) and name not in _OUTPUTS:
            yield from value.rglob("*") if value.is_dir() else [value]
        elif value and name in _MODELS:
            yield from _model_files(value, with_hub)


def _model_files(name: str, with_hub: bool) -> list[Path]:
    if not (checkpoint := as_checkpoint(name)):
        return export_files(Path(name))
    if not with_hub:
        return files_read(Path(name))
    folders = open_checkpoint(**checkpoint).folders()
    return [file for folder in folders for file in files_read(folder)]

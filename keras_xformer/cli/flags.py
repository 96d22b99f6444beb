"""Options that several commands share, and those that the tasks bring."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import click

from keras_xformer._progress import shows_progress
from keras_xformer.cli.display import say
from keras_xformer.data.explaining import explaining
from keras_xformer.data.images import files_in
from keras_xformer.data.parts import Part, Use
from keras_xformer.generation.options import OPTIONS, Option
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.specs.base import Flag, TaskSpec
from keras_xformer.tasks.specs.examples import Data

PATH = click.Path(path_type=Path, readable=False)
POSITIVE = click.IntRange(min=1)

_KINDS: dict[type, dict[str, Any]] = {
    bool: {"is_flag": True},
    int: {"type": POSITIVE},
    float: {"type": click.FloatRange(0, 1, min_open=True, max_open=True)},
    str: {},
    list: {"multiple": True},
    Path: {"type": PATH},
}


def dashed(name: str) -> str:
    """The flag for an argument."""
    return f"--{name.replace('_', '-')}"


def task_flags(goes_to: str, tasks: Iterable[TaskSpec] = TASKS.values()) -> list[Flag]:
    """These tasks' own flags for one purpose."""
    return [flag for task in tasks for flag in task.flags if flag.goes_to == goes_to]


def as_options(flags: Iterable[Flag]) -> list[click.Option]:
    """One for each name, which several tasks may share."""
    distinct = {flag.name: flag for flag in flags}.values()
    return [
        _switch(x.name, x.help)
        if x.has_opposite
        else click.Option([dashed(x.name)], help=x.help, **_KINDS[x.kind])
        for x in distinct
    ]


def _switch(name: str, help: str) -> click.Option:
    """On, off or not given, as in --do-sample/--no-sample."""
    both = f"{dashed(name)}/{dashed('no_' + name.removeprefix('do_'))}"
    return click.Option([both], default=None, help=help)


def _search_option(name: str, option: Option) -> click.Option:
    kind = type(option.default)
    if kind is int and option.high == 1:
        return _switch(name, option.help)
    return click.Option([dashed(name)], type=kind, help=option.help)


MODEL = click.Argument(["model"])
ENCODING = click.Option(
    ["--encoding"], help="As in cp1252.  [default: UTF-8, or what a byte order mark says]"
)
THREADS = click.Option(
    ["--threads"], type=POSITIVE, help="For ONNX or LiteRT.  [default: all cores, 1 for LiteRT]"
)
TRUNCATE = click.Option(
    ["--truncate"], is_flag=True, help="Cut texts that are too long for the model, and count them."
)

SEARCH_OPTIONS = [_search_option(name, option) for name, option in OPTIONS.items() if option.help]
MODEL_OPTIONS = [
    click.Option(
        ["--task"], type=click.Choice(TASKS), help="For a checkpoint.  [default: its own]"
    ),
    *as_options(task_flags("model")),
]
DATA_OPTIONS = [
    click.Option(["--data"], type=PATH, help="The file or folder of examples."),
    click.Option(["--columns"], metavar="A,B", help="Its columns, by name or by number from 1."),
    click.Option(["--sheet"], help="Of a workbook.  [default: the one that holds such data]"),
    click.Option(["--split"], help="Of a file with a column of splits: the one to read, or all."),
    ENCODING,
]
RUNNING_OPTIONS = [
    TRUNCATE,
    click.Option(["--batch-size"], type=POSITIVE, default=32, help="Texts run at once."),
    THREADS,
    *MODEL_OPTIONS,
]


def taken(values: dict[str, Any], options: Iterable[click.Option | Flag]) -> dict[str, Any]:
    """Remove these options from `values`, and return those of them that the user gave."""
    chosen = {}
    for option in options:
        value = values.pop(str(option.name), None)
        is_switch = option.has_opposite if isinstance(option, Flag) else option.secondary_opts
        is_unset = value is False and not is_switch
        if value not in (None, ()) and not is_unset:
            chosen[str(option.name)] = value
    return chosen


def check_suited(values: dict[str, Any], allowed: Iterable[str], task: str) -> None:
    """Refuse an option that means nothing to the task."""
    if unsuited := values.keys() - allowed:
        raise ValueError(f"`{min(unsuited)}` does not apply here to a model for '{task}'.")


@shows_progress("Reading")
def read_data(
    task: TaskSpec,
    files: dict[str, Path],
    form: dict[str, Any],
    data: Path | None = None,
    columns: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    split: str | None = None,
    use: Use = "train",
) -> Data:
    """The examples in `data` or, in its place, in the `files` of the task's own flags.

    It tells the user how they were read.
    """
    names = [flag.name for flag in task_flags("files", [task])]
    with explaining():
        if data and not files:
            part = Part(data, sheet, split, use)
            wanted = columns.split(",") if columns else None
            examples = task.examples.read(part, wanted, encoding, **form)
        elif files and files.keys() == set(names) and not data:
            for name, value in {"columns": columns, "sheet": sheet, "split": split}.items():
                if value:
                    raise ValueError(f"`{name}` goes with `data`. Two files of lines have none.")
            examples = task.examples.read_files(encoding, **files)
        else:
            either = f"either {' and '.join(map(dashed, names))}, or " if names else ""
            raise click.UsageError(f"Give {either}--data.", click.get_current_context())
    say(task.examples.describe(examples))
    return examples


def files_for(task: TaskSpec | None, path: Path) -> list[str]:
    """The files in a folder that the task reads, or else this one file."""
    if not (task and task.suffixes):
        found = "is a directory" if path.is_dir() else "holds no text"
        raise ValueError(f"{path} {found}, but the model needs a file of lines.")
    return files_in(path, task.suffixes) if path.is_dir() else [str(path)]


def with_flags(message: str, program: click.Command) -> str:
    """Show each Python argument that a message has in backticks as its flag in `program`."""
    flags = {option.name: option.opts[0] for option in _options_of(program)}
    flags["truncating"] = "--truncate"
    return re.sub(r"`(?:kx\.)?(\w+)`", lambda name: flags.get(name[1], name[0]), message)


def _options_of(command: click.Command) -> Iterator[click.Option]:
    yield from (option for option in command.params if isinstance(option, click.Option))
    for inner in getattr(command, "commands", {}).values():
        yield from _options_of(inner)

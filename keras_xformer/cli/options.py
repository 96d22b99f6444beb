"""Options that several commands share."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from keras_xformer.cli.tasks import Data, TaskCommands

Command = TypeVar("Command", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)
POSITIVE = click.IntRange(min=1)


def _together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


encoding_option = click.option(
    "--encoding", help="Needed only if not UTF-8, UTF-16 with a mark, or Windows-1252."
)

data_options = _together(
    click.option("--data", type=PATH, help="The file of examples."),
    click.option("--columns", metavar="A,B", help="Its columns, by name or by number from 1."),
    encoding_option,
)

search_options = _together(
    click.option("--num-beams", type=int, help="1 is greedy.  [default: the model's]"),
    click.option("--length-penalty", type=float, help="Higher favours longer output."),
    click.option("--length-penalty-offset", type=float, help="5 gives the paper's penalty."),
    click.option("--max-new-tokens", type=int, help="The longest output."),
    click.option("--min-new-tokens", type=int, help="The shortest output."),
    click.option("--do-sample/--no-sample", default=None, help="On if any of the next three is."),
    click.option("--temperature", type=float, help="Under 1 is safer, and over 1 is wilder."),
    click.option("--top-k", type=int, help="Sample among so many tokens, or list so many classes."),
    click.option("--top-p", type=float, help="Sample among the tokens with this much probability."),
    click.option("--seed", type=int, help="Repeats a sampled result."),
    click.option("--repetition-penalty", type=float, help="Over 1 discourages repeated tokens."),
    click.option("--no-repeat-ngram-size", type=int, help="No run of so many tokens repeats."),
)

threads_option = click.option(
    "--threads", type=POSITIVE, help="For an ONNX file.  [default: all cores]"
)

PREFIX_HELP = "Goes before each source, like T5's 'translate English to German: '."
prefix_option = click.option("--prefix", help=PREFIX_HELP)

TRUNCATE_HELP = "Cut texts that are too long for the model, and count them."

run_options = _together(
    click.option("--truncate", is_flag=True, help=TRUNCATE_HELP),
    click.option("--batch-size", type=POSITIVE, default=32, help="Texts run at once."),
    threads_option,
    prefix_option,
)


def with_flags(message: str) -> str:
    """Where a message names a Python argument, the command line has a flag."""
    from keras_xformer.cli.app import app

    groups = (getattr(x, "commands", {"": x}).values() for x in app.commands.values())
    options = (x for group in groups for command in group for x in command.params)
    flags = {x.name: x.opts[0] for x in options if isinstance(x, click.Option)}
    flags["truncating"] = "--truncate"
    return re.sub(r"`(?:kx\.)?(\w+)`", lambda name: flags.get(name[1], name[0]), message)


def given(options: dict[str, Any], allowed: frozenset[str], task: str) -> dict[str, Any]:
    """The options that the user gave, which must suit the task."""
    chosen = {name: value for name, value in options.items() if value not in (None, ())}
    if unsuited := chosen.keys() - allowed:
        raise ValueError(f"`{min(unsuited)}` does not apply here to a model for '{task}'.")
    return chosen


def read_data(
    task: "TaskCommands",
    data: Path | None,
    columns: str | None,
    encoding: str | None,
    source: Path | None = None,
    target: Path | None = None,
    **form: bool,
) -> "Data":
    """The examples that the options name. `form` comes from the task's `data_form`."""
    from keras_xformer.data.pairs import stream_parallel

    if data and not (source or target):
        return task.read(data, columns.split(",") if columns else None, encoding, **form)
    if task.name == "translate" and source and target and not data:
        if columns:
            raise ValueError("`columns` goes with `data`. Two files of lines have none.")
        return stream_parallel(source, target, encoding)
    either = "either --source and --target, or " if task.name == "translate" else ""
    raise click.UsageError(f"Give {either}--data.", click.get_current_context())

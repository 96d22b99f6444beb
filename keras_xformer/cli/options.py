"""Options that several commands share."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

if TYPE_CHECKING:
    from keras_xformer.data.pairs import Pairs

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

pair_options = _together(
    click.option("--source", type=PATH, help="A file with one sentence on each line."),
    click.option("--target", type=PATH, help="Their translations, line by line."),
    click.option("--data", type=PATH, help="Or both in one file: TSV, CSV or JSON Lines."),
    click.option("--columns", metavar="A,B", help="The two columns of --data, by name or number."),
    encoding_option,
)

search_options = _together(
    click.option("--num-beams", type=int, help="1 is greedy.  [default: the model's]"),
    click.option("--length-penalty", type=float, help="Higher favours longer output."),
    click.option("--length-penalty-offset", type=float, help="5 gives the paper's penalty."),
    click.option("--max-new-tokens", type=int, help="The longest output."),
    click.option("--min-new-tokens", type=int, help="The shortest output."),
)

run_options = _together(
    click.option("--batch-size", type=POSITIVE, default=32, help="Sentences searched at once."),
    click.option("--threads", type=POSITIVE, help="For an ONNX file.  [default: all cores]"),
)


def read_given_pairs(
    source: Path | None,
    target: Path | None,
    data: Path | None,
    columns: str | None,
    encoding: str | None,
) -> "Pairs":
    """The pairs that `pair_options` name."""
    from keras_xformer.data.pairs import read_pairs, read_parallel

    if data and not (source or target):
        return read_pairs(data, columns.split(",") if columns else None, encoding)
    if source and target and not (data or columns):
        return read_parallel(source, target, encoding)
    raise click.UsageError(
        "Give either --source and --target, or --data with or without --columns.",
        click.get_current_context(),
    )

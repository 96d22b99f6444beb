"""`keras-xformer predict MODEL`."""

import contextlib
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import click

from keras_xformer._progress import can_show, counted, showing
from keras_xformer.cli import flags
from keras_xformer.cli.apart import check_standard_output
from keras_xformer.cli.display import emit, say, say_truncated
from keras_xformer.cli.flags import PATH, as_options, check_suited, taken, task_flags, with_flags
from keras_xformer.cli.opening import load_task
from keras_xformer.data.descriptors import is_stream
from keras_xformer.data.streams import line_blocks
from keras_xformer.inputs.texts import InputError, truncating
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.searching import cut_notice
from keras_xformer.tasks.specs.base import Result

_MAX_BATCHES_SORTED = 32
_MAX_FAULTS_SHOWN = 10

# All that some program takes for the end of a line.
_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


_OWN_OPTIONS = [
    click.Option(["--input", "path"], type=PATH, help="[default: standard input]"),
    click.Option(["--json", "as_json"], is_flag=True, help="Write JSON Lines, with scores."),
    flags.ENCODING,
]
_TASK_OPTIONS = [*as_options(task_flags("predict")), *flags.SEARCH_OPTIONS]


@click.command(params=[flags.MODEL, *_OWN_OPTIONS, *_TASK_OPTIONS, *flags.RUNNING_OPTIONS])
def predict(
    model: str, path: Path | None, as_json: bool, encoding: str | None, **options: Any
) -> None:
    """Write one line of results for each line of text.

    MODEL is a .keras file, an export, a Hugging Face folder or a name on the Hub. A line that it
    cannot take gets an empty result and a message, and the exit status is then 1.
    """
    batch_size, truncate = options.pop("batch_size"), options.pop("truncate")
    check_standard_output(reads_standard_input=not path)
    with path.open("rb") if path else contextlib.nullcontext(sys.stdin.buffer) as file:
        blocks = line_blocks(cast(io.BufferedReader, file), str(path or "The input"), encoding)
        if path:  # A wrong file is found before a large model is loaded.
            if (first := next(blocks, None)) is None:
                raise ValueError(f"{path} is empty.")
            blocks = itertools.chain([first], blocks)
        loaded = load_task(model, **options)
        task, options = TASKS[loaded.task], taken(options, _TASK_OPTIONS)
        check_suited(options, task.predict_options, task.name)
        if typed := not path and sys.stdin.isatty():
            say("Type a text and press Enter. End with Ctrl-D.")
        done = faults = cut = unfinished = 0

        def answer(lines: list[str], earlier: int) -> list[Result]:
            nonlocal cut
            numbering = {"first_row": earlier} if "seed" in task.predict_options else {}
            with truncating(truncate) as truncation:
                results = task.predict(loaded, lines, batch_size=batch_size, **options, **numbering)
            cut += truncation.count
            return results

        with contextlib.nullcontext() if typed else showing("Predicting"):
            parts = _in_growing_parts(blocks, batch_size)
            for lines in counted(parts, _count_lines(path, encoding), "lines", len):
                results = _despite_faults(answer, lines, done)
                emit(
                    json.dumps(x, allow_nan=False) if as_json else _BREAKS.sub(" ", text)
                    for text, x in results
                )
                for message in (value["error"] for _, value in results if "error" in value):
                    if (faults := faults + 1) <= _MAX_FAULTS_SHOWN:
                        say(f"Error: {message}")
                unfinished += sum(task.is_unfinished(value) for _, value in results)
                done += len(lines)
    say_truncated(cut)
    if unfinished and not as_json:
        say(with_flags(cut_notice(unfinished), click.get_current_context().command))
    if faults > _MAX_FAULTS_SHOWN:
        say(f"Error: In all, {faults:,} of {done:,} lines got no result.")
    if faults:
        sys.exit(1)


def _count_lines(path: Path | None, encoding: str | None) -> int | None:
    """For the bar. A fault in the file is told later, after the results of the lines before it."""
    if path and can_show() and path.is_file() and not is_stream(path):
        with contextlib.suppress(ValueError), path.open("rb") as file:
            return sum(map(len, line_blocks(file, str(path), encoding)))
    return None


def _in_growing_parts(blocks: Iterable[list[str]], batch_size: int) -> Iterator[list[str]]:
    """One batch first, for a quick first line. Then more at once, to be sorted by length."""
    size = batch_size
    for lines in blocks:
        while lines:
            yield lines[:size]
            lines, size = lines[size:], min(4 * size, _MAX_BATCHES_SORTED * batch_size)


def _despite_faults(
    answer: Callable[[list[str], int], list[Result]], lines: list[str], earlier: int
) -> list[Result]:
    """Halves the lines until each that is refused stands alone."""
    try:
        return answer(lines, earlier)
    except InputError as error:
        if len(lines) == 1:
            program = click.get_current_context().find_root().command
            return [("", {"error": with_flags(f"Line {earlier + 1} {error.problem}", program)})]
    half = len(lines) // 2
    first = _despite_faults(answer, lines[:half], earlier)
    return first + _despite_faults(answer, lines[half:], earlier + half)

"""`keras-xformer predict MODEL`."""

import contextlib
import io
import itertools
import json
import os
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
from keras_xformer.cli.flags import (
    PATH,
    as_options,
    check_suited,
    files_for,
    taken,
    task_flags,
    with_flags,
)
from keras_xformer.cli.opening import load_task
from keras_xformer.data.descriptors import is_stream
from keras_xformer.data.streams import line_blocks
from keras_xformer.inputs.texts import InputError, truncating
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.searching import cut_notice
from keras_xformer.tasks.specs.base import Result

_MAX_BATCHES_SORTED = 32
_MAX_FAULTS_SHOWN = 10
_SUFFIXES = {suffix for task in TASKS.values() for suffix in task.suffixes}

# All that some program takes for the end of a line.
_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


_OWN_OPTIONS = [
    click.Option(
        ["--input", "path"],
        type=PATH,
        help="Lines, or a folder of files.  [default: standard input]",
    ),
    click.Option(["--json", "as_json"], is_flag=True, help="Write JSON Lines, with scores."),
    flags.ENCODING,
]
_TASK_OPTIONS = [*as_options(task_flags("predict")), *flags.SEARCH_OPTIONS]


@click.command(params=[flags.MODEL, *_OWN_OPTIONS, *_TASK_OPTIONS, *flags.RUNNING_OPTIONS])
def predict(
    model: str, path: Path | None, as_json: bool, encoding: str | None, **options: Any
) -> None:
    """Write one line of results for each line of input: a text, or the path of a file.

    MODEL is a .keras file, an export, a Hugging Face folder or a name on the Hub. A line that it
    cannot take gets an empty result and a message, and the exit status is then 1.
    """
    batch_size, truncate = options.pop("batch_size"), options.pop("truncate")
    check_standard_output(reads_standard_input=not path)
    are_files = bool(path and (path.is_dir() or path.suffix.lower() in _SUFFIXES))
    with contextlib.ExitStack() as stack:
        blocks = [] if are_files else _open_lines(stack, path, encoding)
        loaded = load_task(model, **options)
        task, options = TASKS[loaded.task], taken(options, _TASK_OPTIONS)
        if path and are_files:
            blocks = [files := files_for(task, path)]
        check_suited(options, task.predict_options, task.name)
        if typed := not path and sys.stdin.isatty():
            say(f"Type a {'path' if task.suffixes else 'text'} and press Enter. End with Ctrl-D.")
        noun = "file" if are_files else "line"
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
            total = len(files) if are_files else _count_lines(path, encoding)
            for lines in counted(parts, total, f"{noun}s", len):
                results = _despite_faults(answer, lines, done, noun)
                if path and path.is_dir():
                    results = [*map(_with_path, lines, results)]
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
        say(f"Error: In all, {faults:,} of {done:,} {noun}s got no result.")
    if faults:
        sys.exit(1)


def _open_lines(
    stack: contextlib.ExitStack, path: Path | None, encoding: str | None
) -> Iterable[list[str]]:
    """Blocks of lines. A wrong file is found now, before a large model is loaded."""
    file = stack.enter_context(path.open("rb")) if path else sys.stdin.buffer
    blocks = line_blocks(cast(io.BufferedReader, file), str(path or "The input"), encoding)
    if not path:
        return blocks
    if (first := next(blocks, None)) is None:
        raise ValueError(f"{path} is empty.")
    return itertools.chain([first], blocks)


def _with_path(path: str, result: Result) -> Result:
    """The caller has not seen the list of a folder's files."""
    name = os.fsencode(path).decode(errors="replace")
    return f"{name}\t{result[0]}", {"path": name, **result[1]}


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
    answer: Callable[[list[str], int], list[Result]], lines: list[str], earlier: int, noun: str
) -> list[Result]:
    """Halves the lines until each that is refused stands alone."""
    try:
        return answer(lines, earlier)
    except InputError as error:
        if len(lines) == 1:
            program = click.get_current_context().find_root().command
            message = f"{noun.capitalize()} {earlier + 1} {error.problem}"
            return [("", {"error": with_flags(message, program)})]
    half = len(lines) // 2
    first = _despite_faults(answer, lines[:half], earlier, noun)
    return first + _despite_faults(answer, lines[half:], earlier + half, noun)

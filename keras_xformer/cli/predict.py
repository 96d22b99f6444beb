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

import keras_xformer as kx
from keras_xformer.cli.models import load_task, model_argument
from keras_xformer.cli.options import (
    PATH,
    encoding_option,
    given,
    run_options,
    search_options,
    with_flags,
)
from keras_xformer.cli.tasks import TASKS

Result = tuple[str, Any]  # As text, and as a JSON value.

_MAX_BATCHES_SORTED = 32
_MAX_FAULTS_SHOWN = 10

# All that some program takes for the end of a line.
_BREAKS = re.compile("[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


@click.command()
@model_argument
@click.option("--input", "path", type=PATH, help="[default: standard input]")
@click.option("--json", "as_json", is_flag=True, help="Write JSON Lines, with scores.")
@encoding_option
@click.option("--stop", multiple=True, help="Cut generated text before this. May be repeated.")
@search_options
@run_options
def predict(
    model: str, path: Path | None, as_json: bool, encoding: str | None, **options: Any
) -> None:
    """Write one line of results for each line of text.

    MODEL is a .keras file, an export, a Hugging Face folder or a name on the Hub. A line that it
    cannot take gets an empty result and a message, and the exit status is then 1.
    """
    from keras_xformer.cli.display import bar, emit, say, say_truncated
    from keras_xformer.data.streams import line_blocks

    batch_size, truncate = options.pop("batch_size"), options.pop("truncate")
    with path.open("rb") if path else contextlib.nullcontext(sys.stdin.buffer) as file:
        blocks = line_blocks(cast(io.BufferedReader, file), str(path or "The input"), encoding)
        if path:  # A wrong file is found before a large model is loaded.
            if (first := next(blocks, None)) is None:
                raise ValueError(f"{path} is empty.")
            blocks = itertools.chain([first], blocks)
        loaded = load_task(model, options.pop("threads"), options.pop("prefix"))
        task = TASKS[loaded.task]
        options = given(options, task.predict_options, task.name) | {"batch_size": batch_size}
        if typed := not path and sys.stdin.isatty():
            say("Type a text and press Enter. End with Ctrl-D.")
        done = faults = cut = 0

        def answer(lines: list[str], earlier: int) -> list[Result]:
            nonlocal cut
            numbering = {"first_row": earlier} if "seed" in task.predict_options else {}
            with kx.truncating(truncate) as truncation:
                results = task.predict(loaded, lines, **options, **numbering)
            cut += truncation.count
            return results

        with bar("Predicting", shown=not (typed or sys.stdout.isatty())) as advance:
            for lines in _in_growing_parts(blocks, batch_size):
                results = _despite_faults(answer, lines, done)
                emit(json.dumps(x) if as_json else _BREAKS.sub(" ", text) for text, x in results)
                for message in (value["error"] for _, value in results if "error" in value):
                    if (faults := faults + 1) <= _MAX_FAULTS_SHOWN:
                        say(f"Error: {message}")
                done += len(lines)
                advance(len(lines), f"{done:,} lines")
    say_truncated(cut)
    if faults > _MAX_FAULTS_SHOWN:
        say(f"Error: In all, {faults:,} of {done:,} lines got no result.")
    if faults:
        sys.exit(1)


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
    from keras_xformer.runtime.methods import ABOUT_A_TEXT

    try:
        return answer(lines, earlier)
    except ValueError as error:
        if not (found := ABOUT_A_TEXT.match(str(error))):
            raise
    if len(lines) == 1:
        return [("", {"error": with_flags(f"Line {earlier + 1}{found[3]}")})]
    half = len(lines) // 2
    first = _despite_faults(answer, lines[:half], earlier)
    return first + _despite_faults(answer, lines[half:], earlier + half)

"""The commands that use a trained model: `predict`, `evaluate`, `export` and `attention`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

import keras_xformer as kx
from keras_xformer.cli.models import (
    check_not_exported,
    load_model,
    load_task,
    model_argument,
    set_prefix,
)
from keras_xformer.cli.options import (
    PATH,
    data_options,
    encoding_option,
    prefix_option,
    read_data,
    run_options,
    search_options,
)
from keras_xformer.cli.tasks import TASKS
from keras_xformer.runtime.manifest import FORMATS, format_of


def _given(options: dict[str, Any], allowed: frozenset[str], task: str) -> dict[str, Any]:
    """The options that the user gave, which must suit the task."""
    given = {name: value for name, value in options.items() if value not in (None, ())}
    if unsuited := given.keys() - allowed:
        raise ValueError(f"`{min(unsuited)}` does not apply here to a model for '{task}'.")
    return given


@click.command()
@model_argument
@click.option("--input", "path", type=PATH, help="[default: standard input]")
@click.option("--json", "as_json", is_flag=True, help="Write JSON Lines, with scores.")
@encoding_option
@click.option("--stop", multiple=True, help="Cut generated text before this. May be repeated.")
@search_options
@run_options
def predict(
    model: str,
    path: Path | None,
    as_json: bool,
    encoding: str | None,
    batch_size: int,
    threads: int | None,
    **options: Any,
) -> None:
    """Write one line of results for each line of text.

    MODEL is a .keras file, an export, a Hugging Face folder or a name on the Hub.
    """
    from keras_xformer.cli.display import bar, emit, say
    from keras_xformer.data.lines import decode, split_lines

    def answer(lines: list[str], **more: Any) -> list[str]:
        results = task.predict(loaded, lines, batch_size=batch_size, **options, **more)
        return [json.dumps(value) if as_json else text for text, value in results]

    data = path.read_bytes() if path else None
    if path and not data:
        raise ValueError(f"{path} is empty.")
    loaded = load_task(model, threads, options.pop("prefix"))
    task = TASKS[loaded.task]
    options = _given(options, task.predict_options, task.name)
    if data is None and sys.stdin.isatty():
        say("Type a text and press Enter. End with Ctrl-D.")
        for line in sys.stdin:
            emit(answer([line.removesuffix("\n")]))
        return
    data = sys.stdin.buffer.read() if data is None else data
    lines = split_lines(decode(data, str(path or "The input"), encoding))
    with bar("Predicting", len(lines)) as advance:
        answers = answer(lines, progress=advance)
    emit(answers)


@click.command()
@model_argument
@data_options
@click.option("--source", type=PATH, help="For a translator, in place of --data.")
@click.option("--target", type=PATH, help="Their translations, line by line.")
@click.option("--json", "as_json", is_flag=True, help="Write one JSON object.")
@search_options
@run_options
def evaluate(
    model: str, as_json: bool, batch_size: int, threads: int | None, **options: Any
) -> None:
    """Score a model on data in the form that it was trained on.

    MODEL is a .keras file, an export, a Hugging Face folder or a name on the Hub.
    """
    from keras_xformer.cli.display import bar, emit, report, say

    files: dict[str, Any] = {
        name: options.pop(name) for name in ("data", "source", "target", "columns", "encoding")
    }
    loaded = load_task(model, threads, options.pop("prefix"))
    task = TASKS[loaded.task]
    translating = task.name == "translate"
    options = _given(options, task.predict_options if translating else frozenset(), task.name)
    data = read_data(task, **files | task.data_form(loaded))
    if translating and (
        blank := sum(not (a.strip() and b.strip()) for a, b in zip(*data, strict=True))
    ):
        say(f"Examples left out for being blank on a side: {blank:,}.")
    with bar("Evaluating", len(data[0]) if translating else None) as advance:
        scores = loaded.score(*data, batch_size=batch_size, progress=advance, **options)
    emit([json.dumps(scores)] if as_json else report(scores))


@click.command()
@model_argument
@click.argument("output", type=PATH)
@click.option(
    "--format", type=click.Choice(FORMATS), help="[default: onnx if OUTPUT ends in .onnx]"
)
@click.option("--no-tokenizer", is_flag=True, help="A SavedModel of ids, for plain TensorFlow.")
@prefix_option
@search_options
def export(model: str, output: Path, format: str | None, no_tokenizer: bool, **search: Any) -> None:
    """Write a .keras MODEL or a checkpoint as an ONNX file or a SavedModel, and verify it.

    Search options become the export's defaults.
    """
    from keras_xformer.cli.display import bar, say
    from keras_xformer.data.output import check_output

    check_not_exported(model)
    check_output(output, saved_model=(format or format_of(output)) != "onnx")
    os.environ["KERAS_BACKEND"] = "tensorflow"  # It traces both formats.
    loaded = load_model(model)
    set_prefix(loaded, search.pop("prefix"))
    if hasattr(loaded, "set_search_options"):
        loaded.set_search_options(**search)
    else:
        _given(search, frozenset(), getattr(loaded, "task", "no task"))
    with bar("Exporting"):
        kx.export(loaded, output, format, include_tokenizer=not no_tokenizer)
    say(f"Exported {output}, and checked it against the model.")


@click.command()
@model_argument
@click.argument("text")
@click.option("--output", type=PATH, required=True, help="A .html page or a .png picture.")
def attention(model: str, text: str, output: Path) -> None:
    """Show what a .keras MODEL or a checkpoint attends to in TEXT."""
    from keras_xformer.cli.display import say
    from keras_xformer.data.output import staged

    check_not_exported(model)
    if output.suffix.lower() not in (".html", ".png"):
        raise ValueError(f"--output must end in .html or .png, but is {output}.")
    with staged(output) as draft:
        maps = kx.attention_maps(load_task(model), text)
        if output.suffix.lower() == ".png":
            from keras_xformer.attention.picture import write_picture

            write_picture(maps, draft)
        else:
            from keras_xformer.attention.page import write_page

            write_page(maps, text, draft)
    say(f"Wrote {output}.")

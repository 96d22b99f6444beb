"""The commands that look at a trained model or convert it: `evaluate`, `export` and `attention`."""

import importlib.util
import json
import os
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
    given,
    prefix_option,
    read_data,
    run_options,
    search_options,
)
from keras_xformer.cli.tasks import TASKS
from keras_xformer.runtime.manifest import FORMATS, format_of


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
    from keras_xformer.cli.display import bar, emit, report, say, say_truncated

    files = {
        name: options.pop(name) for name in ("data", "source", "target", "columns", "encoding")
    }
    loaded = load_task(model, threads, options.pop("prefix"))
    task, truncate = TASKS[loaded.task], options.pop("truncate")
    translating = task.name == "translate"
    options = given(options, task.predict_options if translating else frozenset(), task.name)
    files.update(task.data_form(loaded))
    data = task.in_memory(read_data(task, **files))
    if blank := task.count_blank(data):
        say(f"Examples left out for being blank on a side: {blank:,}.")
    total = len(data[0]) if translating else None
    with bar("Evaluating", total) as advance, kx.truncating(truncate) as truncation:
        scores = loaded.score(*data, batch_size=batch_size, progress=advance, **options)
    say_truncated(truncation.count)
    emit([json.dumps(scores)] if as_json else report(scores))


@click.command()
@model_argument
@click.argument("output", type=PATH)
@click.option(
    "--format", type=click.Choice(FORMATS), help="[default: onnx if OUTPUT ends in .onnx]"
)
@click.option("--no-tokenizer", is_flag=True, help="A SavedModel of ids, for plain TensorFlow.")
@click.option("--quantize", type=click.Choice(["int8"]), help="For a smaller, faster ONNX file.")
@click.option("--sample", type=PATH, help="Lines like its real input, to fit and check int8 on.")
@encoding_option
@prefix_option
@search_options
def export(
    model: str,
    output: Path,
    format: str | None,
    no_tokenizer: bool,
    quantize: str | None,
    sample: Path | None,
    encoding: str | None,
    **search: Any,
) -> None:
    """Write a .keras MODEL or a checkpoint as an ONNX file or a SavedModel, and verify it.

    Search options become the export's defaults.
    """
    from keras_xformer.cli.display import bar, say
    from keras_xformer.data.output import check_output

    check_not_exported(model)
    check_output(output, saved_model=(format or format_of(output)) != "onnx")
    texts: list[Any] | None = kx.read_lines(sample, encoding) if sample else None
    if not importlib.util.find_spec("tensorflow"):
        raise ValueError("Exporting needs TensorFlow. Install it, or export where it is.")
    os.environ["KERAS_BACKEND"] = "tensorflow"  # It traces both formats.
    loaded = load_model(model)
    set_prefix(loaded, search.pop("prefix"))
    if hasattr(loaded, "set_search_options"):
        loaded.set_search_options(**search)
    else:
        given(search, frozenset(), getattr(loaded, "task", "no task"))
    if texts and getattr(loaded, "pairs", False):
        texts = [line.split("\t") if "\t" in line else line for line in texts]
    with bar("Exporting"):
        kx.export(
            loaded,
            output,
            format,
            include_tokenizer=not no_tokenizer,
            quantize=quantize,
            sample=texts,
        )
    checked = "its float32 form" if quantize else "it"
    say(f"Exported {output}, and checked {checked} against the model.")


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

"""The commands that use a trained model: `predict`, `evaluate` and `export`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import click

from keras_xformer.cli.options import (
    PATH,
    encoding_option,
    pair_options,
    read_given_pairs,
    run_options,
    search_options,
)
from keras_xformer.runtime.manifest import FORMATS, format_of
from keras_xformer.runtime.options import SearchOptions

_MODEL = click.argument("model", type=PATH)


def load_translator(path: Path, threads: int | None = None) -> Any:
    """A translator in any of its three forms."""
    from keras_xformer.loading import load

    model = load(path, threads=threads, compile=False)
    if not hasattr(model, "translate"):
        raise ValueError(f"{path} is a model with no tokenizer, so it cannot take text.")
    return model


@click.command()
@_MODEL
@click.option("--input", "path", type=PATH, help="[default: standard input]")
@click.option("--json", "as_json", is_flag=True, help='Write {"text", "score"} on each line.')
@encoding_option
@search_options
@run_options
def predict(
    model: Path,
    path: Path | None,
    as_json: bool,
    encoding: str | None,
    batch_size: int,
    threads: int | None,
    **search: Any,
) -> None:
    """Translate each input line into one output line.

    MODEL is a .keras file, an ONNX file or a SavedModel.
    """
    from keras_xformer.cli.display import bar, emit, say
    from keras_xformer.data.lines import decode, split_lines

    def answer(lines: list[str], **options: Any) -> list[str]:
        results = translator.translate(
            lines, batch_size=batch_size, return_scores=True, **search, **options
        )
        return [json.dumps(r._asdict(), ensure_ascii=False) if as_json else r.text for r in results]

    SearchOptions().updated(**search)
    data = path.read_bytes() if path else None
    if path and not data:
        raise ValueError(f"{path} is empty.")
    translator = load_translator(model, threads)
    if data is None and sys.stdin.isatty():
        say("Type a sentence and press Enter. End with Ctrl-D.")
        for line in sys.stdin:
            emit(answer([line]))
        return
    data = sys.stdin.buffer.read() if data is None else data
    lines = split_lines(decode(data, str(path or "The input"), encoding))
    with bar("Translating", len(lines)) as advance:
        answers = answer(lines, progress=advance)
    emit(answers)


@click.command()
@_MODEL
@pair_options
@click.option("--json", "as_json", is_flag=True, help='Write {"bleu", "chrf"}.')
@search_options
@run_options
def evaluate(
    model: Path,
    source: Path | None,
    target: Path | None,
    data: Path | None,
    columns: str | None,
    encoding: str | None,
    as_json: bool,
    batch_size: int,
    threads: int | None,
    **search: Any,
) -> None:
    """Score translations against references, with sacreBLEU's cased BLEU and chrF.

    MODEL is a .keras file, an ONNX file or a SavedModel.
    """
    from keras_xformer.cli.display import bar, emit, say
    from keras_xformer.runtime.translation import count_blank

    SearchOptions().updated(**search)
    pairs = read_given_pairs(source, target, data, columns, encoding)
    translator = load_translator(model, threads)
    if blank := count_blank(*pairs):
        say(f"Pairs left out for being blank on a side: {blank:,}.")
    with bar("Translating", len(pairs.sources)) as advance:
        scores = translator.score(*pairs, batch_size=batch_size, progress=advance, **search)
    text = f"BLEU {scores['bleu']:.2f}  chrF {scores['chrf']:.2f}"
    emit([json.dumps(scores) if as_json else text])


@click.command()
@_MODEL
@click.argument("output", type=PATH)
@click.option(
    "--format", type=click.Choice(FORMATS), help="[default: onnx if OUTPUT ends in .onnx]"
)
@click.option("--no-tokenizer", is_flag=True, help="A SavedModel of ids, for plain TensorFlow.")
@search_options
def export(
    model: Path, output: Path, format: str | None, no_tokenizer: bool, **search: Any
) -> None:
    """Write a .keras MODEL as an ONNX file or a SavedModel, checked against the model.

    The search options become the export's defaults.
    """
    from keras_xformer.cli.display import bar, say
    from keras_xformer.data.output import check_output

    SearchOptions().updated(**search)
    if model.suffix.lower() != ".keras" and model.exists():
        raise ValueError(f"MODEL must be the .keras file that training saved, but is {model}.")
    check_output(output, saved_model=(format or format_of(output)) != "onnx")
    os.environ["KERAS_BACKEND"] = "tensorflow"  # It traces both formats.

    import keras_xformer as kx

    changed = any(value is not None for value in search.values())
    loaded = load_translator(model) if changed else kx.load(model, compile=False)
    if changed:
        loaded.set_search_options(**search)
    with bar("Exporting"):
        kx.export(loaded, output, format, include_tokenizer=not no_tokenizer)
    say(f"Exported {output}, and checked it against the model.")

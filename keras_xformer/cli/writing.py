"""The commands that write a file from a Keras model: `export`, `save-pretrained`, `attention`."""

import importlib.util
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import keras_xformer as kx
from keras_xformer._extras import import_extra
from keras_xformer._progress import can_show
from keras_xformer.cli import flags
from keras_xformer.cli.apart import check_not_inputs
from keras_xformer.cli.display import say
from keras_xformer.cli.flags import MODEL, PATH, check_suited, taken
from keras_xformer.cli.opening import apply_settings, check_not_exported, load_model, load_task
from keras_xformer.data.descriptors import is_stream
from keras_xformer.data.lines import read_lines
from keras_xformer.data.output import check_folder, check_output
from keras_xformer.pretrained.files import files_read
from keras_xformer.runtime.files import replaced_files
from keras_xformer.runtime.manifest import FORMATS, QUANTIZATIONS, format_of
from keras_xformer.tasks import TASKS

_SECONDS_BETWEEN_LINES = 30


@click.command(params=[flags.MODEL, flags.ENCODING, *flags.MODEL_OPTIONS, *flags.SEARCH_OPTIONS])
@click.argument("output", type=PATH)
@click.option(
    "--format", type=click.Choice(FORMATS), help="[default: onnx for .onnx, litert for .tflite]"
)
@click.option("--no-tokenizer", is_flag=True, help="A SavedModel of ids, for plain TensorFlow.")
@click.option(
    "--quantize", type=click.Choice(QUANTIZATIONS), help="For a smaller, faster ONNX file."
)
@click.option("--sample", type=PATH, help="Lines or a folder like its real input, to quantise by.")
@click.option("--opset", type=int, help="The newest that the ONNX file may use: 18 or more.")
@click.option(
    "--portable", is_flag=True, help="A plainer, slower ONNX graph that any runtime serves alone."
)
@click.option("--genai", is_flag=True, help="Also write onnxruntime-genai's files beside OUTPUT.")
def export(
    model: str,
    output: Path,
    format: str | None,
    no_tokenizer: bool,
    quantize: str | None,
    sample: Path | None,
    opset: int | None,
    portable: bool,
    genai: bool,
    encoding: str | None,
    **options: Any,
) -> None:
    """Write a .keras MODEL or a checkpoint as ONNX, a SavedModel or LiteRT, and verify it.

    Search options become the export's defaults.
    """
    check_not_exported(model)
    check_not_inputs([output, *replaced_files(output)])
    format = format or format_of(output)
    check_output(output, saved_model=format == "tf_saved_model")
    if format == "litert":
        import_extra("ai_edge_litert", "A LiteRT file")
    is_folder = bool(sample and sample.is_dir())
    texts: list[Any] | None = read_lines(sample, encoding) if sample and not is_folder else None
    if importlib.util.find_spec("tensorflow"):
        os.environ["KERAS_BACKEND"] = "tensorflow"  # It traces all but a step file.
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # Each is verified on the CPU.
    if "tensorflow" not in sys.modules:  # It reads this once, as it is imported.
        os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"  # Its allocator never gives memory back.
    loaded = load_model(model, task=options["task"], prefix=options.get("prefix"))
    apply_settings(loaded, options)
    name = getattr(loaded, "task", "no task")
    task, search = TASKS.get(name), taken(options, flags.SEARCH_OPTIONS)
    check_suited(search, task.export_options if task else (), name)
    if search:
        loaded.set_search_options(**search)
    if sample and is_folder:
        texts = flags.files_for(task, sample)
    elif texts and task:
        texts = task.trial.sample_texts(loaded, texts)
    elif texts:
        raise ValueError("`sample` is for a model that takes text. In Python it can be any inputs.")
    handed_over = [loaded]  # With no other reference to it, `export` frees it once it is written.
    del loaded
    kx.export(
        handed_over.pop(),
        output,
        format,
        include_tokenizer=not no_tokenizer,
        quantize=quantize,
        sample=texts,
        opset=opset,
        portable=portable,
        genai=genai,
        progress=None if can_show() else _now_and_then(),
    )
    checked = "its float32 form" if quantize else "it"
    say(f"Exported {output}, and checked {checked} against the model.")


def _now_and_then() -> Callable[[str], None]:
    """A log has no bar to show the stages, and gets a line for some of them."""
    told_at = time.monotonic()

    def show(stage: str) -> None:
        nonlocal told_at
        if time.monotonic() - told_at > _SECONDS_BETWEEN_LINES:
            say(f"{stage}.")
            told_at = time.monotonic()

    return show


@click.command("save-pretrained", params=[MODEL, *flags.MODEL_OPTIONS])
@click.argument("folder", type=PATH)
@click.option("--like", help="The checkpoint that it began as, if its file is of format 2.")
def save_pretrained(model: str, folder: Path, like: str | None, **options: Any) -> None:
    """Write a fine-tuned .keras MODEL as a FOLDER for transformers or sentence-transformers."""
    check_not_exported(model)
    check_not_inputs([folder, *files_read(folder)])
    check_folder(folder)
    load_task(model, **options).save_pretrained(folder, like=like)
    say(f"Wrote {folder}.")


@click.command(params=[MODEL])
@click.argument("text")
@click.option("--output", type=PATH, required=True, help="A .html page or a .png picture.")
def attention(model: str, text: str, output: Path) -> None:
    """Show what a .keras MODEL or a checkpoint attends to in TEXT.

    Put a tab between the texts of a pair, such as a question and its context. For an image
    classifier or a transcriber, TEXT is the path of an image or a recording.
    """
    check_not_exported(model)
    if output.suffix.lower() not in (".html", ".png") and not is_stream(output):
        raise ValueError(f"--output must end in .html or .png, but is {output}.")
    if output.suffix.lower() == ".png":  # Before the model is loaded, or even downloaded.
        import_extra("matplotlib", "Unlike an .html page, a .png picture")
    check_not_inputs([output])
    check_output(output)
    kx.save_attention(load_task(model), text, output, name=model)
    say(f"Wrote {output}.")

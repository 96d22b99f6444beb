"""`keras-xformer transcribe MODEL FILE`."""

from pathlib import Path
from typing import Any

import click

from keras_xformer.cli import flags
from keras_xformer.cli.apart import check_not_inputs, check_standard_output
from keras_xformer.cli.display import say, write_result
from keras_xformer.cli.flags import PATH, as_options, taken, task_flags
from keras_xformer.cli.opening import load_task
from keras_xformer.data.descriptors import is_stream
from keras_xformer.data.output import check_output
from keras_xformer.inputs.audio import Recording
from keras_xformer.inputs.texts import InputError
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.transcripts import FORMATS

_LISTENERS = [task for task in TASKS.values() if task.reads == "audio"]

_OWN_OPTIONS = [
    click.Argument(["file"], type=PATH),
    click.Option(["--output"], type=PATH, help="[default: standard output]"),
    click.Option(
        ["--format"], type=click.Choice(FORMATS), help="[default: by --output's suffix, or text]"
    ),
    *as_options(task_flags("model", _LISTENERS)),
    click.Option(
        ["--find-speech/--no-find-speech"],
        default=True,
        help="Otherwise all but silence goes to the model, as songs need.",
    ),
]
_RUNNING_OPTIONS = [
    click.Option(["--batch-size"], type=flags.POSITIVE, default=32, help="Windows run at once."),
    flags.THREADS,
]


@click.command(params=[flags.MODEL, *_OWN_OPTIONS, *flags.SEARCH_OPTIONS, *_RUNNING_OPTIONS])
def transcribe(
    model: str,
    file: Path,
    output: Path | None,
    format: str | None,
    find_speech: bool,
    batch_size: int,
    **options: Any,
) -> None:
    """Write down the speech in a recording or a video, as text, SRT or VTT subtitles, or JSON.

    MODEL is an export, a .keras file, a Hugging Face folder or a name on the Hub.
    """
    format = format or _format_of(output)
    if output:
        check_not_inputs([output])
        check_output(output)
    else:
        check_standard_output()
    try:
        Recording(file).declared_seconds()  # A wrong file is found before a model is loaded.
        loaded = load_task(model, **options)
        if TASKS[loaded.task] not in _LISTENERS:
            raise ValueError(f"{model} is a model for '{loaded.task}', and does not transcribe.")
        (transcript,) = loaded.transcribe(
            [file],
            find_speech=find_speech,
            timestamps=format != "text",
            batch_size=batch_size,
            **taken(options, flags.SEARCH_OPTIONS),
        )
    except InputError as error:
        raise ValueError(f"The recording {error.problem}") from None
    if not transcript.text:
        say(f"No speech was found in {file}.")
    write_result(transcript.formatted(format), output)


def _format_of(output: Path | None) -> str:
    for name, suffix in FORMATS.items():
        if output and output.suffix.lower() == suffix:
            return name
    if output and output.suffix and not is_stream(output):
        raise ValueError(
            f"The name {output} does not say what to write. End it in "
            f"{', '.join(FORMATS.values())}, or give a `format`."
        )
    return "text"

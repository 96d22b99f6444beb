"""`keras-xformer translate MODEL FILE`."""

import re
from pathlib import Path
from typing import Any

import click

from keras_xformer._progress import showing
from keras_xformer.cli import flags
from keras_xformer.cli.apart import check_not_inputs, check_standard_output
from keras_xformer.cli.display import write_result
from keras_xformer.cli.flags import PATH, taken
from keras_xformer.cli.opening import load_task
from keras_xformer.data.lines import InputFile
from keras_xformer.data.output import check_output
from keras_xformer.documents import FORMATS, MAX_DOCUMENT_CHARACTERS
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.translating import AS_THEY_ARE

_OTHER_CHARSET = re.compile(r"<meta\b[^<>]{0,200}charset\s*=\s*[\"']?(?!utf-?8)\w", re.IGNORECASE)

_OWN_OPTIONS = [
    click.Argument(["file"], type=PATH),
    click.Option(["--output"], type=PATH, help="[default: standard output]"),
    click.Option(["--format"], type=click.Choice(FORMATS), help="[default: by FILE's suffix]"),
    click.Option(["--language"], help="FILE's, as in de, to find its sentences.  [default: en]"),
    flags.ENCODING,
]
_RUNNING_OPTIONS = [x for x in flags.RUNNING_OPTIONS if x.name not in ("truncate", "language")]


@click.command(params=[flags.MODEL, *_OWN_OPTIONS, *flags.SEARCH_OPTIONS, *_RUNNING_OPTIONS])
def translate(
    model: str,
    file: Path,
    output: Path | None,
    format: str | None,
    language: str | None,
    encoding: str | None,
    batch_size: int,
    **options: Any,
) -> None:
    """Translate a document: plain text, Markdown, HTML, SRT or VTT subtitles, or gettext PO.

    Code, URLs, placeholders, tags and times come through unchanged. The result is UTF-8.
    """
    format = format or _format_of(file)
    text = _read(file, encoding)
    if output:
        check_not_inputs([output])
        check_output(output)
    else:
        check_standard_output()
    loaded = load_task(model, **options)
    if format not in TASKS[loaded.task].document_formats:
        raise ValueError(f"{model} is a model for '{loaded.task}', and does not translate.")
    search_options = taken(options, flags.SEARCH_OPTIONS)
    search_options |= AS_THEY_ARE
    loaded.translate([], **search_options)  # A wrong option is refused even for a blank document.

    def translate_all(texts: list[str]) -> list[str]:
        return list(loaded.translate(texts, batch_size=batch_size, **search_options))

    with showing("Translating"):
        result = loaded.document_job(text, format, language).run(translate_all)
    if format == "html" and _OTHER_CHARSET.search(text) and not result.isascii():
        result = f"\ufeff{result}"  # A browser believes a byte order mark before a <meta>.
    write_result(result, output)


def _format_of(file: Path) -> str:
    for name, suffixes in FORMATS.items():
        if file.suffix.lower() in suffixes:
            return name
    raise ValueError(
        f"The name {file} does not say what it holds. Give a `format`: one of {', '.join(FORMATS)}."
    )


def _read(file: Path, encoding: str | None) -> str:
    """With its own line ends. Of a file that is far too long, only enough to refuse it."""
    chunks, size = [], 0
    for chunk in InputFile(file, encoding).chunks():
        chunks.append(chunk)
        if (size := size + len(chunk)) > MAX_DOCUMENT_CHARACTERS:
            break
    return "".join(chunks)

"""`keras-xformer serve [NAME=]MODEL...`."""

import os
import re
from pathlib import Path
from typing import Any

import click

from keras_xformer._progress import without_bar
from keras_xformer.cli.display import say
from keras_xformer.cli.flags import MODEL_OPTIONS, POSITIVE, THREADS, dashed, taken, task_flags
from keras_xformer.cli.opening import apply_settings, check_takes_text, load_model
from keras_xformer.runtime.manifest import FILE_SUFFIXES
from keras_xformer.serving.settings import Settings
from keras_xformer.tasks import TASKS

_KEY_VARIABLE = "KERAS_XFORMER_API_KEY"
_ORIGIN = re.compile(r"\*|[a-z][a-z+.-]*://[^/\s]+")


def _setting(name: str, text: str, kind: Any = POSITIVE) -> click.Option:
    default = Settings._field_defaults[name]
    return click.Option([dashed(name)], type=kind, default=default, help=text)


_OPTIONS = [
    click.Argument(["models"], nargs=-1, required=True, metavar="[NAME=]MODEL..."),
    click.Option(["--host"], default="127.0.0.1", help="0.0.0.0 lets other machines call."),
    click.Option(
        ["--port"], type=click.IntRange(0, 65535), default=8000, help="0 is any free one."
    ),
    click.Option(
        ["--api-key"],
        multiple=True,
        help="Clients must send it. May be repeated, and the keys share no cache.  "
        f"[default: the lines of ${_KEY_VARIABLE}]",
    ),
    click.Option(
        ["--allow-origin"],
        multiple=True,
        help="A site whose pages may call, like https://example.com. May be repeated.",
    ),
    THREADS,
    _setting("batch_size", "Inputs or replies that a model runs at once."),
    _setting("cache_mb", "Of each model, for conversations' next turns.", click.IntRange(min=0)),
    _setting("max_body_mb", "The largest request of texts."),
    _setting("max_upload_mb", "The largest request of pictures or recordings."),
    _setting("max_inputs", "The most texts or files in a request."),
    _setting("max_tokens", "The longest reply."),
    _setting("max_queue", "The most requests that wait or run, for each model."),
    *MODEL_OPTIONS,
]


@click.command(params=_OPTIONS)
def serve(
    models: tuple[str, ...], host: str, port: int, threads: int | None, **options: Any
) -> None:
    """Serve models over HTTP, with OpenAI's API and a page to try them.

    MODEL is an export, a .keras file, a Hugging Face folder or a name on the Hub. An ONNX file is
    by far the quickest. Requests call it NAME, which is by default the file's name without its
    suffix, or the name on the Hub.
    """
    from keras_xformer.serving import listening
    from keras_xformer.serving.service import Service

    model_flags = taken(options, MODEL_OPTIONS)
    options["api_key"] = _checked_keys(options["api_key"])
    options["allow_origin"] = tuple(map(_checked_origin, options["allow_origin"]))
    settings, sources = Settings(**options), _by_name(models)
    with listening.listen(host, port) as listener:
        service = Service(_load(sources, threads, model_flags), settings)
        if not (listening.is_local(listener) or settings.api_key):
            say(f"Anyone who can reach this machine can call. Set --api-key or {_KEY_VARIABLE}.")
        say(f"Serving {', '.join(sources)} at {listening.url_of(listener)}")
        with without_bar():
            listening.run(service, listener)


def _checked_keys(given: tuple[str, ...]) -> tuple[str, ...]:
    """An empty one, as from a variable that was not set, must not leave the server open."""
    if not given and _KEY_VARIABLE in os.environ:
        lines = os.environ[_KEY_VARIABLE].splitlines()
        given = tuple(filter(str.strip, lines)) or ("",)
    if not all(key.strip() for key in given):
        raise ValueError(
            f"The API key is empty. Give one, or leave out `api_key` and {_KEY_VARIABLE}."
        )
    return tuple(key.strip() for key in given)


def _checked_origin(given: str) -> str:
    if not _ORIGIN.fullmatch(origin := given.lower().removesuffix("/")):
        raise ValueError(f"`allow_origin` must be like https://example.com, or *, but is {given}.")
    return origin


def _by_name(arguments: tuple[str, ...]) -> dict[str, str]:
    sources: dict[str, str] = {}
    for argument in arguments:
        name, _, source = argument.partition("=")
        if os.path.lexists(argument):
            path = Path(argument).absolute()
            name, source = path.resolve().name if path.is_dir() else path.stem, argument
        elif not (name and source):
            name = source = argument
        if name in sources:
            raise ValueError(f"Two models are called {name}. Name them, as in NAME={source}.")
        sources[name] = source
    return sources


def _load(sources: dict[str, str], threads: int | None, flags: dict[str, Any]) -> dict[str, Any]:
    """`threads` goes to the files that take it, and each of `flags` to the tasks that have it."""
    threaded = [x for x in sources.values() if Path(x).suffix.lower() in FILE_SUFFIXES]
    if threads and not threaded:
        raise ValueError("`threads` applies to ONNX and LiteRT files only.")
    models, unused = {}, set(flags)
    for name, source in sources.items():
        own_threads = threads if source in threaded else None
        models[name] = model = load_model(source, own_threads, prefix=flags.get("prefix"))
        check_takes_text(model, source)
        own = {flag.name for flag in task_flags("model", [TASKS[model.task]])}
        apply_settings(model, {flag: flags[flag] for flag in own & flags.keys()})
        unused -= own
        if source not in threaded:
            say(f"{name} would be quicker as an ONNX file. See 'keras-xformer export'.")
    if unused:
        raise ValueError(f"`{min(unused)}` applies to none of these models.")
    return models

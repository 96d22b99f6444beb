"""`keras-xformer chat MODEL`."""

import sys
from collections.abc import Iterator
from typing import Any

import click

from keras_xformer.cli.models import load_task, model_argument
from keras_xformer.cli.options import search_options, threads_option


@click.command()
@model_argument
@click.option("--system", help="Instructions that open the conversation.")
@search_options
@threads_option
def chat(model: str, system: str | None, threads: int | None, **options: Any) -> None:
    """Talk with an instruction-tuned MODEL. Each line of standard input is one of your turns.

    /clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C cuts a reply short.
    """
    from keras_xformer.cli.display import say, write
    from keras_xformer.runtime.generation import ConversationTooLongError
    from keras_xformer.text.chat import ChatFormat

    loaded = load_task(model, threads)
    if loaded.task != "generate":
        raise ValueError(f"{model} is a model for '{loaded.task}', and cannot chat.")
    ChatFormat(loaded.tokenizer)
    if (options.pop("num_beams") or 1) > 1:
        raise ValueError("A chat streams its replies, so `num_beams` must be 1.")
    loaded.set_search_options(**options, num_beams=1)
    opening = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, str]] = []
    for line in _turns():
        if line == "/clear":
            history.clear()
            say("The conversation is forgotten.")
            continue
        try:
            history, pieces = _reply(loaded, opening, [*history, {"role": "user", "content": line}])
        except ConversationTooLongError as error:
            say(str(error))
            write("\n")
            continue
        reply = ""
        try:
            for piece in pieces:
                write(piece)
                reply += piece
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        write("\n")
        history.append({"role": "assistant", "content": reply})


def _turns() -> Iterator[str]:
    from keras_xformer.cli.display import say

    typed = sys.stdin.isatty()
    if typed:
        say("Type a message and press Enter. /clear starts again, and /exit ends.")
    while True:
        if typed:
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() == "/exit":
            return
        if line.strip():
            yield line.strip()


def _reply(model: Any, opening: list[Any], history: list[Any]) -> tuple[list[Any], Iterator[str]]:
    """As much of `history` as fits the context, and the pieces of the reply to it."""
    from keras_xformer.cli.display import say
    from keras_xformer.runtime.generation import ConversationTooLongError

    kept = history
    while True:
        try:
            pieces = model.chat(opening + kept, stream=True)
        except ConversationTooLongError:
            if len(kept) == 1:
                raise
            kept = kept[2:]
            continue
        if kept is not history:
            say("The context is full, so the oldest turns are forgotten.")
        return kept, pieces

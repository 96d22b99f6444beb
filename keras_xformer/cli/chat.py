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
    from keras_xformer.text.chat import ChatFormat

    loaded = load_task(model, threads)
    if loaded.task != "generate":
        raise ValueError(f"{model} is a model for '{loaded.task}', and cannot chat.")
    ChatFormat(loaded.tokenizer)
    loaded.set_search_options(**options)
    opening = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, str]] = []
    for line in _turns():
        if line == "/clear":
            history.clear()
            say("The conversation is forgotten.")
            continue
        history.append({"role": "user", "content": line})
        reply = ""
        try:
            for piece in _reply(loaded, opening, history):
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


def _reply(model: Any, opening: list[Any], history: list[Any]) -> Iterator[str]:
    """The oldest turns leave `history` until it fits the context."""
    from keras_xformer.cli.display import say
    from keras_xformer.runtime.generation import ConversationTooLongError

    while True:
        try:
            pieces: Iterator[str] = model.chat(opening + history, stream=True)
            return pieces
        except ConversationTooLongError:
            if len(history) == 1:
                raise
            del history[:2]
            say("The context is full, so the oldest exchange is forgotten.")

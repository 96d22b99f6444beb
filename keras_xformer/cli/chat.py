"""`keras-xformer chat MODEL`."""

import io
import sys
from collections.abc import Iterator
from typing import Any

import click

from keras_xformer.cli.apart import check_standard_output
from keras_xformer.cli.display import say, write
from keras_xformer.cli.flags import MODEL, SEARCH_OPTIONS, THREADS
from keras_xformer.cli.opening import load_task
from keras_xformer.generation.chat import ChatFormat, ConversationTooLongError
from keras_xformer.generation.replies import Reply
from keras_xformer.generation.thinking import EFFORTS
from keras_xformer.inputs.texts import InputError
from keras_xformer.tasks import TASKS

_SYSTEM = click.Option(["--system"], help="Instructions that open the conversation.")
_TRUNCATE = click.Option(
    ["--truncate"], is_flag=True, help="Forget the oldest turns when the context is full."
)
_EFFORT = click.Option(
    ["--reasoning-effort"],
    type=click.Choice(EFFORTS),
    help="For a reasoning model. 'none' turns its thinking off.",
)


@click.command(params=[MODEL, _SYSTEM, _TRUNCATE, _EFFORT, *SEARCH_OPTIONS, THREADS])
def chat(
    model: str,
    system: str | None,
    truncate: bool,
    reasoning_effort: str | None,
    threads: int | None,
    **options: Any,
) -> None:
    """Talk with an instruction-tuned MODEL. Each line of standard input is one of your turns.

    /clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C cuts a reply short.
    A reasoning model's thinking goes to standard error.
    """
    check_standard_output(reads_standard_input=True)
    loaded = load_task(model, threads)
    if not TASKS[loaded.task].can_chat:
        raise ValueError(f"{model} is a model for '{loaded.task}', and cannot chat.")
    ChatFormat(loaded.tokenizer)
    if (options.pop("num_beams") or 1) > 1:
        raise ValueError("A chat streams its replies, so `num_beams` must be 1.")
    loaded.set_search_options(**options, num_beams=1)
    opening = [{"role": "system", "content": system}] if system else []
    history: list[dict[str, str]] = []
    has_refused = False
    for line in _turns():
        if line == "/clear":
            history.clear()
            say("The conversation is forgotten.")
            continue
        try:
            turns = [*history, {"role": "user", "content": line}]
            history, pieces = _reply(loaded, opening, turns, truncate, reasoning_effort)
        except (ConversationTooLongError, InputError) as error:
            say(f"That line {error.problem}" if isinstance(error, InputError) else str(error))
            write("\n")
            has_refused = True
            continue
        reply, is_cut = "", False
        try:
            for piece in _showing_thinking(pieces):
                write(piece)
                reply += piece
                is_cut = piece.finish_reason == "length"
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        write("\n")
        if is_cut:
            say("The reply was cut, at --max-new-tokens or at the end of the context.")
        history.append({"role": "assistant", "content": reply})
    if has_refused and not sys.stdin.isatty():  # A script would take the empty line for a reply.
        sys.exit(1)


def _showing_thinking(pieces: Iterator[Reply]) -> Iterator[Reply]:
    """It goes to standard error, dimmed on a terminal, and an empty line ends it."""
    is_thinking = False
    for piece in pieces:
        if piece.reasoning_content:
            say(piece.reasoning_content, end="", dim=True)
            is_thinking = True
        if is_thinking and (piece or piece.finish_reason):
            say("\n")
            is_thinking = False
        yield piece


def _turns() -> Iterator[str]:
    typed = sys.stdin.isatty()
    if isinstance(sys.stdin, io.TextIOWrapper):  # A bad byte then spoils only its own turn.
        sys.stdin.reconfigure(errors="surrogateescape")
    if typed:
        say("Type a message and press Enter. /clear starts again, and /exit ends.")
    while True:
        if typed:
            say("> ", end="")
        line = sys.stdin.readline()
        if not line or line.strip() == "/exit":
            return
        if line.strip():
            yield line.strip()


def _reply(
    model: Any, opening: list[Any], history: list[Any], truncate: bool, effort: str | None
) -> tuple[list[Any], Iterator[Reply]]:
    """`history`, or with `truncate` as much of it as fits, and the pieces of the reply to it."""
    kept = history
    while True:
        try:
            pieces = model.chat(opening + kept, stream=True, reasoning_effort=effort)
        except ConversationTooLongError as error:
            if len(kept) == 1:
                raise
            if not truncate:
                advice = "/clear starts again, and --truncate would forget the oldest turns."
                raise ConversationTooLongError(f"{error} {advice}") from None
            kept = kept[2:]
            continue
        if kept is not history:
            say("The context is full, so the oldest turns are forgotten.")
        return kept, pieces

"""Giving out text while it is being generated."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from keras_xformer.generation.options import SearchOptions
from keras_xformer.generation.replies import Reply
from keras_xformer.inputs.subwords import BYTE_PIECES, UNKNOWN_TEXT
from keras_xformer.inputs.texts import checked_texts
from keras_xformer.inputs.tokenizer import Tokenizer

# A stream asks for 1, 2, 4, ... tokens at a time, up to this many. Each search reads the text
# again, unless the model hands its cache on.
_MAX_STEP, _MAX_STEP_WITH_CACHE = 8, 3

# From the ids so far, options and any cache, to the new ids before an end token and the next cache.
Search = Callable[[list[int], SearchOptions, Any], tuple[list[int], Any]]


def token_runs(
    search: Search, prompt: list[int], options: SearchOptions, cache: Any = None
) -> Iterator[tuple[list[int], bool]]:
    """Search a few tokens at a time. Yields all new ids so far, and whether they are the last.

    The noise and the rules depend only on the text so far, so that is one long search.
    """
    new: list[int] = []
    done = False
    while not done:
        most = _MAX_STEP if cache is None else _MAX_STEP_WITH_CACHE
        step = options._replace(
            max_new_tokens=min(len(new) + 1, most, options.max_new_tokens - len(new)),
            min_new_tokens=max(options.min_new_tokens - len(new), 0),
        )
        found, cache = search(prompt + new, step, cache)
        new = new + found
        done = len(found) < step.max_new_tokens or len(new) >= options.max_new_tokens
        yield new, done


class SettledText:
    """Gives out the text of growing ids, each part as soon as no later token can change it.

    `start_of_call` finds a tool call in the text, from which on `stops` cut nothing.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        decode: Callable[[list[int]], str],
        stops: list[str],
        start_of_call: Callable[[str], int | None] | None = None,
    ) -> None:
        self._start_of_call = start_of_call
        self._tokenizer, self._decode, self._stops = tokenizer, decode, stops
        self._sent = 0
        self.has_stopped = False  # Whether a stop string has come.

    def more(self, ids: list[int], is_last: bool) -> str:
        """What has not been given out yet, for all ids so far."""
        settled = len(ids)
        while not is_last and settled and self._tokenizer.piece(ids[settled - 1]) in BYTE_PIECES:
            settled -= 1  # The next token may complete these bytes, or spoil them.
        text, start = self._decode(ids[:settled]), self._sent
        # What may be the beginning of a character or of a stop string is held back.
        end = len(text) if is_last else max(self._certain(text.rstrip(UNKNOWN_TEXT)), start)
        content = text[: self._start_of_call(text)] if self._start_of_call else text
        if (cut := len(before_stop(content, self._stops))) < min(end + 1, len(content)):
            end, self.has_stopped = cut, True
        self._sent = end
        return text[start:end]

    def _certain(self, text: str) -> int:
        """The length of the text before any ending of it that begins a stop string."""
        first = max(len(text) - max(map(len, self._stops), default=1) + 1, 0)
        for start in range(first, len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)


def pieces_of_text(
    runs: Iterable[tuple[list[int], bool]], text: SettledText, limit: int
) -> Iterator[Reply]:
    """The text of `token_runs`. Only a piece that says that it was cut at `limit` may be empty."""
    for ids, is_last in runs:
        piece = text.more(ids, is_last)
        if len(ids) >= limit and not text.has_stopped:
            yield Reply(piece, finish_reason="length")
        elif piece:
            yield Reply(piece, finish_reason="stop" if is_last or text.has_stopped else None)
        if text.has_stopped:
            return


def checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    """A caller's stop strings as a list."""
    stops = list(checked_texts([stop] if isinstance(stop, str) else stop or ()))
    if "" in stops:
        raise ValueError("A `stop` string cannot be empty.")
    return stops


def before_stop(text: str, stops: list[str]) -> str:
    """`text` up to the first of `stops`."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]

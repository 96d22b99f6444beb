"""Giving out text while it is being generated."""

import itertools
from collections.abc import Callable, Sequence

from keras_xformer.inputs.subwords import BYTE_PIECES, UNKNOWN_TEXT
from keras_xformer.inputs.texts import checked_texts
from keras_xformer.inputs.tokenizer import Tokenizer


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


def decoding_tags(
    tokenizer: Tokenizer, decode: Callable[[list[int]], str], tags: Sequence[int]
) -> Callable[[list[int]], str]:
    """`decode`, but it writes these special tokens, which it would leave out."""

    def decode_with_tags(ids: list[int]) -> str:
        text = ""
        for is_tag, run in itertools.groupby(ids, tags.__contains__):
            if is_tag:
                text += "".join(map(tokenizer.piece, run))
            else:
                text += (tokenizer.continuation if text else decode)(list(run))
        return text

    return decode_with_tags if tags else decode


def checked_stops(stop: str | Sequence[str] | None) -> list[str]:
    """A caller's stop strings as a list."""
    stops = list(checked_texts([stop] if isinstance(stop, str) else stop or ()))
    if "" in stops:
        raise ValueError("A `stop` string cannot be empty.")
    return stops


def before_stop(text: str, stops: list[str]) -> str:
    """`text` up to the first of `stops`."""
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]

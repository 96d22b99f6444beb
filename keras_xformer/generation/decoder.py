"""What the loop asks of a language model: `forward(ids, cache) -> logits`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Floats, np

# A prompt is read in chunks that begin at multiples of this. That bounds the memory of a call.
PREFILL_TOKENS = 128

WHY_NOT_FINITE = "Its training has diverged, or it overflows in half precision."
NEEDS_LOGITS = "That needs a Keras model, or a default ONNX export of a network of built-in layers."


class TokenRules(NamedTuple):
    """Those of a model's `SearchRules` that its tokenizer does not tell."""

    banned_ids: Sequence[int]
    forced_first_id: int | None = None
    forced_last_id: int | None = None
    renormalize: bool = False
    early_stopping: bool | Literal["never"] = False


class Decoder:
    """A language model in any form: a Keras model, a step file, or an older export.

    Args:
        tokenizer: The model's.
        context: The most tokens that it reads.
        rules: Its bans and forced tokens.
        kept: Where one call leaves its cache for the next, if the weights cannot change between.
    """

    gives_logits = True  # Or else it has only `search`.
    shares_steps = True  # Or else a step of several rows takes as long as one for each.
    keeps_keys = True  # Or else its cache stays empty, and each call reads the whole text.
    reads_padding = True  # Whether a padding token that it writes may be given back to it.
    # How likely a guessed token must be to pay for its check. None if `last` can only be 1.
    least_chance: float | None = None

    def __init__(
        self,
        tokenizer: Tokenizer,
        context: int,
        rules: TokenRules,
        kept: list[KeyValueCache] | None = None,
    ) -> None:
        self.tokenizer, self.context, self.rules, self._kept = tokenizer, context, rules, kept

    def new_cache(self, rows: int = 1) -> KeyValueCache:
        """An empty one."""
        raise NotImplementedError

    def forward(
        self,
        ids: list[list[int]],
        cache: Any,
        first_row: int = 0,
        last: int = 1,
        exact: bool = True,
    ) -> Floats:
        """Read tokens into the cache. Returns the logits, as `(rows, last, vocabulary)`.

        Args:
            ids: One or more new tokens for each of the cache's rows from `first_row` on.
            cache: From `new_cache`.
            first_row: The row of the cache that the first of `ids` goes into.
            last: After how many of a lone row's last tokens the logits are wanted.
            exact: False allows a shortlist, which gives only the best tokens exact logits.
        """
        raise NotImplementedError

    def search(self, prompt: list[int], options: SearchOptions) -> Iterator[list[int]]:
        """For an export that gives no logits: its own search's tokens, a few at a time."""
        raise NotImplementedError

    @contextlib.contextmanager
    def kept_cache(self, prompt: list[int]) -> Iterator[KeyValueCache]:
        """The last call's cache, so that a chat reads little more than its latest turns.

        Only whole chunks of a prompt are reused. A new cache would get the very same numbers for
        those, whereas rounding depends on how other tokens were grouped. So a reply never depends
        on what was asked before.
        """

        def with_whole_chunks(cache: KeyValueCache) -> KeyValueCache:
            cache.truncate(0, cache.count_known(0, prompt) // PREFILL_TOKENS * PREFILL_TOKENS)
            return cache

        kept = [] if self._kept is None else self._kept
        try:
            cache = with_whole_chunks(kept.pop())  # No two threads get the same.
        except IndexError:
            cache = self.new_cache()
        try:
            yield cache
        finally:
            kept[:] = [with_whole_chunks(cache)]


def next_logits(
    decoder: Decoder,
    texts: list[list[int]],
    cache: KeyValueCache,
    last: int = 1,
    exact: bool = True,
) -> Floats:
    """`forward` on what the cache lacks of these whole texts, one for each of its rows."""
    for row, text in enumerate(texts):
        cache.truncate(row, min(cache.count_known(row, text), len(text) - last))
    cache.reserve(max(map(len, texts)))
    for row, text in enumerate(texts if decoder.keeps_keys else ()):
        start = len(cache.tokens[row])
        while (end := (start // PREFILL_TOKENS + 1) * PREFILL_TOKENS) <= len(text) - last:
            decoder.forward([text[start:end]], cache, row, exact=False)
            start = end
    unread = [text[length:] for text, length in zip(texts, cache.lengths, strict=True)]
    logits = decoder.forward(unread, cache, 0, last, exact)
    if not np.isfinite(logits.max(axis=-1)).all():
        raise ValueError(f"The model's scores are not finite. {WHY_NOT_FINITE}")
    return logits

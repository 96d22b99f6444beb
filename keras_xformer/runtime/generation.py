"""The text methods of a language model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import pad
from keras_xformer.runtime.methods import Progress, batches
from keras_xformer.runtime.options import USUAL_NEW_TOKENS, SearchArguments, SearchOptions
from keras_xformer.runtime.searching import SearchMethods
from keras_xformer.text.subwords import (
    BYTE_PIECES,
    END_ID,
    PAD_ID,
    UNKNOWN_ID,
    character_size,
    is_blank,
)
from keras_xformer.text.tokenizer import as_texts

MAX_PROMPT_LENGTH = 100_000

# A stream asks for 1, 2, 4, ... tokens at a time, up to this many.
_MAX_STREAM_STEP = 8


class Continuation(NamedTuple):
    """A continuation and its score: its log-probability divided by the length penalty."""

    text: str
    score: float


class GenerationMethods(SearchMethods):
    """For a `LanguageModel` and its exports."""

    task = "generate"

    @property
    def max_input_length(self) -> int:
        return MAX_PROMPT_LENGTH

    def generate(
        self,
        prompts: Iterable[str],
        *,
        stop: str | Sequence[str] | None = None,
        stream: bool = False,
        batch_size: int = 32,
        return_scores: bool = False,
        progress: Progress = None,
        **options: Unpack[SearchArguments],
    ) -> Any:
        """Continue each prompt, and return the continuations. A blank prompt gives a blank one.

        Each token is chosen from the `max_length` tokens before it, at most.

        Args:
            prompts: The texts, which are continued as they are given.
            stop: A continuation is cut just before the first of these strings. Its score is still
                that of the whole. Only a stream ends its search there.
            stream: Whether to return an iterator over the pieces of one prompt's continuation.
                They join to exactly what would be returned otherwise.
            batch_size: The most prompts continued at once. It does not change the result.
            return_scores: Whether to return a `Continuation` in place of each string.
            progress: Called with the number of prompts in each finished batch.
            **options: Such as `temperature` and `seed`. `max_new_tokens` is 100 by default.
        """
        chosen = self._options(options)
        stops = as_texts([stop] if isinstance(stop, str) else stop or ())
        if "" in stops:
            raise ValueError("A `stop` string cannot be empty.")
        prompts = as_texts([prompts] if stream and isinstance(prompts, str) else prompts)
        rows = self._encode(("" if is_blank(text) else text for text in prompts), "Prompt")
        if stream:
            if len(rows) != 1 or chosen.num_beams > 1 or chosen.num_return_sequences > 1:
                raise ValueError("A stream takes one prompt, with one beam and one sequence.")
            return self._stream(rows[0][:-1], chosen, stops)

        def result(ids: list[int], score: float) -> Continuation | str:
            text = _before(self._continuation(ids), stops)
            return Continuation(text, score) if return_scores else text

        return self._search_texts(rows, chosen, result, batch_size, progress)

    def generate_ids(
        self, input_ids: Any, **options: Unpack[SearchArguments]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Continue one batch of token ids. Returns the new ids, padded with 0, and their scores."""
        return self._search_ids(input_ids, options)

    def score(
        self, texts: Iterable[str], *, batch_size: int = 64, progress: Progress = None
    ) -> dict[str, float]:
        """The mean cross-entropy per token, `loss`, and its exponential, `perplexity`.

        Each text is read in consecutive windows of `max_length` tokens, and every token but its
        first is predicted once.
        """
        size = self.max_length
        windows = [
            ids[start : min(start + size + 1, len(ids) - 1)]
            for ids in self.tokenizer.encode_batch(texts)
            for start in range(0, len(ids) - 2, size)
        ]
        if not windows:
            raise ValueError("There is no text of two tokens or more to score.")
        options = SearchOptions(max_new_tokens=1, length_penalty=0.0, score_input=1)
        total = sum(
            self._run(ids, options)["scores"].sum(dtype=np.float64)
            for _, ids in batches(windows, batch_size, progress)
        )
        loss = -float(total) / sum(len(window) - 1 for window in windows)
        return {"loss": loss, "perplexity": math.exp(loss)}

    def _continuation(self, ids: list[int]) -> str:
        """The text of new tokens, without a last character that the limit has cut short."""
        ids = [token for token in ids if token not in (PAD_ID, END_ID)]
        for count, token in enumerate(reversed(ids[-3:]), 1):
            size = character_size(self.tokenizer.piece(token))
            if size != 0:
                ids = ids[:-count] if size > count else ids
                break
        # Behind a token of one character, a leading space is not stripped.
        return self.tokenizer.decode([UNKNOWN_ID, *ids])[1:]

    def _stream(self, prompt: list[int], options: SearchOptions, stops: list[str]) -> Iterator[str]:
        """Search a few tokens at a time.

        The noise and the rules depend only on the text so far, so that is one long search.
        """
        limit = options.max_new_tokens or max(USUAL_NEW_TOKENS, options.min_new_tokens + 1)
        new: list[int] = []
        sent, done = 0, not prompt
        while not done:
            step = options._replace(
                max_new_tokens=min(len(new) + 1, _MAX_STREAM_STEP, limit - len(new)),
                min_new_tokens=max(options.min_new_tokens - len(new), 0),
            )
            found = self._run(pad([prompt + new]), step)["sequences"][0].tolist()
            new += [token for token in found if token != PAD_ID]
            done = len(new) >= limit or END_ID in found or not any(found)
            settled = len(new)
            while not done and settled and self.tokenizer.piece(new[settled - 1]) in BYTE_PIECES:
                settled -= 1  # The next token may complete these bytes, or spoil them.
            text = self._continuation(new[:settled])
            # What may be the beginning of a stop string is held back.
            held = 0 if done else max(map(len, stops), default=1) - 1
            end = max(len(text) - held, sent)
            if (cut := len(_before(text, stops))) < min(end + 1, len(text)):
                end, done = cut, True
            if end > sent:
                yield text[sent:end]
            sent = end


def _before(text: str, stops: list[str]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]

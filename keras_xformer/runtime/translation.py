"""The text methods of a translator, shared by the Keras model and by both of its exports."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import longest_first, pad
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.text.tokenizer import Tokenizer, as_texts

# No token spells more characters than this, so a longer text need not be tokenized to be refused.
_MAX_CHARACTERS_PER_TOKEN = 64

# Beams multiply memory, so with more than these a batch has fewer rows.
_BEAMS_PER_ROW = 8


class Translation(NamedTuple):
    """A translation and its score: its log-probability divided by the length penalty."""

    text: str
    score: float


class TranslationMethods:
    """Needs the three attributes below, and `_search`."""

    tokenizer: Tokenizer
    max_length: int
    search_options: SearchOptions

    def _search(
        self, ids: NDArray[np.int32], options: SearchOptions
    ) -> tuple[NDArray[np.integer], NDArray[np.floating]]:
        raise NotImplementedError

    def translate(
        self,
        texts: Iterable[str],
        *,
        batch_size: int = 32,
        num_beams: int | None = None,
        num_return_sequences: int | None = None,
        max_new_tokens: int | None = None,
        min_new_tokens: int | None = None,
        length_penalty: float | None = None,
        length_penalty_offset: float | None = None,
        return_scores: bool = False,
        progress: Callable[[int], None] | None = None,
    ) -> list[Any]:
        """Translate each text. A blank text gives a blank translation.

        Options left out come from `search_options`.

        Args:
            texts: Sentences of at most `max_length` tokens.
            batch_size: The most sentences searched at once. It does not change the result.
            num_beams: The width of the search. 1 is greedy.
            num_return_sequences: Above 1, each result is a list of that many, best first.
            max_new_tokens: The longest output, its end token included. By default twice the
                source's tokens plus 50, and never more than `max_length`.
            min_new_tokens: The fewest tokens before the end token.
            length_penalty: The exponent in `((offset + length) / (offset + 1)) ** exponent`, by
                which a finished beam's log-probability is divided. Higher favours longer output.
            length_penalty_offset: That offset: 0 as in transformers, or 5 as in the paper.
            return_scores: Whether to return a `Translation` in place of each string.
            progress: Called with the number of texts in each finished batch.
        """
        options = self.search_options.updated(
            num_beams=num_beams,
            num_return_sequences=num_return_sequences,
            max_new_tokens=max_new_tokens,
            min_new_tokens=min_new_tokens,
            length_penalty=length_penalty,
            length_penalty_offset=length_penalty_offset,
        )
        sources = self._encode(texts, "Text")
        count = options.num_return_sequences
        if options.num_beams > _BEAMS_PER_ROW and batch_size > 0:
            batch_size = max(1, batch_size * _BEAMS_PER_ROW // options.num_beams)
        results: list[Any] = [None] * len(sources)
        for batch in longest_first([len(ids) for ids in sources], batch_size):
            sequences, scores = self._search(pad([sources[i] for i in batch]), options)
            found: list[Any] = [self.tokenizer.decode(ids) for ids in sequences.tolist()]
            if return_scores:
                found = list(map(Translation, found, scores.tolist()))
            for row, index in enumerate(batch):
                results[index] = found[row] if count == 1 else found[row * count :][:count]
            if progress:
                progress(len(batch))
        return results

    def translate_ids(
        self, input_ids: Sequence[Sequence[int]] | NDArray[np.integer], **options: float | None
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Search from one batch of token ids, with the search options of `translate`.

        Returns `sequences`, `(batch * num_return_sequences, length)` and padded with 0, and their
        `scores`.
        """
        rows = [np.asarray(row) for row in input_ids]
        for number, row in enumerate(rows, 1):
            if row.ndim != 1 or not row.size or row.dtype.kind not in "iu":
                raise ValueError(f"Row {number} of `input_ids` must be a list of integers.")
            if row.min() < 0 or row.max() >= len(self.tokenizer):
                raise ValueError(
                    f"Row {number} of `input_ids` has an id outside the vocabulary, which runs "
                    f"from 0 to {len(self.tokenizer) - 1}."
                )
            self._check_length(len(row), f"Row {number}")
        ids = pad([row.tolist() for row in rows], max(map(len, rows), default=1))
        sequences, scores = self._search(ids, self.search_options.updated(**options))
        return sequences.astype(np.int64), scores.astype(np.float32)

    def score(
        self, sources: Iterable[str], references: Iterable[str], **options: Any
    ) -> dict[str, float]:
        """Translate `sources` with the options of `translate`, and compare with `references`.

        Returns sacreBLEU's cased corpus `bleu` and `chrf`, from 0 to 100. Pairs that are blank on a
        side are left out.
        """
        import sacrebleu

        sources, references = paired(sources, references)
        kept = [i for i, pair in enumerate(zip(sources, references, strict=True)) if _whole(pair)]
        if not kept:
            raise ValueError("Every pair is blank on one side or both.")
        translations = self.translate(sources, **options)
        outputs, references = [translations[i] for i in kept], [references[i] for i in kept]
        return {
            "bleu": sacrebleu.corpus_bleu(outputs, [references], force=True).score,
            "chrf": sacrebleu.corpus_chrf(outputs, [references]).score,
        }

    def _encode(self, texts: Iterable[str], noun: str) -> list[list[int]]:
        texts = as_texts(texts)
        for number, text in enumerate(texts, 1):
            if len(text) > self.max_length * _MAX_CHARACTERS_PER_TOKEN:
                raise ValueError(self._too_long(f"{noun} {number}", f"{len(text):,} characters"))
        encoded = self.tokenizer.encode_batch(texts)
        for number, ids in enumerate(encoded, 1):
            self._check_length(len(ids), f"{noun} {number}")
        return encoded

    def _check_length(self, length: int, name: str) -> None:
        if length > self.max_length:
            raise ValueError(self._too_long(name, f"{length:,} tokens"))

    def _too_long(self, name: str, size: str) -> str:
        return (
            f"{name} has {size}, but the model's max_length is {self.max_length:,} tokens. "
            "Split it into sentences."
        )


def paired(sources: Iterable[str], targets: Iterable[str]) -> tuple[list[str], list[str]]:
    """Both as lists, checked to be equally long and not empty."""
    sources, targets = as_texts(sources), as_texts(targets)
    if len(sources) != len(targets) or not sources:
        raise ValueError(
            f"There are {len(sources)} sources and {len(targets)} targets, but there must be "
            "equally many, and at least one."
        )
    return sources, targets


def count_blank(sources: Iterable[str], targets: Iterable[str]) -> int:
    """How many pairs `score` leaves out."""
    return sum(not _whole(pair) for pair in zip(sources, targets, strict=True))


def _whole(pair: tuple[str, str]) -> bool:
    return all(text.strip() for text in pair)

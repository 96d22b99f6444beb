"""The text methods of a translator."""

from collections.abc import Iterable
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import NDArray

from keras_xformer.runtime.methods import Progress, aligned
from keras_xformer.runtime.options import SearchArguments
from keras_xformer.runtime.searching import SearchMethods
from keras_xformer.text.subwords import is_blank
from keras_xformer.text.tokenizer import as_texts


class Translation(NamedTuple):
    """A translation and its score: its log-probability divided by the length penalty."""

    text: str
    score: float


class TranslationMethods(SearchMethods):
    """For a `Translator` and its exports."""

    task = "translate"
    settings = (*SearchMethods.settings, "prefix")

    prefix = ""  # Goes before each text, as T5's "translate English to German: " does.

    def translate(
        self,
        texts: Iterable[str],
        *,
        batch_size: int = 32,
        return_scores: bool = False,
        progress: Progress = None,
        **options: Unpack[SearchArguments],
    ) -> list[Any]:
        """Translate each text. A blank text gives a blank translation.

        Args:
            texts: Sentences of at most `max_length` tokens.
            batch_size: The most sentences searched at once. It does not change the result.
            return_scores: Whether to return a `Translation` in place of each string.
            progress: Called with the number of texts in each finished batch.
            **options: Such as `num_beams`. `max_new_tokens` is by default twice the source's
                tokens plus 50, and never more than `max_length`.
        """

        def result(ids: list[int], score: float) -> Translation | str:
            text = self.tokenizer.decode(self._content(ids))
            return Translation(text, score) if return_scores else text

        chosen, rows = self._options(options), self._encode_sources(texts)
        return self._search_texts(rows, chosen, result, batch_size, progress)

    def translate_ids(
        self, input_ids: Any, **options: Unpack[SearchArguments]
    ) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
        """Search from one batch of token ids, given as lists or as an array.

        Returns `sequences`, `(batch * num_return_sequences, length)` and padded, and their scores.
        """
        return self._search_ids(input_ids, options)

    def score(
        self, sources: Iterable[str], references: Iterable[str], **options: Any
    ) -> dict[str, float]:
        """Translate `sources` with the arguments of `translate`, and compare with `references`.

        Returns sacreBLEU's cased corpus `bleu` and `chrf`, from 0 to 100. Pairs that are blank on a
        side are left out.
        """
        import sacrebleu

        sources, references = aligned(sources=sources, references=references)
        translations = self.translate(sources, **options)
        kept = [i for i, text in enumerate(sources) if text.strip() and references[i].strip()]
        if not kept:
            raise ValueError("Every pair is blank on one side or both.")
        outputs, references = [translations[i] for i in kept], [references[i] for i in kept]
        return {
            "bleu": sacrebleu.corpus_bleu(outputs, [references], force=True).score,
            "chrf": sacrebleu.corpus_chrf(outputs, [references]).score,
        }

    def _encode_sources(self, texts: Iterable[str], noun: str = "Text") -> list[list[int]]:
        texts = as_texts(texts)
        return self._encode(("" if is_blank(text) else self.prefix + text for text in texts), noun)

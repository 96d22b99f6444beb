"""A SavedModel's signatures for translation."""

import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any

from keras_xformer.exporting.traced.signatures.searching import SearchSignatures
from keras_xformer.exporting.traced.signatures.sentences import by_sentence, with_capitals


class Signatures(SearchSignatures):
    tokenizer_needs = "decoding"

    def _search_of_strings(self, model: Any, tokenizer: Any, run: Any) -> Any:
        return by_sentence(model, super()._search_of_strings(model, tokenizer, run))

    def _decoded(self, model: Any, tokenizer: Any, run: Any, rows: Any, sequences: Any) -> Any:
        if model.finds_capitals:
            return with_capitals(model, tokenizer, run, rows, sequences)
        return tokenizer.decode(sequences)

    def trial_inputs(self, model: Any, texts: Sequence[str]) -> list[Any]:
        """Without what the vocabulary lacks, for which a graph has no stand-ins."""
        lacks = model._protector.would_lose
        several = "The cat ran. The cat got fat."
        more = [several] if model._manner(several).by_sentence and not lacks(several) else []
        composed = (unicodedata.normalize("NFC", text).replace("</s>", "") for text in texts)
        return ["".join(itertools.filterfalse(lacks, text)) for text in composed] + more

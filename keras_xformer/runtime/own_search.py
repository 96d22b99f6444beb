"""Streaming from an export that gives no logits: a SavedModel, or ONNX with its search inside."""

from collections.abc import Callable, Iterator
from typing import Any

from keras_xformer.data.batching import PADDING, pad
from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.decoder import NEEDS_LOGITS, Decoder, TokenRules
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Ids
from keras_xformer.tasks.methods import Arrays

# A stream asks for 1, 2, 4, ... tokens at a time, up to this many. Each search reads the text
# again, unless the export hands on its `next_cache`.
_MAX_STEP, _MAX_STEP_WITH_CACHE = 8, 3


class OwnSearch(Decoder):
    """`search` takes ids, options and the last search's `next_cache`."""

    gives_logits = False

    def __init__(
        self,
        search: Callable[[Ids, SearchOptions, Any], Arrays],
        tokenizer: Tokenizer,
        context: int,
    ) -> None:
        super().__init__(tokenizer, context, TokenRules([]))
        self._search = search

    def new_cache(self, rows: int = 1) -> KeyValueCache:
        raise ValueError(f"This export keeps no cache between calls. {NEEDS_LOGITS}")

    def search(self, prompt: list[int], options: SearchOptions) -> Iterator[list[int]]:
        """The noise and the rules depend only on the text so far, so this is one long search."""
        tokenizer, text, count, cache = self.tokenizer, list(prompt), 0, None
        while count < options.max_new_tokens:
            most = _MAX_STEP if cache is None else _MAX_STEP_WITH_CACHE
            part = options._replace(
                max_new_tokens=min(count + 1, most, options.max_new_tokens - count),
                min_new_tokens=max(options.min_new_tokens - count, 0),
            )
            ids = pad([[*text, *tokenizer.frame.closing]], value=PADDING)
            outputs = self._search(ids, part, cache)
            found = outputs["sequences"][0, : part.max_new_tokens].tolist()
            yield found
            text += [token for token in found if token != tokenizer.pad_id]
            count, cache = count + len(found), outputs.get("next_cache")

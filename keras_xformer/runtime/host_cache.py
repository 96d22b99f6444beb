"""Driving a language model's ONNX file of format 3, which has its search inside.

Given a cache and `known`, such a file reads the rest of its texts and searches for one token. The
new keys and values, and then the logits, come after the scores in its output `scores`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_xformer.data.batching import PADDING, pad
from keras_xformer.generation.cache import ArrayCache
from keras_xformer.generation.decoder import Decoder, TokenRules
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Floats, Ids
from keras_xformer.tasks.methods import Arrays

HOST_CACHE = "host_cache"  # The field of its manifest, with the blocks, key heads and their size.
KNOWN, WITH_LOGITS, WITH_CACHE = "known", "with_logits", "with_cache"


class _TightCache(ArrayCache):
    """The file attends over the whole capacity, which so affects its speed and its rounding."""

    def reserve(self, length: int) -> None:
        if self._capacity_for(max([length, *self.lengths])) != self._room[1]:
            self._reallocate(len(self), length)

    def _capacity_for(self, length: int) -> int:
        return length + -length % 64


class HostCacheFile(Decoder):
    """`run` takes ids, options and further inputs."""

    reads_padding = False

    def __init__(
        self,
        run: Callable[[Ids, SearchOptions, dict[str, Any]], Arrays],
        manifest: dict[str, Any],
        tokenizer: Tokenizer,
        kept: list[Any],
    ) -> None:
        rules = TokenRules(**manifest["token_rules"])
        super().__init__(tokenizer, manifest["max_length"], rules, kept)
        self._run, self._shape = run, manifest[HOST_CACHE]

    def new_cache(self, rows: int = 1) -> ArrayCache:
        return _TightCache(rows, *self._shape)

    def forward(
        self,
        ids: list[list[int]],
        cache: ArrayCache,
        first_row: int = 0,
        last: int = 1,
        exact: bool = True,
    ) -> Floats:
        blocks, key_heads, head_dim = self._shape
        rows = slice(first_row, first_row + len(ids))
        known = cache.lengths[rows]
        texts = [held + new for held, new in zip(cache.tokens[rows], ids, strict=True)]
        cache.reserve(max(map(len, texts)))
        names = [f"past.{block}.{kind}" for block in range(blocks) for kind in ("keys", "values")]
        feeds = {name: part[rows] for name, part in zip(names, cache.parts, strict=True)}
        closed = pad([[*text, *self.tokenizer.frame.closing] for text in texts], value=PADDING)
        more = {**feeds, KNOWN: np.array(known), WITH_LOGITS: 1}
        flat = self._run(closed, SearchOptions(max_new_tokens=1), more)["scores"]

        ends = np.cumsum([len(new) - 1 for new in ids])
        sizes = np.array([ends[-1], len(ids)]) * 2 * blocks * key_heads * head_dim
        _, earlier, latest, logits = np.split(flat, np.cumsum([len(ids), *sizes]))
        earlier = earlier.reshape(blocks, ends[-1], key_heads, 2, head_dim).transpose(0, 3, 2, 1, 4)
        earlier = earlier.reshape(2 * blocks, key_heads, ends[-1], head_dim)
        latest = latest.reshape(2 * blocks, len(ids), key_heads, 1, head_dim)
        for place, (text, begin, end) in enumerate(zip(texts, known, ends, strict=True)):
            own = earlier[:, :, end - len(ids[place]) + 1 : end], latest[:, place]
            for part, new in zip(cache.parts, np.concatenate(own, axis=2), strict=True):
                part[first_row + place, :, begin : len(text)] = new
        cache.tokens[rows] = texts
        found: Floats = logits.reshape(len(ids), 1, -1)
        return found

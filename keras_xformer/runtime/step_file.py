"""Driving a step file: one forward pass, with the KV cache read and written in place."""

from typing import Any

import numpy as np

from keras_xformer.generation.cache import ArrayCache
from keras_xformer.generation.decoder import Decoder, TokenRules
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Floats
from keras_xformer.runtime.engines import BoundArrays, OnnxEngine

STEP_FILE = "step_file"  # The field of its manifest, which has the arguments of `ArrayCache`.
KEPT_LOGITS, SHORTLIST = "num_logits_to_keep", "shortlist"


def cache_names(blocks: int) -> list[tuple[str, str]]:
    """The input and the output of each block's keys, and then of its values."""
    parts = [f"{block}.{kind}" for block in range(blocks) for kind in ("key", "value")]
    return [(f"past_key_values.{part}", f"present.{part}") for part in parts]


class StepFile(Decoder):
    """A language model's default ONNX file."""

    # A step waits for memory, so a further token adds only one to three tenths to its time. Timing
    # that on each machine would make replies differ between runs.
    least_chance = 1 / 3

    def __init__(self, engine: OnnxEngine, manifest: dict[str, Any], tokenizer: Tokenizer) -> None:
        rules = TokenRules(**manifest["search_rules"])
        super().__init__(tokenizer, manifest["max_length"], rules, engine.kept)
        self._engine, self._shape = engine, manifest[STEP_FILE]
        self._vocabulary_size = len(tokenizer)

    def new_cache(self, rows: int = 1) -> ArrayCache:
        return ArrayCache(rows, *(self._shape[x] for x in ("blocks", "key_heads", "head_dim")))

    def forward(
        self,
        ids: list[list[int]],
        cache: ArrayCache,
        first_row: int = 0,
        last: int = 1,
        exact: bool = True,
    ) -> Floats:
        if len(ids) > 1:  # On top of a cache, only a lone row may have several tokens.
            for row, tokens in enumerate(ids, first_row):
                if len(tokens) > 1:
                    self.forward([tokens[:-1]], cache, row, exact=False)
            ids = [tokens[-1:] for tokens in ids]
        rows = slice(first_row, first_row + len(ids))
        lengths = [len(held) + len(ids[0]) for held in cache.tokens[rows]]
        cache.reserve(max(lengths))
        mask = np.arange(max(lengths)) < np.array(lengths)[:, None]
        feeds = {
            "input_ids": np.array(ids, np.int64),
            "attention_mask": mask.astype(np.int64),
            KEPT_LOGITS: np.array(last, np.int64),
        }
        if SHORTLIST in self._engine.dtypes:
            feeds[SHORTLIST] = np.array(not exact, np.int64)
        logits = np.empty((len(ids), last, self._vocabulary_size), np.float32)
        self._engine.run_bound(self._bound(cache, rows), feeds, {"logits": logits})
        for held, tokens in zip(cache.tokens[rows], ids, strict=True):
            held += tokens
        return logits

    def _bound(self, cache: ArrayCache, rows: slice) -> BoundArrays:
        """Binding all arrays of a cache costs a tenth of a step, so that is done seldom."""
        if cache.bound is None or cache.bound[0] != rows:
            pairs = zip(cache_names(self._shape["blocks"]), cache.parts, strict=True)
            cache.bound = rows, BoundArrays({names: part[rows] for names, part in pairs})
        bound: BoundArrays = cache.bound[1]
        return bound

"""A language model's export, driven by a caller who keeps its cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from keras_xformer.data.batching import PADDING, is_token, pad
from keras_xformer.lazy_numpy import Ids
from keras_xformer.runtime.engines import Engine
from keras_xformer.runtime.stepping import ALLOWED, KeyValueCache
from keras_xformer.tasks.methods import Arrays
from keras_xformer.tasks.search_options import SearchArguments, SearchOptions
from keras_xformer.tasks.searching import SearchMethods

_TOKENS_READ_AT_ONCE = 2048


class HostCacheMethods(SearchMethods):
    """For the export of a decoder. An ONNX file of stock layers lets its caller keep the cache."""

    # Those of the `ExportedTask` that it is mixed with.
    engine: Engine
    manifest: dict[str, Any]
    _feed: Callable[[Mapping[str, Any]], Arrays]
    _feeds: Callable[[Ids, SearchOptions], dict[str, Any]]

    def new_cache(self, rows: int = 1) -> KeyValueCache:
        """An empty cache for `step`."""
        if "host_cache" not in self.manifest:
            raise ValueError(
                "This export keeps no cache between calls. That needs an ONNX file of format 3 or "
                "later, from a network of the stock layers."
            )
        return KeyValueCache(self.manifest["host_cache"], rows)

    def step(
        self,
        input_ids: Sequence[Sequence[int]],
        cache: KeyValueCache,
        *,
        allowed: Any = None,
        **options: Unpack[SearchArguments],
    ) -> list[list[int]]:
        """Each text's next token, or its next `max_new_tokens`, with the end token if it comes.

        Args:
            input_ids: The whole texts so far, one for each row of the cache, of any lengths.
            cache: From `new_cache`. It is brought up to date, and what it holds is not read again.
            allowed: Booleans, `(rows, vocabulary)`, true for the tokens that may be chosen.
            **options: As for `generate`, with one beam and one sequence.
        """
        chosen = self._options({"max_new_tokens": 1, "num_beams": 1, **options})
        ids = self._checked_ids(input_ids)
        if chosen.num_beams > 1 or chosen.num_return_sequences > 1 or len(ids) != len(cache):
            raise ValueError(
                "A step takes a text for each row of its cache, with one beam and one sequence."
            )
        if allowed is not None:
            allowed, shape = np.asarray(allowed), (len(ids), len(self.tokenizer))
            if allowed.dtype != bool or allowed.shape != shape or not allowed.any(axis=1).all():
                raise ValueError(
                    f"`allowed` must be booleans of shape {shape}, with a true one in each row."
                )
        outputs = self._run_with(cache, ids, chosen, allowed)
        self._check_found(outputs, chosen, is_masked=allowed is not None)
        return self._written(ids, outputs["sequences"])

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        if not (options and isinstance(cache, KeyValueCache)):
            return super()._run(ids, options, cache)
        return self._run_with(cache, ids, options, None) | {"next_cache": cache}  # type: ignore[dict-item]

    def _run_with(
        self, cache: KeyValueCache, ids: Ids, options: SearchOptions, allowed: Any
    ) -> Arrays:
        prompts, more = self._prompts(ids), {} if allowed is None else {ALLOWED: allowed}
        longest = max(map(len, prompts))
        if longest + (options.max_new_tokens or self.max_length) > self.max_length + 1:
            return self._feed(self._feeds(ids, options) | more)  # A window that moves is read anew.
        known, size = cache.count_known(prompts), _TOKENS_READ_AT_ONCE
        unread = max(len(row) - count for row, count in zip(prompts, known, strict=True))
        for _ in range(unread // (size + 2)):  # Each call's new keys and values are copied.
            rows = [row[: count + size + 1] for row, count in zip(prompts, known, strict=True)]
            piece = pad(rows, value=PADDING)
            known = cache.count_known(self._prompts(piece))
            self._advance(cache, piece, known, SearchOptions(max_new_tokens=1), {})
            known = cache.count_known(prompts)
        return self._advance(cache, ids, known, options, more)

    def _advance(
        self, cache: KeyValueCache, ids: Ids, known: list[int], options: SearchOptions, more: Arrays
    ) -> Arrays:
        outputs = self._feed(self._feeds(ids, options) | cache.feeds(known) | more)
        scores, new = np.split(outputs["scores"], [len(ids)])
        prompts, written = self._prompts(ids), self._written(ids, outputs["sequences"])
        texts = [prompt + tokens for prompt, tokens in zip(prompts, written, strict=True)]
        cache.store(texts, known, [*map(len, prompts)], new)
        return {"sequences": outputs["sequences"], "scores": scores.copy()}

    def _prompts(self, ids: Ids) -> list[list[int]]:
        """What the file reads of each row: no padding or closing token, and nothing of a blank."""
        frame, rows = self.tokenizer.frame, []
        for row in ids:
            tokens = row[is_token(row) & (row != self.tokenizer.pad_id)].tolist()
            tokens = tokens[:-1] if tokens and tokens[-1] in frame.closing else tokens
            rows.append(tokens if {*tokens} - {*frame.opening, *frame.closing} else [])
        return rows

    def _written(self, ids: Ids, sequences: Any) -> list[list[int]]:
        """Each row of `sequences`, up to and with its end token."""
        ends = np.isin(sequences, self.tokenizer.end_ids)
        lengths = np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, sequences.shape[1])
        rows = zip(self._prompts(ids), sequences.tolist(), lengths, strict=True)
        return [row[:length] if prompt else [] for prompt, row, length in rows]

    def _take_cache(self) -> Any:
        """The last call's, so that a chat reads only its new turn. No two threads share it."""
        if "host_cache" not in self.manifest:
            return None
        return vars(self.engine).pop("last_cache", None) or self.new_cache()

    def _keep_cache(self, cache: Any) -> None:
        if isinstance(cache, KeyValueCache):
            vars(self.engine)["last_cache"] = cache

    @property
    def _reads_prompts_together(self) -> bool:
        return "host_cache" in self.manifest

"""A language model's export, driven by a caller who keeps its cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from keras_xformer.data.batching import PADDING, is_token, pad
from keras_xformer.generation.options import SearchArguments, SearchOptions
from keras_xformer.lazy_numpy import Floats, Ids
from keras_xformer.runtime.engines import Engine
from keras_xformer.runtime.stepping import ALLOWED, WITH_CACHE, WITH_LOGITS, KeyValueCache
from keras_xformer.tasks.choosing import TokenRules
from keras_xformer.tasks.methods import Arrays, check_finite
from keras_xformer.tasks.searching import SearchMethods

_TOKENS_READ_AT_ONCE = 2048
_NO_CACHE = object()  # For a search whose `next_cache` would only take up memory.


class HostCacheMethods(SearchMethods):
    """For the export of a decoder. An ONNX file of stock layers lets its caller keep the cache."""

    # Those of the `ExportedTask` that it is mixed with.
    engine: Engine
    manifest: dict[str, Any]
    _feed: Callable[[Mapping[str, Any]], Arrays]
    _feeds: Callable[[Ids, SearchOptions], dict[str, Any]]

    def new_cache(self, rows: int = 1) -> KeyValueCache:
        """An empty cache for `step`."""
        self._check_steps("keeps no cache between calls")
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
        ids = self._padded_ids(input_ids)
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
        outputs = self._run_with(cache, ids, chosen, {} if allowed is None else {ALLOWED: allowed})
        self._check_found(outputs, chosen, is_masked=allowed is not None)
        return self._written(ids, outputs["sequences"])

    def _next_logits(self, rows: list[list[int]], cache: KeyValueCache) -> Floats:
        ids = pad(rows, value=PADDING)
        outputs = self._run_with(cache, ids, SearchOptions(max_new_tokens=1), {WITH_LOGITS: 1})
        return check_finite(outputs["logits"])

    @property
    def _gives_logits(self) -> bool:
        return "host_cache" in self.manifest

    def _check_steps(self, problem: str) -> None:
        if not self._gives_logits:
            raise ValueError(
                f"This export {problem}. That needs an ONNX file of format 3 or later, from a "
                "network of the stock layers."
            )

    def _token_rules(self) -> TokenRules:
        self._check_steps("gives no logits, by which a reply could be steered")
        return TokenRules(**self.manifest["token_rules"])

    def _likeliest(self, rows: list[list[int]], cache: Any, may_end: bool) -> list[int] | None:
        """The shortlist finds them sooner than all logits would."""
        options = SearchOptions(max_new_tokens=1, min_new_tokens=0 if may_end else 1)
        outputs = self._run_with(cache, pad(rows, value=PADDING), options, {})
        self._check_found(outputs, options)
        tokens: list[int] = outputs["sequences"][:, 0].tolist()
        return tokens

    def _search(self, ids: Ids, options: SearchOptions, cache: Any = None) -> Arrays:
        if cache is None and WITH_CACHE in self.engine.dtypes:
            cache = _NO_CACHE
        return super()._search(ids, options, cache)

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        if options and cache is _NO_CACHE:
            return self._feed({**self._feeds(ids, options), WITH_CACHE: 0})
        if not (options and isinstance(cache, KeyValueCache)):
            return super()._run(ids, options, cache)
        handed_on: dict[str, Any] = {"next_cache": cache}
        return self._run_with(cache, ids, options, {}) | handed_on

    def _run_with(
        self, cache: KeyValueCache, ids: Ids, options: SearchOptions, more: Mapping[str, Any]
    ) -> Arrays:
        prompts = self._prompts(ids)
        longest = max(map(len, prompts))
        if longest + (options.max_new_tokens or self.max_length) > self.max_length + 1:
            # A window that moves is read anew.
            return self._feed({**self._feeds(ids, options), **more})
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
        self,
        cache: KeyValueCache,
        ids: Ids,
        known: list[int],
        options: SearchOptions,
        more: Mapping[str, Any],
    ) -> Arrays:
        outputs = self._feed({**self._feeds(ids, options), **cache.feeds(known), **more})
        size = len(self.tokenizer) if WITH_LOGITS in more else 0
        flat = outputs["scores"]
        scores, new, logits = np.split(flat, [len(ids), len(flat) - len(ids) * size])
        prompts, written = self._prompts(ids), self._written(ids, outputs["sequences"])
        texts = [prompt + tokens for prompt, tokens in zip(prompts, written, strict=True)]
        cache.store(texts, known, [*map(len, prompts)], new)
        found = {"sequences": outputs["sequences"], "scores": scores.copy()}
        return found | ({"logits": logits.reshape(len(ids), size).copy()} if size else {})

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

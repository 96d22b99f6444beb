"""What a language model's export has beyond other tasks'."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from keras_xformer.data.batching import pad
from keras_xformer.generation import loop
from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.decoder import Decoder
from keras_xformer.generation.options import SearchArguments, SearchOptions
from keras_xformer.generation.processors import length_penalty
from keras_xformer.generation.sequences import TokenSequence
from keras_xformer.lazy_numpy import Ids
from keras_xformer.runtime.host_cache import HOST_CACHE, WITH_CACHE, HostCacheFile
from keras_xformer.runtime.own_search import OwnSearch
from keras_xformer.runtime.step_file import STEP_FILE, StepFile
from keras_xformer.tasks.methods import Arrays
from keras_xformer.tasks.prompting import PromptMethods, with_usual_limit


class ExportedDecoderMethods(PromptMethods):
    """For the export of a decoder, in any format."""

    # Those of the `ExportedTask` that it is mixed with.
    engine: Any
    manifest: dict[str, Any]
    _feed: Callable[[Mapping[str, Any]], Arrays]
    _feeds: Callable[[Ids, SearchOptions], dict[str, Any]]

    def host_decoder(self) -> Decoder:
        if STEP_FILE in self.manifest:
            return StepFile(self.engine, self.manifest, self.tokenizer)
        if HOST_CACHE in self.manifest:
            return HostCacheFile(self._run_with, self.manifest, self.tokenizer, self.engine.kept)
        return OwnSearch(self._search, self.tokenizer, self.max_length)

    @property
    def _prefers_host(self) -> bool:
        return STEP_FILE in self.manifest or HOST_CACHE in self.manifest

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
        self._check_cache(cache)
        chosen = with_usual_limit(self._options({"max_new_tokens": 1, "num_beams": 1, **options}))
        prompts, decoder = self._prompts(self._padded_ids(input_ids)), self.host_decoder()
        if chosen.num_beams > 1 or chosen.num_return_sequences > 1 or len(prompts) != len(cache):
            raise ValueError(
                "A step takes a text for each row of its cache, with one beam and one sequence."
            )
        if allowed is not None:
            allowed, shape = np.asarray(allowed), (len(prompts), len(self.tokenizer))
            if allowed.dtype != bool or allowed.shape != shape or not allowed.any(axis=1).all():
                raise ValueError(
                    f"`allowed` must be booleans of shape {shape}, with a true one in each row."
                )
        # The rows of the caller's cache stay in place, so a blank one reads another's text.
        some_text = next(filter(None, prompts), [])
        sequences = [
            TokenSequence(
                decoder,
                prompt or some_text,
                chosen._replace(first_row=chosen.first_row + row),
                None if allowed is None else allowed[row],
            )
            for row, prompt in enumerate(prompts)
        ]
        while not all(sequence.finish_reason for sequence in sequences):
            loop.step(decoder, sequences, cache)
        return [x.new if prompt else [] for x, prompt in zip(sequences, prompts, strict=True)]

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        if STEP_FILE not in self.manifest:
            return super()._run(ids, options, cache)
        decoder = self.host_decoder()
        assert options is not None
        if start := options.score_input:
            texts = self._prompts(ids, keeps_blank=True)
            penalties = (length_penalty(len(text) - start, options) for text in texts)
            totals = (loop.log_probability(decoder, text, start) for text in texts)
            found = [(x[start:], a / b) for x, a, b in zip(texts, totals, penalties, strict=True)]
        else:
            found = loop.search_ids(decoder, self._prompts(ids), with_usual_limit(options))
        sequences = pad([tokens for tokens, _ in found], value=self.tokenizer.filler_id)
        scores = np.array([score for _, score in found], np.float32)
        return {"sequences": sequences.astype(np.int64), "scores": scores}

    def _search(self, ids: Ids, options: SearchOptions, cache: Any = None) -> Arrays:
        if WITH_CACHE not in self.engine.dtypes:
            return super()._search(ids, options, cache)
        self._texts_at_once(ids.shape[1], options)
        outputs = self._run_with(ids, options, {WITH_CACHE: 0})  # It would only take up memory.
        self._check_found(outputs, options)
        return outputs

    def _run_with(self, ids: Ids, options: SearchOptions, more: dict[str, Any]) -> Arrays:
        return self._feed(self._feeds(ids, options) | more)

"""A transcriber's examples: each recording's samples, and its text among any control tokens."""

import logging
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_xformer.data.batching import BatchSize
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.audio import as_recordings
from keras_xformer.inputs.coverage import note_unspelled
from keras_xformer.inputs.texts import InputError, as_texts
from keras_xformer.lazy_numpy import Floats
from keras_xformer.training.datasets import Example
from keras_xformer.training.recordings import RecordingBatches, SampleStore

_log = logging.getLogger(__name__)

# A recording of up to so many seconds is one segment, whose times are known.
_LONGEST_SEGMENT = 10


class TranscriptEncoder:
    """Encodes examples, a run at a time. Only one recording is in memory.

    Attributes:
        lengths: The samples in each recording so far.
    """

    def __init__(
        self, model: Any, given_rate: int | None, block_size: int, timestamp_seconds: float
    ) -> None:
        self._model, self._control, self._given_rate = model, model._control, given_rate
        self._store, self._timestamp_seconds = SampleStore(block_size), timestamp_seconds
        self._detected = Counter[str]()
        self.lengths = array("i")

    def examples(
        self, sources: list[Any], texts: list[str], languages: list[str] | None = None
    ) -> Iterator[Example | None]:
        """One for each, and None for a recording that has no sound."""
        model, rows = self._model, self._words(as_texts(texts))
        for index, recording in enumerate(as_recordings(sources, self._given_rate)):
            samples = model.processor.clip(recording)
            blocks = self._store.add(samples)
            if not samples.any():
                yield None
                continue
            language = model._language_code(languages[index] if languages else None)
            ids, weights = self._target(rows[index], samples, language)
            if len(ids) > model.max_length:
                problem = (
                    f"has {len(ids):,} tokens, but the model writes at most {model.max_length:,}. "
                    "Split it, and its recording with it."
                )
                raise InputError("Text", index, problem)
            self.lengths.append(len(samples))
            yield (blocks, [model.tokenizer.start_id, *ids[:-1]]), ids, weights

    def batches(
        self, examples: Iterator[Example | None], size: BatchSize, seed: int | None
    ) -> RecordingBatches:
        """Of all runs' `examples`."""
        filler_id, most = self._model.tokenizer.filler_id, self._model.processor.most_samples
        batches = RecordingBatches(examples, self._store, size, seed, filler_id, most)
        if self._detected:
            counts = ", ".join(f"{code} {n:,}" for code, n in self._detected.most_common(8))
            _log.warning(
                f"The recordings' languages were detected: {counts}. If all have one, give the "
                "model that `language`, which is quicker and makes no mistakes."
            )
        return batches

    def _words(self, texts: list[str]) -> list[list[int]]:
        """The ids of each text, with nothing around them."""
        tokenizer, texts = self._model.tokenizer, [" ".join(text.split()) for text in texts]
        if not self._control:
            rows = tokenizer.encode_batch(texts)
            note_unspelled(tokenizer, texts, rows, set())
            return [tokenizer.frame.unclosed(row) for row in rows]
        # Whisper writes a space before its first word too.
        rows = [tokenizer.encode_with_ends(text and f" {text}")[0] for text in texts]
        for index, row in enumerate(rows):
            if (highest := max(row, default=0)) >= tokenizer.end_id:
                token = tokenizer.piece(highest)
                raise InputError("Text", index, f"holds the control token {token}. Leave that out.")
        return rows

    def _target(
        self, words: list[int], samples: Floats, language: str | None
    ) -> tuple[list[int], list[int]]:
        """The ids after the start token, and 0 for each that a search is given.

        Every other short recording is learned with timestamps, so that Whisper keeps them.
        """
        control, end = self._control, self._model.tokenizer.end_id
        if not control:
            return [*words, end], [1] * (len(words) + 1)
        prompt = control.prompt(self._language_id(samples, language))
        seconds, first = len(samples) / self._model.sample_rate, control.first_timestamp_id
        if words and seconds <= _LONGEST_SEGMENT and len(self.lengths) % 2:
            opening, words = (
                first,
                [*words, first + int(np.ceil(seconds / self._timestamp_seconds))],
            )
        else:
            opening = first - 1
        counted = [1, 0] if prompt else []  # It goes on learning to detect the language.
        return [*prompt, opening, *words, end], [*counted, 0, *[1] * (len(words) + 1)]

    def _language_id(self, samples: Floats, language: str | None) -> int:
        codes: dict[str, int] = self._control.languages
        if language or not codes:
            return codes.get(language or "", 0)
        found = self._model._search(samples[None], SearchOptions(max_new_tokens=1))
        token = int(found["sequences"][0, 0])
        self._detected.update(code for code in codes if codes[code] == token)
        return token

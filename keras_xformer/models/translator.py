"""The translation task."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.data.batching import PADDING
from keras_xformer.decoding.probing import Probe, trial_targets
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.decoding.searches import ExternalNetwork, translate
from keras_xformer.models.search_task import SearchTask
from keras_xformer.networks.sized import EncoderDecoder
from keras_xformer.tasks.search_options import SearchOptions
from keras_xformer.tasks.translate import TranslationMethods
from keras_xformer.text.coverage import counting_unspelled
from keras_xformer.text.inputs import as_texts, in_aligned_runs
from keras_xformer.text.subwords import is_blank
from keras_xformer.text.tokenizer import Tokenizer
from keras_xformer.training.datasets import Batches, Example
from keras_xformer.training.losses import TokenCrossentropy


@register
class Translator(SearchTask, TranslationMethods):
    """Learns to turn one text into another. Called on `[source_ids, target_ids]`, it gives logits.

    Args:
        tokenizer: Used for both sides.
        preset: `"tiny"` (the default), or the paper's `"base"` or `"big"`.
        search_options: Defaults for `translate` and for exports, such as `{"num_beams": 4}`.
        search_rules: Fields of `SearchRules`, as a checkpoint sets them.
        prefix: Goes before each source, such as `"translate English to German: "` for T5.
        source_language: For a checkpoint that has language codes, such as `"eng_Latn"` for NLLB.
        target_language: The same for the translations.
        **arguments: See `TaskArguments`. A `network` maps `[source_ids, target_ids]` to logits of
            shape `(batch, target_length, len(tokenizer))`. `max_length` is 1,024 by default.
    """

    _batch_sizes = (64, 16)
    _probe_lengths = (3, 2)
    _network_call = "network([source_ids, target_ids])"

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        prefix: str = "",
        source_language: str | None = None,
        target_language: str | None = None,
        **arguments: Any,
    ) -> None:
        super().__init__(tokenizer, preset, **arguments)
        (self.prefix,) = as_texts([prefix])
        forced = self.search_rules.get("forced_first_id")
        own = next((code for code, i in tokenizer.languages.items() if i == forced), None)
        self.source_language, self.target_language = source_language, target_language or own

    def _rules(self) -> SearchRules:
        rules = super()._rules()
        if self.target_language is None:
            return rules
        return rules._replace(forced_first_id=self._target_language_id())

    def _new_probe(self) -> Probe:
        tokenizer, limit = self.tokenizer, self._output_limit or self.max_length
        targets = trial_targets(len(tokenizer), super()._rules(), tokenizer.start_id)
        return Probe(self.network, self._trial_sources(), tokenizer.filler_id, targets, limit)

    def _new_network(self, **settings: Any) -> keras.Model:
        return EncoderDecoder(len(self.tokenizer), **settings)

    def _encoder_parts(self) -> list[keras.Layer]:
        if not hasattr(self.network, "encoder"):
            return []
        names = ("embedding", "source_entry", "encoder")
        return [getattr(self.network, name) for name in names if hasattr(self.network, name)]

    def _default_loss(self) -> keras.Loss:
        return TokenCrossentropy(label_smoothing=0.1)

    @counting_unspelled()
    def dataset(
        self,
        sources: Iterable[str],
        targets: Iterable[str],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `((source_ids, target_ids), labels)` for `fit` and `evaluate`.

        A pair that is blank on a side is left out and counted in the result's `num_dropped`.

        Args:
            sources: The texts to translate from. They are read once and not kept in memory.
            targets: Their translations.
            batch_size: Pairs in a batch: 64, or 16 from a checkpoint. Above 64 tokens, longer
                pairs come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        size, padding = self._batch_size(batch_size, batch_tokens), [self.tokenizer.filler_id] * 3
        examples = in_aligned_runs(self._examples, sources=sources, targets=targets)
        return Batches(examples, size, seed, padding)

    def _examples(self, sources: list[str], targets: list[str]) -> Iterator[Example | None]:
        tokenizer, rows = self.tokenizer, self._encode_sources(sources, "Source")
        targets = ["" if is_blank(text) else text for text in as_texts(targets)]
        written = self._encode(targets, "Target", tokenizer.for_targets())
        for source, target in zip(rows, written, strict=True):
            blank = any(map(tokenizer.frame.is_blank, (source, target)))
            if tokenizer.languages:
                target[0] = self._target_language_id()
            yield None if blank else ((source, [tokenizer.start_id, *target[:-1]]), target)

    def _attention_source(self, text: str) -> tuple[list[list[int]], str]:
        if self.tokenizer.languages:
            self._source_language_id()
        return super()._attention_source(self.prefix + text if text.strip() else text)

    def _attention_target(self, source: list[int], limit: int) -> list[int]:
        return list(self.translate_ids([source], max_new_tokens=limit)[0][0].tolist())

    def infer(
        self, ids: Tensor, options: SearchOptions, external: ExternalNetwork | None = None
    ) -> dict[str, Tensor]:
        limit, rules = self._output_limit or self.max_length, self._rules()
        if self.tokenizer.languages:
            asked, own = options.target_language_id, rules.forced_first_id or PADDING
            rules = rules._replace(forced_first_id=ops.where(asked > 0, asked, own))
        found = translate(self._decoder(), self.tokenizer, rules, ids, options, limit, external)
        return {"sequences": found.sequences, "scores": found.scores}

"""The translation task."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.data.batching import PADDING
from keras_xformer.decoding.probing import Probe, trial_targets
from keras_xformer.decoding.rules import SearchRules, Wildcard
from keras_xformer.decoding.searches import ExternalNetwork, translate
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.texts import as_texts, in_aligned_runs
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.models.pairs import PairEncoder
from keras_xformer.models.search_task import SearchTask
from keras_xformer.models.text_task import TextTask
from keras_xformer.networks.sized import EncoderDecoder
from keras_xformer.tasks.capitals import small_letters
from keras_xformer.tasks.pair_facts import spare_tokens
from keras_xformer.tasks.translate import TranslationMethods, check_by_sentence
from keras_xformer.training.datasets import Batches
from keras_xformer.training.losses import TokenCrossentropy


@register
class Translator(SearchTask, TextTask, TranslationMethods):
    """Learns to turn one text into another, as in translating or summarising.

    Called on `[source_ids, target_ids]`, it gives logits.

    Args:
        tokenizer: Used for both sides.
        preset: `"tiny"` (the default), or the paper's `"base"` or `"big"`.
        search_options: Defaults for `translate` and for exports, such as `{"num_beams": 4}`.
        search_rules: Fields of `SearchRules`, as a checkpoint sets them.
        prefix: Goes before each source, such as `"translate English to German: "` for T5.
        by_sentence: Whether the text methods split a text into sentences. By default `fit` sets
            it, to true if its sources are sentences. Until then it is true for the checkpoints that
            are made for sentences: Marian, M2M-100, and T5 with a translation prefix.
        source_language: For a checkpoint that has language codes, such as `"eng_Latn"` for NLLB.
        target_language: The same for the translations.
        learned: What `fit` has taken from its pairs, such as how long a result may be.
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
        by_sentence: bool | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
        learned: Mapping[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        if isinstance(tokenizer, Tokenizer):
            tokenizer = tokenizer.keeping_lines()
        super().__init__(tokenizer, preset, **arguments)
        self.by_sentence, self.learned = check_by_sentence(by_sentence), dict(learned or {})
        (self.prefix,) = as_texts([prefix])
        forced = self.search_rules.get("forced_first_id")
        own = next((code for code, i in tokenizer.languages.items() if i == forced), None)
        self.source_language, self.target_language = source_language, target_language or own

    def _rules(self) -> SearchRules:
        rules = super()._rules()
        if self.target_language is None:
            return rules
        return rules._replace(forced_first_id=self._target_language_id())

    @property
    def forces_end(self) -> bool:  # type: ignore[override]
        return self.search_rules.get("forced_last_id") is not None

    @property
    def finds_capitals(self) -> bool:  # type: ignore[override]
        return bool(self._small_letters)

    @functools.cached_property
    def _small_letters(self) -> dict[str, list[int]]:
        return small_letters(self.tokenizer)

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
        targets: Iterable[str | Sequence[str]],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `((source_ids, target_ids), labels)` for `fit` and `evaluate`.

        A pair that is blank on a side is left out and counted in the result's `num_dropped`.

        Args:
            sources: The texts to translate from. They are read once and not kept in memory.
            targets: Their translations. With a list for a source, each makes an example.
            batch_size: Pairs in a batch: 64, or 16 from a checkpoint. Above 64 tokens, longer
                pairs come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        size, padding = self._batch_size(batch_size, batch_tokens), [self.tokenizer.filler_id] * 3
        encoder = PairEncoder(self)
        examples = in_aligned_runs(encoder.examples, sources=sources, targets=targets)
        batches = Batches(examples, size, seed, padding)
        encoder.check_spelling()
        batches.facts["pairs"] = encoder.facts
        return batches

    def _learn_from(self, x: Any, y: Any) -> None:
        earlier, spare = dict(self.learned), self._spare_tokens
        if facts := getattr(x, "facts", {}).get("pairs"):
            learned = facts.learned(earlier)
            if self.by_sentence == earlier.get("by_sentence"):  # The caller has not chosen.
                self.by_sentence = learned["by_sentence"] = facts.are_sentences
            self.learned = learned
            if self.tokenizer.is_pretrained:
                changes = facts.length_options(self.default_options(), self.max_length)
                self.set_search_options(**changes)
        elif isinstance(y, np.ndarray) and y.ndim == 2:
            sources, pad_id = np.asarray(keras.tree.flatten(x)[0]), self.tokenizer.filler_id
            excess = (y != pad_id).sum(axis=1) - 2 * ((sources != pad_id).sum(axis=1) - 1)
            self.learned = earlier | {"spare_tokens": spare_tokens(int(excess.max()), earlier)}
        if self._spare_tokens != spare:
            self.__dict__.pop("_compiled_methods", None)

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
        if self._small_letters and self.tokenizer.unknown_id is not None:
            groups = list(self._small_letters.values())
            rules = rules._replace(wildcard=Wildcard(self.tokenizer.unknown_id, groups))
        network, spare = self._decoder(), self._spare_tokens
        found = translate(network, self.tokenizer, rules, ids, options, limit, spare, external)
        return {"sequences": found.sequences, "scores": found.scores}

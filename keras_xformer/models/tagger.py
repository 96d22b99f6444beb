"""The named entity task."""

import functools
import json
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Unpack

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor, fill_padding, larger, pick, register, smaller
from keras_xformer.data.spans import OUTSIDE, word_tags
from keras_xformer.inputs.affixes import SIDES, Affixes, cut_of, learn_affixes
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.texts import as_texts, in_aligned_runs
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Floats
from keras_xformer.models.encoder_task import distinct_labels
from keras_xformer.models.head_task import HeadArguments, HeadTask
from keras_xformer.models.storing import plain
from keras_xformer.networks.word_encoder import WordEncoder
from keras_xformer.tasks.label_columns import places_by_name
from keras_xformer.tasks.tag import PREFIXED_TAG, TaggingMethods, TagScheme, as_spans
from keras_xformer.training.cuts import SeenCuts
from keras_xformer.training.datasets import Batches, Example
from keras_xformer.training.feeding import class_weight_table
from keras_xformer.training.keras_losses_and_metrics import OutputKind

_log = logging.getLogger(__name__)


@register
class Tagger(HeadTask, TaggingMethods):
    """Learns to find named entities. Called on ids, it gives `(batch, length, labels)` logits.

    Args:
        tokenizer: The tagger keeps its `splitting_words()` form. A preset also takes it
            `in_every_case()`, and so sees letter case even if it was trained with `lowercase=True`.
        labels: The kinds of entity, such as `["PER", "LOC"]`, or tags such as `"B-PER"`. The
            attribute `labels` then holds the IOB2 tags, in the order of the logits.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        exact_tags: Whether `labels` are the tags just as a checkpoint has them. Each word then
            gets its likeliest tag.
        affixes: The rules by which an entity begins or ends inside a word. `fit` learns them.
        hidden_activation: That of a square layer, `hidden`, before the head. By default none.
        **arguments: See `HeadArguments`. A `network` maps ids to a vector for each token.
            `max_length`, 64 by default, is the size of the windows that cover a longer text.
    """

    _default_max_length = 64

    def __init__(
        self,
        tokenizer: Tokenizer,
        labels: Iterable[str],
        preset: str | None = None,
        *,
        exact_tags: bool = False,
        affixes: Affixes | None = None,
        hidden_activation: str | None = None,
        **arguments: Unpack[HeadArguments],
    ) -> None:
        if isinstance(tokenizer, Tokenizer):
            tokenizer = tokenizer.splitting_words()
            if arguments.get("network") is None:
                tokenizer = tokenizer.in_every_case()
        super().__init__(tokenizer, preset, hidden_activation=hidden_activation, **arguments)
        self.exact_tags = exact_tags
        self.affixes = {side: dict(rules) for side, rules in (affixes or {}).items()}
        self.labels = distinct_labels(labels) if exact_tags else iob2_tags(labels)
        self.head = self._dense("head", len(self.labels))
        self.build()

    @classmethod
    def _on_known_labels(
        cls, known: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """A checkpoint's tags stay exact, so that the known entities are found as before."""
        is_exact = arguments.get("exact_tags")
        tags = (distinct_labels if is_exact else iob2_tags)(arguments["labels"])
        kinds, scheme = TagScheme.of(tags).kinds, TagScheme.of(known["labels"])
        names = dict(zip(places_by_name(kinds, scheme.kinds), kinds, strict=True))
        if not names.keys() - {None}:
            return None
        if is_exact is not None or not known.get("exact_tags"):
            return {**arguments, "labels": tags, "exact_tags": bool(is_exact)}
        # Beside IOB2's tags, the checkpoint may have others for a kind, such as S-PER.
        own = [
            tag.removesuffix(scheme.kinds[kind]) + names[kind]
            for tag, kind in zip(known["labels"], scheme.kind_of, strict=True)
            if kind in names
        ]
        return {**arguments, "labels": [*dict.fromkeys(tags + own)], "exact_tags": True}

    @property
    def _given_labels(self) -> list[str]:
        return self.kinds

    def _new_network(self, **settings: Any) -> keras.Model:
        return WordEncoder.for_pieces(self.tokenizer.pieces, **settings)

    def _compute(self, ids: Tensor, training: bool | None) -> Tensor:
        return self._by_windows(
            ids, lambda x: self._through_head(self.network(x, training=training))
        )

    def infer(self, ids: Tensor, options: None = None) -> dict[str, Tensor]:
        def read(windows: Tensor) -> Tensor:
            return self._infer_tokens(windows, self._through_head, len(self.labels))

        return {"logits": self._by_windows(fill_padding(ids, self.tokenizer.filler_id), read)}

    def _by_windows(self, ids: Tensor, read: Callable[[Tensor], Tensor]) -> Tensor:
        """Windows start every half window. A token is read in the one where it is most central."""
        size, (batch, length) = self.max_length, ops.shape(ids)
        if isinstance(length, int) and length <= size:
            return read(ids)
        stride = max(size // 2, 1)
        width, count = smaller(length, size), larger(length - size + stride - 1, 0) // stride + 1
        columns = ops.expand_dims(ops.arange(count, dtype="int32") * stride, 1)
        columns = columns + ops.arange(width, dtype="int32")  # (count, width)
        windows = ops.take(ids, ops.minimum(columns, length - 1), axis=1)
        pad_id = self.tokenizer.pad_id
        real = ops.sum(ops.cast(ops.not_equal(ids, pad_id), "int32"), axis=1, keepdims=True)
        windows = self._framed(ops.where(columns < length, windows, pad_id), columns, real)
        logits = read(ops.reshape(windows, (-1, width)))

        # A row's last window depends on its own length, so that padding changes nothing.
        last = ops.maximum(real - size + stride - 1, 0) // stride
        positions = ops.arange(length, dtype="int32")
        chosen = ops.minimum(ops.maximum(positions - (size - stride) // 2, 0) // stride, last)
        places = chosen * width + ops.minimum(positions - chosen * stride, width - 1)
        return pick(ops.reshape(logits, (batch, -1, len(self.labels))), places)

    def _framed(self, windows: Tensor, columns: Tensor, real: Tensor) -> Tensor:
        """A checkpoint has only seen texts between tokens such as [CLS] and [SEP].

        They replace the tokens at a window's cut edges, which are read in another window.
        """
        frame = self.tokenizer.frame
        if not (frame.opening and frame.closing):
            return windows
        offsets = columns - columns[:, :1]
        opens = ops.logical_and(ops.equal(offsets, 0), columns > 0)
        goes_on = columns < ops.expand_dims(real, 2) - 1
        closes = ops.logical_and(ops.equal(offsets, self.max_length - 1), goes_on)
        return ops.where(closes, frame.closing[-1], ops.where(opens, frame.opening[0], windows))

    def _attention_source(self, text: str) -> tuple[list[list[int]], str]:
        (words,), found = self._split([text]), []

        def note_windows(windows: Tensor) -> Tensor:
            found.extend(ops.convert_to_numpy(windows).tolist())
            return ops.zeros((*windows.shape, len(self.labels)))

        self._by_windows(ops.array([words.ids], "int32"), note_windows)
        while len(found[-1]) > 1 and found[-1][-1] == self.tokenizer.pad_id:
            found[-1].pop()
        return found, ""

    def _default_loss(self) -> keras.Loss:
        return keras.losses.SparseCategoricalCrossentropy(
            from_logits=True, reduction="mean_with_sample_weight"
        )

    def _default_metrics(self) -> list[Any]:
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]

    def _token_weights(self, y: Tensor, sample_weight: Tensor | None) -> Tensor | None:
        return sample_weight

    def _output_kind(self) -> OutputKind:
        return "classes"

    def _class_weights(self, class_weight: Any, from_text: bool) -> Floats:
        """A key is a kind of entity, a tag, or a tag's index."""
        kinds = [tag[2:] if PREFIXED_TAG.match(tag) else tag for tag in self.labels]
        names = list(zip(range(len(kinds)), self.labels, kinds, strict=True))
        return class_weight_table(
            class_weight, len(names), lambda key: [own[0] for own in names if key in own]
        )

    def _learn_from(self, x: Any, y: Any) -> None:
        if not isinstance(x, Batches):
            return
        cuts = x.facts["cuts"]
        seen = cuts.counted(x.is_kept())
        self.affixes = learn_affixes(seen, plain(self.affixes), cuts.vocabulary)
        missed = Counter[str]()
        for side in SIDES:
            for (word, cut), count in seen[side].items():
                if (cut or self.affixes) and cut != cut_of(word, side, self.affixes):
                    missed[word] += count
        if missed:
            _log.warning(
                "Entities that begin or end where no shared prefix or suffix marks it, "
                f"which cannot be learned: {missed.total():,}, as in {next(iter(missed))!r:.60}."
            )

    def save_own_variables(self, store: Any) -> None:
        """The affixes are learned too, so a file of weights alone holds them."""
        if self.affixes:
            store["affixes"] = np.frombuffer(json.dumps(plain(self.affixes)).encode(), np.uint8)

    def load_own_variables(self, store: Any) -> None:
        if "affixes" in store.keys():  # noqa: SIM118 (Keras's store is no dictionary.)
            self.affixes = json.loads(np.array(store["affixes"]).tobytes())

    @counting_unspelled()
    def dataset(
        self,
        texts: Iterable[str],
        entities: Iterable[Iterable[Any]],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `(ids, tag_indices, weights)`, in which only a word's first subword counts.

        Args:
            texts: Sentences or documents. Blank ones are left out, and counted.
            entities: Each text's spans, as `(start, end, label)` or dictionaries with those keys.
            batch_size: Texts in a batch: 64, or 32 from a checkpoint. Above 64 tokens, longer
                texts come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        cuts = SeenCuts()
        work = functools.partial(self._examples, cuts=cuts)
        examples = in_aligned_runs(work, texts=texts, entities=entities)
        size = self._batch_size(batch_size, batch_tokens)
        batches = Batches(examples, size, seed, (self.tokenizer.filler_id, 0, 0))
        batches.facts["cuts"] = cuts
        if crowded := cuts.crowded:
            _log.warning(
                "Entities that share a word with the one before, which cannot be learned: "
                f"{crowded.total():,}, as in {next(iter(crowded))!r:.60}."
            )
        return batches

    def _examples(
        self, texts: list[str], entities: list[Any], cuts: SeenCuts
    ) -> Iterator[Example | None]:
        """It also adds each text to `cuts`."""
        indices = {tag: i for i, tag in enumerate(self.labels)}
        rows = zip(texts, self._split(as_texts(texts)), as_spans(texts, entities), strict=True)
        for text, words, spans in rows:
            targets, weights = [0] * len(words.ids), [0] * len(words.ids)
            for first, tag in zip(words.firsts, word_tags(words.spans, spans), strict=True):
                if tag not in indices:
                    name = tag if tag[2:] in (*self.kinds, "") else tag[2:]
                    raise ValueError(f"The label {name!r} is not among the model's labels.")
                targets[first], weights[first] = indices[tag], 1
            cuts.add(text, words.spans, spans)
            yield (words.ids, targets, weights) if words.firsts else None


def iob2_tags(labels: Iterable[str]) -> list[str]:
    """O, and then B and I for each kind of entity that `labels` name or tag."""
    names = [name for name in distinct_labels(labels) if name != OUTSIDE]
    if all(map(PREFIXED_TAG.match, names)):
        names = list(dict.fromkeys(name[2:] for name in names))
    if not names:
        raise ValueError("`labels` must hold at least one kind of entity.")
    return [OUTSIDE, *(f"{prefix}-{name}" for name in names for prefix in "BI")]

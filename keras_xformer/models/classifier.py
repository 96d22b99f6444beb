"""The classification task."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import keras
import numpy as np

from keras_xformer.backend import register
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.models.class_task import ClassTask, label_names
from keras_xformer.models.encoder_task import text_or_pair_batches
from keras_xformer.models.head_task import HeadArguments, TextHeadTask
from keras_xformer.tasks.classify import ClassificationMethods
from keras_xformer.tasks.text_or_pair import Text
from keras_xformer.training.datasets import Batches
from keras_xformer.training.keras_losses_and_metrics import metric_on_logits
from keras_xformer.training.losses import ClassCrossentropy
from keras_xformer.training.soft_labels import LabelCrossentropy

_RELEVANT = "relevant"  # A reranker's one label.


@register
class Classifier(ClassTask, TextHeadTask, ClassificationMethods):
    """Learns to label texts or pairs of texts. Called on ids, it gives `(batch, labels)` logits.

    Args:
        tokenizer: One trained with `lowercase=True` usually does best.
        labels: The names of the classes, or their number. 1 makes a reranker, whose one output
            says how relevant a pair's second text is to its first.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        multi_label: Whether a text may have any number of labels, and not exactly one.
        pairs: Whether the command line reads two texts from each line. `fit` turns it on when it
            is given pairs. While it is None, a line with a tab is a pair.
        activation: From a reranker's logit to its score: `"sigmoid"`, `"linear"` or `"tanh"`.
        pooling: `"mean"`, `"max"`, `"first"` or `"last"`, of the vectors of the real tokens.
        hidden_activation: That of a square layer, `hidden`, before the head. By default none.
        **arguments: See `HeadArguments`. A `network` maps ids to a vector for each token.
            `max_length` is 1,024 by default.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        labels: Iterable[Any] | int,
        preset: str | None = None,
        *,
        multi_label: bool = False,
        pairs: bool | None = False,
        activation: str | None = None,
        pooling: str = "mean",
        hidden_activation: str | None = None,
        **arguments: Unpack[HeadArguments],
    ) -> None:
        super().__init__(tokenizer, preset, hidden_activation=hidden_activation, **arguments)
        if _is_reranker(labels, multi_label):
            labels, multi_label, activation = [_RELEVANT], True, activation or "sigmoid"
        self.labels = label_names(labels)
        self.multi_label = multi_label
        self.pairs = pairs
        self.activation = activation
        if activation and not (self.can_rank and activation in ("sigmoid", "linear", "tanh")):
            raise ValueError(
                f"The activation {activation!r:.40} must be sigmoid, linear or tanh, and is for a "
                "model with one output."
            )
        self._check_labels()
        self._add_head(len(self.labels), pooling)
        self.build()

    @classmethod
    def _on_known_labels(
        cls, known: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """A reranker's head serves only a model with one output."""
        if _is_reranker(arguments["labels"], arguments.get("multi_label")):
            arguments = {**arguments, "labels": [_RELEVANT]}
        kept = super()._on_known_labels(known, arguments)
        return None if kept and known.get("activation") and len(kept["labels"]) > 1 else kept

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """A file of format 3 or earlier holds a loss and metrics that read no soft labels."""
        loss, metrics = (
            keras.saving.deserialize_keras_object(config.get(x))
            for x in ("loss", "weighted_metrics")
        )
        if type(loss) is ClassCrossentropy:
            loss = LabelCrossentropy(loss.label_smoothing)
        metrics = metrics and [metric_on_logits(x, self._output_kind()) for x in metrics]
        current = keras.saving.serialize_keras_object({"loss": loss, "weighted_metrics": metrics})
        super().compile_from_config(config | current)

    def _learn_from(self, x: Any, y: Any) -> None:
        if isinstance(x, Batches) and x.facts["has_pairs"]:
            self.pairs = True

    @counting_unspelled()
    def dataset(
        self,
        texts: Iterable[Text],
        labels: Iterable[Any],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `(ids, class_indices)`, or of `(ids, probabilities)` if soft or multi-label.

        Args:
            texts: Strings, or pairs of strings. Those with a blank side are left out, and counted.
            labels: Each one's label or, if multi-label, its list of labels. An integer is an index
                of `labels`, unless those are integers too. Or soft labels: a probability for each
                of the model's labels, as a vector or by name. With one output, it is a number from
                0 to 1.
            batch_size: Texts in a batch: 64, or 32 from a checkpoint. Above 64 tokens, longer
                texts come in smaller batches.
            batch_tokens: In place of `batch_size`: the most tokens on a side, padding included.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        reader, is_soft = self._label_reader(), False

        def targets(labels: list[Any]) -> Iterable[Any]:
            nonlocal is_soft
            if self.can_rank:
                return np.array(reader.gains(labels), np.float32)[:, None]
            found = reader.targets(labels)
            is_soft |= bool(reader.has_vectors and np.count_nonzero(found) > len(found))
            return found

        size, labels = self._batch_size(batch_size, batch_tokens), reader.rows_of(labels)
        batches = text_or_pair_batches(
            self, targets, size, seed, self.can_rank, texts=texts, labels=labels
        )
        is_one_hot = reader.has_vectors and not (self.multi_label or is_soft)
        return batches.with_class_indices() if is_one_hot else batches


def _is_reranker(labels: Iterable[Any] | int, multi_label: bool | None) -> bool:
    return isinstance(labels, int | np.integer) and labels == 1 and not multi_label

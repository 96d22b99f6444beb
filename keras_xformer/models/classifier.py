"""The classification task."""

from collections.abc import Iterable
from typing import Any, Unpack

import keras
import numpy as np

from keras_xformer.backend import Tensor, register
from keras_xformer.models.presets import TaskArguments
from keras_xformer.models.reader import Reader, distinct_labels
from keras_xformer.runtime.classification import ClassificationMethods, Text
from keras_xformer.runtime.methods import aligned
from keras_xformer.text.subwords import END_ID
from keras_xformer.text.tokenizer import Tokenizer
from keras_xformer.training.datasets import Batches
from keras_xformer.training.losses import ClassCrossentropy


@register
class Classifier(Reader, ClassificationMethods):
    """Learns to label texts or pairs of texts. Called on ids, it gives `(batch, labels)` logits.

    Args:
        tokenizer: One trained with `lowercase=True` usually does best.
        labels: The names of the classes.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        multi_label: Whether a text may have any number of labels, and not exactly one.
        pairs: Whether the command line reads two texts from each line. `dataset` turns it on when
            it is given pairs.
        **arguments: See `TaskArguments`. A `network` maps ids to a vector for each token, which
            are averaged. `max_length` is 1,024 by default.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        labels: Iterable[Any],
        preset: str | None = None,
        *,
        multi_label: bool = False,
        pairs: bool = False,
        **arguments: Unpack[TaskArguments],
    ) -> None:
        super().__init__(tokenizer, preset, **arguments)
        self.labels = distinct_labels(labels)
        self.multi_label = multi_label
        self.pairs = pairs
        if len(self.labels) < 2 and not multi_label:
            raise ValueError(f"A classifier needs two labels or more, but has {[*self.labels]}.")
        self.head = self._new_head(len(self.labels))
        self.build()

    def _compute(self, ids: Tensor, training: bool | None) -> Tensor:
        return self.head(self._pooled(ids, training))

    def _default_loss(self) -> keras.Loss:
        if self.multi_label:
            return keras.losses.BinaryCrossentropy(from_logits=True)
        return ClassCrossentropy(label_smoothing=0.1)

    def _default_metrics(self) -> list[Any]:
        if self.multi_label:
            return [keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)]
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]

    def dataset(
        self,
        texts: Iterable[Text],
        labels: Iterable[Any],
        batch_size: int = 64,
        *,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `(ids, class_indices)`, or of `(ids, zeros_and_ones)` if multi-label.

        Args:
            texts: Strings, or pairs of strings. Those with a blank side are left out, and counted.
            labels: Each one's label or, if multi-label, its list of labels.
            batch_size: Texts in a batch. Above 64 tokens, longer texts come in smaller batches.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        texts, labels = aligned(texts=texts, labels=labels)
        indices = {label: i for i, label in enumerate(self.labels)}
        examples = []
        for ids, names in zip(self._encode_texts(texts), self._label_sets(labels), strict=True):
            if unknown := names.difference(indices):
                raise ValueError(f"The label {min(unknown)!r} is not among the model's labels.")
            if self.multi_label:
                target = np.array([label in names for label in self.labels], np.float32)
            else:
                target = np.array(indices[names.pop()], np.int32)
            self.pairs |= ids.count(END_ID) > 1
            if END_ID not in (ids[0], ids[-2:][0]):  # No side is blank.
                examples.append((ids, target))
        return Batches(examples, batch_size, seed, num_dropped=len(texts) - len(examples))

"""What the Keras models that give labels share, whatever they read: losses, metrics, weights."""

from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from keras_xformer.inputs.texts import InputError
from keras_xformer.lazy_numpy import Floats
from keras_xformer.models.encoder_task import distinct_labels
from keras_xformer.models.task import Task
from keras_xformer.tasks.classes import ClassMethods
from keras_xformer.tasks.label_columns import places_by_name
from keras_xformer.tasks.labels import why_not_probabilities
from keras_xformer.training.feeding import class_weight_table
from keras_xformer.training.keras_losses_and_metrics import OutputKind
from keras_xformer.training.soft_labels import LabelCrossentropy


class ClassTask(Task, ClassMethods):
    """A task whose `head` gives a logit for each of its `labels`."""

    @classmethod
    def _on_known_labels(
        cls, known: Mapping[str, Any], arguments: Mapping[str, Any]
    ) -> dict[str, Any] | None:
        """The constructor's arguments, or None if they name no label of the `known` settings."""
        names = label_names(arguments["labels"])
        is_shared = set(places_by_name(names, known["labels"])) != {None}
        return {**arguments, "labels": names} if is_shared else None

    def _check_labels(self) -> None:
        if len(self.labels) < 2 and not self.multi_label:
            raise ValueError(f"A classifier needs two labels or more, but has {[*self.labels]}.")

    @property
    def _given_labels(self) -> list[str]:
        return list(self.labels)

    def _default_loss(self) -> keras.Loss:
        if self.multi_label:
            return keras.losses.BinaryCrossentropy(from_logits=True)
        return LabelCrossentropy(label_smoothing=0.1)

    def _default_metrics(self) -> list[Any]:
        if self.multi_label:
            return [keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)]
        return [keras.metrics.SparseCategoricalAccuracy("accuracy")]

    def _output_kind(self) -> OutputKind:
        return "labels" if self.multi_label else "text_classes"

    def _check_arrays(self, x: Any, y: Any = None) -> None:
        """Vectors beside a batch must be probabilities too, if the loss is the usual one."""
        super()._check_arrays(x)
        is_usual = type(self.loss) is type(self._default_loss())
        if is_usual and isinstance(y, np.ndarray) and y.shape[1:] == (len(self.labels),):
            for index, vector in enumerate(y):
                if problem := why_not_probabilities(vector, self.multi_label):
                    raise InputError("Label", index, problem)

    def _labels_in_order(self, y: Any, from_text: bool) -> Any:
        if from_text:
            return self._label_reader().rows_of(y)
        if not isinstance(columns := self._label_reader().by_label(y), Mapping):
            return columns
        given = {label: np.asarray(column, np.float32) for label, column in columns.items()}
        absent = np.zeros_like(next(iter(given.values())))
        return np.column_stack([given.get(label, absent) for label in self.labels])

    def _class_weights(self, class_weight: Any, from_text: bool) -> Floats:
        if self.multi_label:
            return super()._class_weights(class_weight, from_text)
        name_of, places = self._label_reader().name_of, {x: [i] for i, x in enumerate(self.labels)}

        def indices_of(key: Any) -> list[int]:
            if from_text or isinstance(key, str):
                return places.get(name_of(key), [])
            if key not in range(len(places)):  # Batches come with class indices.
                return []
            could_be_names = all(str(other) in places for other in class_weight)
            if could_be_names and places[str(key)] != [key]:
                raise ValueError(
                    f"`class_weight`'s key {key} could be the label of that name, or the index of "
                    f"{self.labels[key]!r}. Write the label's name as a string."
                )
            return [key]

        return class_weight_table(class_weight, len(places), indices_of)


def label_names(labels: Iterable[Any] | int) -> list[str]:
    """From a constructor's `labels`, which may be their number."""
    return distinct_labels(range(labels) if isinstance(labels, int | np.integer) else labels)

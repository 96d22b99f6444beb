"""How `keras-xformer train` makes and trains a task's model."""

import itertools
from collections.abc import Iterable
from typing import Any, ClassVar

from keras_xformer.tasks.specs.examples import Data


class Training:
    """A task's defaults, and what its model takes from the examples."""

    epochs: ClassVar[int]
    vocabulary_size: ClassVar[int]  # For the `tiny` preset.
    tokenizer_defaults: ClassVar[dict[str, Any]] = {"lowercase": True}
    model_defaults: ClassVar[dict[str, Any]] = {}  # From scratch only, like the next.
    dataset_defaults: ClassVar[dict[str, Any]] = {}
    trained_settings: ClassVar[dict[str, Any]] = {}  # Attributes of any model that it trains.

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        """What to learn a vocabulary from."""
        return itertools.chain(data[0], data[1])

    def head_arguments(self, data: Data) -> dict[str, Any]:
        """The arguments of the model that follow from its examples."""
        return {}

    def new_model_arguments(self, data: Data) -> dict[str, Any]:
        """Further ones, for a model from scratch."""
        return self.model_defaults

    def usual_epochs(self, data: Data) -> int:
        """For a model from scratch, on these examples."""
        return self.epochs

    def dataset(self, model: Any, data: Data, **options: Any) -> Any:
        return model.dataset(*data, **options)

    def validation_options(self, data: Data) -> dict[str, Any] | None:
        """Those of `score` after each epoch, or None if this data is not scored then."""
        return {}

    def deciding_measure(self, data: Data) -> str | None:
        """The key of `score` that picks the best epoch on this held-out data, such as `"chrf"`.

        With None, it is the first that is logged out of the list in `training/validation.py`.
        """
        return None


def class_arguments(labels: Iterable[Any]) -> dict[str, Any]:
    """`head_arguments`, from a column of labels or of lists of them."""
    multi_label = isinstance(next(iter(labels)), list)
    names = set(itertools.chain.from_iterable(labels) if multi_label else labels)
    return {"labels": names, "multi_label": multi_label}

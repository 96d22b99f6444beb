"""From the arguments of a task's `fit`, `evaluate` and `predict` to the batches that Keras gets."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.batching import check_batch_size
from keras_xformer.data.in_memory import is_tf_data
from keras_xformer.data.keras_forms import (
    TextData,
    holds_text,
    is_endless,
    readings,
    text_data,
)
from keras_xformer.data.lines import InputFile
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.texts import in_aligned_runs
from keras_xformer.training.datasets import Batches, TaskDataset, checked_weights
from keras_xformer.training.fit_call import FitArguments
from keras_xformer.training.pipelines import Reread, text_to_split
from keras_xformer.training.windows import Windows

_log = logging.getLogger(__name__)


class Feed(NamedTuple):
    """Keras's three arguments for data. Once `x` is a task's dataset, it holds the other two."""

    x: Any
    y: Any = None
    sample_weight: Any = None


def prepare_data(model: Any, call: FitArguments) -> None:
    """Turn the text among the arguments into datasets, which also take on the split and weights."""
    given, steps = Feed(call.x, call.y, call.sample_weight), call.steps_per_epoch
    epochs = call.epochs - call.initial_epoch
    batches = steps and steps * epochs
    splits = bool(call.validation_split) and call.validation_data is None
    later = None
    if is_tf_data(given.x) and holds_text(given.x):
        if splits:
            data = text_to_split(*given, batches)
        else:
            later = readings(*given, batches, max(epochs, 1))
            data = next(later)
        call.x = _first_dataset(model, data, call.batch_size, None)
    else:
        call.x, call.y, call.sample_weight = as_feed(model, given, call.batch_size, batches)
    is_dataset = isinstance(call.x, TaskDataset)
    from_text = is_dataset and not isinstance(given.x, TaskDataset)
    if from_text and not (call.shuffle or is_tf_data(given.x)):  # Keras never heeds it for those.
        how = "grouped by length and shuffled" if model.processor.takes_ids else "shuffled"
        _log.warning(f"{model.processor.noun.capitalize()}s are {how}, even with `shuffle=False`.")
    if is_dataset:
        call.shuffle = False  # It has its own order.
    window_steps = steps if from_text and isinstance(call.x, Windows) else None
    if window_steps:
        call.x.set_steps(window_steps)
        call.steps_per_epoch = None

    if call.validation_data is not None:
        size, steps = call.validation_batch_size or call.batch_size, call.validation_steps
        call.validation_data = _validation_data(model, call.validation_data, size, steps)
    elif splits and is_dataset:
        call.x, call.validation_data = call.x.split(call.validation_split)

    table = None
    if call.class_weight is not None:
        table = model._class_weights(call.class_weight, from_text)
        if is_dataset:
            call.x, call.class_weight = call.x.weighted_by_class(table), None
        else:
            call.class_weight = dict(enumerate(table.tolist()))

    def later_dataset(data: TextData, seed: int) -> TaskDataset:
        dataset = _dataset(model, data, call.batch_size, seed)
        if isinstance(dataset, Windows) and window_steps:
            dataset.set_steps(window_steps)
        if isinstance(dataset, Batches) and table is not None:
            return dataset.weighted_by_class(table)
        return dataset

    if later and epochs > 1 and not is_endless(given.x):  # That has been read for all epochs.
        call.x = Reread(call.x, later, later_dataset)


def as_feed(
    model: Any, given: Feed, batch_size: int | None, batches: int | None, seed: int | None = None
) -> Feed:
    """Inputs, such as texts, become the task's dataset. Batches, such as ids, stay as they are.

    Args:
        model: A task.
        given: The caller's data.
        batch_size: The caller's, if any.
        batches: How many batches will be used, if the caller has said so.
        seed: For the shuffling.
    """
    x, is_inputs = model.processor.inspected(given.x)
    y, weights = model._labels_in_order(given.y, is_inputs), given.sample_weight
    if is_inputs:
        data = model.processor.columns(x, y, weights, batches)
        return Feed(_first_dataset(model, data, batch_size, seed))
    if not isinstance(x, TaskDataset) or y is not None:
        return Feed(x, y, weights)
    return Feed(x if weights is None else x.weighted(weights))


def _first_dataset(
    model: Any, data: TextData, batch_size: int | None, seed: int | None
) -> TaskDataset:
    if batch_size is not None:
        check_batch_size(batch_size)
    dataset = _dataset(model, data, batch_size, seed)
    if dataset.num_dropped:
        _log.warning(f"Examples left out for being blank on a side: {dataset.num_dropped:,}.")
    return dataset


def _dataset(model: Any, data: TextData, batch_size: int | None, seed: int | None) -> TaskDataset:
    size = batch_size or data.batch_size
    dataset: TaskDataset = model._dataset_of(data.texts, data.labels, batch_size=size, seed=seed)
    return dataset if data.weights is None else dataset.weighted(data.weights)


def _validation_data(model: Any, data: Any, batch_size: int | None, batches: int | None) -> Any:
    """The same for Keras's `validation_data`, which is `x`, `(x, y)` or `(x, y, sample_weight)`."""
    is_tuple = isinstance(data, tuple) or (isinstance(data, list) and model._needs_labels)
    has_parts = is_tuple and 1 <= len(data) <= 3 and not isinstance(data[0], str | InputFile)
    given = Feed(*data) if has_parts else Feed(data)
    if not model._needs_labels and given.sample_weight is not None and holds_text(given.y):
        raise ValueError(
            "The third part of `validation_data` could be scores or weights. For scores, give "
            "`((first, second), scores)`, and for weights `((first, second), None, weights)`."
        )
    feed = as_feed(model, given, batch_size, batches, seed=0)
    return tuple(feed)[: len(data)] if has_parts and not isinstance(feed.x, TaskDataset) else feed.x


def class_weight_table(
    class_weight: Any, count: int, indices_of: Callable[[Any], list[int]]
) -> NDArray[np.float32]:
    """A weight for each of `count` classes, which is 1 unless a key of `class_weight` means it."""
    if not isinstance(class_weight, Mapping):
        raise TypeError(f"`class_weight` must be a dictionary, but is {class_weight!r:.60}.")
    table = np.ones(count)
    for key, weight in class_weight.items():
        if not (indices := indices_of(key)):
            raise ValueError(f"`class_weight` has {key!r}, which is not among the model's labels.")
        table[indices] = weight
    return checked_weights(table, "class_weight")


@counting_unspelled()
def batches_to_predict(
    model: Any, x: Any, batch_size: int | None, steps: int | None
) -> tuple[Batches, dict[int, list[int]]]:
    """Batches with a row for each text, and by their places the ids that one row cannot hold.

    Those are of blank texts and of texts that take several windows. A stand-in keeps their place.
    """
    texts, _, _, own_size = text_data(x, batches=steps)
    size = model._batch_size(own_size if batch_size is None else batch_size, None)
    rows = in_aligned_runs(model._encode_texts, texts=texts)
    stand_in, set_aside = model.tokenizer.encode("a")[: model.max_length], {}

    def examples() -> Iterator[tuple[list[int]]]:
        for place, ids in enumerate(itertools.islice(rows, steps and steps * size.rows)):
            if 0 < len(ids) <= model.max_length:
                yield (ids,)
            else:
                set_aside[place] = ids
                yield (stand_in,)

    return Batches(examples(), size, 0, [model.tokenizer.filler_id]), set_aside


def in_given_order(
    outputs: NDArray[Any], batches: Batches, numbers: NDArray[Any], blank_output: float
) -> NDArray[Any]:
    """The outputs for a dataset, whose rows had these `numbers`, in the order of its texts.

    A blank text gets a row too, unless the dataset is one side of a split.
    """
    places, rows = np.unique(numbers[: len(outputs)], return_index=True)
    if not batches.num_dropped or len(rows) + batches.num_dropped < batches.num_given:
        return outputs[rows]
    ordered = np.full((batches.num_given, *outputs.shape[1:]), blank_output, np.float32)
    ordered[places] = outputs[rows]
    return ordered


def refuse_text(x: Any, instead: str) -> None:
    """For the methods of Keras that take one batch as it is."""
    if holds_text(x):
        raise TypeError(
            f"This takes token ids, such as a batch of `dataset`. Text goes to `{instead}`."
        )

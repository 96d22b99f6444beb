"""The forms in which Keras users hand text to `fit`, `evaluate` and `predict`, as plain rows."""

import inspect
import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from keras_xformer.data.in_memory import aligned_runs, decoded, is_tf_data, peeked
from keras_xformer.data.lines import InputFile, Stream
from keras_xformer.lazy_numpy import np

_ROWS_LOOKED_AT = 16  # A column may begin with missing values.
_INFINITE = -1  # The cardinality of a `tf.data.Dataset` that repeats.


class TextData(NamedTuple):
    """Keras's `x`, `y` and `sample_weight`, with an item for each text or pair.

    Attributes:
        weights: Those of a `tf.data.Dataset` are complete only once the texts have been read.
        batch_size: That of a batched `tf.data.Dataset`.
    """

    texts: Iterable[Any]
    labels: Iterable[Any] | None = None
    weights: Any = None
    batch_size: int | None = None


def inspected(x: Any) -> tuple[Any, bool]:
    """What to use in place of `x`, which may be a generator, and whether it is text and not ids."""
    if not inspect.isgenerator(x):
        return x, isinstance(x, Iterator) or holds_text(x)  # Keras takes no other iterator.
    first, items = peeked(x)
    return (item for item in items), holds_text(first)


def holds_text(x: Any) -> bool:
    """Whether there are strings, files or messages in `x`. It takes nothing from an iterator."""
    if isinstance(x, str | bytes | InputFile):
        return True
    if is_tf_data(x):
        return any(spec.dtype.name == "string" for spec in _leaves(x.element_spec))
    if isinstance(x, Mapping):
        return holds_text(list(x.values()))
    if hasattr(x, "__array__"):
        if "int" in str(getattr(x, "dtype", "")):  # Ids, which may be on a GPU.
            return False
        return holds_text(np.asarray(x[:_ROWS_LOOKED_AT] if np.ndim(x) else x).tolist())
    if isinstance(x, Collection) or _is_streamed_column(x):
        return any(map(holds_text, itertools.islice(x, _ROWS_LOOKED_AT)))
    return False


def _is_streamed_column(x: Any) -> bool:
    """Whether it can be read again and again, and is none of the loaders that Keras knows."""
    is_loader = any(hasattr(x, name) for name in ("__len__", "num_batches", "element_spec"))
    return isinstance(x, Iterable) and not (isinstance(x, Iterator) or is_loader)


def text_data(x: Any, y: Any = None, weights: Any = None, batches: int | None = None) -> TextData:
    """Of lists, arrays, tensors, data frames or a `tf.data.Dataset`.

    `batches` is how many will be used, which lets a dataset repeat without end.
    """
    if is_tf_data(x):
        return next(readings(x, y, weights, batches, 1))
    _refuse_mapping(x)
    if _is_two_columns(x):
        first, second = _plain(x[0]), _plain(x[1])
        x = Stream(lambda: _paired(first, second))
    return TextData(_plain(x), _plain(y), weights)


def _paired(first: Iterable[Any], second: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    for run in aligned_runs(first=first, second=second):
        yield from zip(*run, strict=True)


def _is_two_columns(x: Any) -> bool:
    """Whether `x` is like `(first_texts, second_texts)`, and not a list of two texts or pairs."""
    if not (isinstance(x, list | tuple) and len(x) == 2):
        return False
    if any(isinstance(part, str | bytes | InputFile) or not holds_text(part) for part in x):
        return False
    if isinstance(x[0], list | tuple):
        is_lists_in_tuple = isinstance(x, tuple) and isinstance(x[0], list)
        return isinstance(x[0][0], str) and (len(x[0]) > 2 or is_lists_in_tuple)
    return not isinstance(x[0], Mapping)


def _plain(column: Any) -> Any:
    """An array, tensor or data frame as a list. One of shape `(rows, 1)` loses that last axis."""
    if not hasattr(column, "__array__"):
        return column
    array = np.asarray(column)
    return decoded(array[:, 0] if array.shape[1:] == (1,) else array)


def _refuse_mapping(x: Any) -> None:
    if isinstance(x, Mapping):
        raise TypeError(
            f"Expected texts, but got a dictionary of {', '.join(map(str, x))}. Give the texts "
            "and then their labels, as in `fit(texts, labels)` or a dataset of `(text, label)`."
        )


def _leaves(nested: Any) -> list[Any]:
    if not isinstance(nested, tuple | Mapping):
        return [nested]
    parts = nested.values() if isinstance(nested, Mapping) else nested
    return [leaf for part in parts for leaf in _leaves(part)]


def readings(
    dataset: Any, y: Any, weights: Any, batches: int | None, count: int
) -> Iterator[TextData]:
    """Up to `count` passes over a `tf.data.Dataset`. One that `batches` cuts short is the last.

    They share an iterator: under a global seed, each new one would draw the same random numbers.
    """
    if y is not None or weights is not None:
        raise ValueError("A `tf.data.Dataset` must hold its own labels and weights.")
    specs = dataset.element_spec
    if not isinstance(specs, tuple):
        specs, dataset = (specs,), dataset.map(lambda x: (x,))
    _refuse_mapping(specs[0])
    if len(specs) > 3:
        raise ValueError(f"Expected texts, labels and weights at most, but got {len(specs)} parts.")
    options = type(dataset.options())()
    options.experimental_optimization.inject_prefetch = False  # It warns if it waits for an epoch.
    numbered = dataset.enumerate().repeat(count).with_options(options).as_numpy_iterator()
    first, numbered = peeked(numbered)
    first = [element for _, element in first]
    # After `from_generator` or `py_function`, only the values show whether there are batches.
    is_batched = bool(first) and all(
        isinstance(x, np.ndarray) and x.ndim for x in _leaves(first[0])
    )
    shape = _leaves(specs)[0].shape
    if is_batched and (_leaves(first[0])[0].shape if shape.rank is None else shape) == (2,):
        raise ValueError(
            "Each element of the dataset could be a pair of texts or a batch of two. Batch it, "
            "without `drop_remainder`."
        )
    size = int(dataset.cardinality())  # It is negative unless it is known.
    limit = batches if is_batched and size < 0 else None
    if is_endless(dataset) and not limit:
        raise ValueError(
            "The dataset of texts never ends. Leave out `repeat()`, or batch it and say how many "
            "steps to take."
        )
    batch_size = len(_leaves(first[0])[0]) if is_batched else None
    passes = _passes(numbered, size, limit) if first else [iter(())]
    for elements in passes:
        yield _text_data_of(elements, len(specs), batch_size)


def is_endless(dataset: Any) -> bool:
    """Whether a `tf.data.Dataset` is known to repeat without end."""
    return int(dataset.cardinality()) == _INFINITE


def _passes(
    numbered: Iterable[tuple[int, Any]], size: int, limit: int | None
) -> Iterator[Iterator[Any]]:
    """Each begins at an element that has the number 0, and must be read before the next."""

    def until_limit() -> Iterator[tuple[int, Any]]:
        passes = 0
        for number, element in numbered:
            passes += int(number == 0)
            yield passes, element
            if number + 1 == limit:
                return
            if number + 1 == size:
                yield 0, None  # Ends this pass without beginning the next.

    for number, group in itertools.groupby(until_limit(), lambda item: item[0]):
        if number:
            yield (element for _, element in group)


def _text_data_of(elements: Iterator[Any], parts: int, batch_size: int | None) -> TextData:
    """In one pass, because a shuffled dataset has another order in each."""
    weights: list[Any] = []

    def rows() -> Iterator[Any]:
        for element in elements:
            for row in _unbatched(element) if batch_size else [_nested_values(element)]:
                text, *rest = row
                if isinstance(text, list) and len(text) == 1 and isinstance(text[0], str):
                    (text,) = text  # From a column of shape `(rows, 1)`.
                weights.extend(rest[1:])
                yield text, *rest

    if parts == 1:
        return TextData((row[0] for row in rows()), batch_size=batch_size)
    for_texts, for_labels = itertools.tee(rows())
    texts, labels = (row[0] for row in for_texts), (row[1] for row in for_labels)
    return TextData(texts, labels, weights if parts == 3 else None, batch_size)


def _nested_values(element: Any) -> Any:
    if isinstance(element, Mapping):
        return {name: _nested_values(part) for name, part in element.items()}
    if isinstance(element, tuple):
        return getattr(element, "_make", tuple)(map(_nested_values, element))
    return decoded(element)


def _unbatched(batch: Any) -> Iterable[Any]:
    """The rows of a batch, each nested as the batch is."""
    if isinstance(batch, Mapping):
        rows = _unbatched(tuple(batch.values()))
        return (dict(zip(batch, row, strict=True)) for row in rows)
    if isinstance(batch, tuple):
        return map(getattr(batch, "_make", tuple), zip(*map(_unbatched, batch), strict=True))
    values: list[Any] = decoded(batch)
    return values

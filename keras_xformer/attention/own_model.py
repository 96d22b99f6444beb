"""The attention of a model that is not a task, on one example of whatever it takes."""

from collections.abc import Container, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.attention.collecting import (
    View,
    Weights,
    check_weight_count,
    kind_of,
    passing_on,
)
from keras_xformer.attention.reading import MAX_TOKENS, check_count, token_names
from keras_xformer.backend import Tensor
from keras_xformer.backend.inputs import known_inputs
from keras_xformer.backend.private import layers_of
from keras_xformer.inputs.tokenizer import Tokenizer

Names = list[str]


def own_views(
    model: keras.Layer, example: Any, tokenizer: Tokenizer | None
) -> dict[str, View[Weights]]:
    """A view for each kind and size of attention, with the names of any tokens."""
    inputs, arrays = _batch_of_one(model, example, tokenizer)
    views = numbered_views(model, inputs)
    named = [_token_names(model, array, tokenizer) for array in arrays]
    targets = sources = [names for names in named if names]
    if len(sources) == 1 < len(arrays) and "decoder" in views:
        sources = []  # The ids are the decoder's, and the source is an image or a sound.
    return {
        kind: View(
            _axis(queries, sources if kind.startswith("encoder") else targets[::-1]),
            _axis(keys, targets[::-1] if kind.startswith("decoder") else sources),
            layers,
        )
        for kind, (queries, keys, layers) in views.items()
    }


def numbered_views(
    model: keras.Layer, inputs: Any, kinds: Container[str] = ("encoder", "decoder", "cross")
) -> dict[str, View[Weights]]:
    """Those of a batch of one, whose queries and keys are named by their positions."""
    groups: dict[tuple[str, int, int], list[Weights]] = {}

    def take(layer: keras.Layer, weights: Tensor) -> None:
        if (kind := kind_of(layer)) and kind in kinds:
            heads = ops.convert_to_numpy(ops.cast(weights, "float32"))
            # A model that attends within windows or frames has folded them into the batch.
            kept = heads[0] if len(heads) == 1 else heads
            groups.setdefault((kind, heads.shape[2], heads.shape[3]), []).append(kept)
            check_weight_count(sum(x.size for layers in groups.values() for x in layers))

    if not model.built:  # Keras builds it by a symbolic call, which has no weights to show.
        model(inputs, training=False)
    with passing_on(take):
        model(inputs, training=False)
    if not groups:
        raise ValueError("The model has none of our attention layers.")

    views: dict[str, View[Weights]] = {}
    for (kind, rows, columns), layers in groups.items():
        count = 1 + sum(name.startswith(kind) for name in views)
        queries, keys = ([*map(str, range(size))] for size in (rows, columns))
        views[kind if count == 1 else f"{kind}_{count}"] = View(queries, keys, layers)
    return views


def _axis(numbers: Names, candidates: list[Names]) -> Names:
    """The tokens of the first input that has so many, or else the positions' numbers."""
    return next((names for names in candidates if len(names) == len(numbers)), numbers)


def _batch_of_one(
    model: keras.Layer, example: Any, tokenizer: Tokenizer | None
) -> tuple[Any, list[NDArray[Any]]]:
    """The inputs as the model takes them, and a flat list of their arrays."""
    known = known_inputs(model)
    specs: Any = known.structure if known else None
    if isinstance(example, Mapping):
        specs = specs if isinstance(specs, Mapping) else {}
        arrays = [_batched(model, x, specs.get(key), tokenizer) for key, x in example.items()]
        return dict(zip(example, map(_tensor, arrays), strict=True)), arrays
    if known is None:
        given = list(example) if _is_several(example) else [example]
        arrays = [_batched(model, x, None, tokenizer) for x in given]
        return [*map(_tensor, arrays)] if len(arrays) > 1 else _tensor(arrays[0]), arrays
    flat = keras.tree.flatten(specs)
    given = [example] if len(flat) == 1 else example
    if isinstance(specs, Mapping) and len(flat) > 1:
        raise ValueError(f"The model takes a dictionary of {', '.join(specs)}. Give one.")
    if len(flat) > 1 and not (_is_several(given) and len(given) == len(flat)):
        raise ValueError(f"The model has {len(flat)} inputs. Give a list of one example of each.")
    arrays = [_batched(model, x, spec, tokenizer) for x, spec in zip(given, flat, strict=True)]
    return keras.tree.pack_sequence_as(specs, [*map(_tensor, arrays)]), arrays


def _is_several(example: Any) -> bool:
    """Whether it lists inputs, and is not one input: a text, a row of ids or an array."""
    if not isinstance(example, list | tuple):
        return isinstance(example, np.ndarray) and example.ndim == 2 and example.dtype.kind == "i"
    return bool(example) and (isinstance(example[0], str) or np.ndim(example[0]) > 0)


def _batched(model: keras.Layer, value: Any, spec: Any, tokenizer: Tokenizer | None) -> Any:
    """One input, with a batch axis. It may have come with that, or without a last axis of 1."""
    if isinstance(value, list | tuple) and len(value) == 1 and isinstance(value[0], str):
        value = value[0]
    if isinstance(value, str) and tokenizer is not None:
        value = tokenizer.encode(value)
    elif isinstance(value, str) and all(x.compute_dtype != "string" for x in layers_of(model)):
        raise ValueError("For your own model, give `tokenizer` too, or the text's ids.")
    array = ops.convert_to_numpy(value) if ops.is_tensor(value) else np.asarray(value)
    if spec is None:
        is_batch = array.ndim == 2 and len(array) == 1
    else:
        is_batch = array.ndim == len(spec.shape)
    if is_batch and len(array) != 1:
        raise ValueError(f"Attention is shown for one example, but got a batch of {len(array)}.")
    array = array if is_batch else array[None]
    if spec is not None and array.ndim == len(spec.shape) - 1 and spec.shape[-1] == 1:
        array = array[..., None]
    if not array.size or _are_ids(array):
        check_count(array.size, MAX_TOKENS)
    return array


def _are_ids(array: NDArray[Any]) -> bool:
    """Sound comes in 16 bits."""
    return array.ndim == 2 and array.dtype.kind in "iu" and array.dtype != np.int16


def _tensor(array: NDArray[Any]) -> Tensor:
    if array.dtype.kind in "OU":
        return ops.convert_to_tensor(array.tolist(), "string")
    return ops.convert_to_tensor(array, "float32" if array.dtype.kind == "f" else None)


def _token_names(model: keras.Layer, array: NDArray[Any], tokenizer: Tokenizer | None) -> Names:
    """Empty for an input that has no tokens."""
    if _are_ids(array):
        ids = array[0].tolist()
        return token_names(tokenizer, ids) if tokenizer else [*map(str, ids)]
    if array.dtype.kind not in "OU":
        return []
    splitters = [x for x in layers_of(model) if isinstance(x, keras.layers.TextVectorization)]
    if not splitters:
        return [*map(str, array.ravel())]
    if len(splitters) > 1 or splitters[0].get_config()["output_mode"] != "int":
        return []
    vocabulary = splitters[0].get_vocabulary()
    return [str(vocabulary[i]) for i in ops.convert_to_numpy(splitters[0](_tensor(array)))[0]]

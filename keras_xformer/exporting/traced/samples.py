"""Made-up inputs, on which a user's model and its export are compared."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from keras_xformer.exporting.program import Input
from keras_xformer.exporting.traced.graph_facts import Lookup

Sample = dict[str, NDArray[Any]]

_UNKNOWN_WORDS = ["The", "cat,", "Zwölf", "猫"]
_ROUND = 32  # From this length on, sizes stay multiples of it, for models that halve them.


def sample_inputs(
    model: keras.Model,
    inputs: Sequence[Input],
    lookups: Mapping[str, Lookup | None],
    masks: Collection[str],
    batch: int,
    length: int,
) -> Sample:
    """Inputs whose dynamic axes have different sizes near `length`. Ids and masks end in 0."""
    random = np.random.default_rng(batch)
    axes = dict.fromkeys(
        size for spec in inputs for size in spec.shape[1:] if isinstance(size, str)
    )
    step = -1 if length < _ROUND else _ROUND
    sizes = {axis: max(1, length + i * step) for i, axis in enumerate(axes)} | {"batch": batch}
    tables = [w.shape[0] for w in model.weights if w.name == "embeddings"]
    sample = {}
    for spec in inputs:
        shape = [sizes[size] if isinstance(size, str) else size for size in spec.shape]
        lookup = lookups.get(spec.name)
        values: Any
        if spec.dtype == "string":
            values = _strings(lookup, shape, length, random)
        elif lookup:
            values = random.choice(lookup.layer.get_vocabulary(include_special_tokens=False), shape)
        elif "float" in spec.dtype and spec.name not in masks:
            values = random.normal(size=shape)
        else:
            end = 2 if spec.name in masks else max(min(tables, default=2), 2)
            values = random.integers(1, end, shape)
            if len(shape) > 1:
                values[-1, shape[1] // 2 + 1 :] = 0
        sample[spec.name] = values.astype(object if spec.dtype == "string" else spec.dtype)
    return sample


def _strings(
    lookup: Lookup | None, shape: list[int], length: int, random: np.random.Generator
) -> NDArray[Any]:
    """Words of the model's vocabulary or, if it splits them, texts of up to `length` words."""
    words = list(_UNKNOWN_WORDS)
    if lookup:
        known = lookup.layer.get_vocabulary(include_special_tokens=False)[:12]
        words = [*map(str, known), *(words if lookup.layer.num_oov_indices else [])]
    most = length if lookup and lookup.is_split else 1
    counts = np.linspace(most, 1, int(np.prod(shape))).astype(int)
    return np.array([" ".join(random.choice(words, n)) for n in counts], object).reshape(shape)

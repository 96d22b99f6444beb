"""Finding out, from one source, how to search a network that comes with no tokenizer."""

import contextlib
import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Shape, Tensor
from keras_xformer.backend.inputs import known_inputs
from keras_xformer.decoding.probing import (
    SOURCE_LENGTH,
    Array,
    Probe,
    padded_sources,
    trial_targets,
)
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.layers.positional_encoding import PositionalEncoding, position_limit
from keras_xformer.layers.recording import recording


@dataclasses.dataclass
class Discovery:
    """What a network has shown of itself."""

    probe: Probe
    vocabulary_size: int
    max_length: int  # Of a result.
    takes_ids: bool
    fixed_length: int | None  # The one length that its sources of ids must have, if any.
    source_positions: int  # How long a source is known to be allowed to be. It may be 0.


class _AsLogits(keras.layers.Layer):
    """A network whose targets have one fixed length, or which ends in a softmax."""

    def __init__(self, network: keras.Layer, length: int | None, filler_id: int) -> None:
        super().__init__(autocast=False)
        self.network, self.length, self.filler_id = network, length, filler_id
        self.has_softmax = False

    def build(self, input_shape: Shape) -> None:
        """The network builds itself."""

    def call(self, inputs: list[Tensor]) -> Tensor:
        sources, targets = inputs
        if self.length is None:
            outputs = self.network([sources, targets], training=False)
        else:
            rows, length = ops.shape(targets)
            filling = ops.zeros((rows, self.length), targets.dtype) + self.filler_id
            filled = ops.concatenate([targets, filling], axis=1)[:, : self.length]
            filled = ops.reshape(filled, (rows, self.length))
            outputs = self.network([sources, filled], training=False)[:, :length]
        if not self.has_softmax:
            return outputs
        return ops.maximum(ops.log(ops.cast(outputs, "float32")), IMPOSSIBLE / 10)


def discover(
    network: keras.Layer,
    source: Array,
    start_id: int,
    pad_id: int | None,
    rules: SearchRules,
    max_length: int,
) -> Discovery:
    """`source` is one that the network takes, with no batch axis."""
    declared = _declared_lengths(network)
    adapted = _AsLogits(network, declared[1], rules.filler_id)
    if source.ndim == 1 and declared[0] and pad_id is not None and source.dtype.kind == "i":
        source = np.pad(source, (0, max(declared[0] - len(source), 0)), constant_values=pad_id)
    # Its length tells the target's positions from the source's.
    target = np.full((1, 3 if source.shape[:1] == (2,) else 2), start_id, np.int32)
    with recording() as records:
        outputs = _outputs(adapted, source[None], target)
    if outputs.ndim != 3 or outputs.shape[:2] != target.shape:
        raise ValueError(
            "`network([sources, target_ids])` must return logits of shape (batch, target_length, "
            f"vocabulary), here (1, {target.shape[1]}, vocabulary), but gave {outputs.shape}."
        )
    size = outputs.shape[2]
    if (highest := max(start_id, pad_id or 0, *rules.end_ids)) >= size:
        raise ValueError(f"The network gives logits for {size} ids, which do not reach {highest}.")

    takes_ids = _are_ids(adapted, source, target)
    adapted.has_softmax = bool((outputs >= 0).all() and np.allclose(outputs.sum(2), 1, atol=0.01))
    limits = (max_length, declared[1], position_limit(records, target.shape[1]))
    max_length = min(filter(None, limits))
    searched = adapted if adapted.length or adapted.has_softmax else network

    def probe_on(sources: Array, pad_id: int | None) -> Probe:
        targets = trial_targets(size, rules, start_id)
        return Probe(searched, sources, pad_id, targets, max_length, trusts_ours=False).refresh()

    if not takes_ids:
        return Discovery(probe_on(_varied(source), None), size, max_length, False, None, 0)
    source = source.astype(np.int32)
    encodings = [x for x, inputs in records if inputs.shape[1] == len(source)]
    positions = position_limit(records, len(source)) or 2**30
    if not any(isinstance(layer, PositionalEncoding) for layer in encodings):
        positions = 0  # It may have a table of its own.
    words = np.append(source[source != pad_id], source[:1])
    if pad_id is None:
        return Discovery(probe_on(_varied(source), None), size, max_length, True, None, 0)
    for length in () if declared[0] else (SOURCE_LENGTH, 3):
        with contextlib.suppress(Exception):  # It has fewer positions, or takes only one length.
            probe = probe_on(padded_sources(_varied(np.resize(words, length)), pad_id), pad_id)
            probe.sees_padding  # noqa: B018
            return Discovery(probe, size, max_length, True, None, positions)
    return Discovery(probe_on(_varied(source), None), size, max_length, True, len(source), 0)


def _declared_lengths(network: keras.Layer) -> list[int | None]:
    """Those of the source and of the target, where a `keras.Input` fixes them."""
    if (known := known_inputs(network)) is None or not known.declared:
        return [None, None]
    if not isinstance(known.structure, list | tuple) or len(known.structure) != 2:
        raise ValueError("The network must take a list of two inputs: `[sources, target_ids]`.")
    return [spec.shape[1] if len(spec.shape) > 1 else None for spec in known.structure]


def _outputs(network: keras.Layer, sources: Array, targets: Array) -> Array:
    outputs = network([ops.convert_to_tensor(x) for x in (sources, targets)], training=False)
    if keras.tree.is_nested(outputs):
        raise ValueError("The network must return its logits alone, but has several outputs.")
    return np.asarray(ops.convert_to_numpy(ops.cast(outputs, "float32")))


def _are_ids(network: _AsLogits, source: Array, target: Array) -> bool:
    """A row of whole numbers may be ids or measurements. Only a lookup ignores a fraction."""
    if source.ndim != 1 or (source != np.round(source)).any() or (source < 0).any():
        return False
    fractions = np.where(np.isin(source, [0, network.filler_id]), 0, 0.25)  # Masks stay.
    with contextlib.suppress(Exception):  # It takes no floats at all.
        both = np.stack([source, source + fractions]).astype(np.float32)
        whole, moved = (_outputs(network, row[None], target) for row in both)
        return np.array_equal(whole, moved, equal_nan=True)
    return True


def _varied(source: Array) -> Array:
    """Three sources that differ, with the numbers of this one."""
    random: Any = np.random.default_rng(0)
    others = (random.permutation(source.ravel()).reshape(source.shape) for _ in range(2))
    return np.stack([source, *others])

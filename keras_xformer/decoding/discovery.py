"""Finding out, from one source, how to search a network that comes with no tokenizer."""

import bisect
import contextlib
import dataclasses
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Shape, Tensor
from keras_xformer.backend.inputs import known_inputs
from keras_xformer.backend.trials import for_trials, runs_as_graph
from keras_xformer.decoding.probing import (
    SOURCE_LENGTH,
    Array,
    Probe,
    as_array,
    padded_sources,
    trial_targets,
)
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.layers.positional_encoding import PositionalEncoding, position_limit
from keras_xformer.layers.recording import Records, recording

_CALL = "`network([sources, target_ids])`"
_WRAP = (
    "If yours takes other inputs, such as a dictionary, wrap it in a model that takes that list."
)


@dataclasses.dataclass
class Discovery:
    """What a network has shown of itself."""

    probe: Probe
    vocabulary_size: int
    max_length: int  # Of a result.
    takes_ids: bool
    fixed_length: int | None  # The one length that its sources of ids must have, if any.
    source_positions: int  # How long a source is known to be allowed to be. It may be 0.
    traces_any_length: bool  # Or else a graph is for one shape of source.


class _AsLogits(keras.layers.Layer):
    """A network whose targets have one fixed length, or which ends in a softmax."""

    def __init__(self, network: keras.Layer, filler_id: int) -> None:
        super().__init__(autocast=False, name="as_logits")
        self.network, self.filler_id = network, filler_id
        self.length: int | None = None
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
    word = 2 if pad_id == 1 else 1  # An id that any vocabulary has.
    adapted = _AsLogits(network, rules.filler_id)
    source = source if source.size else np.array([word], np.int32)
    source, target, outputs, records = _first_call(adapted, source, start_id, pad_id)
    size = outputs.shape[2]
    if (highest := max(start_id, pad_id or 0, *rules.end_ids)) >= size:
        raise ValueError(f"The network gives logits for {size} ids, which do not reach {highest}.")
    takes_ids = _are_ids(adapted, source, target, word)
    source = source.astype(np.int32) if takes_ids else source
    adapted.has_softmax = bool((outputs >= 0).all() and np.allclose(outputs.sum(2), 1, atol=0.01))
    limits = (max_length, adapted.length, position_limit(records, target.shape[1]))
    max_length = _longest_target(adapted, source, start_id, min(filter(None, limits)))

    may_pad = takes_ids and pad_id is not None
    padded = _padded_trials(adapted, source, target, pad_id, word) if may_pad else None
    sources = _varied(source) if padded is None else padded
    shorter = sources[:1] if padded is None else sources[:1, :-1]
    traces_any_length = runs_as_graph(adapted, shorter, target, free_axes=2)
    if not (traces_any_length or runs_as_graph(adapted, shorter, target, free_axes=1)):
        adapted.length = max_length  # Its `call` needs the target's length as a Python number.

    probe = Probe(
        adapted if adapted.length or adapted.has_softmax else network,
        sources,
        None if padded is None else pad_id,
        trial_targets(size, rules, start_id),
        max_length,
        trusts_ours=False,
    )
    return Discovery(
        probe.refresh(),
        size,
        max_length,
        takes_ids,
        fixed_length=len(source) if may_pad and padded is None else None,
        source_positions=0 if padded is None else _source_positions(records, len(source)),
        traces_any_length=traces_any_length,
    )


def _first_call(
    adapted: _AsLogits, source: Array, start_id: int, pad_id: int | None
) -> tuple[Array, Array, Array, Records]:
    """A source and a target that the network takes, its outputs, and what it recorded."""
    failures = []
    for source_length, target_length in _lengths_to_try(adapted.network):
        adapted.length = target_length
        if source.ndim == 1 and source_length and pad_id is not None:
            source = np.pad(
                source, (0, max(source_length - len(source), 0)), constant_values=pad_id
            )
        # Its length tells the target's positions from the source's.
        target = np.full((1, 3 if source.shape[:1] == (2,) else 2), start_id, np.int32)
        try:
            with recording() as records:
                outputs = _outputs(adapted, source[None], target)
        except Exception as error:  # A caller's `call` may raise any type.
            failures.append(error)
            continue
        if outputs.ndim != 3 or outputs.shape[:2] != target.shape:
            raise ValueError(
                f"{_CALL} must return logits of shape (batch, target_length, vocabulary), here "
                f"(1, {target.shape[1]}, vocabulary), but gave {outputs.shape}."
            )
        return source, target, outputs, records
    raise ValueError(
        f"{_CALL} fails for a source of shape {source.shape}. {_WRAP} {failures[0]}"
    ) from failures[0]


def _lengths_to_try(network: keras.Layer) -> list[list[int | None]]:
    """Of the source and the target: as declared, or any, or as in the network's first call."""
    if (known := known_inputs(network)) is None:
        return [[None, None]]
    if not isinstance(known.structure, list | tuple) or len(known.structure) != 2:
        raise ValueError(f"The search calls {_CALL}. {_WRAP}")
    lengths = [spec.shape[1] if len(spec.shape) > 1 else None for spec in known.structure]
    return [lengths] if known.declared else [[None, None], lengths]


def _outputs(network: keras.Layer, sources: Array, targets: Array) -> Array:
    outputs = network([ops.convert_to_tensor(x) for x in (sources, targets)], training=False)
    if keras.tree.is_nested(outputs):
        raise ValueError("It has several outputs, and must return its logits alone.")
    return as_array(outputs)


def _are_ids(network: keras.Layer, source: Array, target: Array, word: int) -> bool:
    """A row of whole numbers may be ids or measurements. Only a lookup ignores a fraction."""
    if source.ndim != 1 or (source != np.round(source)).any() or (source < 0).any():
        return False
    with contextlib.suppress(Exception):  # It takes no floats at all.
        rows = (np.full((1, len(source)), x, np.float32) for x in (word, word + 0.25))
        whole, moved = (_outputs(network, row, target) for row in rows)
        return np.array_equal(whole, moved, equal_nan=True)
    return True


def _runs(network: keras.Layer, sources: Array, targets: Array) -> bool:
    """Past its table, a lookup fails or gives NaN."""
    with contextlib.suppress(Exception):
        outputs = for_trials(network, network)([sources, targets])
        return not np.isnan(as_array(outputs)).any()
    return False


def _longest_target(network: keras.Layer, source: Array, start_id: int, most: int) -> int:
    """`most`, unless the network has a table of its own with fewer positions."""

    def fails(length: int) -> bool:
        return not _runs(network, source[None], np.full((1, length), start_id, np.int32))

    if not fails(most) or fails(1):
        return most
    return bisect.bisect(range(1, most), False, key=fails)


def _padded_trials(
    network: _AsLogits, source: Array, target: Array, pad_id: Any, word: int
) -> Array | None:
    """Sources with padding for a probe, or None if the network takes only one length of ids."""
    if _lengths_to_try(network.network)[0][0]:
        return None
    words = np.append(source[source != pad_id], word)
    for length in (SOURCE_LENGTH, 3):  # It may have few positions.
        sources = padded_sources(_varied(np.resize(words, length)), pad_id)
        if all(_runs(network, sources[:1, :end], target) for end in (length, 2)):
            return sources
    return None


def _source_positions(records: Records, length: int) -> int:
    """With no `PositionalEncoding` on its source, a network may have a table of any size."""
    if any(isinstance(x, PositionalEncoding) and given.shape[1] == length for x, given in records):
        return position_limit(records, length) or 2**30
    return 0


def _varied(source: Array) -> Array:
    """Three sources that differ, with the numbers of this one."""
    random: Any = np.random.default_rng(0)
    others = (random.permutation(source.ravel()).reshape(source.shape) for _ in range(2))
    return np.stack([source, *others])

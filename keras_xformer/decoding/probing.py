"""Trying a caller's network on its real weights: what it sees, and whether a cache suits it.

Untrained weights can hide what trained ones show, so all is tried again once they have changed.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray

from keras_xformer.backend import FIXED_SHAPES, Tensor
from keras_xformer.backend.devices import gpus
from keras_xformer.backend.private import layers_of
from keras_xformer.backend.trials import fingerprint, for_trials, trace
from keras_xformer.decoding.caching import (
    CachedDecoder,
    CachedEncoderDecoder,
    Survey,
    Uncached,
    plan_from,
)
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.decoding.searches import has_cache
from keras_xformer.layers.interception import intercepted_by

_log = logging.getLogger(__name__)

Array = NDArray[Any]
Targets = Callable[[int, int], Array]  # Gives ids of so many rows and tokens.

SOURCE_LENGTH = 8  # Of the sources of ids that a probe is given.

# Target lengths. A mask or a bias by position is tried at the full length, up to the last of these.
_SHORT, _LONG, _LONGEST = 8, 256, 4096

_HIDDEN = -1e4  # A logit below it stands for minus infinity.

# Rounding stays below the sum of these shares of the outputs' spread and of their size. A GPU
# multiplies float32 with 10 bits.
_TOLERANCES = {"float32": (1e-4, 2e-6), "10 bits": (1e-2, 5e-4), "7 bits": (5e-2, 4e-3)}

_KERAS_PARTS = tuple(
    getattr(keras.layers, name)
    for name in "Dense Dropout Embedding Identity LayerNormalization ReversibleEmbedding".split()
)

_SEES_PADDING = (
    "Padding changes the network's outputs, so a text's result would depend on its batch. Id {} "
    "pads, and its mask must reach every attention. An `Embedding` needs `mask_zero=True`. "
    "Arithmetic drops the mask, so scale with `PositionalEncoding(input_scale=...)` and add with "
    "`keras.layers.Add`, or pass `mask=` and `context_mask=` yourself. Before a convolution or a "
    "pooling, set the padding to zero."
)
_SEES_LATER_TOKENS = (
    "The network's logits depend on later target tokens, so it would learn to copy them. On the "
    'target, use `DecoderBlock` or `use_causal_mask=True`, `padding="causal"` in a convolution, '
    "and no pooling."
)


def _is_built_in(layer: keras.Layer) -> bool:
    """Whether presets and checkpoints have such layers."""
    return type(layer).__module__.startswith("keras_xformer.") or type(layer) in _KERAS_PARTS


def trial_ids(size: int, banned: Sequence[int], rows: int, length: int) -> Array:
    """Ids of a vocabulary. Each row has both of its ends, where the special tokens lie."""
    ids = np.setdiff1d(np.arange(size), banned)
    random = np.random.default_rng(0)
    ends = np.concatenate([ids[: length // 3], ids[::-1][: length // 3]])
    chosen = ([*ends, *random.choice(ids, length - len(ends))] for _ in range(rows))
    return np.array([*map(random.permutation, chosen)], np.int32)


def padded_sources(ids: Array, pad_id: int) -> Array:
    """Three rows of ids, of which two now end in padding, after an odd and an even length."""
    length = ids.shape[1]
    kept = np.array([length, max(length - 3, 1), min(2, length)])
    return np.where(np.arange(length) < kept[:, None], ids, pad_id).astype(np.int32)


def trial_targets(size: int, rules: SearchRules, start_id: int | None) -> Targets:
    """Targets like those that a search with these rules can meet, after any start token."""
    banned = [rules.filler_id] if rules.filler_id in rules.banned_ids else []

    def targets(rows: int, length: int) -> Array:
        if start_id is None:
            return trial_ids(size, banned, rows, length)
        ids = trial_ids(size, banned, rows, length - 1)
        return np.pad(ids, ((0, 0), (1, 0)), constant_values=start_id)

    return targets


class Probe:
    """What is known of a network, for its weights at the last `refresh`.

    Args:
        network: It takes `sources`, target ids, or `[sources, target_ids]`.
        sources: A few that differ, if it takes any.
        pad_id: What pads some of them, if they are ids.
        targets: From `trial_targets`, if it takes any.
        max_length: The most target tokens that it will be given.
        trusts_ours: Whether a preset's or a checkpoint's network needs no trial.
    """

    def __init__(
        self,
        network: keras.Layer,
        sources: Array | None = None,
        pad_id: int | None = None,
        targets: Targets | None = None,
        max_length: int = 0,
        trusts_ours: bool = True,
    ) -> None:
        self.network, self._sources, self._pad_id = network, sources, pad_id
        self._targets, self._max_length = targets, max_length
        self._trusts_ours, self._is_built_in = trusts_ours, False
        self._state: Any = None
        self._adapters: list[Any] = []
        self._uncached = Uncached(network)
        self._trials: dict[Any, Callable[..., Any]] = {}
        self._has_told = False

    def refresh(self) -> "Probe":
        """Forget what was found, if the layers, their precision or their weights have changed."""
        layers = layers_of(self.network)
        parts = [(id(layer), layer.dtype_policy.name) for layer in layers]
        self._is_built_in = self._trusts_ours and all(map(_is_built_in, layers))
        state = (parts, None if self._is_built_in else fingerprint(self.network))
        if state != self._state:
            if self._state is None or parts != self._state[0]:
                self._trials, self._adapters = {}, []
            self._state = state
            for name in ("sees_padding", "sees_later_tokens", "decoder", "_tolerances"):
                vars(self).pop(name, None)
        return self

    def refuse_faults(self, error: type[ValueError] = ValueError) -> None:
        """Before training or exporting."""
        if self.sees_later_tokens:
            raise error(_SEES_LATER_TOKENS)
        if self.sees_padding:
            raise error(_SEES_PADDING.format(self._pad_id))

    @functools.cached_property
    def sees_padding(self) -> bool:
        """Whether a source gives other outputs when it is padded."""
        if self._is_built_in or self._sources is None or self._pad_id is None:
            return False
        sources, targets = self._sources, self._short_targets()
        padded = self._forward(sources, targets)
        for row, length in enumerate((sources != self._pad_id).sum(axis=1).tolist()):
            if 0 < length < sources.shape[1]:
                own = None if targets is None else targets[[row]]
                alone = self._forward(sources[[row], :length], own)
                if self._differs(padded[[row], : alone.shape[1]], alone):
                    return not self._is_random()
        return False

    @functools.cached_property
    def sees_later_tokens(self) -> bool:
        """Whether the first logits change when the target goes on."""
        if self._is_built_in or (targets := self._short_targets()) is None:
            return False
        whole = self._forward(self._sources, targets)
        for length in {min(2, whole.shape[1] - 1), min(3, whole.shape[1] - 1)} - {0}:
            if self._differs(whole[:, :length], self._forward(self._sources, targets[:, :length])):
                return not self._is_random()
        return False

    @functools.cached_property
    def decoder(self) -> Any:
        """The network in the quickest form that gives its logits, for the search."""
        if self._is_built_in or self._targets is None:
            return self.network
        if FIXED_SHAPES and self.sees_later_tokens:  # No shape may follow the target's length.
            raise ValueError(f"{_SEES_LATER_TOKENS} As it is, JAX cannot search it.")
        for form in self._cached_forms():
            with _unless_it_fails():
                if self._agrees(form):
                    return form
        if not self._has_told:
            self._has_told = True
            _log.info(
                "The search reads the whole target again for each token, since a KV cache would "
                "change this network's logits. A cache needs positions and all mixing of tokens "
                "to come from the layers of keras_xformer."
            )
        return self._uncached

    def _cached_forms(self) -> Iterator[Any]:
        """The quickest first."""
        network = self.network
        lacks_fixed = FIXED_SHAPES and self._sources is None and not hasattr(network, "fixed_cache")
        has_own = has_cache(network) and not lacks_fixed
        rereads = any(getattr(layer, "rereads", False) for layer in layers_of(network))
        if has_own and not rereads:
            yield network
        with _unless_it_fails():
            self._adapters = self._adapters or self._new_adapters()
        yield from self._adapters
        if has_own and rereads:
            yield network

    def _new_adapters(self) -> list[Any]:
        assert self._targets is not None
        surveys = Survey(), Survey()
        for length, survey in enumerate(surveys, 2):
            inputs = self._inputs(self._sources, self._targets(self._rows, length))
            inputs = keras.tree.map_structure(ops.convert_to_tensor, inputs)
            with intercepted_by(survey):
                trace(functools.partial(self._uncached, inputs))
        kind = CachedDecoder if self._sources is None else CachedEncoderDecoder
        plan = plan_from(*surveys, None if self._sources is None else self._rows)
        return [kind(self.network, plan._replace(keeps_masks=x)) for x in (False, True)]

    def _agrees(self, form: Any) -> bool:
        """Token by token with two beams, and then far into a target, for what reaches far back."""
        assert self._targets is not None
        sources, is_ours = self._sources, form.decode_step.__module__.startswith("keras_xformer.")
        reads_several = is_ours or sources is None  # A translator's own step takes only one token.
        short = min(_SHORT // 2 if reads_several else _SHORT, self._max_length)
        if not self._steps_agree(form, sources, self._targets(2 * self._rows, short), 1):
            return False
        has_pairs = form in self._adapters and form.plan.has_pairs
        long = self._max_length if has_pairs else min(_LONG, self._max_length)
        if long == short or not reads_several:
            return True
        first = None if sources is None else sources[:1]
        return long <= _LONGEST and self._steps_agree(form, first, self._targets(1, long), long - 2)

    def _steps_agree(self, form: Any, sources: Array | None, targets: Array, first: int) -> bool:
        """The first step reads `first` tokens, and each further one reads one."""
        rows, length = targets.shape
        capacity = length if FIXED_SHAPES else None
        if sources is None:
            expected, memory = self._forward(None, targets), []
            cache = form.fixed_cache(rows, capacity) if capacity else form.start_decoding(rows)
        else:
            expected = self._forward(sources.repeat(rows // len(sources), axis=0), targets)
            start = self._trial((id(form), rows), lambda x: form.start_decoding(x, rows, capacity))
            *memory, cache = start(sources)
        step, begin = self._trial(id(form), form.decode_step), 0
        for end in range(first, length + 1):
            logits, cache = step(targets[:, begin:end], np.int32(begin), *memory, cache)
            found = as_array(logits if sources is None else logits[:, -1])
            if not self._are_close(found, expected[:, end - 1]):
                return False
            begin = end
        return True

    @property
    def _rows(self) -> int:
        return 1 if self._sources is None else len(self._sources)

    def _short_targets(self) -> Array | None:
        if self._targets is None:
            return None
        return self._targets(self._rows, min(_SHORT, self._max_length))

    def _is_random(self) -> bool:
        """Whether equal rows differ, as with dropout that stays on. Then nothing can be told."""
        given = (self._sources, self._short_targets())
        outputs = self._forward(*(None if x is None else x[[0, 0]] for x in given))
        return self._differs(outputs[:1], outputs[1:])

    def _trial(self, key: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        if key not in self._trials:
            self._trials[key] = for_trials(self.network, function)
        return self._trials[key]

    def _inputs(self, sources: Array | None, targets: Array | None) -> Any:
        given = [x for x in (sources, targets) if x is not None]
        return given if len(given) > 1 else given[0]

    def _forward(self, sources: Array | None, targets: Array | None) -> Array:
        return as_array(self._trial("call", self._uncached)(self._inputs(sources, targets)))

    def _differs(self, found: Array, expected: Array) -> bool:
        """Of a network whose outputs are not finite anyway, nothing can be told."""
        is_finite = (expected < np.inf).all()
        return bool(is_finite and not self._are_close(found, expected))

    def _are_close(self, found: Array, expected: Array) -> bool:
        """At the worst token. What all of a token's logits share tells nothing, but is rounded."""
        found, expected = (np.where(x < _HIDDEN, 0, x) for x in (found, expected))
        error = np.sqrt(np.square(found - expected).mean(axis=-1).max())
        size = np.sqrt(np.square(expected).mean())
        spread = size if self._targets is None else expected.std(axis=-1).mean()
        return bool(error <= np.dot(self._tolerances, (spread, size)))

    @functools.cached_property
    def _tolerances(self) -> tuple[float, float]:
        layers = layers_of(self.network)
        if any(x.compute_dtype == "bfloat16" or x.quantization_mode for x in layers):
            return _TOLERANCES["7 bits"]
        is_half = any(x.compute_dtype == "float16" for x in layers)
        return _TOLERANCES["10 bits" if is_half or gpus() else "float32"]


@contextlib.contextmanager
def _unless_it_fails() -> Iterator[None]:
    """A caller's `call` may fail in any way on a single token. It then gets no cache."""
    try:
        yield
    except Exception:
        _log.debug("A cached step failed.", exc_info=True)


def as_array(x: Tensor) -> Array:
    """In float32."""
    return np.asarray(ops.convert_to_numpy(ops.cast(x, "float32")))

"""A KV cache for a network that has only `call`.

A step runs that `call` on the new tokens alone, while an `Interceptor` makes up for the rest. Our
layers on the source give what they gave at the start, and those on the target get a position and a
cache. Any other layer that mixes positions makes the result wrong, so `probing.py` compares it with
the plain network before it is used.
"""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.backend.private import mask_of, with_mask
from keras_xformer.layers.attention import KeyValues, PreallocatedKeyValues, owners_of, write
from keras_xformer.layers.interception import Interceptor, intercepted_by

# One for each self-attention on the target. With `keeps_masks`, each is followed by its keys' mask.
Cache = tuple[KeyValues, ...]


class Side(enum.Enum):
    """What a call of one of our layers reads."""

    SOURCE = enum.auto()  # It has a row for each source, and is replayed.
    TARGET = enum.auto()
    OTHER = enum.auto()  # Neither, such as a table of queries. It runs as it is.


class Plan(NamedTuple):
    """What a network's `call` does with our layers."""

    calls: list[tuple[keras.Layer, Side]]  # In order. Only the target's have their inner calls too.
    attentions: list[Any]  # The self-attentions on the target.
    has_pairs: bool  # Whether the target's attention has masks or biases for single queries.
    keeps_masks: bool = False  # It costs time, and only a target that holds padding needs it.


class Memory(NamedTuple):
    """What is kept of the sources. Each tensor has a row for each source."""

    sources: Tensor
    outputs: list[tuple[Tensor, ...]]  # Of each call on the source, and then any Keras mask.
    contexts: list[tuple[Any, ...]]  # Each cross-attention's keys and values, and then any mask.


class Survey(Interceptor):
    """Notes each call of our layers."""

    class Call:
        def __init__(self, layer: keras.Layer, parent: "Survey.Call | None") -> None:
            self.layer, self.parent = layer, parent
            self.shapes: list[tuple[int, ...]] = []  # Of its outputs.
            self.attentions, self.has_pairs = 0, False

    def __init__(self) -> None:
        self.calls: list[Survey.Call] = []
        self._running: Any = None

    def call(self, layer: Any, run: Callable[[], Tensor]) -> Tensor:
        self._running = call = Survey.Call(layer, self._running)
        self.calls.append(call)
        outputs = run()
        call.shapes = [tuple(x.shape) for x in keras.tree.flatten(outputs)]
        self._running = call.parent
        return outputs

    def self_attention(
        self, layer: Any, inputs: Tensor, mask: Tensor | None, bias: Tensor | None, training: Any
    ) -> Tensor:
        self._running.attentions += 1
        self._running.has_pairs |= bias is not None or (mask is not None and mask.shape[2] != 1)
        return super().self_attention(layer, inputs, mask, bias, training)

    def memory(self, layer: Any, context: Tensor, mask: Tensor | None, has_pairs: bool) -> Any:
        by_position = layer.position_mask(1, 1, 0) is not None
        self._running.has_pairs |= has_pairs or by_position
        return super().memory(layer, context, mask, has_pairs)


def plan_from(short: Survey, long: Survey, rows: int | None) -> Plan:
    """From two runs that differ in the target's length, on so many sources if there are any."""
    calls, attentions, has_pairs = [], [], False
    followed: set[Survey.Call | None] = {None}
    for other, call in zip(short.calls, long.calls, strict=True):
        if call.parent not in followed:
            continue
        if call.shapes != other.shapes:
            calls.append((call.layer, Side.TARGET))
            followed.add(call)
            attentions += [call.layer] * call.attentions
            has_pairs |= call.has_pairs
        elif [shape[:1] for shape in call.shapes] == [(rows,)]:
            calls.append((call.layer, Side.SOURCE))
        else:
            calls.append((call.layer, Side.OTHER))
    return Plan(calls, attentions, has_pairs)


class _Following(Interceptor):
    """Follows a plan through one `call` of its network."""

    def __init__(self, plan: Plan) -> None:
        self._calls = iter(plan.calls)

    def call(self, layer: Any, run: Callable[[], Tensor]) -> Tensor:
        planned, side = next(self._calls, (None, None))
        if planned is not layer:
            raise ValueError("The network calls other layers for other inputs.")
        if side is Side.TARGET:
            return run()
        with intercepted_by(Interceptor()):
            return self._on_source(run) if side is Side.SOURCE else run()

    def _on_source(self, run: Callable[[], Tensor]) -> Tensor:
        raise NotImplementedError


class _Start(_Following):
    """Fills the memory."""

    def __init__(self, plan: Plan, sources: Tensor) -> None:
        super().__init__(plan)
        self.kept = Memory(sources, [], [])

    def _on_source(self, run: Callable[[], Tensor]) -> Tensor:
        outputs = run()
        self.kept.outputs.append(_and_any(outputs, mask_of(outputs)))
        return outputs

    def memory(self, layer: Any, context: Tensor, mask: Tensor | None, has_pairs: bool) -> Any:
        memory, mask = super().memory(layer, context, mask, has_pairs)
        self.kept.contexts.append(_and_any(memory, mask))
        return memory, mask


class _Step(_Following):
    """Reads the memory, and adds to the cache."""

    def __init__(
        self, plan: Plan, position: Tensor, cache: Cache, memory: Memory | None, owners: Tensor
    ) -> None:
        super().__init__(plan)
        self._position, self._cache, self._owners = position, iter(cache), owners
        self._keeps_masks = plan.keeps_masks
        self._outputs = iter(memory.outputs if memory else ())
        self._contexts = iter(memory.contexts) if memory else None
        self.updated: list[KeyValues] = []

    def by_row(self, tensors: Any) -> Any:
        """With a row for each target. A graph drops this work wherever nothing reads it."""
        return keras.tree.map_structure(lambda x: ops.take(x, self._owners, axis=0), tensors)

    def _on_source(self, run: Callable[[], Tensor]) -> Tensor:
        return with_mask(*_or_none(self.by_row(next(self._outputs))))

    def position(self) -> Tensor:
        return self._position

    def self_attention(
        self, layer: Any, inputs: Tensor, mask: Tensor | None, bias: Tensor | None, training: Any
    ) -> Tensor:
        """The mask and the bias cover only the new tokens. The causal mask takes their place."""
        cache, masks = next(self._cache), []
        if self._keeps_masks:
            is_real = ops.ones_like(inputs[:, None, :, :1])  # (rows, 1, length, 1)
            if mask is not None:  # As the last token sees them.
                is_real = is_real * ops.cast(mask[:, :1, -1, :, None], is_real.dtype)
            new = KeyValues(*[ops.cast(is_real, layer.compute_dtype)] * 2)
            masks.append(write(next(self._cache), new, self._position))
        by_key = ops.transpose(masks[0].keys, (0, 1, 3, 2)) > 0 if masks else None
        outputs, _, cache = layer.run(inputs, by_key, cache, self._position)
        self.updated += [cache, *masks]
        return outputs

    def memory(self, layer: Any, context: Tensor, mask: Tensor | None, has_pairs: bool) -> Any:
        if self._contexts is None:
            return super().memory(layer, context, mask, has_pairs)
        kept = next(self._contexts)
        return _or_none(self.by_row(kept) if has_pairs else kept)


def _and_any(value: Any, mask: Tensor | None) -> tuple[Any, ...]:
    """A search takes rows of all that a memory holds, so it can hold no None."""
    return (value,) if mask is None else (value, mask)


def _or_none(pair: Sequence[Any]) -> tuple[Any, Tensor | None]:
    return pair[0], (pair[1] if len(pair) > 1 else None)


class Uncached:
    """A network's `call`, without any cache methods that it has."""

    def __init__(self, network: keras.Layer) -> None:
        self.network = network

    def __call__(self, inputs: Any, training: bool = False) -> Tensor:
        return self.network(inputs, training=training)


class _Cached(Uncached):
    def __init__(self, network: keras.Layer, plan: Plan) -> None:
        super().__init__(network)
        self.plan = plan

    def _empty_cache(self, rows: int | Tensor, capacity: int | None) -> Cache:
        cache: list[KeyValues] = []
        for layer in self.plan.attentions:
            cache.append(layer.empty_cache(rows, capacity))
            if self.plan.keeps_masks:
                zeros = ops.zeros((rows, 1, capacity or 0, 1), layer.compute_dtype)
                cache.append((PreallocatedKeyValues if capacity else KeyValues)(zeros, zeros))
        return tuple(cache)


class CachedDecoder(_Cached):
    """The cache methods of `kx.DecoderOnly`, for a network that maps ids to logits."""

    def start_decoding(self, rows: int | Tensor) -> Cache:
        return self._empty_cache(rows, None)

    def fixed_cache(self, rows: int | Tensor, capacity: int) -> Cache:
        return self._empty_cache(rows, capacity)

    def decode_step(self, ids: Tensor, position: Tensor, cache: Cache) -> tuple[Tensor, Cache]:
        step = _Step(self.plan, position, cache, None, None)
        with intercepted_by(step):
            return self(ids)[:, -1], tuple(step.updated)


class CachedEncoderDecoder(_Cached):
    """Those of `kx.EncoderDecoder`, for a network that maps `[sources, target_ids]` to logits."""

    def start_decoding(
        self, sources: Tensor, rows: int | Tensor, capacity: int | None = None
    ) -> tuple[Memory, Cache]:
        start = _Start(self.plan, sources)
        with intercepted_by(start):  # Nothing reads the logits of this one token.
            self([sources, ops.ones((ops.shape(sources)[0], 1), "int32")])
        return start.kept, self._empty_cache(rows, capacity)

    def decode_step(
        self, ids: Tensor, position: Tensor, memory: Memory, cache: Cache
    ) -> tuple[Tensor, Cache]:
        owners = owners_of(ops.shape(ids)[0], memory.sources)
        step = _Step(self.plan, position, cache, memory, owners)
        with intercepted_by(step):
            return self([step.by_row(memory.sources), ids]), tuple(step.updated)

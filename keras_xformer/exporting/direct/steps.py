"""One step of a language model and of a translator, inside the search's loop.

Beams never reorder the cache. Each step appends a slot for every beam of a sentence, and each beam
has a row that marks its ancestors' slots and hides the rest. Only those rows are reordered.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.direct.builder import END, FLOAT, Builder, LoopState, Symbol
from keras_xformer.exporting.direct.built_in import heads_of
from keras_xformer.exporting.direct.layers import KeysAndValues, Layers
from keras_xformer.exporting.direct.reading import PromptReader, Unread
from keras_xformer.exporting.program import value_of
from keras_xformer.generation.window import window_start
from keras_xformer.layers.relative_positions import RelativePositionBias
from keras_xformer.runtime.host_cache import KNOWN, WITH_CACHE, WITH_LOGITS, past_names

# For each head. A window that has moved is read in pieces that have no more numbers than these.
NUMBERS_IN_PIECE = 2**22


class StepRows(NamedTuple):
    """The search's `Rows`, as int64."""

    prefixes: Symbol
    position: Symbol
    sentences: Symbol
    origins: Symbol


def _slots_of(g: Builder, sentences: Symbol, batch: Symbol) -> Symbol:
    """For each sentence of the batch, its place among those that are not done, or 0."""
    zeros = g.ConstantOfShape(batch, value=ir.tensor(np.zeros(1, np.int64)))
    return g.ScatterElements(zeros, sentences, g.count_to(g.size(sentences, 0)))


def _new_cache(parts: Layers, loop: ir.Node, batch: Symbol) -> list[tuple[LoopState, LoopState]]:
    empty, g = parts.empty_part(batch), parts.g
    return [(LoopState(g, loop, empty, 5), LoopState(g, loop, empty, 5)) for _ in parts.blocks]


class DecoderSteps:
    """A language model's cache has three parts: a host's, the prompts', and the new tokens'.

    Only the last is loop state. If any prompt has unread tokens, the second part holds the first
    one's too. All parts keep a row for every sentence, and those that are done skip the products.
    """

    def __init__(self, parts: Layers, loop: ir.Node, context: int, given: Sequence[Symbol]) -> None:
        """Writes what comes before the loop."""
        g, (tokens, self._offsets, limits, first, beams) = parts.g, map(parts.g.integers, given)
        self._parts, self._context = parts, context
        self._inputs: Mapping[Any, ir.Value] = {x.name: x for x in g.model.graph.inputs}
        self._batch, self._first = g.size(tokens, 0), g.reshape(first, 1)
        start = self._window_start(self._first)
        self._counts = (self._first - start - self._offsets) * g.integers(limits > 0)
        self._has_host = g.size(g.symbol(self._inputs[KNOWN]), 0) > 0
        self._past = [
            (self._host_part(k), self._host_part(v)) for k, v in past_names(len(parts.blocks))
        ]
        unread = self._unread(tokens, start)
        is_read = g.ReduceMax(self._counts - unread.known) > 0

        def read() -> list[Symbol]:
            long_parts, new = PromptReader(parts, unread).write(g.integers(self._has_host))
            return [*(x for pair in long_parts for x in pair), new]

        def skip() -> list[Symbol]:
            return [parts.empty_part(self._batch)] * (2 * len(parts.blocks)) + [
                g.symbol(np.zeros(0))
            ]

        *flat, self._newly_read = g.choose(is_read, read, skip)
        self._read: list[KeysAndValues] = list(zip(flat[::2], flat[1::2], strict=True))
        in_past = unread.known * g.integers(g.Not(is_read))
        hidden = [
            g.Not(g.count_to(g.size(keys, 3)) < g.Unsqueeze(count, [1]))
            for (keys, _), count in ((self._past[0], in_past), (self._read[0], self._counts))
        ]
        self._beams = beams = g.reshape(beams, 1)
        # A token's rotation matrix serves all heads, of which there are about eight.
        each_token = (beams + 1) * context + parts.head_dim**2 // 8
        self._piece = g.Max(
            g.symbol(NUMBERS_IN_PIECE) // (g.Max(self._batch, 1) * beams * each_token), 1
        )
        self._first_start = start
        # The columns that the cache holds, from and up to.
        self._held = LoopState(g, loop, g.Cast(g.sizes(start, self._first), to=FLOAT), 1)
        ancestry = parts.hiding(g.Concat(*hidden, axis=1))
        self._long = g.size(ancestry, 1)
        by_beam = g.Gather(ancestry, g.count_to(self._batch * beams) // beams)
        self._ancestry = LoopState(g, loop, by_beam, 2)
        self._cache = _new_cache(parts, loop, self._batch)
        if any(parts.windows):
            long = [g.count_to(g.size(keys, 3)) for keys, _ in (self._past[0], self._read[0])]
            by_row = g.Expand(g.Cast(g.Concat(*long, axis=0), to=FLOAT), g.sizes(self._batch, 1))
            self._key_positions = LoopState(g, loop, by_row, 2)
        self.logits = LoopState(g, loop, g.symbol(np.zeros((0, 0))), 2)  # The last step's.

    def _host_part(self, name: str) -> Symbol:
        g, parts, given = self._parts.g, self._parts, self._parts.g.symbol(self._inputs[name])
        capacity = g.once("capacity", lambda: g.size(given, 2))
        return g.reshape(given, self._batch, parts.key_heads, 1, capacity, parts.head_dim)

    def _unread(self, tokens: Symbol, start: Symbol) -> Unread:
        """A cache holds a text's first tokens, so it is of no use once the window has moved."""
        g, parts, capacity = self._parts.g, self._parts, self._parts.g.size(self._past[0][0], 3)
        padded = g.Concat(self._inputs[KNOWN], self._counts * 0, axis=0)
        known = g.Min(g.Max(g.Slice(padded, [0], self._batch), 0), self._counts, capacity)
        begins, count = g.count_to(self._batch) * capacity, self._batch * capacity
        if (shared := self._inputs.get("cache")) is not None:  # One cache for all rows.
            length = g.size(g.symbol(shared), 2)
            # One token is left to read, since only reading brings this cache into the long part.
            known = g.Where(self._has_host, known, g.Max(g.Min(self._counts - 1, length), 0))
            begins, count = g.Where(self._has_host, begins, count), count + length

        def earlier(index: int) -> Symbol:
            pairs = g.Transpose(g.Concat(*self._past[index], axis=2), perm=[0, 3, 1, 2, 4])
            flat = g.reshape(pairs, self._batch * capacity, parts.key_heads, 2, parts.head_dim)
            if shared is None:
                return flat
            own = g.Transpose(g.Slice(shared, [2 * index], [2 * index + 2]), perm=[2, 1, 0, 3])
            return g.Concat(flat, own, axis=0)

        known = known * g.integers(g.Equal(start, 0))
        each = [functools.partial(earlier, index) for index in range(len(parts.blocks))]
        return Unread(tokens, self._offsets + start, known, self._counts, each, begins, count)

    def _window_start(self, position: Symbol) -> Symbol:
        start: Symbol = window_start(position, self._context, self._parts.g.Max)
        return start

    def step(self, rows: StepRows) -> Symbol:
        """Each row's last hidden vector. It reads one token, or a piece of a moved window."""
        g, parts, position = self._parts.g, self._parts, rows.position
        start, active = self._window_start(position), g.size(rows.sentences, 0)
        held_start, held_end = g.split(g.integers(self._held.current), [1, 1], 0)
        has_moved = start > held_start
        begin = g.Where(has_moved, start, held_end)
        end = g.Min(position + 1, begin + self._piece)
        self._held.update(g.Cast(g.sizes(start, end), to=FLOAT))
        self.is_behind = end < position + 1
        length, count = end - begin, g.size(rows.origins, 0)
        beams = count // active
        ids = g.reshape(g.Slice(rows.prefixes, begin, end, [1]), -1)
        origin = g.reshape(g.Gather(self._offsets, rows.sentences) + start, -1, 1, 1)
        positions = g.Expand(g.count_to(length) + begin - origin, g.sizes(active, beams, length))
        positions = g.reshape(positions, -1)

        kept = g.Where(has_moved, 0, END)
        ancestry = g.Slice(
            g.Gather(self._ancestry.current, rows.origins), [0], self._long + kept, [1]
        )
        ancestry = g.reshape(
            ancestry + parts.hiding(has_moved), active, beams, 1, g.size(ancestry, 1)
        )
        earlier = g.Expand(ancestry, g.sizes(1, 1, length, 1))
        slots = g.count_to(beams * length)
        asking = g.reshape(slots, 1, beams, length, 1)
        is_hidden = g.Or(slots > asking, slots < asking // length * length)
        own = g.Expand(parts.hiding(is_hidden), g.sizes(active, 1, 1, 1))
        bias = g.Concat(earlier, own, axis=3)  # (active, beams, length, keys)
        self._ancestry.update(g.reshape(g.Gather(bias, -1, axis=2), count, -1))
        places = _slots_of(g, rows.sentences, self._batch)
        bias = g.Gather(g.reshape(bias, active, 1, 1, beams * length, -1), places)
        to_batch = g.Unsqueeze(places * (beams * length), [1]) + slots
        biases = {None: bias} | self._windowed(bias, g.Gather(positions, to_batch), kept)

        def self_attention(index: int, x: Symbol) -> Symbol:
            attention = parts.blocks[index].self_attention
            queries, *new = parts.project_few(attention, x, positions, to_batch)
            keys, values = (
                state.update(g.Concat(g.Slice(state.current, [0], kept, [3]), part, axis=3))
                for state, part in zip(self._cache[index], new, strict=True)
            )
            seen = [self._past[index], self._read[index], (keys, values)]
            heads = parts.attend(queries, seen, biases[attention.sliding_window])
            heads = parts.join_heads(g.Gather(heads, rows.sentences), attention.query_dense.units)
            return parts.dense(attention.output_dense, heads)

        x = parts.embed(ids, positions)
        for index, block in enumerate(parts.blocks):
            x = parts.residual(
                block, block.self_attention_norm, x, functools.partial(self_attention, index)
            )
            x = parts.feed_forward(block, x)
        last = g.Gather(x, (g.count_to(count) + 1) * length - 1)
        return parts.norm(parts.network.decoder.output_norm, last)

    def _windowed(self, bias: Symbol, positions: Symbol, kept: Symbol) -> dict[int | None, Symbol]:
        """For each sliding window, the bias that also hides the keys which lie too far behind."""
        g, parts = self._parts.g, self._parts
        if not any(parts.windows):
            return {}
        new = g.Cast(positions, to=FLOAT)
        earlier = g.Slice(self._key_positions.current, [0], self._long + kept, [1])
        keys = self._key_positions.update(g.Concat(earlier, new, axis=1))
        behind = g.Unsqueeze(new, [1, 2, 4]) - g.Unsqueeze(keys, [1, 2, 3])
        windows = dict.fromkeys(filter(None, parts.windows))
        return {window: bias + parts.hiding(behind > window - 0.5) for window in windows}

    def for_host(self) -> Symbol:
        """In one vector, if a host keeps the cache: the new keys and values, and any logits."""
        g = self._parts.g

        def flattened() -> list[Symbol]:
            written = (g.reshape(state.last, -1) for pair in self._cache for state in pair)
            wanted = g.Where(g.Equal(g.reshape(g.symbol(self._inputs[WITH_LOGITS]), 1), 0), 0, END)
            logits = g.Slice(g.reshape(self.logits.last, -1), [0], wanted)
            return [g.Concat(self._newly_read, *written, logits, axis=0)]

        return g.choose(self._has_host, flattened, lambda: [g.symbol(np.zeros(0))])[0]

    def next_cache(self) -> Symbol:
        """The first row's keys and values, `(2 * blocks, key_heads, length, head_dim)`.

        They are those of its window. Of beams, they are those of the prompt that all share.
        """
        g, parts = self._parts.g, self._parts
        shape = (2 * len(parts.blocks), parts.key_heads, 0, parts.head_dim)

        def joined() -> list[Symbol]:
            has_moved = g.integers(g.Slice(self._held.last, [0], [1])) > self._first_start
            is_one = self._beams < 2
            prompt = g.Where(has_moved & is_one, 0, g.Slice(self._counts, [0], [1]))
            new = g.Where(is_one, END, g.integers(g.Not(has_moved)))
            rows = []
            for read, written in zip(self._read, self._cache, strict=True):
                for part, state in zip(read, written, strict=True):
                    both = (
                        g.Slice(x, [0, 0], g.sizes(1, count), [0, 3])
                        for x, count in ((part, prompt), (state.last, new))
                    )
                    rows.append(g.Concat(*both, axis=3))
            return [g.Squeeze(g.Concat(*rows, axis=0), [2])]

        is_declined = g.Equal(g.reshape(g.symbol(self._inputs[WITH_CACHE]), 1), 0)
        is_empty = g.Or(g.Or(self._has_host, is_declined), self._batch < 1)
        return g.choose(is_empty, lambda: [g.symbol(np.zeros(shape))], joined)[0]


class TranslatorSteps:
    """The sources' keys and values are never copied, and the cache holds only what beams can see.

    A sentence that is done leaves it, and so does a slot that has no descendant. Beams share all
    but their last few tokens, so that leaves little more than one beam's slots.
    """

    def __init__(self, parts: Layers, loop: ir.Node, context: int, given: Sequence[Symbol]) -> None:
        """Writes what comes before the loop."""
        g, (beams, is_real, *memory) = parts.g, given
        self._parts, self._batch = parts, g.size(is_real, 0)
        flat = [g.Unsqueeze(x, [2]) for x in memory]
        self._memory: list[KeysAndValues] = list(zip(flat[::2], flat[1::2], strict=True))
        self._source_bias = g.Unsqueeze(parts.hiding(g.Not(is_real)), [1, 2, 3])
        beams = g.reshape(g.integers(beams), 1)
        # For each beam and slot, 1 if the slot holds one of the beam's tokens.
        self._ancestry = LoopState(g, loop, g.ConstantOfShape(g.sizes(self._batch * beams, 0)), 2)
        self._places = LoopState(g, loop, g.Cast(g.count_to(self._batch), to=FLOAT), 1)
        self._cache = _new_cache(parts, loop, self._batch)

    def step(self, rows: StepRows) -> Symbol:
        """Each row's hidden vector, for one more token."""
        g, parts, position = self._parts.g, self._parts, rows.position
        active, count = g.size(rows.sentences, 0), g.size(rows.origins, 0)
        beams = count // active
        staying = g.integers(g.Gather(self._places.current, rows.sentences))
        places = _slots_of(g, rows.sentences, self._batch)
        self._places.update(g.Cast(places, to=FLOAT))

        ancestry, kept = self._prune(rows.origins, staying, active, beams)
        own = g.Cast(g.Equal(g.Unsqueeze(g.count_to(beams), [1]), g.count_to(beams)), to=FLOAT)
        ancestry = g.Concat(ancestry, g.Expand(own, g.sizes(active, 1, 1)), axis=2)
        self._ancestry.update(g.reshape(ancestry, count, -1))
        hiding = g.Unsqueeze(parts.hiding(ancestry < 0.5), [1, 2])

        def pruned(cache: Symbol) -> Symbol:
            return g.Gather(g.reshape(cache, -1, parts.head_dim), kept)

        def self_attention(index: int, x: Symbol) -> Symbol:
            attention, bias = parts.blocks[index].self_attention, hiding
            if isinstance(layer := attention.positions, RelativePositionBias):
                bias = g.once(
                    ("bias", id(layer)), lambda: hiding + self._distance_bias(layer, ancestry)
                )
            queries, *new = parts.split_heads(parts.project(attention, x, position), active)
            keys, values = (
                state.update(g.Concat(pruned(state.current), part, axis=3))
                for state, part in zip(self._cache[index], new, strict=True)
            )
            heads = parts.attend(queries, [(keys, values)], bias)
            return parts.dense(
                attention.output_dense, parts.join_heads(heads, attention.query_dense.units)
            )

        def cross_attention(index: int, x: Symbol) -> Symbol:
            attention = parts.blocks[index].context_attention
            key_heads, group, size = heads_of(attention)
            scaled = parts.merged([attention.query_dense], x, lambda w: w * np.float32(size**-0.5))
            by_sentence = g.Gather(g.reshape(scaled, active, beams, key_heads, group, size), places)
            queries = g.Transpose(by_sentence, perm=[0, 2, 3, 1, 4])
            heads = g.Gather(
                parts.attend(queries, [self._memory[index]], self._source_bias), rows.sentences
            )
            return parts.dense(
                attention.output_dense, parts.join_heads(heads, attention.query_dense.units)
            )

        x = parts.embed(g.Gather(rows.prefixes, g.Squeeze(position), axis=1), position)
        for index, block in enumerate(parts.blocks):
            x = parts.residual(
                block, block.self_attention_norm, x, functools.partial(self_attention, index)
            )
            x = parts.residual(
                block, block.context_attention_norm, x, functools.partial(cross_attention, index)
            )
            x = parts.feed_forward(block, x)
        x = parts.norm(parts.network.decoder.output_norm, x)
        return x if parts.network.output_scale == 1 else x * float(parts.network.output_scale)

    def _prune(
        self, origins: Symbol, staying: Symbol, active: Symbol, beams: Symbol
    ) -> tuple[Symbol, Symbol]:
        """The ancestry over the slots that stay, and where their vectors lie in the last cache.

        The shapes are `(active, beams, slots)` and `(active, key_heads, 1, slots)`. The slots keep
        their order, and a sentence that has fewer than another is filled up with unseen ones.
        """
        g, heads = self._parts.g, self._parts.key_heads
        slots = g.size(self._ancestry.current, 1)
        ancestry = g.reshape(g.Gather(self._ancestry.current, origins), active, beams, slots)
        is_seen = g.ReduceMax(ancestry, [1])  # (active, 1, slots)
        most = g.reshape(g.integers(g.ReduceMax(g.ReduceSum(is_seen, [2]))), 1)
        # The seen slots rank first, and among them the older ones.
        ranks = g.integers(is_seen) * slots - g.count_to(slots)
        _, kept = g.several("TopK", 2, ranks, most)
        ancestry = g.GatherElements(ancestry, g.Expand(kept, g.sizes(1, beams, 1)), axis=2)
        firsts = (g.Unsqueeze(staying * heads, [1]) + np.arange(heads)) * slots
        return ancestry, g.Unsqueeze(firsts, [2, 3]) + g.Unsqueeze(kept, [1])

    def _distance_bias(self, layer: RelativePositionBias, ancestry: Symbol) -> Symbol:
        """`(active, key_heads, group, beams, slots)`."""
        g, parts = self._parts.g, self._parts
        buckets = layer.buckets()[layer.max_distance :: -1]
        shape = (len(buckets), parts.key_heads, parts.group)
        table = parts.derived(
            layer.table, "by_distance", shape, lambda: value_of(layer.table)[buckets].reshape(shape)
        )
        behind = g.integers(g.CumSum(ancestry, 2, exclusive=1, reverse=1))
        return g.Transpose(g.Gather(table, g.Min(behind, layer.max_distance)), perm=[0, 3, 4, 1, 2])

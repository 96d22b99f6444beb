"""One step of a translator's decoder, inside the search's loop.

Beams never reorder the cache. Each step appends a slot for every beam of a sentence, and each beam
has a row that marks its ancestors' slots and hides the rest. Only those rows are reordered.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.direct.builder import FLOAT, Builder, LoopState, Symbol
from keras_xformer.exporting.direct.built_in import heads_of, long_source_length
from keras_xformer.exporting.direct.layers import Layers
from keras_xformer.layers.relative_positions import RelativePositionBias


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


class TranslatorSteps:
    """The sources' keys and values are never copied, and the cache holds only what beams can see.

    A sentence that is done leaves it, and so does a slot that has no descendant. Beams share all
    but their last few tokens, so that leaves little more than one beam's slots.
    """

    def __init__(self, layers: Layers, loop: ir.Node, given: Sequence[Symbol]) -> None:
        """Writes what comes before the loop."""
        g, (beams, is_real, *memory) = layers.g, given
        self._layers, self._batch = layers, g.size(is_real, 0)
        self._has_long_sources = bool(long_source_length(layers.network))
        if self._has_long_sources:  # With the tokens last, a runtime reads them sooner.
            memory = [g.Transpose(x, perm=[0, 1, 3, 2]) for x in memory]
        flat = [g.Unsqueeze(x, [2]) for x in memory]
        self._memory = list(zip(flat[::2], flat[1::2], strict=True))
        self._source_bias = g.Unsqueeze(layers.hiding(g.Not(is_real)), [1, 2, 3])
        beams = g.reshape(g.integers(beams), 1)
        # For each beam and slot, 1 if the slot holds one of the beam's tokens.
        self._ancestry = LoopState(g, loop, g.ConstantOfShape(g.sizes(self._batch * beams, 0)), 2)
        self._places = LoopState(g, loop, g.Cast(g.count_to(self._batch), to=FLOAT), 1)
        empty = g.ConstantOfShape(g.sizes(self._batch, layers.key_heads, 1, 0, layers.head_dim))
        self._cache = [[LoopState(g, loop, empty, 5) for _ in range(2)] for _ in layers.blocks]

    def step(self, rows: StepRows) -> Symbol:
        """Each row's hidden vector, for one more token."""
        g, layers, position = self._layers.g, self._layers, rows.position
        active, count = g.size(rows.sentences, 0), g.size(rows.origins, 0)
        beams = count // active
        staying = g.integers(g.Gather(self._places.current, rows.sentences))
        places = _slots_of(g, rows.sentences, self._batch)
        self._places.update(g.Cast(places, to=FLOAT))

        ancestry, kept = self._prune(rows.origins, staying, active, beams)
        own = g.Cast(g.Equal(g.Unsqueeze(g.count_to(beams), [1]), g.count_to(beams)), to=FLOAT)
        ancestry = g.Concat(ancestry, g.Expand(own, g.sizes(active, 1, 1)), axis=2)
        self._ancestry.update(g.reshape(ancestry, count, -1))
        hiding = g.Unsqueeze(layers.hiding(ancestry < 0.5), [1, 2])

        def pruned(cache: Symbol) -> Symbol:
            return g.Gather(g.reshape(cache, -1, layers.head_dim), kept)

        def self_attention(index: int, x: Symbol) -> Symbol:
            attention, bias = layers.blocks[index].self_attention, hiding
            if isinstance(layer := attention.positions, RelativePositionBias):
                bias = g.once(
                    ("bias", id(layer)), lambda: hiding + self._position_bias(attention, ancestry)
                )
            queries, *new = layers.split_heads(layers.project(attention, x, position), active)
            keys, values = (
                state.update(g.Concat(pruned(state.current), part, axis=3))
                for state, part in zip(self._cache[index], new, strict=True)
            )
            heads = layers.attend(queries, keys, values, bias)
            return layers.dense(
                attention.output_dense, layers.join_heads(heads, attention.query_dense.units)
            )

        def cross_attention(index: int, x: Symbol) -> Symbol:
            attention = layers.blocks[index].context_attention
            key_heads, group, size = heads_of(attention)
            scaled = layers.merged([attention.query_dense], x, lambda w: w * np.float32(size**-0.5))
            by_sentence = g.Gather(g.reshape(scaled, active, beams, key_heads, group, size), places)
            queries = g.Transpose(by_sentence, perm=[0, 2, 3, 1, 4])
            heads = g.Gather(self._attend_to_sources(index, queries, rows), rows.sentences)
            return layers.dense(
                attention.output_dense, layers.join_heads(heads, attention.query_dense.units)
            )

        x = layers.embed(g.Gather(rows.prefixes, g.Squeeze(position), axis=1), position)
        for index, block in enumerate(layers.blocks):
            x = layers.residual(
                block, block.self_attention_norm, x, functools.partial(self_attention, index)
            )
            x = layers.residual(
                block, block.context_attention_norm, x, functools.partial(cross_attention, index)
            )
            x = layers.feed_forward(block, x)
        x = layers.norm(layers.network.decoder.output_norm, x)
        return x if layers.network.output_scale == 1 else x * float(layers.network.output_scale)

    def _attend_to_sources(self, index: int, queries: Symbol, rows: StepRows) -> Symbol:
        """For every sentence of the batch. What one that is done gets is never read.

        Most of a step goes into reading the keys and values of long sources, so there such a
        sentence is skipped.
        """
        g, layers = self._layers.g, self._layers
        size = heads_of(layers.blocks[index].context_attention)[2]
        if not self._has_long_sources:
            return layers.attend(queries, *self._memory[index], self._source_bias)

        def marks() -> Symbol:
            ones = g.Expand(1.0, g.Shape(rows.sentences))
            return g.ScatterElements(g.ConstantOfShape(self._batch), rows.sentences, ones)

        def one(queries: Symbol, keys: Symbol, values: Symbol, is_active: Symbol) -> Symbol:
            def heads() -> list[Symbol]:
                # Each beam has a matmul of its own, for which the keys need no repacking.
                apart = g.Reshape(queries, [0, -1, 1, size])
                found = layers.attend_to_all(apart, keys, g.Transpose(values, perm=[0, 1, 3, 2]))
                return [g.Reshape(found, g.Shape(queries))]

            return g.choose(is_active > 0.0, heads, lambda: [queries])[0]

        given = queries, *self._memory[index], g.once("is_active", marks)
        return g.each(one, *given, ranks=[4, 4, 4, 0])

    def _prune(
        self, origins: Symbol, staying: Symbol, active: Symbol, beams: Symbol
    ) -> tuple[Symbol, Symbol]:
        """The ancestry over the slots that stay, and where their vectors lie in the last cache.

        The shapes are `(active, beams, slots)` and `(active, key_heads, 1, slots)`. The slots keep
        their order, and a sentence that has fewer than another is filled up with unseen ones.
        """
        g, heads = self._layers.g, self._layers.key_heads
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

    def _position_bias(self, attention: Any, ancestry: Symbol) -> Symbol:
        """`(active, key_heads, group, beams, slots)`."""
        g = self._layers.g
        behind = g.integers(g.CumSum(ancestry, 2, exclusive=1, reverse=1))
        return g.Transpose(self._layers.position_bias(attention, behind * -1), perm=[2, 0, 1, 3, 4])

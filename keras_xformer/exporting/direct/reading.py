"""Reading a batch of prompts into the long part of the cache.

The products see the real tokens of all prompts as one matrix, with no padding. Attention takes a
piece of one prompt at a time, so its memory grows only linearly with the length.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_xformer.exporting.direct.builder import Symbol
from keras_xformer.exporting.direct.layers import KeysAndValues, Layers

QUERIES_IN_PIECE = 128


class Unread(NamedTuple):
    """Prompts, each of which has its first tokens in a cache already, or none."""

    tokens: Symbol  # (batch, room)
    begins: Symbol  # (batch,): the column of each row's first token
    known: Symbol  # (batch,): how many tokens from there on are cached
    counts: Symbol  # (batch,): how many are to be cached in the end
    # For each block: the cached keys and values of all rows, `(tokens, key_heads, 2, head_dim)`.
    earlier: Sequence[functools.partial[Symbol]]
    earlier_begins: Symbol  # (batch,): where each row's lie in those
    earlier_count: Symbol


class PromptReader:
    """Writes the pass over the unread tokens, of which there must be at least one."""

    def __init__(self, parts: Layers, unread: Unread) -> None:
        self._parts, self._unread = parts, unread
        g, new = parts.g, unread.counts - unread.known
        self._longest = g.ReduceMax(unread.counts)
        places = g.Unsqueeze(g.count_to(self._longest), [0])  # (1, longest)
        counts, known = (g.Unsqueeze(x, [1]) for x in (unread.counts, unread.known))
        is_known = places < known
        found = g.NonZero((places < counts) & g.Not(is_known))
        self._rows, self._positions = g.Gather(found, 0), g.Gather(found, 1)
        firsts = g.CumSum(new, 0, exclusive=1)  # Of each row, among the new tokens.

        # Where each place of the long part lies among the earlier tokens and then the new ones.
        among_new = g.Unsqueeze(firsts + unread.earlier_count, [1]) + places - known
        among_earlier = g.Unsqueeze(unread.earlier_begins, [1]) + places
        self._sources = g.Where(is_known, among_earlier, among_new) * g.integers(places < counts)
        self._plan_pieces(new, firsts)

    def _plan_pieces(self, new: Symbol, firsts: Symbol) -> None:
        g, unread = self._parts.g, self._unread
        most = g.ReduceMax(new)
        size = _divide_up(most, _divide_up(most, g.symbol(QUERIES_IN_PIECE)))
        starts = g.Range(0, g.Squeeze(most), g.Squeeze(size))
        found = g.NonZero(g.Unsqueeze(starts, [0]) < g.Unsqueeze(new, [1]))
        rows, start = g.Gather(found, 0), g.Gather(found, 1) * size

        def of_row(x: Symbol) -> Symbol:
            return g.Unsqueeze(g.Gather(x, rows), [1])

        rows_column, start = g.Unsqueeze(rows, [1]), g.Unsqueeze(start, [1])
        begin = of_row(unread.known) + start  # The position of each piece's first query.
        end = g.Min(begin + size, of_row(unread.counts))
        self._num_pieces = g.size(rows, 0)
        self._queries = of_row(firsts) + g.Min(start + g.count_to(size), of_row(new) - 1)
        self._key_starts = g.Concat(rows_column, rows_column * 0, axis=1)
        self._key_ends = g.Concat(rows_column + 1, end, axis=1)
        # Each piece's causal mask is a slice of this one, whose first query is at `longest`.
        queries = g.Unsqueeze(g.count_to(size) + self._longest, [1])
        behind = queries - g.count_to(self._longest + size)
        self._causal = {
            window: self._parts.hiding(
                g.Or(behind < 0, behind > window - 1) if window else behind < 0
            )
            for window in dict.fromkeys(self._parts.windows)
        }
        self._mask_starts = self._longest - begin
        self._mask_ends = self._mask_starts + end
        slots = g.CumSum(_divide_up(new, size), 0, exclusive=1) * size - unread.known
        self._outputs = g.Gather(slots, self._rows) + self._positions

    def write(self, keeps_new: Symbol) -> tuple[list[KeysAndValues], Symbol]:
        """Each block's long part, and those of the new tokens alone if `keeps_new` is 1."""
        g, parts, unread = self._parts.g, self._parts, self._unread
        columns = g.Gather(unread.begins, self._rows) + self._positions
        ids = g.Gather(
            g.reshape(unread.tokens, -1), self._rows * g.size(unread.tokens, 1) + columns
        )
        x, kept = parts.embed(ids, self._positions), g.size(ids, 0) * keeps_new
        long_parts: list[KeysAndValues] = []
        new_parts: list[Symbol] = []

        def self_attention(index: int, x: Symbol) -> Symbol:
            attention = parts.blocks[index].self_attention
            queries, new = g.split(
                parts.project(attention, x, self._positions), [parts.group, 2], 2
            )
            new_parts.append(g.Slice(new, [0], kept))
            # The last is not looked up. Unused here, it would be cut at the end, holding `new`.
            joined = g.Concat(unread.earlier[index](), new, new_parts[-1], axis=0)
            every = g.Gather(joined, self._sources)
            keys, values = g.split(g.Transpose(every, perm=[0, 2, 3, 1, 4]), [1, 1], axis=2)
            long_parts.append((keys, values))
            heads = self._attend(attention, queries, keys, values)
            return parts.dense(attention.output_dense, heads)

        # What the last block makes of these tokens is of no use, and is dropped as dead code.
        for index, block in enumerate(parts.blocks):
            x = parts.residual(
                block, block.self_attention_norm, x, functools.partial(self_attention, index)
            )
            x = parts.feed_forward(block, x)
        return long_parts, g.Concat(*(g.reshape(x, -1) for x in new_parts), axis=0)

    def _attend(self, attention: Any, queries: Symbol, keys: Symbol, values: Symbol) -> Symbol:
        g, parts, width = self._parts.g, self._parts, attention.query_dense.units
        causal = self._causal[attention.sliding_window]

        def piece(i: Symbol) -> Symbol:
            own = g.Gather(queries, g.Gather(self._queries, g.Unsqueeze(i, [0])))
            span = g.Gather(self._key_starts, i), g.Gather(self._key_ends, i), [0, 3]
            bias = g.Slice(
                causal, g.Gather(self._mask_starts, i), g.Gather(self._mask_ends, i), [1]
            )
            seen = g.Slice(keys, *span), g.Slice(values, *span)
            heads = parts.attend(g.Transpose(own, perm=[0, 2, 3, 1, 4]), [seen], bias)
            return parts.join_heads(heads, width)

        return g.Gather(g.reshape(g.stack_for(self._num_pieces, piece), -1, width), self._outputs)


def _divide_up(a: Symbol, b: Symbol) -> Symbol:
    return (a + b - 1) // b

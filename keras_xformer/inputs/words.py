"""Where a text's words and tokens lie in the caller's own string."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_xformer.inputs import subwords


class Words(NamedTuple):
    """A text's token ids, and for each word its span and the index of its first token."""

    ids: list[int]
    spans: list[tuple[int, int]]
    firsts: list[int]


class Spanned(NamedTuple):
    """A text's token ids without the frame, and the span of each. White space has an empty one."""

    ids: list[int]
    spans: list[tuple[int, int]]


def encoded_word_by_word(
    texts: list[str], encode: Callable[[list[str]], list[list[int]]], end_id: int
) -> list[Words]:
    """Each distinct word is encoded once, alone. `encode` ends every row with `end_id`."""
    spans = [subwords.word_spans(text) for text in texts]
    words = [[text[a:b] for a, b in row] for text, row in zip(texts, spans, strict=True)]
    distinct = list(set(itertools.chain(*words)))
    pieces = dict(zip(distinct, encode(distinct), strict=True))
    split = []
    for row, row_spans in zip(words, spans, strict=True):
        ids: list[int] = []
        firsts = []
        for word in row:
            firsts.append(len(ids))
            ids += pieces[word][:-1]
        split.append(Words([*ids, end_id], row_spans, firsts))
    return split


def words_of_encoding(text: str, encoding: Any, refine: bool) -> Words:
    """Those of a `tokenizers.Encoding`. With `refine`, they are also cut where our words begin."""
    starts = {start for start, _ in subwords.word_spans(text)} if refine else ()
    words, previous = Words(encoding.ids, [], []), None
    tokens = zip(encoding.word_ids, encoding.offsets, strict=True)
    for index, (word, (start, end)) in enumerate(tokens):
        start = end - len(text[start:end].lstrip())
        if word is None or start == end:
            continue
        # Several tokens may share a character, such as its bytes.
        is_past_last = not words.spans or start >= words.spans[-1][1]
        if (word != previous or start in starts) and is_past_last:
            words.firsts.append(index)
            words.spans.append((start, end))
        words.spans[-1], previous = (words.spans[-1][0], end), word
    return words

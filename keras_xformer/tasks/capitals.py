"""The capitals that a vocabulary lacks.

T5 has "ö" but not "Ö", so it writes "Österreich" with its unknown token. Banning that token makes
it change the meaning. Instead its result is read again with each such token left open, and the
small letter that it expects there is written as a capital. Where it is unsure, U+FFFD stays.
"""

import re
from collections.abc import Sequence

from keras_xformer.data.batching import PADDING, pad
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.subwords import UNKNOWN_TEXT
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.searching import TextSearchMethods

_UNKNOWN = re.compile(UNKNOWN_TEXT)


def small_letters(tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Those whose capitals a checkpoint reads as unknown, and the pieces that begin with each.

    The first of these is the letter alone.
    """
    if not tokenizer.is_pretrained or tokenizer.unknown_id is None:
        return {}
    pieces = tokenizer.pieces
    letters = {x: i for i, x in enumerate(pieces) if len(x) == 1 and x.islower()}
    rows = zip(letters, tokenizer.for_targets().encode_batch(map(str.upper, letters)), strict=True)
    groups = {x: [letters[x]] for x, ids in rows if tokenizer.unknown_id in ids}
    for index, piece in enumerate(pieces):
        if piece[1:] and piece[0] in groups:
            groups[piece[0]].append(index)
    return groups


def with_capitals(
    model: TextSearchMethods,
    results: Sequence[tuple[str, list[int], list[int]]],
    language_id: int,
    batch_size: int,
) -> list[str]:
    """The texts of `results`, each given with the ids of its source and its own."""
    tokenizer, texts, rows = model.tokenizer, [text for text, _, _ in results], []
    for index, (text, source, target) in enumerate(results):
        places = [i for i, token in enumerate(target) if token == tokenizer.unknown_id]
        marks = [found.start() for found in _UNKNOWN.finditer(text)]
        if len(marks) == len(places) and any(_suits_capital(text, x) for x in marks):
            part = [*target[: places[-1] + 1], tokenizer.end_ids[0]]
            if 2 * max(len(source), len(part)) <= model.max_length:  # They share a row.
                rows.append((source, part, index, dict(zip(marks, places, strict=True))))
    rows.sort(key=lambda row: len(row[1]))
    for start in range(0, len(rows), batch_size):
        sources, parts, indices, places_of = zip(*rows[start : start + batch_size], strict=True)
        left, right = pad(sources, value=PADDING), pad(parts, value=PADDING)
        options = SearchOptions(
            max_new_tokens=right.shape[1],
            score_input=left.shape[1],
            target_language_id=language_id,
        )
        found = model._search(np.concatenate([left, right], axis=1), options)["sequences"].tolist()
        for index, own, sequence in zip(indices, places_of, found, strict=True):
            letters = {mark: tokenizer.spell([sequence[place]]) for mark, place in own.items()}
            texts[index] = _filled(texts[index], letters)
    return texts


def _suits_capital(text: str, place: int) -> bool:
    return text[place + 1 : place + 2].isalpha() and not text[:place][-1:].islower()


def _filled(text: str, letters: dict[int, str]) -> str:
    """An unknown token that can be no capital stays U+FFFD."""
    return _UNKNOWN.sub(
        lambda x: letters[x.start()].upper() if _suits_capital(text, x.start()) else x[0], text
    )

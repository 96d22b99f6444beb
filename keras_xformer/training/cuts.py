"""Where a tagger's examples begin and end their entities inside a word."""

import bisect
from collections import Counter

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.scratch import ScratchArray
from keras_xformer.data.spans import Span
from keras_xformer.inputs.affixes import SIDES, Cuts


class SeenCuts:
    """What each entity leaves out of its outer words. It is kept by text, as some may be held out.

    Attributes:
        crowded: The words that two entities share.
        vocabulary: All words of the texts.
    """

    def __init__(self) -> None:
        self.crowded = Counter[str]()
        self.vocabulary: set[str] = set()
        self._kinds: dict[tuple[str, str, int], int] = {}  # A number for each side, word and cut.
        self._seen = ScratchArray(np.int64)  # For each cut: its text's number, and then its own.
        self._num_texts = 0

    def add(self, text: str, words: list[tuple[int, int]], spans: list[Span]) -> None:
        """Note the next text."""
        self.vocabulary.update(text[start:end] for start, end in words)
        cuts, taken = [], -1  # The last word of the entity before.
        for start, end, _ in spans:
            first = bisect.bisect_right(words, start, key=lambda word: word[1])
            last = bisect.bisect_left(words, end, key=lambda word: word[0]) - 1
            if first > last:
                continue  # It was cut off with the end of a long text, or has no token.
            opening, closing = (text[slice(*words[i])] for i in (first, last))
            if first == taken:
                self.crowded[opening] += 1
            else:
                cuts.append(("prefixes", opening, max(start - words[first][0], 0)))
            if last > taken:
                cuts.append(("suffixes", closing, max(words[last][1] - end, 0)))
            taken = last
        kinds = [self._kinds.setdefault(cut, len(self._kinds)) for cut in cuts]
        self._seen.extend([x for kind in kinds for x in (self._num_texts, kind)])
        self._num_texts += 1

    def counted(self, is_kept: NDArray[np.bool_]) -> dict[str, Cuts]:
        """For each side, the cuts in the texts that are kept."""
        counts = np.zeros(len(self._kinds), np.int64)
        for block in self._seen.blocks():
            texts, kinds = block.reshape(-1, 2).T
            np.add.at(counts, kinds[is_kept[texts]], 1)
        seen = {side: Cuts() for side in SIDES}
        for (side, word, cut), count in zip(self._kinds, counts.tolist(), strict=True):
            if count:
                seen[side][word, cut] = count
        return seen

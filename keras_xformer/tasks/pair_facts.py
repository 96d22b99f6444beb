"""What a translator learns from its pairs beside its weights, such as how long to write."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from keras_xformer.documents.sentences import split_sentences
from keras_xformer.generation.options import USUAL_SPARE_TOKENS
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import InputError, as_texts
from keras_xformer.tasks.metrics import words_of

_MARGIN = 1.5  # New texts may need more room than any example did.
_MOST_SEVERAL = 0.25  # Of the sources of a model that is made for sentences.
_FEWEST_TO_JUDGE, _LEAST_ALIGNED = 5, 0.2
_FULL_RATIOS = (0.6, 1.7)  # Of a translation's tokens to its source's.
_PAIRS_TO_CHOOSE_MEASURE = 1000


@dataclasses.dataclass
class PairFacts:
    """Counts over pairs."""

    pairs: int = 0
    several_in_source: int = 0
    several_in_target: int = 0
    aligned: int = 0  # Of those with several sentences in the source.
    with_lines: int = 0
    source_tokens: int = 0
    target_tokens: int = 0
    shortest: float = math.inf
    longest: int = 0
    excess: int = 0  # The most by which a target is longer than twice its source.

    def add(self, source: str, target: str, source_tokens: int, target_tokens: int) -> None:
        """The source's tokens are counted without its frame, and the target's with its end."""
        left, right = map(_count_parts, (source, target))
        has_lines = len(target.strip().splitlines()) > 1
        self.pairs += 1
        self.several_in_source += left > 1 or len(source.strip().splitlines()) > 1
        self.several_in_target += right > 1 or has_lines
        self.aligned += left == right > 1
        self.with_lines += has_lines
        self.source_tokens += source_tokens
        self.target_tokens += target_tokens - 1
        self.shortest = min(self.shortest, target_tokens)
        self.longest = max(self.longest, target_tokens)
        self.excess = max(self.excess, target_tokens - 2 * source_tokens)

    @property
    def are_sentences(self) -> bool:
        """Whether pairs are sentences, and those few that are more could have been split.

        Dates such as "5. Mai 2020" only look like two sentences, which their targets give away.
        """
        several = self.several_in_source
        if several >= _FEWEST_TO_JUDGE and self.aligned < _LEAST_ALIGNED * several:
            return False
        return max(several, self.several_in_target) <= _MOST_SEVERAL * self.pairs

    def learned(self, earlier: dict[str, Any]) -> dict[str, Any]:
        """A translator's `learned`, without `by_sentence`."""
        low, high = _FULL_RATIOS
        return {
            "spare_tokens": spare_tokens(self.excess, earlier),
            "writes_in_full": low <= self.target_tokens / max(self.source_tokens, 1) <= high,
            "writes_lines": bool(self.with_lines or earlier.get("writes_lines")),
        }

    def length_options(self, options: Any, most: int) -> dict[str, int]:
        """The changes with which a checkpoint's own search could write each of the targets."""
        changes = {}
        if 0 < options.max_new_tokens < self.longest:
            changes["max_new_tokens"] = min(math.ceil(_MARGIN * self.longest), most)
        if options.min_new_tokens >= self.shortest:
            changes["min_new_tokens"] = 0
        return changes


def _count_parts(text: str) -> int:
    """Its sentences, and what else splitting would set apart, such as the mark of a list."""
    return sum(not is_blank(piece) for piece in split_sentences(text, "en"))


def spare_tokens(excess: int, earlier: dict[str, Any]) -> int:
    """What a result may have beyond twice its source's tokens."""
    return max(math.ceil(_MARGIN * excess), int(earlier.get("spare_tokens", USUAL_SPARE_TOKENS)))


def references_of(target: str | Sequence[str]) -> list[str]:
    """A source has one, or a list."""
    is_list = isinstance(target, Iterable) and not isinstance(target, str | bytes | dict)
    return list(target) if is_list else [target]  # type: ignore[list-item]


def checked_references(targets: list[Any]) -> list[list[str]]:
    """For each source, those of its references that are not blank."""
    found = []
    for index, target in enumerate(targets):
        try:
            found.append([x for x in as_texts(references_of(target)) if not is_blank(x)])
        except InputError as error:
            raise type(error)(error.noun, index, error.problem) from None
    return found


def suited_measure(sources: Iterable[str], targets: Iterable[Any]) -> str:
    """BLEU says little about answers of a few words, or about summaries."""
    pairs = itertools.islice(zip(sources, targets, strict=False), _PAIRS_TO_CHOOSE_MEASURE)
    sizes = [
        (len(words_of(source)), len(words_of(target)), len(source), len(target))
        for source, given in pairs
        for target in references_of(given)
    ]
    if not sizes:
        return "bleu"
    medians = map(statistics.median, zip(*sizes, strict=True))
    source_words, target_words, source_length, target_length = medians
    if target_words < 4:
        return "exact_match"
    # Either alone would mislead, since each character of Japanese or Thai counts as a word.
    is_summary = 2 * target_words < source_words and 2 * target_length < source_length
    return "rougeL" if is_summary else "bleu"

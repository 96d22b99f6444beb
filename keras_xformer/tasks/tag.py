"""Tagging: the named entities in a text."""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer._turns import take_turn
from keras_xformer.data.spans import OUTSIDE, Span, checked_spans
from keras_xformer.inputs.affixes import Affixes, trimmed
from keras_xformer.inputs.texts import (
    InputError,
    Truncation,
    as_texts,
    current_truncation,
    in_aligned_runs,
)
from keras_xformer.inputs.words import Words
from keras_xformer.lazy_numpy import Array, np
from keras_xformer.tasks.methods import softmax
from keras_xformer.tasks.metrics import entity_report, note_unknown_labels
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.text_methods import TextMethods, max_characters

MAX_TEXT_LENGTH = 250_000
_TOKENS_IN_PIECE = 1024  # Of all the windows of one piece of a long text.
PREFIXED_TAG = re.compile("[BIMESLU]-.")

# A word is in an entity unless O is this probable. Models overrate O for names that they have not
# met, so a threshold of 0.5 would miss many of those.
OUTSIDE_THRESHOLD = 0.7


class Entity(NamedTuple):
    """`text` is `[start:end]` of the string given. `score` is the label's mean probability."""

    start: int
    end: int
    text: str
    label: str
    score: float


class TagScheme(NamedTuple):
    """What each of a model's tags means."""

    kinds: list[str]
    kind_of: list[int]  # An index of `kinds`, or -1 for O.
    opens: list[bool]  # Whether it begins an entity, even straight after one of its kind.
    closes: list[bool]  # Whether it ends one.

    @classmethod
    def of(cls, tags: Sequence[str]) -> "TagScheme":
        """From tags in IOB, BIOES, BMES or BILOU form. One without a prefix counts as an I."""
        parts = [tag.split("-", 1) if PREFIXED_TAG.match(tag) else ("I", tag) for tag in tags]
        kinds = list(dict.fromkeys(kind for _, kind in parts if kind != OUTSIDE))
        return cls(
            kinds,
            [kinds.index(kind) if kind in kinds else -1 for _, kind in parts],
            [prefix in "BSU" for prefix, _ in parts],
            [prefix in "ESLU" for prefix, _ in parts],
        )


class TaggingMethods(TextMethods):
    """For a `Tagger` and its exports."""

    task = main_method = "tag"
    has_token_outputs = True
    output_axes: ClassVar = {"logits": ("batch", "length", "labels")}
    settings = ("max_length", "labels", "exact_tags", "affixes")

    labels: Sequence[str]  # The tags. Unless they are exact: O, and then B and I for each kind.
    exact_tags = False
    affixes: Affixes = MappingProxyType({})  # What is trimmed off an entity's outer words.

    @property
    def kinds(self) -> list[str]:
        """The labels that entities can have."""
        return TagScheme.of(self.labels).kinds

    @property
    def max_input_length(self) -> int:
        return MAX_TEXT_LENGTH

    @shows_progress("Tagging")
    def tag(
        self, texts: Iterable[str], *, batch_size: int = 64, progress: Progress = None
    ) -> list[list[Entity]]:
        """The entities of each text. A word is labelled by its first subword.

        Args:
            texts: Sentences, or documents, which are read in overlapping windows.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        return self._tag(texts, self.affixes, batch_size=batch_size, progress=progress)

    def _tag(
        self,
        texts: Iterable[str],
        affixes: Affixes,
        *,
        batch_size: int = 64,
        progress: Progress = None,
    ) -> list[list[Entity]]:
        texts = as_texts(texts)
        split = self._split(texts)
        outputs = self._forward([words.ids for words in split], batch_size, progress)
        scheme, results = TagScheme.of(self.labels), []
        for text, words, logits in zip(texts, split, outputs, strict=True):
            entities, chances = [], softmax(logits[words.firsts])
            found = _join_tags(chances, scheme) if self.exact_tags else _find_entities(chances)
            for first, stop, kind, score in found:
                take_turn()
                start, end = trimmed(text, words.spans[first], words.spans[stop - 1], affixes)
                entities.append(Entity(start, end, text[start:end], scheme.kinds[kind], score))
            results.append(entities)
        return results

    @shows_progress("Scoring")
    def score(
        self,
        texts: Iterable[str],
        entities: Iterable[Iterable[Any]],
        tokenized: bool = False,
        **options: Any,
    ) -> dict[str, Any]:
        """Compare with the true entities. One counts if its span and its label are both right.

        Args:
            texts: As for `tag`.
            entities: Each text's `(start, end, label)` spans.
            tokenized: Whether the texts are tokens joined by spaces, as from a CoNLL file. Each
                token then takes the label of its beginning, and the scores are seqeval's.
            **options: For `tag`.

        Returns:
            `f1`, `precision` and `recall` over all entities, and `classes`, the same by label.
        """

        def compared(
            texts: list[str], entities: list[Any]
        ) -> Iterator[tuple[set[Span], set[Span]]]:
            # A token's label is that of its beginning, which trimming would take out of the entity.
            tagged = self._tag(texts, {}, **options) if tokenized else self.tag(texts, **options)
            for text, true, row in zip(texts, as_spans(texts, entities), tagged, strict=True):
                found = [Span(entity.start, entity.end, entity.label) for entity in row]
                yield set(true), set(_whole_tokens(text, found) if tokenized else found)

        report = entity_report(in_aligned_runs(compared, texts=texts, entities=entities))
        note_unknown_labels(report, self.kinds)
        return report

    def _forward(
        self, rows: Sequence[list[int]], batch_size: int, progress: Progress
    ) -> list[Array]:
        """A model reads all windows of a row in one call, so it gets a long row in pieces."""
        by_row = [self._pieces(row) for row in rows]
        whole = [own[0][0] for own in by_row if len(own) == 1]
        of_whole = iter(super()._forward(whole, batch_size, progress))
        pieces = [ids for own in by_row if len(own) > 1 for ids, _ in own]
        of_pieces = iter(super()._forward(pieces, batch_size, None))
        if progress and pieces:
            progress(len(rows) - len(whole))
        results = []
        for own in by_row:
            if len(own) == 1:
                results.append(next(of_whole))
            else:
                results.append(np.concatenate([next(of_pieces)[kept] for _, kept in own]))
        return results

    def _pieces(self, ids: list[int]) -> list[tuple[list[int], slice]]:
        """Runs of the very windows of `Tagger._by_windows`, each with the tokens that it labels."""
        size, frame = self.max_length, self.tokenizer.frame
        stride = max(size // 2, 1)
        step, margin = max(_TOKENS_IN_PIECE // size, 2) * stride, (size - stride) // 2
        starts, pieces = range(0, max(len(ids) - size, 1), step), []
        for start in starts:
            is_first, is_last = start == 0, start == starts[-1]
            piece = ids[start : None if is_last else start + step - stride + size]
            if frame.opening and frame.closing:
                if not is_first:
                    piece[0] = frame.opening[0]
                if not is_last:
                    piece[-1] = frame.closing[-1]
            kept = slice(0 if is_first else margin, len(piece) if is_last else step + margin)
            pieces.append((piece, kept))
        return pieces

    def _split(self, texts: list[str]) -> list[Words]:
        if truncation := current_truncation():
            return [self._cut_words(text, truncation) for text in texts]
        self._check_characters(texts, "Text")
        split = self.tokenizer.split_words(texts)
        rows = self._check_lengths([words.ids for words in split], "Text")
        self._note_unspelled(self.tokenizer, texts, rows)
        return split

    def _cut_words(self, text: str, truncation: Truncation) -> Words:
        most, frame = max_characters(self.max_input_length), self.tokenizer.frame
        (words,) = self.tokenizer.split_words([text[:most]])
        ids = frame.cut(words.ids, self.max_input_length)
        truncation.count += len(text) > most or len(ids) < len(words.ids)
        count = bisect.bisect_left(words.firsts, len(frame.unclosed(ids)))
        return Words(ids, words.spans[:count], words.firsts[:count])


def as_spans(texts: Sequence[str], entities: Sequence[Iterable[Any]]) -> list[list[Span]]:
    """A caller's spans, checked."""
    rows = enumerate(zip(texts, entities, strict=True))
    return [
        checked_spans(text, _as_list(row), functools.partial(InputError, "Text", i))
        for i, (text, row) in rows
    ]


def _as_list(entities: Any) -> Any:
    """`tf.data` and `datasets` hold a text's entities as a list for each field."""
    if not isinstance(entities, Mapping):
        return entities if isinstance(entities, Iterable) else [entities]
    columns = [x if isinstance(x, list | tuple | np.ndarray) else [x] for x in entities.values()]
    return [dict(zip(entities, row, strict=True)) for row in itertools.zip_longest(*columns)]


def _find_entities(probabilities: Array) -> Iterator[tuple[int, int, int, float]]:
    """From each word's tag probabilities: each entity's range of words, kind and score.

    Boundaries are settled before kinds, so doubt about a name's kind neither splits nor hides it.
    """
    begin, go_on = probabilities[:, 1::2], probabilities[:, 2::2]
    inside = probabilities[:, 0] < OUTSIDE_THRESHOLD
    continues = inside & np.append(False, inside[:-1]) & (go_on.sum(axis=1) > begin.sum(axis=1))
    firsts = np.flatnonzero(inside & ~continues)
    stops = np.flatnonzero(inside & ~np.append(continues[1:], False)) + 1
    for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
        kinds = (begin[first:stop] + go_on[first:stop]).mean(axis=0)
        yield first, stop, int(kinds.argmax()), float(kinds.max())


def _join_tags(probabilities: Array, scheme: TagScheme) -> Iterator[tuple[int, int, int, float]]:
    """The same from each word's likeliest tag, as transformers' pipeline finds entities."""
    tags, scores = probabilities.argmax(axis=1), probabilities.max(axis=1)
    kinds, opens, closes = (np.array(column)[tags] for column in scheme[1:])
    continues = np.append(False, (kinds[1:] == kinds[:-1]) & ~opens[1:] & ~closes[:-1])
    firsts = np.flatnonzero((kinds >= 0) & ~continues)
    stops = np.flatnonzero((kinds >= 0) & ~np.append(continues[1:], False)) + 1
    for first, stop in zip(firsts.tolist(), stops.tolist(), strict=True):
        yield first, stop, int(kinds[first]), float(scores[first:stop].mean())


def _whole_tokens(text: str, spans: list[Span]) -> list[Span]:
    """Each span as the tokens that begin inside it."""
    text = f" {text} "  # So index i of the old text is just after index i of this one.
    moved = [Span(text.index(" ", a), text.index(" ", b) - 1, label) for a, b, label in spans]
    return [span for span in moved if span.start < span.end]

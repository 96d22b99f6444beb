"""The text methods of a tagger."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from keras_xformer.data.spans import Span, as_spans
from keras_xformer.runtime.methods import Progress, TextMethods, aligned, softmax
from keras_xformer.text.metrics import entity_report
from keras_xformer.text.subwords import END_ID, word_spans
from keras_xformer.text.tokenizer import as_texts

MAX_TEXT_LENGTH = 250_000

# A word is in an entity unless O is this probable. Models overrate O for names that they have not
# met, and on validation data this gave a better F1 than 0.5.
OUTSIDE_THRESHOLD = 0.7


class Entity(NamedTuple):
    """`text` is `[start:end]` of the string given. `score` is the label's mean probability."""

    start: int
    end: int
    text: str
    label: str
    score: float


class Words(NamedTuple):
    """A text's token ids, and for each word its span and the index of its first token."""

    ids: list[int]
    spans: list[tuple[int, int]]
    firsts: list[int]


class TaggingMethods(TextMethods):
    """For a `Tagger` and its exports."""

    task = "tag"
    output_axes: ClassVar = {"logits": ("batch", "length", "labels")}
    settings = ("max_length", "labels")

    labels: Sequence[str]  # The tags: O, and then B and I for each kind of entity.

    @property
    def kinds(self) -> list[str]:
        """The labels that entities can have."""
        return [tag[2:] for tag in self.labels[1::2]]

    @property
    def max_input_length(self) -> int:
        return MAX_TEXT_LENGTH

    def tag(
        self, texts: Iterable[str], *, batch_size: int = 64, progress: Progress = None
    ) -> list[list[Entity]]:
        """The entities of each text. A word is labelled by its first subword.

        Args:
            texts: Sentences, or documents, which are read in overlapping windows.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        texts = as_texts(texts)
        split = self._split(texts)
        outputs = self._forward([words.ids for words in split], batch_size, progress)
        results = []
        for text, words, logits in zip(texts, split, outputs, strict=True):
            entities = []
            for first, stop, kind, score in _find_entities(softmax(logits[words.firsts])):
                start, end = words.spans[first][0], words.spans[stop - 1][1]
                entities.append(Entity(start, end, text[start:end], self.kinds[kind], score))
            results.append(entities)
        return results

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
        texts, entities = aligned(texts=texts, entities=entities)
        found = [
            [Span(entity.start, entity.end, entity.label) for entity in row]
            for row in self.tag(texts, **options)
        ]
        if tokenized:
            found = list(map(_whole_tokens, texts, found))
        return entity_report(as_spans(texts, entities), found)

    def _split(self, texts: list[str]) -> list[Words]:
        """Words are found in the caller's own string, so no normalisation can move an offset."""
        self._check_characters(texts, "Text")
        spans = [word_spans(text) for text in texts]
        words = [[text[a:b] for a, b in row] for text, row in zip(texts, spans, strict=True)]
        distinct = list(set(itertools.chain(*words)))
        pieces = dict(zip(distinct, self.tokenizer.encode_batch(distinct), strict=True))
        split = []
        for row, row_spans in zip(words, spans, strict=True):
            ids: list[int] = []
            firsts = []
            for word in row:
                firsts.append(len(ids))
                ids += pieces[word][:-1]
            split.append(Words([*ids, END_ID], row_spans, firsts))
        self._check_lengths([words.ids for words in split], "Text")
        return split


def _find_entities(probabilities: NDArray[Any]) -> Iterator[tuple[int, int, int, float]]:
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


def _whole_tokens(text: str, spans: list[Span]) -> list[Span]:
    """Each span as the tokens that begin inside it."""
    text = f" {text} "  # So index i of the old text is just after index i of this one.
    moved = [Span(text.index(" ", a), text.index(" ", b) - 1, label) for a, b, label in spans]
    return [span for span in moved if span.start < span.end]

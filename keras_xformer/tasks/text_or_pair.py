"""What the tasks share whose input is a text, or a pair of texts that are read together."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from keras_xformer.data.in_memory import as_rows, check_column
from keras_xformer.inputs.coverage import reads_as_blank
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import (
    InputTypeError,
    Truncation,
    as_texts,
    current_truncation,
    truncating,
)
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.ranking import RankingMethods

Text: TypeAlias = str | Sequence[str]  # A text, or a pair of them.


def has_blank_side(text: Text) -> bool:
    """Whether the text, or one of the pair, is blank."""
    return any(map(is_blank, [text] if isinstance(text, str) else text))


def split_at_tab(line: Text) -> Sequence[str]:
    """The texts on a line. A pair that is apart already stays as it is."""
    return line.split("\t") if isinstance(line, str) else line


class TextOrPairMethods(RankingMethods):
    """The base of their mixins."""

    # Whether the command line reads two texts from each line. If it is None, each line says.
    pairs: bool | None

    def _check_columns(self, texts: Any) -> None:
        """A table's second column is more often a label than a second text."""
        check_column(texts)
        if self.pairs is False and len(getattr(texts, "columns", ())) == 2:
            raise TypeError(
                "Expected texts, but got a data frame of two columns, and the model was not "
                "trained on pairs. Give the column of texts, or a list of `(first, second)`."
            )

    def _check_predicts(self, texts: Any) -> None:
        self._check_columns(texts)

    def _encode_texts(self, texts: Iterable[Text]) -> list[list[int]]:
        """A pair that is blank on a side is blank."""
        self._check_columns(texts)
        parts = [
            text if isinstance(text, list | tuple | np.ndarray) else (text,)
            for text in as_rows(texts)
        ]
        for index, part in enumerate(parts):
            if len(part) not in (1, 2):
                problem = f"must be a string or a pair, but has {len(part)}."
                raise InputTypeError("Text", index, problem)
        if all(len(part) == 1 for part in parts):
            return self._encode_side([part[0] for part in parts])
        if truncation := current_truncation():
            for side in (0, -1):
                as_texts(part[side] for part in parts)  # So that an error has the pair's index.
            return [self._cut_pair(part, truncation) for part in parts]
        rows = self._encode_side([part[0] for part in parts])
        seconds = self._encode_side([part[1] if len(part) == 2 else "" for part in parts])
        for index, (first, second, part) in enumerate(zip(rows, seconds, parts, strict=True)):
            if len(part) == 2:
                rows[index] = self.tokenizer.frame.join(first, second) if first and second else []
        return self._check_lengths(rows, "Pair")

    def _encode_side(self, texts: list[str]) -> list[list[int]]:
        texts = ["" if is_blank(text) else text for text in as_texts(texts)]
        rows = zip(texts, self._encode(texts), strict=True)
        return [[] if reads_as_blank(self.tokenizer, text, ids) else ids for text, ids in rows]

    def _cut_pair(self, texts: Iterable[str], truncation: Truncation) -> list[int]:
        """The longer text gives way first. A pair is counted once."""
        frame = self.tokenizer.frame
        with truncating() as own:
            first, *rest = self._encode_side(list(texts))
        if not (first and all(rest)):
            return []
        for second in rest:
            room = len(first) + len(second) + self.max_length - len(frame.join(first, second))
            own.count += room < len(first) + len(second)
            first = frame.cut(first, max(room - len(second), room // 2))
            first = frame.join(first, frame.cut(second, room - len(first)))
        truncation.count += own.count > 0
        return first

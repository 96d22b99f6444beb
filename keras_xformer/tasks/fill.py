"""Filling masks: the likeliest tokens for each `[MASK]` in a text."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

from keras_xformer._progress import shows_progress
from keras_xformer._turns import take_turn
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import as_texts, in_aligned_runs
from keras_xformer.inputs.tokenizer import MASK, Tokenizer
from keras_xformer.lazy_numpy import Floats, Ids, np
from keras_xformer.tasks.methods import best_indices, check_finite, check_top_k, softmax
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.text_methods import TextMethods

MAX_LOGITS = 2**31  # In one call: texts, times the most masks in one, times the vocabulary.
_LOGITS_AT_ONCE = 2**26
TOP_K = 5


class Filling(NamedTuple):
    """A token for a mask, without any space before it, and its probability."""

    text: str
    score: float


class FillingMethods(TextMethods):
    """For a `MaskedLanguageModel` and its exports."""

    task = main_method = "fill"
    has_token_outputs = True
    output_axes: ClassVar = {"logits": ("batch", "masks", "vocabulary")}
    settings = ("max_length", "mask_rate")

    mask_rate: float

    @shows_progress("Filling")
    def fill(
        self,
        texts: Iterable[str],
        top_k: int = TOP_K,
        *,
        batch_size: int = 64,
        progress: Progress = None,
    ) -> list[list[list[Filling]]]:
        """For each text and each of its masks, the likeliest tokens, best first.

        Args:
            texts: With `[MASK]` for each missing token. A checkpoint's own mask token works too.
            top_k: How many tokens each mask gets.
            batch_size: The most texts run at once. It does not change the result.
            progress: Called with the number of texts in each finished batch.
        """
        check_top_k(top_k)
        rows = self._encode(texts)
        if any(
            self.tokenizer.mask_id not in x and not self.tokenizer.frame.is_blank(x) for x in rows
        ):
            self._say_once(f"A text has no {MASK}, so there is nothing to fill in it.")
        results: list[Any] = [None] * len(rows)
        for index, logits in self._mask_logits(rows, batch_size, progress):
            results[index] = [self._fillings(chances, top_k) for chances in softmax(logits)]
        return results

    def _fillings(self, chances: Floats, top_k: int) -> list[Filling]:
        take_turn()
        return [Filling(self._spelling(i), float(chances[i])) for i in best_indices(chances, top_k)]

    @shows_progress("Scoring")
    def score(
        self, texts: Iterable[str], *, batch_size: int = 64, progress: Progress = None
    ) -> dict[str, float]:
        """The `accuracy`, `loss` and `perplexity` of restoring `mask_rate` of the tokens.

        The same texts always get the same masks. Long texts are read in pieces, as in training.
        """
        random = np.random.default_rng(0)
        frame, mask_id = self.tokenizer.frame, self.tokenizer.mask_id

        def compared(texts: list[str]) -> Iterator[tuple[bool, float]]:
            rows, hidden = [], []
            for piece in itertools.chain.from_iterable(self._pieces(texts)):
                ids, inner = np.array(piece), range(len(frame.opening), len(frame.unclosed(piece)))
                count = max(round(self.mask_rate * len(inner)), 1)
                ids[random.choice(inner, count, replace=False)] = mask_id
                rows.append(ids.tolist())
                hidden.append(np.array(piece)[ids == mask_id])
            for index, logits in self._mask_logits(rows, batch_size, progress):
                for chances, true in zip(softmax(logits.astype(float)), hidden[index], strict=True):
                    if true != mask_id:
                        yield chances.argmax() == true, -math.log(max(chances[true], 1e-300))

        if not (found := np.fromiter(in_aligned_runs(compared, texts=texts), (float, 2))).size:
            raise ValueError("Every text is blank.")
        accuracy, loss = found.mean(axis=0).tolist()
        return {"accuracy": accuracy, "loss": loss, "perplexity": math.exp(loss)}

    def _tokenize(self, tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
        return tokenizer.encode_masked(texts)

    def _pieces(self, texts: Iterable[str]) -> list[list[list[int]]]:
        """Each text's ids, cut into equal rows that fit the model. A blank text has none."""
        texts, frame = ["" if is_blank(x) else x for x in as_texts(texts)], self.tokenizer.frame
        rows = self.tokenizer.encode_masked(texts)
        self._note_unspelled(self.tokenizer, texts, rows)
        room, results = self.max_length - len(frame.opening) - len(frame.closing), []
        for ids in (frame.unclosed(row)[len(frame.opening) :] for row in rows):
            count = math.ceil(len(ids) / room)
            edges = itertools.pairwise(len(ids) * i // max(count, 1) for i in range(count + 1))
            results.append([[*frame.opening, *ids[a:b], *frame.closing] for a, b in edges])
        return results

    def _mask_logits(
        self, rows: list[list[int]], batch_size: int, progress: Progress
    ) -> Iterator[tuple[int, Floats]]:
        """Each row's index and `(masks, vocabulary)` logits, which are too large to keep."""
        per_row = max(map(len, [[0], *rows])) * len(self.tokenizer)
        batch_size = min(batch_size, max(_LOGITS_AT_ONCE // per_row, 1))
        for indices, ids in self._batches(rows, batch_size, progress):
            for index, logits in zip(indices, self._run(ids)["logits"], strict=True):
                yield index, check_finite(logits[: rows[index].count(self.tokenizer.mask_id or 0)])

    def _spelling(self, token_id: int) -> str:
        return self.tokenizer.continuation([token_id]).strip() or self.tokenizer.piece(token_id)

    def _trial_ids(self, ids: Ids) -> Ids:
        is_third = np.arange(ids.shape[1]) % 3 == 1
        return np.where(is_third & (ids >= 0), self.tokenizer.mask_id or 0, ids).astype(ids.dtype)

"""Filling masks: the likeliest tokens for each `[MASK]` in a text."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from keras_xformer.data.columns import Choice, Column
from keras_xformer.data.formats import open_structured, open_texts
from keras_xformer.data.labelled import TEXT
from keras_xformer.data.lines import InputFile
from keras_xformer.data.tables import Wanted, explain, read_table
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import as_texts, in_aligned_runs
from keras_xformer.inputs.tokenizer import MASK, Tokenizer
from keras_xformer.lazy_numpy import Floats, Ids, np
from keras_xformer.tasks.methods import (
    Arrays,
    Progress,
    TextMethods,
    batches,
    best_indices,
    check_finite,
    check_top_k,
    softmax,
)
from keras_xformer.tasks.spec import (
    Data,
    Flag,
    Result,
    Signature,
    TaskSpec,
    Tensors,
    describe_examples,
)

MAX_LOGITS = 2**31  # In one call: texts, times the most masks in one, times the vocabulary.
_LOGITS_AT_ONCE = 2**26
_TOP_K = 5
_TABLE_NAME = re.compile(r".*\.[ct]sv(\.(gz|xz|bz2))?", re.IGNORECASE)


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

    def fill(
        self,
        texts: Iterable[str],
        top_k: int = _TOP_K,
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
            results[index] = [
                [
                    Filling(self._spelling(i), float(chances[i]))
                    for i in best_indices(chances, top_k)
                ]
                for chances in softmax(logits)
            ]
        return results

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
        for indices, ids in batches(rows, batch_size, progress, self._efficient_tokens):
            for index, logits in zip(indices, self._run(ids)["logits"], strict=True):
                yield index, check_finite(logits[: rows[index].count(self.tokenizer.mask_id or 0)])

    def _spelling(self, token_id: int) -> str:
        return self.tokenizer.continuation([token_id]).strip() or self.tokenizer.piece(token_id)

    def _trial_ids(self, ids: Ids) -> Ids:
        is_third = np.arange(ids.shape[1]) % 3 == 1
        return np.where(is_third & (ids >= 0), self.tokenizer.mask_id or 0, ids).astype(ids.dtype)


def _wordiest(columns: list[Column]) -> Choice:
    """It is sure if no other column mostly has several words in a cell."""
    prose = [column for column in columns if 2 * column.phrases > column.filled]
    return Choice([max(columns, key=lambda column: column.characters)], len(prose) == 1)


_TEXTS = Wanted("texts", [("text",)], [(TEXT,)], _wordiest)


def read_texts(
    path: str | os.PathLike[str], columns: Sequence[str] | None, encoding: str | None
) -> tuple[Iterable[str]]:
    """The lines of a text file, or one column of a table."""
    file = InputFile(path, encoding)
    if not (columns or _TABLE_NAME.fullmatch(Path(path).name) or open_structured(file)):
        explain(f"Read {path} as a text on each line.")
        return (file,)
    table = read_table(path, _TEXTS, columns, encoding, open_texts(file))
    table.explain(_TEXTS)
    return (table.texts(0),)


class Spec(TaskSpec):
    """Pretrain an encoder to fill masks, on lines of text or on a table's column of texts."""

    methods = FillingMethods
    model_class = "masked_language_model.MaskedLanguageModel"
    flags = (
        Flag("mask_rate", float, "model", "The share of tokens that are hidden to learn from."),
    )
    reader = read_texts
    epochs = 30
    vocabulary_size = 2000
    predict_options = frozenset({"top_k"})
    page_hint = f"A text with {MASK} for each missing word"
    architecture = "ForMaskedLM"
    checkpoint_defaults: ClassVar = {"mask_rate": 0.15}  # BERT's.

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        yield from data[0]

    def describe(self, data: Data) -> str:
        return describe_examples("texts", zip(data[0]))

    def validation_options(self, data: Data) -> None:
        """Keras measures the same on the held-out batches."""

    def count_blank(self, data: Data) -> int:
        return sum(map(is_blank, data[0]))

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        return [
            (
                "\t".join(" ".join(x.text for x in mask) for mask in masks),
                {"masks": [[x._asdict() for x in mask] for mask in masks]},
            )
            for masks in model.fill(lines, **options)
        ]

    def can_use_head(self, config: Mapping[str, Any]) -> bool:
        """Many configs name this head without its weights. A new head takes any that are there."""
        return False

    def trial_inputs(self, texts: Sequence[str]) -> list[str]:
        """The middle word of each is masked, unless it has a mask."""

        def masked(words: list[str]) -> str:
            return " ".join([*words[: len(words) // 2], MASK, *words[len(words) // 2 + 1 :]])

        return [text if MASK in text else masked(text.split(" ")) for text in texts]

    def signatures(self, model: FillingMethods, tokenizer: Any, run: Any) -> dict[str, Signature]:
        import tensorflow as tf

        spellings = [*map(model._spelling, range(len(model.tokenizer)))]

        def fill(inputs: Tensors) -> Tensors:
            rows = tokenizer.encode_masked(inputs["text"])
            scores, ids = tf.math.top_k(tf.nn.softmax(run(rows)["logits"]), _TOP_K)
            counts = tf.reduce_sum(tf.cast(rows == model.tokenizer.mask_id, "int32"), axis=1)
            is_real = tf.sequence_mask(counts, tf.shape(ids)[1])[:, :, None]
            return {
                "text": tf.where(is_real, tf.gather(spellings, ids), ""),
                "scores": tf.where(is_real, scores, 0.0),
            }

        return {"serving_default": Signature(fill)}

    def as_served(self, results: list[list[list[Filling]]]) -> Arrays:
        most, empty = max(1, *map(len, results)), [Filling("", 0.0)] * _TOP_K
        filled = np.array([masks + [empty] * (most - len(masks)) for masks in results], object)
        return {"text": filled[..., 0], "scores": filled[..., 1].astype(float)}

    def fingerprint(self, model: FillingMethods, texts: Sequence[Any]) -> Any:
        found = model._mask_logits(model._encode(texts), 32, None)
        return np.concatenate([np.ravel(logits) for _, logits in found])

    def describe_agreement(self, exact: Any, found: Any) -> str:
        best = ([mask[0].text for masks in rows for mask in masks] for rows in (exact, found))
        same = [a == b for a, b in zip(*best, strict=True)]
        return f"{sum(same)} of {len(same)} masks get the best token of float32"

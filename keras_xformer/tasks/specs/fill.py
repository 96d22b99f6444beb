"""What the rest of the package asks about filling masks."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from keras_xformer.data.columns import Choice, Column
from keras_xformer.data.explaining import explain
from keras_xformer.data.formats import open_structured, open_texts
from keras_xformer.data.labelled import TEXT
from keras_xformer.data.lines import InputFile
from keras_xformer.data.table_finding import read_table
from keras_xformer.data.tables import Wanted
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.tokenizer import MASK
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.fill import TOP_K, FillingMethods
from keras_xformer.tasks.specs.base import Flag, Result, TaskSpec
from keras_xformer.tasks.specs.examples import Data, Examples, describe_examples
from keras_xformer.tasks.specs.training import Training
from keras_xformer.tasks.specs.trial import Trial

_TABLE_NAME = re.compile(r".*\.[ct]sv(\.(gz|xz|bz2))?", re.IGNORECASE)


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


class FillingExamples(Examples):
    reader = read_texts

    def describe(self, data: Data) -> str:
        return describe_examples("texts", zip(data[0]))

    def count_blank(self, data: Data) -> int:
        return sum(map(is_blank, data[0]))


class FillingTraining(Training):
    epochs = 30
    vocabulary_size = 2000

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        yield from data[0]

    def validation_options(self, data: Data) -> None:
        """Keras measures the same on the held-out batches."""


class FillingTrial(Trial):
    def inputs(self, texts: Sequence[str]) -> list[str]:
        """The middle word of each is masked, unless it has a mask."""

        def masked(words: list[str]) -> str:
            return " ".join([*words[: len(words) // 2], MASK, *words[len(words) // 2 + 1 :]])

        return [text if MASK in text else masked(text.split(" ")) for text in texts]

    def fingerprint(self, model: FillingMethods, texts: Sequence[Any]) -> Any:
        found = model._mask_logits(model._encode(texts), 32, None)
        return np.concatenate([np.ravel(logits) for _, logits in found])

    def describe_agreement(self, exact: Any, found: Any) -> str:
        best = ([mask[0].text for masks in rows for mask in masks] for rows in (exact, found))
        same = [a == b for a, b in zip(*best, strict=True)]
        return f"{sum(same)} of {len(same)} masks get the best token of float32"


class Spec(TaskSpec):
    """Pretrain an encoder to fill masks, on lines of text or on a table's column of texts."""

    methods = FillingMethods
    model_class = "masked_language_model.MaskedLanguageModel"
    examples = FillingExamples()
    training = FillingTraining()
    trial = FillingTrial()
    flags = (
        Flag("mask_rate", float, "model", "The share of tokens that are hidden to learn from."),
    )
    predict_options = frozenset({"top_k"})
    architecture = "ForMaskedLM"

    def count_results(self, model: Any, lines: list[Any], options: Mapping[str, Any]) -> int:
        spellings = {MASK, model.tokenizer.piece(model.tokenizer.mask_id)}
        masks = sum(line.count(mask) for line in lines for mask in spellings)
        return masks * min(int(options.get("top_k", TOP_K)), len(model.tokenizer))

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        return [
            (
                "\t".join(" ".join(x.text for x in mask) for mask in masks),
                {"masks": [[x._asdict() for x in mask] for mask in masks]},
            )
            for masks in model.fill(lines, **options)
        ]

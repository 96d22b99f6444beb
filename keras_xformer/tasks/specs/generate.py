"""What the rest of the package asks about generation."""

import itertools
import operator
import os
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from keras_xformer.data.conversations import (
    as_chat_table,
    holds_conversations,
    stream_conversations,
)
from keras_xformer.data.explaining import explain
from keras_xformer.data.formats import open_structured, open_texts
from keras_xformer.data.lines import InputFile
from keras_xformer.data.table_finding import read_table
from keras_xformer.data.tables import Wanted
from keras_xformer.tasks.generate import GenerationMethods
from keras_xformer.tasks.specs.base import Flag, Result
from keras_xformer.tasks.specs.examples import Data, Examples, describe_examples
from keras_xformer.tasks.specs.searching import (
    SEVERAL_RESULTS,
    SearchSpec,
    SearchTraining,
    SearchTrial,
)

_CALIBRATION_BATCH, _CALIBRATION_ROUNDS = (16, 64), 6

_DOCUMENTS = Wanted("documents", [("text",)], [("text content document",)])


class GenerationExamples(Examples):
    def read(
        self, path: os.PathLike[str], columns: list[str] | None, encoding: str | None, **form: Any
    ) -> Data:
        file = InputFile(path, encoding)
        source = open_structured(file) or (None if columns else as_chat_table(file))
        if source and not columns and holds_conversations(source, path):
            if not form.get("chats"):
                raise ValueError(
                    f"{path} holds conversations, which need a model with a chat template. Start "
                    "from an instruction-tuned checkpoint, with `start`."
                )
            return (stream_conversations(source, path),)
        if source or columns:
            table = read_table(path, _DOCUMENTS, columns, encoding, source or open_texts(file))
            table.explain(_DOCUMENTS)
            return (table.texts(0),)
        explain(f"Read {path} as plain text.")
        return ([file],)

    def data_form(self, model: GenerationMethods | None) -> dict[str, Any]:
        return {"chats": model is None or model.tokenizer.is_pretrained}

    def describe(self, data: Data) -> str:
        first = next(iter(data[0]))
        if isinstance(first, InputFile):
            return describe_examples("lines", ((line,) for line in first))
        noun = "documents" if isinstance(first, str) else "conversations"
        return describe_examples(noun, ((example,) for example in data[0]))

    def count_blank(self, data: Data) -> int:
        return 0

    def count_scored(self, data: Data) -> None:
        """It counts windows, which only tokenizing would tell."""


class GenerationTraining(SearchTraining):
    epochs = 1
    vocabulary_size = 2000
    tokenizer_defaults: ClassVar = {"keep_spaces": True}
    dataset_defaults: ClassVar = {"steps": 2000}

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        return itertools.chain.from_iterable(
            x if isinstance(x, InputFile) else [x] for x in data[0]
        )

    def validation_options(self, data: Data) -> None:
        """`fit` reports the perplexity itself."""


class GenerationTrial(SearchTrial):
    perplexity_name = "The perplexity of the texts"
    # Two continuations have little in common after their first difference, so they are kept short.
    repeatable_options: ClassVar = {"do_sample": False, "max_new_tokens": 24}

    def calibrate(self, model: Any, texts: Sequence[Any], thorough: bool) -> None:
        """A few texts have too few tokens to compensate errors by, so the model writes more."""
        if not thorough:
            model.generate(texts, **self.repeatable_options)  # Its steps see no padding.
            return
        rows, tokens = _CALIBRATION_BATCH
        model.score([text[: 4 * tokens] for text in texts[: 4 * rows]], batch_size=rows)
        self.continued(model, texts)

    def continued(self, model: Any, texts: Sequence[Any]) -> list[str]:
        """About a hundred texts that begin like these, as the model samples them."""
        (rows, tokens), prompts = _CALIBRATION_BATCH, itertools.cycle(texts)
        written: list[str] = []
        for seed in range(_CALIBRATION_ROUNDS):
            options = {
                "temperature": 0.9,
                "seed": seed,
                "min_new_tokens": tokens,
                "max_new_tokens": tokens,
            }
            batch = list(itertools.islice(prompts, rows))
            written += map(operator.add, batch, model.generate(batch, **options))
        return written

    def fingerprint(self, model: Any, texts: Sequence[Any]) -> Any:
        return model.score(texts)["loss"]


class Spec(SearchSpec):
    """Learn to continue text, from a plain text file, or to chat, from JSON Lines of messages."""

    methods = GenerationMethods
    model_class = "language_model.LanguageModel"
    shape = "decoder"
    examples = GenerationExamples()
    training = GenerationTraining()
    trial = GenerationTrial()
    flags = (
        Flag("characters", bool, "tokenizer", "Make each character a token."),
        Flag("steps", int, "dataset", "Steps in each epoch.  [default: 2000 in all, from scratch]"),
        Flag("stop", list, "predict", "Cut generated text before this. May be repeated."),
        SEVERAL_RESULTS,
    )
    predict_options = SearchSpec.predict_options | {"stop"}
    can_chat = True

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
        results = model.generate(lines, return_scores=True, **options)
        return self.as_lines(results, lambda text: text.translate(escapes))

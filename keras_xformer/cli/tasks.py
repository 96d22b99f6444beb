"""What the commands need to know about each task. All else about them is written once."""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import click

import keras_xformer as kx
from keras_xformer.cli.options import PATH, POSITIVE, PREFIX_HELP
from keras_xformer.data.rows import is_json_lines
from keras_xformer.runtime.options import SearchArguments

Data = tuple[Any, ...]  # The leading arguments of a model's `dataset` and `score`.


class TaskCommands:
    """One task's part of `train`, `predict` and `evaluate`. Its docstring is `train`'s help."""

    name: ClassVar[str]
    epochs: ClassVar[int | None]
    model_class: ClassVar[str]
    vocabulary_size: ClassVar[int]  # For the `tiny` preset.
    tokenizer_style: ClassVar[dict[str, Any]] = {}
    train_options: ClassVar[Sequence[click.Option]] = ()
    predict_options: ClassVar[frozenset[str]] = frozenset()

    def read(
        self, path: Path, columns: list[str] | None, encoding: str | None, **form: bool
    ) -> Data:
        """The examples in a file."""
        raise NotImplementedError

    def data_form(self, model: Any) -> dict[str, bool]:
        """What a trained model says about how its files are read."""
        return {}

    def head(self, data: Data) -> dict[str, Any]:
        """The arguments of the model that follow from its examples."""
        return {}

    def texts(self, data: Data) -> Iterable[str]:
        """What to learn a vocabulary from."""
        return itertools.chain(data[0], data[1])

    def create(self, tokenizer: Any, data: Data, **arguments: Any) -> Any:
        """A new model."""
        return getattr(kx, self.model_class)(tokenizer, **self.head(data), **arguments)

    def dataset(self, model: Any, data: Data, **options: Any) -> Any:
        return model.dataset(*data, **options)

    def in_memory(self, data: Data) -> Data:
        """What `score` takes, where `read` only streams."""
        return data

    def count_blank(self, data: Data) -> int:
        """The examples that `score` leaves out."""
        return sum(not (a.strip() and b.strip()) for a, b in zip(*data[:2], strict=True))

    def scores(self, data: Data) -> list[Any]:
        """The callbacks that score held-out data after each epoch."""
        return [kx.TaskScores(*data)]

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[tuple[str, Any]]:
        """For each line, its result as one line of text and as a JSON value."""
        raise NotImplementedError


_SEARCH = frozenset(SearchArguments.__annotations__)


class Translate(TaskCommands):
    """Learn to translate, from sentence pairs: two files, or one of TSV, CSV or JSON Lines."""

    name = "translate"
    model_class = "Translator"
    epochs = 10
    vocabulary_size = 5000
    train_options = (
        click.Option(["--source"], type=PATH, help="In place of --data: a sentence on each line."),
        click.Option(["--target"], type=PATH, help="Their translations, line by line."),
        click.Option(["--validation-source"], type=PATH, help="Likewise for --validation."),
        click.Option(["--validation-target"], type=PATH),
        click.Option(["--prefix"], help=PREFIX_HELP),
    )
    predict_options = _SEARCH

    def read(
        self, path: Path, columns: list[str] | None, encoding: str | None, **form: bool
    ) -> Data:
        return kx.stream_pairs(path, columns, encoding)

    def create(self, tokenizer: Any, data: Data, **arguments: Any) -> Any:
        return kx.Translator(tokenizer, search_options={"num_beams": 4}, **arguments)

    def in_memory(self, data: Data) -> Data:
        return tuple(map(list, data))

    def scores(self, data: Data) -> list[Any]:
        return [kx.TaskScores(*self.in_memory(data), num_beams=1, do_sample=False, batch_size=128)]

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[tuple[str, Any]]:
        return [
            (r.text, r._asdict()) for r in model.translate(lines, return_scores=True, **options)
        ]


class Tag(TaskCommands):
    """Learn to find named entities, from a CoNLL file or from JSON Lines with spans."""

    name = "tag"
    model_class = "Tagger"
    epochs = 12
    vocabulary_size = 8000
    tokenizer_style: ClassVar = {"lowercase": True}

    def read(
        self, path: Path, columns: list[str] | None, encoding: str | None, **form: bool
    ) -> Data:
        return kx.read_entities(path, columns, encoding)

    def texts(self, data: Data) -> Iterable[str]:
        return list(data[0])

    def count_blank(self, data: Data) -> int:
        return 0

    def head(self, data: Data) -> dict[str, Any]:
        return {"labels": {span.label for row in data[1] for span in row}}

    def dataset(self, model: Any, data: Data, **options: Any) -> Any:
        return model.dataset(*data[:2], **options)

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[tuple[str, Any]]:
        return [
            (
                "\t".join(f"{entity.label}:{' '.join(entity.text.split())}" for entity in entities),
                {"text": line, "entities": [entity._asdict() for entity in entities]},
            )
            for line, entities in zip(lines, model.tag(lines, **options), strict=True)
        ]


class Classify(TaskCommands):
    """Learn to label texts or pairs of texts, from CSV, TSV or JSON Lines."""

    name = "classify"
    model_class = "Classifier"
    epochs = 20
    vocabulary_size = 2000
    tokenizer_style: ClassVar = {"lowercase": True}
    train_options = (
        click.Option(
            ["--multi-label"], is_flag=True, help="A cell lists labels, as in a,b or a|b."
        ),
    )
    predict_options = frozenset({"top_k"})

    def read(
        self, path: Path, columns: list[str] | None, encoding: str | None, **form: bool
    ) -> Data:
        return kx.read_classes(path, columns, encoding, **form)

    def data_form(self, model: Any) -> dict[str, bool]:
        return {"multi_label": True} if model.multi_label else {}

    def texts(self, data: Data) -> Iterable[str]:
        return (text if isinstance(text, str) else " ".join(text) for text in data[0])

    def count_blank(self, data: Data) -> int:
        from keras_xformer.runtime.classification import has_blank_side

        return sum(map(has_blank_side, data[0]))

    def head(self, data: Data) -> dict[str, Any]:
        multi_label = isinstance(data[1][0], list)
        labels = set(itertools.chain(*data[1]) if multi_label else data[1])
        return {"labels": labels, "multi_label": multi_label}

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[tuple[str, Any]]:
        texts: list[Any] = lines
        if model.pairs:
            texts = [line.split("\t") if line.strip() else ("", "") for line in lines]
            if wrong := [number for number, pair in enumerate(texts, 1) if len(pair) != 2]:
                raise ValueError(f"Line {wrong[0]} must hold two texts with a tab between them.")
        results = []
        for line, found in zip(lines, model.classify(texts, **options), strict=True):
            several = isinstance(found, list)
            ranked = (found if several else [found]) if line.strip() else []
            values = [prediction._asdict() for prediction in ranked]
            alone = values[0] if values else {"label": None, "score": None}
            text = "\t".join(" ".join(prediction.label.split()) for prediction in ranked)
            results.append((text, {"labels": values} if several else alone))
        return results


class Generate(TaskCommands):
    """Learn to continue text, from a plain text file, or to chat, from JSON Lines of messages."""

    name = "generate"
    model_class = "LanguageModel"
    epochs = None
    vocabulary_size = 2000
    tokenizer_style: ClassVar = {"keep_spaces": True}
    train_options = (
        click.Option(["--characters"], is_flag=True, help="Make each character a token."),
        click.Option(
            ["--steps"],
            type=POSITIVE,
            help="Steps in each epoch.  [default: 2000 in all, from scratch]",
        ),
    )
    predict_options = _SEARCH | {"stop"}

    def read(
        self, path: Path, columns: list[str] | None, encoding: str | None, **form: bool
    ) -> Data:
        if columns:
            raise ValueError("A language model reads plain text, which has no `columns`.")
        if form.get("chats") and is_json_lines(path):
            return (kx.read_conversations(path, encoding),)
        return ([kx.TextFile(path, encoding)],)

    def data_form(self, model: Any) -> dict[str, bool]:
        return {"chats": model.tokenizer.is_pretrained}

    def texts(self, data: Data) -> Iterable[str]:
        return itertools.chain(*data[0])

    def in_memory(self, data: Data) -> Data:
        return (["".join(x.blocks()) if isinstance(x, kx.TextFile) else x for x in data[0]],)

    def count_blank(self, data: Data) -> int:
        return 0

    def scores(self, data: Data) -> list[Any]:
        return []  # `fit` reports the perplexity itself.

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[tuple[str, Any]]:
        escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\r": "\\r"})
        results = model.generate(lines, return_scores=True, **options)
        return [(r.text.translate(escapes), r._asdict()) for r in results]


class Embed(TaskCommands):
    """Learn sentence vectors, from pairs that have a similarity score or that are plain matches."""

    name = "embed"
    model_class = "SentenceEncoder"
    epochs = 10
    vocabulary_size = 4000
    tokenizer_style: ClassVar = {"lowercase": True}

    def read(
        self, path: Path, columns: list[str] | None, encoding: str | None, **form: bool
    ) -> Data:
        return kx.read_scored_pairs(path, columns, encoding)

    def scores(self, data: Data) -> list[Any]:
        return [] if data[2] is None else super().scores(data)

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[tuple[str, Any]]:
        rows = model.embed(lines, **options).tolist()
        return [(" ".join(f"{x:.7g}" for x in row), {"embedding": row}) for row in rows]


TASKS = {kind.name: kind() for kind in TaskCommands.__subclasses__()}

"""What the command line, the exports and the checkpoint importer ask of a task."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from keras_xformer.inputs.subwords import is_blank
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.methods import Arrays, TextMethods

Data = tuple[Any, ...]  # Examples, as the leading arguments of a model's `dataset` and `score`.
Result = tuple[str, Any]  # What `predict` writes for a line: as text, and as a JSON value.
Tensors = dict[str, Any]
ReadJson = Callable[[str], Any]  # From the name of a checkpoint's file to what it holds.
NetworkShape = Literal["encoder", "decoder", "encoder-decoder"]

_CLASSES_SHOWN, _CHARACTERS_SHOWN = 8, 150
_BROKEN_OUTPUTS = 0.5


class Flag(NamedTuple):
    """A task's own option on the command line.

    Attributes:
        name: That of the argument which it becomes.
        kind: `bool`, `int` (positive), `float` (a share), `str`, `list` (text that may be
            repeated) or `Path`.
        goes_to: What takes the argument. `"files"` is `read_files`, in place of `--data`. A
            `"model"` flag sets an attribute, in every command that opens a model.
        has_opposite: Whether a `bool` can also be turned off, with `--no-`.
    """

    name: str
    kind: type
    goes_to: Literal["files", "read", "tokenizer", "dataset", "model", "predict"]
    help: str
    has_opposite: bool = False


class Signature(NamedTuple):
    """A SavedModel signature on raw strings: its function, and the names of its inputs."""

    function: Callable[[Tensors], Tensors]
    inputs: tuple[str, ...] = ("text",)
    takes_options: bool = False


class TaskSpec:
    """The facts about one task. Its file has a subclass, `Spec`, documented as `train`'s help."""

    methods: ClassVar[type[TextMethods]]  # What its Keras model and its exports have in common.
    model_class: ClassVar[str]  # As `module.Class`, under `models`.
    shape: ClassVar[NetworkShape] = "encoder"

    @property
    def name(self) -> str:
        return self.methods.task

    # Training from the command line.

    command: ClassVar[str | None] = None  # Its name under `train`, if not the task's.
    reader: ClassVar[Any]  # A function like `kx.read_classes`, for `read`.
    flags: ClassVar[Sequence[Flag]] = ()
    epochs: ClassVar[int]
    vocabulary_size: ClassVar[int]  # For the `tiny` preset.
    tokenizer_defaults: ClassVar[dict[str, Any]] = {"lowercase": True}
    model_defaults: ClassVar[dict[str, Any]] = {}  # From scratch only, like the next.
    dataset_defaults: ClassVar[dict[str, Any]] = {}
    trained_settings: ClassVar[dict[str, Any]] = {}  # Attributes of any model that it trains.

    def for_training(self) -> list["TaskSpec"]:
        """Those that `train` has a command for."""
        return [self]

    def read(
        self, path: os.PathLike[str], columns: list[str] | None, encoding: str | None, **form: Any
    ) -> Data:
        """The examples in a file. `form` comes from the `"read"` flags and from `data_form`."""
        return tuple(type(self).reader(path, columns, encoding, **form))

    def read_files(self, encoding: str | None, **files: Path) -> Data:
        """The examples in the files that its `"files"` flags name."""
        raise NotImplementedError

    def data_form(self, model: Any | None) -> dict[str, Any]:
        """How the files for a model are read. None is a checkpoint that is yet to be imported."""
        return {}

    def describe(self, data: Data) -> str:
        """What was read, for the user to check. See `describe_examples`."""
        raise NotImplementedError

    def vocabulary_texts(self, data: Data) -> Iterable[str]:
        """What to learn a vocabulary from."""
        return itertools.chain(data[0], data[1])

    def head_arguments(self, data: Data) -> dict[str, Any]:
        """The arguments of the model that follow from its examples."""
        return {}

    def dataset(self, model: Any, data: Data, **options: Any) -> Any:
        return model.dataset(*data, **options)

    def validation_options(self, data: Data) -> dict[str, Any] | None:
        """Those of `score` after each epoch, or None if this data is not scored then."""
        return {}

    def deciding_measure(self, data: Data) -> str | None:
        """The key of `score` that picks the best epoch on this held-out data, such as `"chrf"`.

        With None, it is the first that is logged out of the list in `training/validation.py`.
        """
        return None

    # Predicting and evaluating from the command line.

    predict_options: ClassVar[frozenset[str]] = frozenset()  # The flags that apply, by name.
    score_options: ClassVar[frozenset[str]] = frozenset()
    export_options: ClassVar[frozenset[str]] = frozenset()  # For `set_search_options`.
    can_chat: ClassVar[bool] = False  # Whether it continues text, and chats if it has a template.
    gives_vectors: ClassVar[bool] = False  # `/v1/embeddings` then needs `EmbeddingMethods`.
    document_formats: ClassVar[tuple[str, ...]] = ()  # Those that `translate_document` takes.
    page_hint: ClassVar[str | None] = None  # What the server's page asks for, if not the usual.
    page_options: ClassVar[dict[str, Any]] = {}  # What the server's page gives `predict`.

    def is_seeded(self, model: Any, options: Mapping[str, Any]) -> bool:
        """Whether `predict` repeats random results, which then follow each line's place."""
        return False

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        """Each line's result. A line that the model cannot take raises an `InputError`.

        If it `reads_pairs`, the server may give a list of two texts in place of a line.
        """
        raise NotImplementedError

    def is_unfinished(self, value: Any) -> bool:
        """Whether one of the JSON values of `predict` lacks an end that it should have."""
        return False

    def count_blank(self, data: Data) -> int:
        """The examples that `score` leaves out. By default, pairs that are blank on a side."""
        return sum(is_blank(a) or is_blank(b) for a, b in zip(*data[:2], strict=True))

    def count_scored(self, data: Data) -> int | None:
        """What the `progress` of `score` adds up to, if that is known."""
        return None

    # Importing a checkpoint.

    architecture: ClassVar[str | None] = None  # How transformers' name for its head ends.
    new_head_argument: ClassVar[str | None] = None  # What a caller must give to get a new head.
    reads_pairs: ClassVar[bool] = False  # Whether one row of ids may hold two texts.
    checkpoint_defaults: ClassVar[dict[str, Any]] = {}  # Arguments of any model from a checkpoint.

    def can_use_head(self, config: Mapping[str, Any]) -> bool:
        """Whether the head of a checkpoint that has its `architecture` suits it."""
        return True

    def checkpoint_arguments(self, config: Mapping[str, Any], read: ReadJson) -> dict[str, Any]:
        """The arguments of the model that a checkpoint gives. It is not asked for a new head."""
        return {}

    def head_config(self, model: Any) -> dict[str, Any]:
        """The way back: what a checkpoint's config must say about the model's head."""
        return {}

    def keeps_head(self, config: Mapping[str, Any], data: Data) -> bool:
        """Whether `train` goes on with a checkpoint's head, and does without `head_arguments`."""
        return False

    # Exporting.

    # What its signatures need of a `GraphTokenizer`, beyond encoding.
    tokenizer_needs: ClassVar[Literal["words", "decoding", "continuing"] | None] = None
    repeatable_options: ClassVar[dict[str, Any]] = {}  # For comparing two forms of a model.
    signature_options: ClassVar[dict[str, Any]] = {}  # For verifying `with_options`, if it has one.

    def sample_texts(self, model: Any, lines: list[str]) -> list[Any]:
        """What `main_method` takes, from the lines of `--sample`."""
        return lines

    def trial_inputs(self, texts: Sequence[Any]) -> list[Any]:
        """What `main_method` takes, from any texts, to check or to quantise an export with."""
        return list(texts)

    def served_trials(self, model: Any, texts: Sequence[str]) -> list[Any]:
        """`trial_inputs` for which the signatures must give exactly what `main_method` does."""
        return self.trial_inputs(texts)

    def trial_results(self, model: Any, texts: Sequence[Any], **options: Any) -> Any:
        """What `main_method` gives for them."""
        return getattr(model, model.main_method)(texts, **options)

    def signatures(self, model: Any, tokenizer: Any, run: Any) -> dict[str, Signature]:
        """`main_method` again, as TensorFlow operators, because strings cannot enter `keras.ops`.

        `run(ids, **options)` gives the model's outputs for a `GraphTokenizer`'s ragged ids.
        """
        return {"serving_default": Signature(lambda inputs: run(tokenizer.encode(**inputs)))}

    def as_served(self, results: Any) -> Arrays:
        """What the signatures must return where `main_method` returns this. Every export checks."""
        (name,) = self.methods.output_axes
        return {name: results}

    def calibrate(self, model: Any, texts: Sequence[Any], thorough: bool) -> None:
        """Run the model while quantisation watches. `thorough` asks for more tokens."""
        self.trial_results(model, texts, batch_size=1, **self.repeatable_options)  # No padding.

    def fingerprint(self, model: Any, texts: Sequence[Any]) -> Any:
        """Numbers that quantisation should hardly change."""
        rows = [row or model.tokenizer.encode("a") for row in model._encode_texts(texts)]
        outputs = model._forward(rows, 32, None)
        if model.has_token_outputs:
            outputs = [x[: len(row)] for x, row in zip(outputs, rows, strict=True)]
        return np.concatenate([np.ravel(x) for x in outputs])

    def judge_change(self, exact: Any, found: Any) -> tuple[str, bool]:
        """How two fingerprints differ, and whether the second model is plainly broken."""
        return judge_outputs(exact, found)

    def describe_agreement(self, exact: Any, found: Any) -> str:
        """How close a quantised model's results are to those of float32."""
        same = sum(_unscored(a) == _unscored(b) for a, b in zip(exact, found, strict=True))
        return f"{same} answers are those of float32"


def judge_outputs(exact: Any, found: Any) -> tuple[str, bool]:
    """`judge_change`, for a network's own outputs."""
    exact, found = exact.astype(float), found.astype(float)
    error = np.linalg.norm(found - exact) / max(float(np.linalg.norm(exact)), 1e-12)
    return f"Its outputs are off by {error:.1%} of their size", not error < _BROKEN_OUTPUTS


def _unscored(answer: Any) -> Any:
    """A tuple's last field is its score."""
    if isinstance(answer, list):
        return [*map(_unscored, answer)]
    return answer[:-1] if isinstance(answer, tuple) else answer


def describe_examples(
    noun: str, examples: Iterable[tuple[Any, ...]], labels: Iterable[str] = ()
) -> str:
    """Their number, their commonest labels, and the first that has all of its fields."""
    count, shown = 0, None
    for example in examples:
        count += 1
        if shown is None or (not _is_whole(shown) and _is_whole(example)):
            shown = example
    lines = [f"{count:,} {noun}."]
    if counts := Counter(labels):
        common = ", ".join(
            f"{label!r:.40} {n:,}" for label, n in counts.most_common(_CLASSES_SHOWN)
        )
        more = ", ..." if len(counts) > _CLASSES_SHOWN else ""
        lines.append(
            f"{len(counts):,} {'classes' if len(counts) > 1 else 'class'}: {common}{more}."
        )
    lines.append(f"For example: {' -> '.join(_shortened(repr(field)) for field in shown or ())}")
    return "\n".join(f"  {line}" for line in lines)


def _is_whole(example: tuple[Any, ...]) -> bool:
    return all(field not in ("", []) for field in example)


def _shortened(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."


def checkpoint_labels(config: Mapping[str, Any]) -> list[str]:
    """The names of a head's outputs, as transformers reads them."""
    names = config.get("id2label") or {str(i): f"LABEL_{i}" for i in range(2)}
    return [names[key] for key in sorted(names, key=int)]


def labels_config(labels: Sequence[str]) -> dict[str, Any]:
    """The way back from `checkpoint_labels`."""
    return {
        "id2label": {str(index): label for index, label in enumerate(labels)},
        "label2id": {label: index for index, label in enumerate(labels)},
    }

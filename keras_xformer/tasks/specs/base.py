"""A task's entry in the registry: what it is, and how the commands and the server run it."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from keras_xformer.tasks.methods import TaskMethods
from keras_xformer.tasks.specs.examples import Examples
from keras_xformer.tasks.specs.training import Training
from keras_xformer.tasks.specs.trial import Trial

Result = tuple[str, Any]  # What `predict` writes for a line: as text, and as a JSON value.
NetworkShape = Literal["encoder", "decoder", "encoder-decoder"]
InputKind = Literal["text", "image", "audio"]


class Flag(NamedTuple):
    """A task's own option on the command line.

    Attributes:
        name: That of the argument which it becomes.
        kind: `bool`, `int` (positive), `float` (a share), `str`, `list` (text that may be
            repeated) or `Path`.
        goes_to: What takes the argument. `"files"` is `read_files`, in place of `--data`. A
            `"model"` flag sets an attribute, in every command that opens a model, and a
            `"training"` flag only in `train`. A `"shape"` flag goes to a new model or a checkpoint.
        has_opposite: Whether a `bool` can also be turned off, with `--no-`.
    """

    name: str
    kind: type
    goes_to: Literal[
        "files", "read", "tokenizer", "shape", "training", "dataset", "model", "predict"
    ]
    help: str
    has_opposite: bool = False


class TaskSpec:
    """The facts about one task. Its file has a subclass, `Spec`, documented as `train`'s help."""

    methods: ClassVar[type[TaskMethods]]  # What its Keras model and its exports have in common.
    model_class: ClassVar[str]  # As `module.Class`, under `models`.
    shape: ClassVar[NetworkShape] = "encoder"
    reads: ClassVar[InputKind] = "text"
    suffixes: ClassVar[frozenset[str]] = frozenset()  # If each input is a file: those to look for.
    architecture: ClassVar[str | None] = None  # How transformers' name for its head ends.
    new_head_argument: ClassVar[str | None] = None  # What a caller must give to get a new head.
    reads_pairs: ClassVar[bool] = False  # Whether one row of ids may hold two texts.

    examples: ClassVar[Examples]
    training: ClassVar[Training]
    trial: ClassVar[Trial] = Trial()

    command: ClassVar[str | None] = None  # Its name under `train`, if not the task's.
    flags: ClassVar[Sequence[Flag]] = ()
    predict_options: ClassVar[frozenset[str]] = frozenset()  # The flags that apply, by name.
    score_options: ClassVar[frozenset[str]] = frozenset()
    export_options: ClassVar[frozenset[str]] = frozenset()  # For `set_search_options`.
    serving_needs: ClassVar[tuple[str, ...]] = ()  # Modules of extras, which a server checks first.
    can_chat: ClassVar[bool] = False  # Whether it continues text, and chats if it has a template.
    is_text_to_text: ClassVar[bool] = False  # OpenAI's routes then need `TranslationMethods`.
    gives_vectors: ClassVar[bool] = False  # `/v1/embeddings` then needs `EmbeddingMethods`.
    document_formats: ClassVar[tuple[str, ...]] = ()  # Those that `translate_document` takes.

    @property
    def name(self) -> str:
        return self.methods.task

    def for_training(self) -> list["TaskSpec"]:
        """Those that `train` has a command for."""
        return [self]

    def is_seeded(self, model: Any, options: Mapping[str, Any]) -> bool:
        """Whether `predict` repeats random results, which then follow each line's place."""
        return False

    def predict(self, model: Any, lines: list[str], **options: Any) -> list[Result]:
        """Each line's result. A line that the model cannot take raises an `InputError`.

        If it `reads_pairs`, the server may give a list of two texts in place of a line.
        """
        raise NotImplementedError

    def count_results(self, model: Any, lines: list[Any], options: Mapping[str, Any]) -> int:
        """How many `predict` gives in all, if `top_k` can make them millions. Or else 0."""
        return 0

    def is_unfinished(self, value: Any) -> bool:
        """Whether one of the JSON values of `predict` lacks an end that it should have."""
        return False

"""What a task says about its signatures on raw strings."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

from keras_xformer.tasks.methods import Arrays
from keras_xformer.tasks.specs.base import TaskSpec

Tensors = dict[str, Any]


class Signature(NamedTuple):
    """A SavedModel signature on raw strings: its function, and the names of its inputs."""

    function: Callable[[Tensors], Tensors]
    inputs: tuple[str, ...] = ("text",)
    takes_options: bool = False


class TaskSignatures:
    """A task's file has a subclass, `Signatures`."""

    # What its signatures need of a `GraphTokenizer`, beyond encoding.
    tokenizer_needs: ClassVar[Literal["words", "decoding", "continuing"] | None] = None
    trial_options: ClassVar[dict[str, Any]] = {}  # For verifying `with_options`, if it has one.

    def __init__(self, spec: TaskSpec) -> None:
        self.spec = spec

    def define(self, model: Any, tokenizer: Any, run: Any) -> dict[str, Signature]:
        """`main_method` again, as TensorFlow operators, because strings cannot enter `keras.ops`.

        `run(ids, **options)` gives the model's outputs for a `GraphTokenizer`'s ragged ids.
        """
        return {"serving_default": Signature(lambda inputs: run(tokenizer.encode(**inputs)))}

    def trial_inputs(self, model: Any, texts: Sequence[str]) -> list[Any]:
        """Inputs for which the signatures must give exactly what `main_method` does."""
        return self.spec.trial.inputs(texts)

    def as_served(self, results: Any) -> Arrays:
        """What the signatures must return where `main_method` returns this. Every export checks."""
        (name,) = self.spec.methods.output_axes
        return {name: results}

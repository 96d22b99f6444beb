"""What a task and a `SequenceGenerator` share: compiling `infer`, and exporting it."""

import os
from collections.abc import Callable
from typing import Any

import keras

from keras_xformer._forking import check_framework, is_left_behind
from keras_xformer.backend.inference import compile_inference
from keras_xformer.training.finite import check_weights


class InferenceModel(keras.Model):
    """A model whose `infer` is what its own methods compile and what its exports hold."""

    def _decoder(self) -> Any:
        """The network in the form that a search steps through, as its probe last found it."""
        raise NotImplementedError

    def _check_process(self) -> None:
        """Raise where the backend would hang."""
        check_framework(keras.config.backend())

    def _compiled(self, method: Any, free_axes: int = 2) -> Callable[..., Any]:
        """A method like `infer`, compiled once for each form. It is kept out of Keras's sight."""
        self._check_process()
        compiled, key = self.__dict__.setdefault("_compiled_methods", {}), method.__name__
        if key not in compiled:
            check_weights(self)  # A ReLU can turn NaN into 0, so the results may not show it.
        if key not in compiled or compiled[key][0] is not self._decoder():
            compiled[key] = self._decoder(), compile_inference(self, method, free_axes)
        function: Callable[..., Any] = compiled[key][1]
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, super().__reduce__()

    def export(
        self,
        filepath: str | os.PathLike[str],
        format: str | None = None,
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Write ONNX, a SavedModel or LiteRT, to serve alone. See `keras_xformer.export`."""
        from keras_xformer.exporting import export

        export(self, filepath, format, verbose=verbose, input_signature=input_signature, **kwargs)


def _unpickle(load: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """A pool waits for ever on a job that its worker cannot unpickle, so a refusal comes later."""
    return _Unusable() if is_left_behind(keras.config.backend()) else load(*arguments)


class _Unusable:
    """In a model's place where its backend cannot run. Each of its methods raises the reason."""

    def __getattr__(self, name: str) -> Any:
        return self

    def __call__(self, *arguments: Any, **options: Any) -> None:
        check_framework(keras.config.backend())

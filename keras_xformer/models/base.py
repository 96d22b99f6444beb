"""What a task and a `SequenceGenerator` share: compiling `infer`, and exporting it."""

import os
from collections.abc import Callable
from typing import Any

import keras

from keras_xformer.backend.inference import compile_inference
from keras_xformer.training.finite import check_weights


class InferenceModel(keras.Model):
    """A model whose `infer` is what its own methods compile and what its exports hold."""

    def _decoder(self) -> Any:
        """The network in the form that a search steps through, as its probe last found it."""
        raise NotImplementedError

    def _compiled(self, method: Any, free_axes: int = 2) -> Callable[..., Any]:
        """A method like `infer`, compiled once for each form. It is kept out of Keras's sight."""
        compiled, key = self.__dict__.setdefault("_compiled_methods", {}), method.__name__
        if key not in compiled:
            check_weights(self)  # A ReLU can turn NaN into 0, so the results may not show it.
        if key not in compiled or compiled[key][0] is not self._decoder():
            compiled[key] = self._decoder(), compile_inference(self, method, free_axes)
        function: Callable[..., Any] = compiled[key][1]
        return function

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

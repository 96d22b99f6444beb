"""Opening a `.keras` file or an export."""

import errno
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from keras_xformer._extras import explain_missing
from keras_xformer._forking import ForkedError, check_framework
from keras_xformer._progress import shows_progress
from keras_xformer.data.output import is_saved_model

if TYPE_CHECKING:
    from keras_xformer import _AnyModel


@shows_progress("Opening the model")
def load(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    providers: Sequence[Any] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compile: bool = True,
) -> "_AnyModel":
    """Open a saved or exported model. A translator has the same text methods in each form.

    Args:
        path: A `.keras` file, an ONNX file, a SavedModel folder or a LiteRT file.
        threads: For an ONNX or LiteRT file, how many threads one call may use. By default, all
            cores for ONNX and one for LiteRT.
        providers: For an ONNX file, onnxruntime's execution providers, each a name or a name and
            its options, as in `["CUDAExecutionProvider"]`. One that cannot be used is an error.
        custom_objects: For a `.keras` file, your own classes by name, if they are not registered
            with Keras.
        compile: For a `.keras` file, whether the optimizer, loss and metrics are restored.
    """
    path = Path(path)
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if path.is_dir() and not is_saved_model(path):
        advice = " Use `from_pretrained`." if (path / "config.json").is_file() else ""
        raise ValueError(
            f"{path} is a folder, but not a SavedModel: it has no saved_model.pb.{advice}"
        )
    if path.is_file() and not path.stat().st_size:
        raise ValueError(f"{path} is empty.")
    is_keras = path.is_file() and path.suffix.lower() == ".keras"
    if threads is not None and (is_keras or path.is_dir() or threads < 1):
        raise ValueError("`threads` must be 1 or more, and applies to ONNX and LiteRT files only.")
    if providers is not None and (is_keras or path.is_dir() or isinstance(providers, str)):
        raise ValueError("`providers` must be a list, and applies to ONNX files only.")
    if is_keras and not zipfile.is_zipfile(path):
        raise ValueError(f"{path} is damaged, or is not a Keras model. Copy or save it again.")
    try:
        if is_keras:
            import keras

            from keras_xformer.models.stored_sizes import check_stored_sizes

            check_framework(keras.config.backend())
            check_stored_sizes(path)
            model = keras.saving.load_model(path, custom_objects, compile, safe_mode=True)
        else:
            from keras_xformer.runtime.exported import open_export

            model = open_export(path, threads, providers)
    except Exception as error:  # Each library has error types of its own.
        raise ValueError(f"Cannot load {path}. {_reason(error)}") from error
    return cast("_AnyModel", model)


def _reason(error: BaseException) -> str:
    """The first cause, in one line: Keras wraps it in pages of configuration."""
    while type(error) is TypeError and error.__context__:
        error = error.__context__
    message = str(error)
    if unknown := re.match(r"Could not locate \w+ '(.+?)'", message):
        return (
            f"It needs your own `{unknown[1]}`. In Python, register that with Keras or pass it in "
            "`custom_objects`. An export of the model needs neither."
        )
    if message.startswith("A total of") and "could not be loaded" in message:
        from keras_xformer.models.stored_sizes import MISFIT

        return f"{MISFIT}. {message.partition('.')[0]}."
    first_line = message.strip().partition("\n")[0][:300]
    if isinstance(error, ModuleNotFoundError):
        return explain_missing(error)
    if type(error) in (ValueError, ForkedError):
        return first_line
    return f"It is damaged, or is not a model: {first_line}"

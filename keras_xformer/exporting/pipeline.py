"""The steps of every export: describe, write, open, compare, move into place."""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_xformer import backend
from keras_xformer.backend.devices import is_chief
from keras_xformer.data.output import staged
from keras_xformer.exporting.program import ExportError, as_exported
from keras_xformer.models.task import Task
from keras_xformer.runtime.exported import open_export
from keras_xformer.runtime.manifest import FORMATS, format_of
from keras_xformer.training.finite import check_weights

_log = logging.getLogger(__name__)


def export(
    model: keras.Model,
    filepath: str | os.PathLike[str],
    format: str | None = None,
    *,
    input_signature: Any = None,
    include_tokenizer: bool = True,
    quantize: str | None = None,
    sample: Sequence[Any] | None = None,
    verbose: bool | None = None,
) -> None:
    """Export any Keras model, with dynamic batch and length, in float32 and with dropout off.

    A task brings its tokenizer and any search loop, and has its LoRA adapters merged. The export is
    opened, run at several shapes and compared with the model. Only then does it replace what was at
    `filepath`.

    Args:
        model: A built Keras model.
        filepath: The ONNX file or the SavedModel folder.
        format: `"onnx"` or `"tf_saved_model"`. By default ONNX if `filepath` ends in `.onnx`.
        input_signature: For a model that is not a task, a `keras.InputSpec` for each input, nested
            as the inputs are. By default it is inferred.
        include_tokenizer: False leaves the text operators out of a SavedModel, so that plain
            TensorFlow loads it. It then takes ids.
        quantize: `"int8"` gives a task's ONNX file eight-bit weights. How well that agrees with
            float32 is measured, and reported on standard error.
        sample: Texts like those it will be given, for choosing the scales and for that report.
            By default, a dozen English sentences.
        verbose: Whether to describe the result on standard error.

    Raises:
        ExportError: If the model cannot be converted, or the export disagrees with it.
    """
    format = format or format_of(filepath)
    if format not in FORMATS:
        raise ValueError(f"`format` must be one of {', '.join(FORMATS)}, not {format!r}.")
    if Path(filepath).suffix.lower() == ".keras":
        raise ValueError(f"{filepath} is a name for `model.save`. Give the export another.")
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model, but is {model!r:.60}.")
    if isinstance(model, Task) and input_signature is not None:
        raise ValueError("A task's inputs are fixed: leave `input_signature` out.")

    if quantize not in (None, "int8"):
        raise ValueError(f"`quantize` must be 'int8', not {quantize!r}.")
    if quantize and not (format == "onnx" and isinstance(model, Task)):
        raise ValueError("`quantize` applies to the ONNX files of tasks only.")
    if sample is not None and (not quantize or isinstance(sample, str)):
        raise ValueError("`sample` must be a list of texts, and goes with `quantize`.")

    check_weights(model, ExportError)
    if not is_chief():
        return
    write = _export
    if backend.NAME != "tensorflow":
        from keras_xformer.exporting.delegate import export_on_tensorflow as write
    if quantize:
        from keras_xformer.exporting.int8 import usable_samples, write_int8

        sample = None if sample is None else usable_samples(sample)
        with staged(filepath) as draft, tempfile.TemporaryDirectory(dir=draft.parent) as folder:
            write(model, Path(folder, "float32.onnx"), format, None, include_tokenizer)
            write_int8(Path(folder, "float32.onnx"), draft, sample)
    else:
        write(model, Path(filepath), format, input_signature, include_tokenizer)
    if verbose:
        _log.info(f"Exported {filepath}, and checked it against the model.")


def _export(
    model: keras.Model, path: Path, format: str, input_signature: Any, include_tokenizer: bool
) -> None:
    import tensorflow as tf

    from keras_xformer.exporting.any_model import describe_model
    from keras_xformer.exporting.saved_model import write_saved_model
    from keras_xformer.exporting.task_program import describe_task

    # A GPU multiplies float32 with fewer bits, which would fail a correct file.
    on_cpu = tf.device("/CPU:0")
    with staged(path, saved_model=format != "onnx") as draft, on_cpu, as_exported(model):
        if isinstance(model, Task):
            program = describe_task(model, format == "onnx")
        else:
            program = describe_model(model, input_signature)
        if format == "onnx":
            from keras_xformer.exporting.onnx_file import write_onnx

            write_onnx(program, draft, 21)
        else:
            write_saved_model(program, draft, include_tokenizer)
        try:
            program.verify(open_export(draft))
        except ExportError:
            raise
        except Exception as error:  # Each runtime has error types of its own.
            reason = str(error).strip().partition("\n")[0]
            raise ExportError(f"The export does not run: {reason}") from error

"""The steps of every export: describe, write, open, compare, move into place."""

import gc
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_xformer import backend
from keras_xformer._progress import showing
from keras_xformer.backend.devices import is_chief
from keras_xformer.backend.trials import in_full_precision
from keras_xformer.data.output import staged
from keras_xformer.exporting.direct.step_file import suits_step_file, write_step_file
from keras_xformer.exporting.genai import check_room, write_genai_files
from keras_xformer.exporting.opsets import BLOCKS_OPSET, OPSET
from keras_xformer.exporting.program import ExportError, Settings, Stages, as_exported, sample_path
from keras_xformer.exporting.quantize.pipeline import write_quantized
from keras_xformer.exporting.step_checks import StepReference
from keras_xformer.exporting.traced.delegate import export_on_tensorflow
from keras_xformer.models.sequence_generator import SequenceGenerator
from keras_xformer.models.task import Task
from keras_xformer.runtime.exported import open_export
from keras_xformer.runtime.files import replaced_files
from keras_xformer.runtime.litert import litert_module
from keras_xformer.runtime.manifest import FORMATS, QUANTIZATIONS, format_of
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.search_settings import SearchSettings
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
    sample: Any = None,
    opset: int | None = None,
    portable: bool = False,
    genai: bool = False,
    verbose: bool | None = None,
    progress: Stages | None = None,
) -> None:
    """Export any Keras model in float32, with dropout off. The batch and undeclared lengths vary.

    A task brings its tokenizer and any search loop, and has its LoRA adapters merged. The export is
    opened, run at several shapes and compared with the model. Only then does it replace what was at
    `filepath`. A language model's ONNX file is by default a step file: one forward pass in
    onnxruntime's own operators, around which `load` or another host runs the search.

    Args:
        model: A built Keras model.
        filepath: The ONNX file, the LiteRT file or the SavedModel folder.
        format: `"onnx"`, `"tf_saved_model"`, or `"litert"` for a model without a search. By default
            ONNX if `filepath` ends in `.onnx`, LiteRT if in `.tflite`, and otherwise a SavedModel.
        input_signature: For a model that is not a task, a `keras.InputSpec` for each input, nested
            as the inputs are. By default it is inferred.
        include_tokenizer: False leaves the text operators out of a SavedModel, so that plain
            TensorFlow loads it. It then takes ids.
        quantize: `"int8"` or `"int4"` gives an ONNX file weights of so many bits. How well that
            agrees with float32 is measured, and reported on standard error.
        sample: Inputs like those that a task will be given, or one batch of another model's inputs.
            Quantisation is fitted to them, and measured on them. By default, a dozen English
            sentences or random inputs.
        opset: The newest ONNX opset that the file may use, for an older runtime: 18 or more.
            A language model's file then has standard operators and the search inside.
        portable: True gives an ONNX search a plainer and slower graph, which OpenVINO needs.
            It has no shortlist, and keeps no cache between calls. A language model's then serves
            alone. An encoder computes its padding too, so that no shape depends on the ids.
        genai: True also writes, beside a step file, the three files that onnxruntime-genai needs.
        verbose: Whether to describe each stage and the result on standard error.
        progress: Called with a few words as each stage begins, which a terminal shows otherwise.

    Raises:
        ExportError: If the model cannot be converted, the export disagrees with it, or
            quantisation breaks it.
    """
    format = format or format_of(filepath)
    if format not in FORMATS:
        raise ValueError(f"`format` must be one of {', '.join(FORMATS)}, not {format!r}.")
    if ".keras" in (x.suffix.lower() for x in (Path(filepath), Path(filepath).resolve())):
        raise ValueError(f"{filepath} is a name for `model.save`. Give the export another.")
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model, but is {model!r:.60}.")
    if isinstance(model, Task) and input_signature is not None:
        raise ValueError("A task's inputs are fixed: leave `input_signature` out.")
    if format == "litert":
        _check_litert(model)

    newest = BLOCKS_OPSET if opset is None else opset
    settings = Settings(format, include_tokenizer, quantize, newest, portable)
    _check_settings(settings, has_opset=opset is not None)
    if format == "onnx" and opset is None and not portable:
        settings = settings._replace(is_step_file=suits_step_file(model))
    if genai and not settings.is_step_file:
        raise ValueError(
            "`genai` is for a step file: the ONNX file of a language model that has built-in "
            "layers only, without `portable` or `opset`."
        )
    takes_folder = isinstance(model, Task) and bool(TASKS[model.task].suffixes)
    if sample is not None and (not quantize or (isinstance(sample, str) and not takes_folder)):
        raise ValueError("`sample` must be a list of texts, and goes with `quantize`.")

    def tell(stage: str) -> None:
        bar.note = stage
        if verbose:
            _log.info(f"{stage}.")
        if progress:
            progress(stage)

    check_weights(model, ExportError)
    if not is_chief():
        return
    if sample is not None and isinstance(model, Task):
        sample = TASKS[model.task].trial.usable(sample)
    earlier = replaced_files(Path(filepath))
    if genai:
        check_room(Path(filepath), earlier)
    with (
        showing("Exporting", hidden=progress is not None) as bar,  # A decorator would keep `model`.
        staged(filepath, saved_model=format == "tf_saved_model", earlier=earlier) as written,
        tempfile.TemporaryDirectory(dir=written.parent) as folder,
    ):
        if genai:
            write_genai_files(model, written)
        exact = Path(folder, "float32.onnx") if quantize else written
        if settings.is_step_file or backend.NAME == "tensorflow":
            verify = _write(model, exact, input_signature, settings, tell)
            del model  # If the caller has not kept it, the runtime's weights can take its place.
            _check(exact, verify, tell)
        else:
            export_on_tensorflow(model, exact, input_signature, settings, tell)
        if quantize:
            write_quantized(exact, written, settings, sample, tell)
    if verbose:
        _log.info(f"Exported {filepath}, and checked it against the model.")


def _check_litert(model: keras.Model) -> None:
    if isinstance(model, SearchSettings):
        raise ValueError("A LiteRT file cannot hold a search loop. Export this model to ONNX.")
    litert_module("interpreter")


def _check_settings(settings: Settings, has_opset: bool) -> None:
    if settings.quantize not in (None, *QUANTIZATIONS):
        raise ValueError(f"`quantize` must be 'int8' or 'int4', not {settings.quantize!r}.")
    if settings.format != "onnx" and (settings.quantize or has_opset or settings.portable):
        raise ValueError("`portable`, `quantize` and `opset` apply to ONNX files only.")
    if not isinstance(settings.opset, int) or settings.opset < OPSET:
        raise ValueError(f"`opset` must be {OPSET} or more, but is {settings.opset!r}.")
    if settings.quantize == "int4" and settings.opset < BLOCKS_OPSET:
        raise ValueError(f"Four-bit weights need an `opset` of {BLOCKS_OPSET} or more.")


def write_verified(
    model: keras.Model, path: Path, input_signature: Any, settings: Settings, tell: Stages
) -> None:
    """The float32 export, as the process of `export_on_tensorflow` makes it."""
    _check(path, _write(model, path, input_signature, settings, tell), tell)


def _write(
    model: keras.Model, path: Path, input_signature: Any, settings: Settings, tell: Stages
) -> Callable[[Any], None]:
    """Returns the check of the opened export. A file to be quantised has a data file."""
    with in_full_precision(), as_exported(model):
        if settings.is_step_file:
            tell("Writing the model")
            reference = StepReference(model)
            write_step_file(model, path, reference.samples, is_final=not settings.quantize)
            return reference.verify
        tell("Tracing and writing the model")
        return _trace(model, path, input_signature, settings)


def _trace(
    model: keras.Model, path: Path, input_signature: Any, settings: Settings
) -> Callable[[Any], None]:
    from keras_xformer.exporting.traced.any_model import describe_model
    from keras_xformer.exporting.traced.litert import write_litert
    from keras_xformer.exporting.traced.saved_model import write_saved_model
    from keras_xformer.exporting.traced.sequence_program import describe_generator
    from keras_xformer.exporting.traced.task_program import describe_task

    is_onnx, is_final = settings.format == "onnx", not settings.quantize
    if isinstance(model, Task):
        program = describe_task(model, is_onnx, is_final, settings.portable)
    elif isinstance(model, SequenceGenerator):
        program = describe_generator(model, input_signature, is_onnx)
    else:
        program = describe_model(model, input_signature)
    if is_onnx:
        from keras_xformer.exporting.traced.onnx_file import write_onnx

        write_onnx(program, path, settings.opset, embedded=is_final)
    elif settings.format == "tf_saved_model":
        write_saved_model(program, path, settings.include_tokenizer)
    else:
        write_litert(program, path)
    if program.sample and not is_final:
        np.savez(sample_path(path), **program.sample)
    return program.verify


def _check(path: Path, verify: Callable[[Any], None], tell: Stages) -> None:
    tell("Checking it against the model")
    gc.collect()  # The converted graph, and any model that is no longer in use.
    try:
        with in_full_precision():
            verify(open_export(path, frugal=True))
    except ExportError:
        raise
    except Exception as error:  # Each runtime has error types of its own.
        reason = str(error).strip().partition("\n")[0]
        raise ExportError(f"The export does not run: {reason}") from error

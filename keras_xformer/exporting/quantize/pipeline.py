"""Turning a verified ONNX file into its int8 or int4 form, and measuring what that costs."""

import gc
import logging
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer.exporting.onnx_editing import merge_duplicates
from keras_xformer.exporting.onnx_saving import save_onnx, save_step_file
from keras_xformer.exporting.opsets import BLOCKS_OPSET
from keras_xformer.exporting.program import ExportError, Settings, Stages
from keras_xformer.exporting.quantize.blockwise import quantize_blocks
from keras_xformer.exporting.quantize.columnwise import quantize
from keras_xformer.exporting.quantize.forms import PackedForm, StandardForm
from keras_xformer.exporting.quantize.matmuls import lookups_of, matmuls_of
from keras_xformer.exporting.quantize.step_columns import quantize_columns
from keras_xformer.exporting.quantize.trials import (
    ModelTrial,
    SequenceTrial,
    StepFileTrial,
    TaskTrial,
    matmul_inputs,
)
from keras_xformer.runtime.exported import open_export
from keras_xformer.runtime.manifest import MANIFEST, SEARCH, read_manifest, write_manifest
from keras_xformer.tasks import TASKS

_log = logging.getLogger(__name__)


def write_quantized(
    source: Path, path: Path, settings: Settings, sample: Any, tell: Stages
) -> None:
    """Quantise the float32 file `source`, and report on standard error.

    Raises:
        ExportError: If the result is plainly broken.
    """
    model, bits = ir.load(source), int(str(settings.quantize).removeprefix("int"))
    fields = read_manifest(model.metadata_props[MANIFEST])
    trial: TaskTrial | ModelTrial
    if fields["task"]:
        trial = (StepFileTrial if settings.is_step_file else TaskTrial)(
            TASKS[fields["task"]], sample
        )
    else:
        trial = (SequenceTrial if SEARCH in fields else ModelTrial)(source, sample)
    in_blocks = bits == 4 or (trial.prefers_blocks and settings.opset >= BLOCKS_OPSET)
    matmuls = matmuls_of(model)
    is_too_small = not (matmuls or lookups_of(model))
    tell("Running the sample")
    samples, kept = matmul_inputs(source, trial, thorough=bits == 4), ""
    if in_blocks:
        form = PackedForm() if settings.is_step_file else StandardForm()
        if settings.is_step_file and bits == 8:
            tell("Rounding the weights")
            matmuls = quantize_columns(model, matmuls, samples)

        def progress(done: int, of: int) -> None:
            tell(f"Rounding matrix {done + 1} of {of}")

        quantize_blocks(model, matmuls, form, bits, samples, progress)
    else:
        tell("Rounding the weights")
        kept = f", with {quantize(model, samples)} sensitive matrices left in float32"
        merge_duplicates(model)
        common.RemoveUnusedNodesPass()(model)
    model.metadata_props[MANIFEST] = write_manifest(**fields | {"quantized": settings.quantize})
    (save_step_file if settings.is_step_file else save_onnx)(model, path)
    fitted = trial.describe_fitting(thorough=bits == 4) if samples else ""
    del model, matmuls, samples
    gc.collect()  # A graph's values refer to each other.

    tell("Comparing it with float32")
    exact = trial.measure(open_export(source, frugal=True))
    gc.collect()
    try:
        verdict, is_broken = trial.compare(exact, trial.measure(open_export(path)))
    except ValueError as error:
        verdict, is_broken = str(error).rstrip("."), True
    if is_broken:
        advice = " Try int8, or another `sample`." if bits == 4 else ""
        raise ExportError(
            f"In {settings.quantize} the model is broken, so it was not written. {verdict}.{advice}"
        )
    share = _size(path) / _size(source)
    if is_too_small:
        kept = ", since it has no matmul or lookup that is large enough to be quantised"
    _log.info(f"In {settings.quantize} it is {share:.0%} of the size{kept}. {verdict}.{fitted}")


def _size(path: Path) -> int:
    """With the weights in its second file, but not the gaps between them."""
    size = path.stat().st_size
    if Path(f"{path}.data").exists():
        tensors = (x.const_value for x in ir.load(path).graph.initializers.values())
        size += sum(
            {x.offset: x.nbytes for x in tensors if isinstance(x, ir.ExternalTensor)}.values()
        )
    return size

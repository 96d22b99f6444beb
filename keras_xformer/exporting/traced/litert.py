"""Writing a program as a LiteRT (TensorFlow Lite) file."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_xformer.backend import Tensor
from keras_xformer.exporting.program import ExportError, Program, refuse_strings
from keras_xformer.exporting.traced.saved_model import tensor_spec
from keras_xformer.runtime.litert import litert_module
from keras_xformer.runtime.manifest import MANIFEST, write_manifest

# The file is one FlatBuffer, which ends at 2 GiB. The rest is for the graph and the tokenizer.
_MAX_WEIGHT_BYTES = 2 * 10**9

_ALIGNMENT = 16  # The schema asks it of buffers, but the Python packer takes no notice.


class _Aligned(NamedTuple):
    buffer: Any

    def Pack(self, builder: Any) -> Any:
        if self.buffer.data is not None:
            builder.Prep(_ALIGNMENT, len(self.buffer.data))
        return self.buffer.Pack(builder)


def write_litert(program: Program, path: Path) -> None:
    """Write a file of built-in operators only, with the manifest and tokenizer as its metadata."""
    import flatbuffers

    refuse_strings(program, "a LiteRT file")
    schema = litert_module("schema_py_generated")
    values = list(program.weight_values())
    if (size := sum(x.nbytes for x in values)) > _MAX_WEIGHT_BYTES:
        raise ExportError(f"LiteRT holds 2 GB of weights, not {size / 1e9:.1f}. Export to ONNX.")

    model = schema.ModelT.InitFromPackedBuf(_converted(program, values))
    model.metadata = model.metadata or []
    for name, text in {MANIFEST: write_manifest(**program.manifest), **program.files}.items():
        model.metadata.append(schema.MetadataT(name, len(model.buffers)))
        model.buffers.append(schema.BufferT(np.frombuffer(text.encode(), np.uint8)))
    model.buffers = [_Aligned(buffer) for buffer in model.buffers]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())


def _converted(program: Program, values: list[Any]) -> bytes:
    def run(**inputs: Tensor) -> dict[str, Tensor]:
        return program.run(inputs, [tf.constant(value) for value in values])

    specs = {spec.name: tensor_spec(spec) for spec in program.inputs}
    traced = tf.function(run, autograph=False).get_concrete_function(**specs)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced], tf.Module())
    try:
        converted: bytes = converter.convert()
    except Exception as error:  # The converter's error type is private.
        names = dict.fromkeys(re.findall(r"error: '([\w.]+)' op", str(error)))
        reason = f"these operators: {', '.join(names)}" if names else "the model"
        raise ExportError(f"LiteRT cannot convert {reason}. Export to ONNX.") from error
    return converted

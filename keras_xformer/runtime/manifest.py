"""What an export says about itself, and the version of our file formats."""

import json
import os
from pathlib import Path
from typing import Any

from keras_xformer.generation.options import option_table

# Of `.keras` files and exports alike. It rises when an older release would misread a new file.
FORMAT_VERSION = 4

# Keys in an ONNX or LiteRT file's metadata, and file names in a SavedModel's `assets.extra`.
MANIFEST = "keras_xformer.json"
TOKENIZER = "tokenizer.json"
ASSETS_FOLDER = "assets.extra"

SEARCH = "search"  # The field of a manifest that describes a search with no task.

FORMATS = ("onnx", "tf_saved_model", "litert")
QUANTIZATIONS = ("int8", "int4")
CUDA_PROVIDER = "CUDAExecutionProvider"  # onnxruntime's name for an NVIDIA GPU.

FILE_SUFFIXES = {".onnx": "onnx", ".tflite": "litert", ".litert": "litert"}

# A SavedModel folder with such a name would be taken for something that it is not.
_OTHER_FORMATS = """
    .lite .h5 .hdf5 .pb .pt .pt2 .pth .ckpt .bin .safetensors .gguf .xml .ort
    .engine .mlmodel .mlpackage .json .npz .pkl .zip
""".split()


def format_of(path: str | os.PathLike[str]) -> str:
    """The export format that a name suggests."""
    if (suffix := Path(path).suffix.lower()) in _OTHER_FORMATS:
        raise ValueError(
            f"{path} names a {suffix} file, which is not a format that can be exported. End the "
            "name in .onnx for ONNX or .tflite for LiteRT, or give it no suffix for a SavedModel."
        )
    return FILE_SUFFIXES.get(suffix, "tf_saved_model")


def check_version(version: object) -> None:
    """Refuse a file from a later release."""
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"The file has format version {version}, but this keras_xformer reads up to "
            f"{FORMAT_VERSION}. Upgrade keras_xformer."
        )


def write_manifest(**fields: Any) -> str:
    """The text of a manifest. That of a search also describes its options, for other clients."""
    if "search_options" in fields.get(SEARCH, fields):
        fields["option_table"] = option_table()
    return json.dumps({"format_version": FORMAT_VERSION, **fields})


def read_manifest(text: str) -> dict[str, Any]:
    """The fields of a manifest."""
    fields: dict[str, Any] = json.loads(text)
    check_version(fields["format_version"])
    return fields

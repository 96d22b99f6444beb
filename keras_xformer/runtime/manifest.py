"""What an export says about itself, and the version of our file formats."""

import json
import os
from pathlib import Path
from typing import Any

# Of `.keras` files and exports alike. It rises when an older release would misread a new file.
FORMAT_VERSION = 2

# Keys in an ONNX file's metadata, and file names in a SavedModel's `assets.extra` folder.
MANIFEST = "keras_xformer.json"
TOKENIZER = "tokenizer.json"
ASSETS_FOLDER = "assets.extra"

FORMATS = ("onnx", "tf_saved_model")


def format_of(path: str | os.PathLike[str]) -> str:
    """The export format that a name suggests."""
    return "onnx" if Path(path).suffix.lower() == ".onnx" else "tf_saved_model"


def check_version(version: object) -> None:
    """Refuse a file from a later release."""
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise ValueError(
            f"The file has format version {version}, but this keras_xformer reads up to "
            f"{FORMAT_VERSION}. Upgrade keras_xformer."
        )


def write_manifest(**fields: Any) -> str:
    """The text of a manifest."""
    return json.dumps({"format_version": FORMAT_VERSION, **fields})


def read_manifest(text: str) -> dict[str, Any]:
    """The fields of a manifest."""
    fields: dict[str, Any] = json.loads(text)
    check_version(fields["format_version"])
    return fields

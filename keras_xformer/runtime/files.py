"""Which files an export consists of. A user may keep others beside them, or in its folder."""

import contextlib
import json
from pathlib import Path

from keras_xformer.data.output import is_saved_model
from keras_xformer.runtime.manifest import ASSETS_FOLDER, MANIFEST, TOKENIZER
from keras_xformer.runtime.onnx_data import stored_tensors

_SAVED_MODEL_FILES = f"""
    saved_model.pb fingerprint.pb keras_metadata.pb debug/saved_model_debug_info.pb
    variables/variables.index variables/variables.data-?????-of-????? {ASSETS_FOLDER}/{MANIFEST}
""".split()

# What `export(..., genai=True)` writes beside a step file. The first has the mark as its `log_id`.
GENAI_FILES = ("genai_config.json", "tokenizer_config.json", TOKENIZER)
GENAI_MARK = "keras_xformer"


def export_files(path: Path) -> list[Path]:
    """Those that are read when a model's file or a SavedModel is opened."""
    if is_saved_model(path):
        return _saved_model_files(path)
    if not path.is_file():
        return []
    return [path, *(path.parent / name for name in stored_tensors(path))]


def replaced_files(path: Path) -> list[Path]:
    """Those that go when an export is written at `path`, apart from that file itself."""
    path = path.resolve()
    if path.is_dir():
        return export_files(path)
    # A data file of another name may be that of the export which this one is a copy of.
    return [x for x in export_files(path) if x == Path(f"{path}.data")] + _genai_files(path)


def _genai_files(path: Path) -> list[Path]:
    """Only if we wrote them, and for this file."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        decoder = json.loads(path.with_name(GENAI_FILES[0]).read_bytes())["model"]["decoder"]
        if (decoder["filename"], decoder["session_options"]["log_id"]) == (path.name, GENAI_MARK):
            return [x for x in map(path.with_name, GENAI_FILES) if x.is_file()]
    return []


def _saved_model_files(folder: Path) -> list[Path]:
    files = [file for pattern in _SAVED_MODEL_FILES for file in folder.glob(pattern)]
    with contextlib.suppress(OSError, ValueError, KeyError):
        if json.loads((folder / ASSETS_FOLDER / MANIFEST).read_bytes())["task"]:
            files.append(folder / ASSETS_FOLDER / TOKENIZER)
    if assets := [x for x in folder.glob("assets/*") if x.is_file()]:
        graph = (folder / "saved_model.pb").read_bytes()
        files += [x for x in assets if x.name.encode() in graph]  # It names those that it reads.
    return files

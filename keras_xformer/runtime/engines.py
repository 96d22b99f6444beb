"""The two kinds of exported file, behind one interface."""

import importlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from keras_xformer.runtime.manifest import ASSETS_FOLDER, MANIFEST, TOKENIZER, read_manifest
from keras_xformer.tasks.methods import Arrays

# The SavedModel signature that has the inputs and outputs of the ONNX file.
IDS_SIGNATURE = "from_ids"

_ONNX_TYPES = {"float": "float32", "double": "float64"}


class OnnxEngine:
    """An ONNX file in onnxruntime."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads or 0
        settings.log_severity_level = 4  # Its errors reach the caller as exceptions.
        self._session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        self.metadata: Mapping[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.dtypes = {}
        for spec in self._session.get_inputs() + self._session.get_overridable_initializers():
            element = spec.type.removeprefix("tensor(").removesuffix(")")
            self.dtypes[spec.name] = np.dtype(_ONNX_TYPES.get(element, element))

    def run(self, feeds: Arrays) -> Arrays:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feeds), strict=True))


class SavedModelEngine:
    """A SavedModel in TensorFlow."""

    def __init__(self, path: Path) -> None:
        import tensorflow as tf

        files = [path / ASSETS_FOLDER / name for name in (MANIFEST, TOKENIZER)]
        self.metadata: Mapping[str, str] = {
            file.name: file.read_text(encoding="utf-8") for file in files if file.is_file()
        }
        manifest = read_manifest(self.metadata[MANIFEST]) if MANIFEST in self.metadata else {}
        if manifest.get("takes_text"):
            importlib.import_module("tensorflow_text")  # Registers its operators.
        self.saved_model = tf.saved_model.load(str(path))
        signatures = self.saved_model.signatures
        self._function = signatures.get(IDS_SIGNATURE) or signatures["serving_default"]
        specs = self._function.structured_input_signature[1]
        self.dtypes = {name: np.dtype(spec.dtype.as_numpy_dtype) for name, spec in specs.items()}

    def run(self, feeds: Arrays) -> Arrays:
        import tensorflow as tf

        outputs = self._function(**{name: tf.constant(value) for name, value in feeds.items()})
        return {name: value.numpy() for name, value in outputs.items()}


# Each has `metadata`, the `dtypes` of all inputs, optional ones included, and `run`.
Engine = OnnxEngine | SavedModelEngine

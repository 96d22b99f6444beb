"""Running a LiteRT (TensorFlow Lite) file."""

from pathlib import Path
from typing import Any

import numpy as np

from keras_xformer._extras import import_extra
from keras_xformer.runtime.engines import Engine
from keras_xformer.runtime.manifest import MANIFEST, TOKENIZER
from keras_xformer.tasks.methods import Arrays


def litert_module(name: str) -> Any:
    """A module of LiteRT's own package, which the plain install leaves out."""
    return import_extra(f"ai_edge_litert.{name}", "A LiteRT file")


def is_litert(path: Path) -> bool:
    """Whether the file has that format's identifier, whatever its name."""
    with path.open("rb") as file:
        return file.read(8)[4:] == b"TFL3"


class LiteRTEngine(Engine):
    """A LiteRT file in LiteRT's interpreter."""

    def __init__(self, path: Path, threads: int | None = None) -> None:
        super().__init__(path, threads)
        self.metadata = _metadata(path.read_bytes())
        inputs = self._opened().get_input_details()
        self.dtypes = {name: np.dtype(details["dtype"]) for name, details in inputs.items()}

    def _open(self) -> Any:
        data = self._source.contents()[self._source.name]
        interpreter = litert_module("interpreter").Interpreter(
            model_content=data, num_threads=self.threads
        )
        return interpreter.get_signature_runner()

    def run(self, feeds: Arrays) -> Arrays:
        with self._lock:  # The interpreter holds one call's tensors.
            return dict(self._opened()(**feeds))


def _metadata(data: bytes) -> dict[str, str]:
    model = litert_module("schema_py_generated").Model.GetRootAs(data)
    entries = map(model.Metadata, range(model.MetadataLength()))
    buffers = {entry.Name().decode(): model.Buffers(entry.Buffer()) for entry in entries}
    own = buffers.keys() & {MANIFEST, TOKENIZER}
    return {name: buffers[name].DataAsNumpy().tobytes().decode() for name in own}

"""What `load` returns for an ONNX file or a SavedModel."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from keras_xformer.runtime.engines import Arrays, Engine, OnnxEngine, SavedModelEngine
from keras_xformer.runtime.manifest import MANIFEST, TOKENIZER, read_manifest
from keras_xformer.runtime.options import SearchOptions
from keras_xformer.runtime.translation import TranslationMethods
from keras_xformer.text.tokenizer import Tokenizer


class Exported:
    """An opened export and its manifest."""

    def __init__(self, engine: Engine, manifest: dict[str, Any]) -> None:
        self.engine = engine
        self.manifest = manifest

    def _run(self, feeds: Mapping[str, Any]) -> Arrays:
        arrays = {}
        for name, value in feeds.items():
            array, dtype = np.asarray(value), self.engine.dtypes[name]
            arrays[name] = array.astype(dtype)
            if dtype.kind in "iu" and not np.array_equal(arrays[name], array):
                raise ValueError(f"`{name}` must hold integers that fit {dtype}.")
        return self.engine.run(arrays)


class ExportedModel(Exported):
    """Any Keras model, exported."""

    def predict(self, inputs: Any) -> Any:
        """Run one batch. Lists and arrays of any numeric type are accepted.

        Several inputs come as a list or a dictionary, and several outputs return as a dictionary.
        """
        names = self.manifest["inputs"]
        if not isinstance(inputs, Mapping):
            values = [inputs] if len(names) == 1 else list(inputs)
            inputs = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}
        if set(inputs) != set(names):
            raise ValueError(f"The model takes these inputs: {', '.join(names)}.")
        outputs = self._run(inputs)
        ordered = {name: outputs[name] for name in self.manifest["outputs"]}
        return ordered if len(ordered) > 1 else next(iter(ordered.values()))

    __call__ = predict


class ExportedTranslator(Exported, TranslationMethods):
    """A `Translator`, exported. It has the same text methods."""

    def __init__(self, engine: Engine, manifest: dict[str, Any]) -> None:
        super().__init__(engine, manifest)
        self.tokenizer = Tokenizer(engine.metadata[TOKENIZER])
        self.max_length = manifest["max_length"]
        self.search_options = SearchOptions().updated(**manifest["search_options"])

    def _search(
        self, ids: NDArray[np.int32], options: SearchOptions
    ) -> tuple[NDArray[np.integer], NDArray[np.floating]]:
        outputs = self._run({"input_ids": ids, "attention_mask": ids != 0, **options._asdict()})
        return outputs["sequences"], outputs["scores"]


def open_export(path: Path, threads: int | None = None) -> ExportedModel | ExportedTranslator:
    """Open a SavedModel folder or an ONNX file."""
    engine: Engine = SavedModelEngine(path) if path.is_dir() else OnnxEngine(path, threads)
    if MANIFEST not in engine.metadata:
        raise ValueError("It was not exported by keras_xformer.")
    manifest = read_manifest(engine.metadata[MANIFEST])
    if manifest["task"] is None:
        return ExportedModel(engine, manifest)
    if manifest["task"] != "translate":
        raise ValueError(f"Its task, {manifest['task']!r}, is unknown. Upgrade keras_xformer.")
    return ExportedTranslator(engine, manifest)

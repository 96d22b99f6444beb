"""What `load` returns for an export."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_xformer.generation.options import SPEED_OPTIONS, SearchOptions
from keras_xformer.inputs.tokenizer import restore
from keras_xformer.lazy_numpy import Array
from keras_xformer.runtime.engines import Engine, OnnxEngine, SavedModelEngine
from keras_xformer.runtime.language_model import ExportedDecoderMethods
from keras_xformer.runtime.litert import LiteRTEngine, is_litert
from keras_xformer.runtime.manifest import MANIFEST, SEARCH, TOKENIZER, read_manifest
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.methods import Arrays, TaskMethods
from keras_xformer.tasks.searching import SearchMethods
from keras_xformer.tasks.sequences import SOURCES, SequenceMethods
from keras_xformer.tasks.specs.base import TaskSpec
from keras_xformer.tasks.text_methods import EFFICIENT_PACKED_TOKENS

_INPUTS_AT_ONCE = 64


class Exported:
    """An opened export and its manifest."""

    def __init__(self, engine: Engine, manifest: dict[str, Any]) -> None:
        self.engine = engine
        self.manifest = manifest

    def _feed(self, feeds: Mapping[str, Any]) -> Arrays:
        arrays = {}
        for name, value in feeds.items():
            array, dtype = np.asarray(value), self.engine.dtypes[name]
            arrays[name] = array.astype(dtype, copy=False)
            if (
                dtype.kind in "iu"
                and array.dtype != dtype
                and not np.array_equal(arrays[name], array)
            ):
                raise ValueError(f"`{name}` must hold integers that fit {dtype}.")
        return self.engine.run(arrays)

    def _checked(self, name: str, values: Any) -> Any:
        """Only onnxruntime checks sizes itself. As in Keras, a last axis of 1 may be left out."""
        if (shape := self.manifest.get("input_shapes", {}).get(name)) is None:
            return values  # An older file.
        takes_strings = self.engine.dtypes[name].kind == "O"
        array = np.asarray(values, object if takes_strings else None)
        if takes_strings and not all(isinstance(x, str | bytes) for x in array.flat):
            raise ValueError(f"`{name}` must hold strings.")
        if array.ndim == len(shape) - 1 and shape[-1] == 1:
            array = array[..., None]
        if array.ndim != len(shape) or any(
            isinstance(size, int) and size != given
            for size, given in zip(shape, array.shape, strict=True)
        ):
            wanted = ", ".join(map(str, shape))
            raise ValueError(f"`{name}` must have shape ({wanted}), but has {np.shape(values)}.")
        return array

    def _option_feeds(self, options: SearchOptions | None) -> dict[str, Any]:
        feeds = {}
        for name, value in options._asdict().items() if options else ():
            if name in self.engine.dtypes:
                feeds[name] = value
            elif name not in SPEED_OPTIONS and value != SearchOptions._field_defaults[name]:
                raise ValueError(f"This export has no `{name}` option. Export the model again.")
        return feeds


class ExportedModel(Exported):
    """Any Keras model, exported."""

    def predict(self, inputs: Any) -> Any:
        """Run one batch. Lists and arrays are accepted: of any numeric type, or of strings.

        Several inputs come as a list or a dictionary, and several outputs return as a dictionary.
        """
        names = self.manifest["inputs"]
        if not isinstance(inputs, Mapping):
            values = [inputs] if len(names) == 1 else list(inputs)
            inputs = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}
        if set(inputs) != set(names):
            raise ValueError(f"The model takes these inputs: {', '.join(names)}.")
        outputs = self._feed({name: self._checked(name, x) for name, x in inputs.items()})
        ordered = {name: outputs[name] for name in self.manifest["outputs"]}
        return ordered if len(ordered) > 1 else next(iter(ordered.values()))

    __call__ = predict


class ExportedTask(Exported, TaskMethods):
    """A task, exported. Each subclass has the methods of its Keras model."""

    def __init__(self, engine: Engine, manifest: dict[str, Any]) -> None:
        super().__init__(engine, manifest)
        self._threads = engine.threads
        if engine.has_cheap_calls:
            is_packed = manifest.get("skips_padding")
            self._efficient_tokens = EFFICIENT_PACKED_TOKENS if is_packed else 128
            self._tokens_in_turn = 1024
        if self.has_tokenizer:
            self.tokenizer = restore(engine.metadata[TOKENIZER], manifest.get("tokenizer_settings"))
        for name in manifest.keys() & {*self.settings, *self.traits}:  # An older file has fewer.
            setattr(self, name, manifest[name])

    def predict(self, input_ids: Any) -> Any:
        """Run one batch of ids, given as lists or as an array. Several outputs are a dictionary.

        Like the Keras model's `predict`, it also takes inputs, such as texts, if it gives one
        array for each.
        """
        given, is_inputs = self.processor.inspected(input_ids)
        if is_inputs:
            self._check_predicts(given)
            return self._predict_inputs(given, _INPUTS_AT_ONCE)
        options = self.default_options() if isinstance(self, SearchMethods) else None
        outputs = self._run(self.processor.checked(given), options)
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    __call__ = predict

    def _run(self, batch: Array, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        feeds = self._feeds(batch, options)
        if "cache" in self.engine.dtypes:
            empty = np.zeros(self.manifest["empty_cache"], np.float32)
            feeds["cache"] = empty if cache is None else cache
        return self._feed(feeds)

    def _feeds(self, batch: Array, options: SearchOptions | None) -> dict[str, Any]:
        return self.processor.feeds(batch) | self._option_feeds(options)


class ExportedSequenceGenerator(Exported, SequenceMethods):
    """A `SequenceGenerator`, exported."""

    def __init__(self, engine: Engine, manifest: dict[str, Any]) -> None:
        super().__init__(engine, manifest)
        for name in self.settings:
            setattr(self, name, manifest[SEARCH][name])

    def _vocabulary_size(self) -> int:
        return int(self.manifest[SEARCH]["vocabulary_size"])

    def _prepared(self, rows: list[Array]) -> tuple[list[Array], bool]:
        if not self.manifest[SEARCH]["takes_ids"]:
            return rows, False
        _, length = self.manifest["input_shapes"][SOURCES]
        fitted = self._fitted_ids(rows, length if isinstance(length, int) else None)
        return fitted, self.pad_id is not None

    def _run(self, sources: Array, options: SearchOptions) -> Arrays:
        return self._feed({SOURCES: self._checked(SOURCES, sources), **self._option_feeds(options)})


def _exported_class(spec: TaskSpec) -> type[ExportedTask]:
    """Such as `ExportedTranslator`."""
    name = spec.model_class.partition(".")[2]
    members = {"__doc__": f"A `{name}`, exported.", "__module__": __name__}
    hosting = [ExportedDecoderMethods] if spec.shape == "decoder" else []
    return type(f"Exported{name}", (*hosting, ExportedTask, spec.methods), members)


_CLASSES: dict[str | None, type[Exported]] = {
    None: ExportedModel,
    **{name: _exported_class(spec) for name, spec in TASKS.items()},
}
globals().update({kind.__name__: kind for kind in _CLASSES.values()})


def open_export(
    path: Path,
    threads: int | None = None,
    providers: Sequence[Any] | None = None,
    frugal: bool = False,
) -> Exported:
    """Open a SavedModel folder, a LiteRT file or an ONNX file."""
    engine: Engine
    if path.is_dir():
        engine = SavedModelEngine(path)
    elif not is_litert(path):
        engine = OnnxEngine(path, threads, providers, frugal)
    elif providers is None:
        engine = LiteRTEngine(path, threads)
    else:
        raise ValueError("`providers` applies to ONNX files only.")
    if MANIFEST not in engine.metadata:
        raise ValueError("It was not exported by keras_xformer.")
    manifest = read_manifest(engine.metadata[MANIFEST])
    if manifest["task"] not in _CLASSES:
        raise ValueError(f"Its task, {manifest['task']!r}, is unknown. Upgrade keras_xformer.")
    if SEARCH in manifest:
        return ExportedSequenceGenerator(engine, manifest)
    return _CLASSES[manifest["task"]](engine, manifest)

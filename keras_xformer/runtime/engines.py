"""The runtimes that an export is opened in. Each maps named arrays to named arrays."""

import importlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_xformer.runtime.manifest import (
    ASSETS_FOLDER,
    CUDA_PROVIDER,
    MANIFEST,
    TOKENIZER,
    read_manifest,
)
from keras_xformer.tasks.methods import Arrays

# The SavedModel signature that has the inputs and outputs of the ONNX file.
IDS_SIGNATURE = "from_ids"
NAMED_IDS_SIGNATURE = "from_ids_with_named_options"

_ONNX_TYPES = {"float": "float32", "double": "float64"}


class Engine:
    """An opened export. A pickle of it holds its files, so that it opens on any machine."""

    metadata: Mapping[str, str]
    dtypes: dict[str, np.dtype[Any]]  # Of all inputs, the optional ones included.
    has_cheap_calls = False  # Whether a small batch is nearly as efficient as a large one.

    _copy: Any = None  # The temporary folder that holds the files of an unpickled one.

    def __init__(self, path: Path, *arguments: Any) -> None:
        self._path, self._arguments = path.absolute(), arguments
        self._stamps = self._file_stamps()

    def run(self, feeds: Arrays) -> Arrays:
        """The outputs, for inputs of the right types."""
        raise NotImplementedError

    def _file_stamps(self) -> dict[Path, tuple[int, int]]:
        path = self._path
        files = path.rglob("*") if path.is_dir() else (path, Path(f"{path}.data"))
        return {x: (x.stat().st_size, x.stat().st_mtime_ns) for x in files if x.is_file()}

    def __reduce__(self) -> tuple[Any, ...]:
        if self._file_stamps() != self._stamps:
            raise ValueError(f"{self._path} has changed since it was loaded. Load it again.")
        files = {x.relative_to(self._path.parent).as_posix(): x.read_bytes() for x in self._stamps}
        return _unpickle, (type(self), self._path.name, files, self._arguments)


def _unpickle(kind: type[Engine], name: str, files: dict[str, bytes], arguments: Any) -> Engine:
    folder = tempfile.TemporaryDirectory(prefix="keras_xformer-")
    for relative, data in files.items():
        Path(folder.name, relative).parent.mkdir(parents=True, exist_ok=True)
        Path(folder.name, relative).write_bytes(data)
    engine = kind(Path(folder.name, name), *arguments)
    engine._copy = folder
    return engine


class OnnxEngine(Engine):
    """An ONNX file in onnxruntime. A `frugal` one is slower, and makes no copy of its weights."""

    def __init__(
        self,
        path: Path,
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
        frugal: bool = False,
    ) -> None:
        import onnxruntime

        super().__init__(path, threads, providers)
        # By default the CUDA provider multiplies float32 with fewer bits, which changes results.
        chosen = [(x, {"use_tf32": "0"}) if x == CUDA_PROVIDER else x for x in providers or ()]
        names = [x if isinstance(x, str) else x[0] for x in chosen]
        _require(names, onnxruntime.get_available_providers(), "This onnxruntime has only")
        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads or 0
        settings.log_severity_level = 4  # Its errors reach the caller as exceptions.
        if frugal:
            settings.add_session_config_entry("session.disable_prepacking", "1")
            settings.enable_cpu_mem_arena = False
        self._session = onnxruntime.InferenceSession(
            path, settings, chosen or ["CPUExecutionProvider"], enable_fallback=False
        )
        _require(names, self._session.get_providers(), "It did not start, and left only")
        self.has_cheap_calls = not set(names) - {"CPUExecutionProvider"}
        self.metadata = self._session.get_modelmeta().custom_metadata_map
        self.dtypes = {}
        for spec in self._session.get_inputs() + self._session.get_overridable_initializers():
            element = spec.type.removeprefix("tensor(").removesuffix(")")
            self.dtypes[spec.name] = np.dtype(_ONNX_TYPES.get(element, element))

    def run(self, feeds: Arrays) -> Arrays:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, feeds), strict=True))


def _require(wanted: list[str], present: list[str], reason: str) -> None:
    """onnxruntime would only warn, and run on the CPU."""
    if missing := [name for name in wanted if name not in present]:
        advice = " CUDA needs a GPU and onnxruntime-gpu." if CUDA_PROVIDER in missing else ""
        raise ValueError(f"{missing[0]} cannot be used. {reason} {', '.join(present)}.{advice}")


class SavedModelEngine(Engine):
    """A SavedModel in TensorFlow."""

    def __init__(self, path: Path) -> None:
        import tensorflow as tf

        super().__init__(path)
        files = [path / ASSETS_FOLDER / name for name in (MANIFEST, TOKENIZER)]
        self.metadata = {x.name: x.read_text(encoding="utf-8") for x in files if x.is_file()}
        manifest = read_manifest(self.metadata[MANIFEST]) if MANIFEST in self.metadata else {}
        if manifest.get("takes_text"):
            importlib.import_module("tensorflow_text")  # Registers its operators.
        self.saved_model = tf.saved_model.load(str(path))
        signatures = self.saved_model.signatures
        self._function = signatures.get(IDS_SIGNATURE) or signatures["serving_default"]
        specs = self._function.structured_input_signature[1]
        self.dtypes = {name: np.dtype(spec.dtype.as_numpy_dtype) for name, spec in specs.items()}
        # Options that came after that signature was fixed, with their defaults.
        self._later = {k: v for k, v in manifest.get("options", {}).items() if k not in specs}
        self.dtypes |= dict.fromkeys(self._later, np.dtype("float64"))

    def run(self, feeds: Arrays) -> Arrays:
        import tensorflow as tf

        if all(feeds.get(name, default) == default for name, default in self._later.items()):
            function, feeds = self._function, {k: feeds[k] for k in feeds if k not in self._later}
        else:
            function = self.saved_model.signatures[NAMED_IDS_SIGNATURE]
            names = [name for name, value in feeds.items() if not value.shape]
            feeds = {name: x for name, x in feeds.items() if x.shape and name != "cache"} | {
                "option_names": np.array(names, object),
                "option_values": np.array([feeds[name] for name in names], np.float64),
            }
        tensors = {
            k: tf.constant(x, "string" if x.dtype == object else None) for k, x in feeds.items()
        }
        outputs = function(**tensors)
        return {name: value.numpy() for name, value in outputs.items()}

"""The runtimes that an export is opened in. Each maps named arrays to named arrays."""

import contextlib
import ctypes
import functools
import importlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from keras_xformer._forking import check_framework
from keras_xformer._turns import take_turn
from keras_xformer.lazy_numpy import Array
from keras_xformer.runtime.interrupting import Attempt, cancellable, handed_over, interruptible
from keras_xformer.runtime.manifest import (
    ASSETS_FOLDER,
    CUDA_PROVIDER,
    MANIFEST,
    TOKENIZER,
    read_manifest,
)
from keras_xformer.runtime.onnx_data import DataFile, stored_tensors
from keras_xformer.runtime.providers import session_with
from keras_xformer.runtime.sources import OnDisk, Source
from keras_xformer.tasks.methods import Arrays

# The SavedModel signature that has the inputs and outputs of the ONNX file.
IDS_SIGNATURE = "from_ids"
NAMED_IDS_SIGNATURE = "from_ids_with_named_options"

_FEW_NUMBERS, _FEW_TOKENS = 512, 8
_CPU_PROVIDER = "CPUExecutionProvider"
_ONNX_TYPES = {"float": "float32", "double": "float64"}


class Engine:
    """An opened export. A pickle of it holds its files, so that it opens on any machine.

    In a copy, and in a forked process, the runtime's own object is opened again at the first call.
    Any error then reaches that call. One raised in unpickling would leave a pool waiting for ever.
    """

    metadata: Mapping[str, str]
    dtypes: dict[str, np.dtype[Any]]  # Of all inputs, the optional ones included.
    has_cheap_calls = False  # Whether a small batch is nearly as efficient as a large one.

    kept: list[Any]  # Where one call leaves a KV cache for the next.

    _native: Any  # The runtime's own object, or None until it is opened.
    _lock: threading.RLock

    def __init__(self, path: Path, threads: int | None = None) -> None:
        self._source: Source = OnDisk(path)
        self.threads = threads
        self._close()

    def run(self, feeds: Arrays) -> Arrays:
        """The outputs, for inputs of the right types."""
        raise NotImplementedError

    def give_back_memory(self) -> None:
        """Free what the runtime keeps from past calls for later ones."""

    def _is_short(self, feeds: Arrays) -> bool:
        """Such a call ends soon anyway, and readying it for Ctrl-C would slow a tiny model."""
        return (
            "num_beams" not in self.dtypes and sum(x.size for x in feeds.values()) <= _FEW_NUMBERS
        )

    def _open(self) -> Any:
        """The runtime's own object."""
        raise NotImplementedError

    def _opened(self) -> Any:
        if self._native is None:
            with self._lock:
                if self._native is None:
                    self._native = self._open()
        return self._native

    def _close(self) -> None:
        self._native, self.kept = None, []
        self._lock = threading.RLock()
        _engines.add(self)

    def _after_fork(self) -> None:
        """The object's threads are gone. It is never freed, since that would wait for them."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._native))
        self._close()

    def __getstate__(self) -> dict[str, Any]:
        return {k: x for k, x in vars(self).items() if k not in ("_native", "_lock", "kept")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._close()


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


def open_engines() -> list[Engine]:
    """All of this process."""
    return list(_engines)


def _after_fork() -> None:
    for engine in open_engines():
        engine._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class BoundArrays:
    """Arrays that a file reads and writes in place, by the names of their input and output."""

    def __init__(self, arrays: Mapping[tuple[str, str], Array]) -> None:
        self._arrays, self._session, self._binding = arrays, None, None

    def binding(self, session: Any) -> Any:
        """onnxruntime's, which is made again for the session of a forked process."""
        if session is not self._session:
            binding = session.io_binding()
            for (given, written), array in self._arrays.items():
                binding.bind_input(given, *_place_of(array))
                binding.bind_output(written, *_place_of(array))
            self._session, self._binding = session, binding
        return self._binding


def _place_of(array: Array) -> tuple[Any, ...]:
    assert array.flags.c_contiguous
    return "cpu", 0, array.dtype, array.shape, array.ctypes.data


class OnnxEngine(Engine):
    """An ONNX file in onnxruntime. A `frugal` one is slower, and makes no copy of its weights."""

    def __init__(
        self,
        path: Path,
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
        frugal: bool = False,
    ) -> None:
        super().__init__(path, threads)
        self._frugal = frugal
        self._callers: list[None] = []  # One for each call that is under way.
        # By default the CUDA provider multiplies float32 with fewer bits, which changes results.
        chosen = [(x, {"use_tf32": "0"}) if x == CUDA_PROVIDER else x for x in providers or ()]
        self._providers = chosen or [_CPU_PROVIDER]
        self._provider_names = [x if isinstance(x, str) else x[0] for x in self._providers]
        self.has_cheap_calls = {*self._provider_names} == {_CPU_PROVIDER}
        session, _ = self._opened()
        self.metadata = session.get_modelmeta().custom_metadata_map
        self._outputs = [output.name for output in session.get_outputs()]
        self.dtypes = {}
        for spec in session.get_inputs() + session.get_overridable_initializers():
            element = spec.type.removeprefix("tensor(").removesuffix(")")
            self.dtypes[spec.name] = np.dtype(_ONNX_TYPES.get(element, element))

    def _open(self) -> tuple[Any, list[DataFile]]:
        source = self._source
        if isinstance(source, OnDisk):
            source.check_unchanged()
            tensors = stored_tensors(source.path)
            data = [DataFile(source.path.parent / name, x) for name, x in tensors.items()]
            session = interruptible(functools.partial(self._loading, source.path, {}))
            source.check_unchanged()  # An export may have replaced one file in between.
            return session, data
        files = source.contents()
        session = interruptible(functools.partial(self._loading, files.pop(source.name), files))
        session._model_bytes = b""  # It is kept only for a change of providers.
        return session, []

    def _loading(self, model: Path | bytes, data: dict[str, bytes]) -> Attempt[Any]:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads = self.threads or 0
        settings.log_severity_level = 4  # Its errors reach the caller as exceptions.
        if self._frugal:
            settings.add_session_config_entry("session.disable_prepacking", "1")
            settings.enable_cpu_mem_arena = False
        if data:
            buffers = list(data.values())
            settings.add_external_initializers_from_files_in_memory(
                list(data), buffers, [*map(len, buffers)]
            )

        def make_session() -> Any:
            return onnxruntime.InferenceSession(
                model, settings, self._providers, enable_fallback=False
            )

        load = functools.partial(session_with, self._provider_names, make_session)
        return load, functools.partial(settings.set_load_cancellation_flag, True)

    def run(self, feeds: Arrays) -> Arrays:
        call = functools.partial(self._session().run, self._outputs, feeds)
        return dict(zip(self._outputs, self._call(call, self._is_short(feeds)), strict=True))

    def run_bound(self, bound: BoundArrays, feeds: Arrays, outputs: Arrays) -> None:
        """Fill `outputs`, and update the `bound` arrays. Nothing is copied."""
        session = self._session()
        binding = bound.binding(session)
        for name, array in feeds.items():  # `bind_cpu_input` does not find optional inputs.
            binding.bind_input(name, *_place_of(array))
        for name, array in outputs.items():
            binding.bind_output(name, *_place_of(array))
        call = functools.partial(session.run_with_iobinding, binding)
        self._call(call, is_short=feeds["input_ids"].size <= _FEW_TOKENS)

    def give_back_memory(self) -> None:
        """onnxruntime shrinks its arena only after a call. One that fails at once will do."""
        import onnxruntime

        if self._native is None:
            return
        session, options = self._native[0], onnxruntime.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.terminate, options.log_severity_level = True, 4
        binding = session.io_binding()
        binding.bind_output(self._outputs[0])
        with contextlib.suppress(RuntimeError):
            session.run_with_iobinding(binding, options)

    def _session(self) -> Any:
        session, data = self._opened()
        for file in data:
            file.check_unchanged()
        return session

    def _call(self, call: Callable[..., Any], is_short: bool) -> Any:
        take_turn()
        self._callers.append(None)
        try:
            return call() if is_short else interruptible(lambda: _terminable(call))
        finally:
            self._callers.pop()

    def _after_fork(self) -> None:
        """A session without threads of its own is shared, unless a call was under way in it."""
        if self.threads != 1 or not self.has_cheap_calls or self._callers or self._native is None:
            self._callers = []
            super()._after_fork()


def _terminable(run: Callable[[Any], Any]) -> Attempt[Any]:
    import onnxruntime

    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    return functools.partial(run, options), functools.partial(setattr, options, "terminate", True)


class SavedModelEngine(Engine):
    """A SavedModel in TensorFlow."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        files = [path / ASSETS_FOLDER / name for name in (MANIFEST, TOKENIZER)]
        self.metadata = {x.name: x.read_text(encoding="utf-8") for x in files if x.is_file()}
        manifest = read_manifest(self.metadata[MANIFEST]) if MANIFEST in self.metadata else {}
        self._takes_text = manifest.get("takes_text")
        specs = self._function().structured_input_signature[1]
        self.dtypes = {name: np.dtype(spec.dtype.as_numpy_dtype) for name, spec in specs.items()}
        # Options that came after that signature was fixed, with their defaults.
        self._later = {k: v for k, v in manifest.get("options", {}).items() if k not in specs}
        self.dtypes |= dict.fromkeys(self._later, np.dtype("float64"))

    @property
    def saved_model(self) -> Any:
        """What `tf.saved_model.load` returns."""
        return self._opened()

    def _open(self) -> Any:
        check_framework("tensorflow")
        import tensorflow as tf

        if self._takes_text:
            importlib.import_module("tensorflow_text")  # Registers its operators.
        source = self._source
        if isinstance(source, OnDisk):
            source.check_unchanged()
            saved_model = tf.saved_model.load(str(source.path))
            source.check_unchanged()
            return saved_model
        folder = f"ram://keras_xformer-{secrets.token_hex(8)}"  # In TensorFlow's memory.
        try:
            for name, data in source.contents().items():
                tf.io.gfile.makedirs(f"{folder}/{name}".rpartition("/")[0])
                with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
                    file.write(data)
            return tf.saved_model.load(f"{folder}/{source.name}")
        finally:
            tf.io.gfile.rmtree(folder)

    def _function(self) -> Any:
        signatures = self.saved_model.signatures
        return signatures.get(IDS_SIGNATURE) or signatures["serving_default"]

    def run(self, feeds: Arrays) -> Arrays:
        import tensorflow as tf
        from tensorflow.python.eager import context  # It is not public.

        if all(feeds.get(name, default) == default for name, default in self._later.items()):
            function, feeds = self._function(), {k: feeds[k] for k in feeds if k not in self._later}
        else:
            function = self.saved_model.signatures[NAMED_IDS_SIGNATURE]
            names = [name for name, value in feeds.items() if not value.shape]
            feeds = {name: x for name, x in feeds.items() if x.shape and name != "cache"} | {
                "option_names": np.array(names, object),
                "option_values": np.array([feeds[name] for name in names], np.float64),
            }
        (function, cancel), device = cancellable(function), context.context().device_name

        def call() -> Arrays:
            with tf.device(device):  # The caller's choice holds only on its own thread.
                tensors = {
                    name: tf.constant(x, "string" if x.dtype == object else None)
                    for name, x in feeds.items()
                }
                outputs = function(**tensors)
                return {name: value.numpy() for name, value in outputs.items()}

        return call() if self._is_short(feeds) else handed_over(call, cancel)

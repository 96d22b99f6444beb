"""Exporting from the JAX and PyTorch backends.

All formats are traced by TensorFlow, and Keras cannot change its backend once loaded. So the
model is saved, and a second process opens and exports it.
"""

import contextlib
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras

from keras_xformer.backend.inputs import known_inputs
from keras_xformer.backend.private import layers_of
from keras_xformer.exporting.program import ExportError, Settings, Stages

_WORKER = """
from keras_xformer.exporting.pipeline import write_verified
from keras_xformer.exporting.traced.delegate import work
work(write_verified)
"""


def export_on_tensorflow(
    model: keras.Model, path: Path, input_signature: Any, settings: Settings, tell: Stages
) -> None:
    """`write_verified`, in a process whose backend is TensorFlow."""
    if importlib.util.find_spec("tensorflow") is None:
        raise ExportError("This export needs TensorFlow. Install it, or export where it is.")
    classes = {type(layer) for layer in layers_of(model)}
    own = [kind for kind in classes if not kind.__module__.startswith(("keras.", "keras_xformer."))]
    for kind in own:
        if kind.__module__ == "__main__" or "<locals>" in kind.__qualname__:
            raise ExportError(
                f"To export from the {keras.config.backend()} backend, `{kind.__name__}` must be "
                "importable. Move it to a module, or run with KERAS_BACKEND=tensorflow."
            )
    with tempfile.TemporaryDirectory() as folder:
        saved, failure = Path(folder, "model.keras"), Path(folder, "failure")
        try:
            model.save(saved)
        except NotImplementedError as error:
            raise ExportError(
                f"To export from the {keras.config.backend()} backend, your classes need a "
                "`get_config`. Add it, or run with KERAS_BACKEND=tensorflow."
            ) from error
        specs = [
            {"name": spec.name, "dtype": spec.dtype, "shape": spec.shape}
            for spec in keras.tree.flatten(input_signature or [])
        ]
        order = keras.tree.pack_sequence_as(input_signature or [], list(range(len(specs))))
        known = known_inputs(model) if isinstance(model, keras.Sequential) else None
        job = {
            "saved": str(saved),
            "failure": str(failure),
            "classes": [(kind.__module__, kind.__name__) for kind in own],
            "specs": specs,
            "order": order,
            "declared": known and known.declared,  # The file does not tell.
            "path": str(path),
            "settings": settings,
        }
        environment = {
            "KERAS_BACKEND": "tensorflow",
            "PYTHONPATH": os.pathsep.join(sys.path),
            "CUDA_VISIBLE_DEVICES": "-1",  # This process may hold all of a GPU's memory.
            "TF_ENABLE_ONEDNN_OPTS": "0",  # Its allocator never gives memory back.
        }
        tell("Writing and checking the model, in a TensorFlow process")
        result = subprocess.run(
            [sys.executable, "-c", _WORKER, json.dumps(job)],
            env={**os.environ, **environment},
            capture_output=True,
            text=True,
        )
        if result.returncode:
            raise ExportError(failure.read_text() if failure.exists() else result.stderr[-2000:])
        sys.stderr.write(result.stdout)


def work(write: Callable[..., None]) -> None:
    """What the second process does."""
    job = json.loads(sys.argv[1])
    classes = {name: getattr(importlib.import_module(home), name) for home, name in job["classes"]}
    specs = [keras.InputSpec(**spec) for spec in job["specs"]]
    signature = keras.tree.map_structure(specs.__getitem__, job["order"]) if specs else None
    try:
        model = keras.saving.load_model(job["saved"], custom_objects=classes, compile=False)
        if signature is None and job["declared"] is not None and (known := known_inputs(model)):
            signature = known._replace(declared=job["declared"])
        with contextlib.redirect_stderr(sys.stdout):  # Apart from TensorFlow's own log.
            write(
                model, Path(job["path"]), signature, Settings(*job["settings"]), lambda stage: None
            )
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None)
        Path(job["failure"]).write_text(f"Cannot export: {reason}." if reason else str(error))
        raise

"""The tasks, each in a file of its own, and the one registry of them. Imports no Keras."""

import importlib

from keras_xformer.tasks.specs.base import TaskSpec

_NAMES = ("translate", "tag", "classify", "generate", "embed", "regress", "answer", "fill")

TASKS: dict[str, TaskSpec] = {
    name: importlib.import_module(f"{__name__}.specs.{name}").Spec() for name in _NAMES
}

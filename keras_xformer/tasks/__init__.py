"""The tasks, each in a file of its own, and the one registry of them. Imports no Keras."""

import importlib

from keras_xformer.tasks.specs.base import TaskSpec

_MODULES = (
    "translate tag classify generate embed regress answer fill classify_image transcribe".split()
)
_SPECS = [importlib.import_module(f"{__name__}.specs.{name}").Spec() for name in _MODULES]

TASKS: dict[str, TaskSpec] = {spec.name: spec for spec in _SPECS}

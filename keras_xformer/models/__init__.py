"""`Task`, and a Keras class for each task: its head, its loss and its dataset."""

import importlib

# Its public names can be imported from here too.
from keras_xformer import __getattr__  # type: ignore[attr-defined]  # noqa: F401
from keras_xformer.models.task import Task
from keras_xformer.tasks.specs.base import TaskSpec


def model_class(spec: TaskSpec) -> type[Task]:
    """The task's Keras class."""
    module, _, name = spec.model_class.partition(".")
    found: type[Task] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return found

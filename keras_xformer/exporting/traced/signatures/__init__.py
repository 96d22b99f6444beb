"""Each task's text method again, as TensorFlow operators on strings, for a SavedModel."""

import importlib

from keras_xformer.exporting.traced.signatures.base import TaskSignatures
from keras_xformer.tasks import TASKS


def signatures_of(task: str) -> TaskSignatures:
    """Those that the file of this name defines."""
    found: TaskSignatures = importlib.import_module(f"{__name__}.{task}").Signatures(TASKS[task])
    return found

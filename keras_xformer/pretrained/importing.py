"""From a name to a task. What cannot be used is refused before any weight is downloaded."""

import os
from typing import Any

from keras_xformer.pretrained.files import Files


def import_checkpoint(
    name: str | os.PathLike[str], task: type | None, revision: str | None = None, **arguments: Any
) -> Any:
    """`from_pretrained`, for this class of task or for the checkpoint's own."""
    files = Files(name, revision)  # Before Keras is imported, so that a wrong name fails at once.
    from keras_xformer.pretrained.assembly import assemble

    try:
        return assemble(files, task, arguments)
    except ValueError as error:
        raise ValueError(f"Cannot import {files.name}. {error}") from error

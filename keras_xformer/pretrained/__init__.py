"""Models from Hugging Face checkpoints, on our own blocks, without torch or transformers."""

import os
from typing import TYPE_CHECKING, Any

from keras_xformer.pretrained.files import Files

if TYPE_CHECKING:
    from keras_xformer import _AnyModel


def from_pretrained(name: str | os.PathLike[str], **arguments: Any) -> "_AnyModel":
    """The task that a checkpoint was trained for. An encoder with no head gives sentence vectors.

    To choose the task, call that class's `from_pretrained`. With `labels`, a `Classifier` or a
    `Tagger` gets a new head. Weights that are new or left out are named on standard error.

    Args:
        name: A folder, or a name on the Hugging Face Hub. Downloads are cached, and the cache
            serves when the Hub cannot be reached.
        **arguments: `revision`, a branch, tag or commit on the Hub, and the task's own arguments,
            such as `max_length` or `dtype`. These override the checkpoint's settings.

    Raises:
        ValueError: If the checkpoint has a family, a setting or a weight that we cannot use.
        OSError: If it cannot be found or downloaded.
    """
    model: _AnyModel = import_checkpoint(name, None, **arguments)
    return model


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

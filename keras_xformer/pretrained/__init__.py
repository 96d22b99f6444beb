"""Models from Hugging Face checkpoints, on our own blocks, without torch or transformers."""

import os
from typing import Any

from keras_xformer.pretrained.importing import import_checkpoint

__all__ = ["from_pretrained"]


def from_pretrained(name: str | os.PathLike[str], **arguments: Any) -> Any:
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
    return import_checkpoint(name, None, **arguments)

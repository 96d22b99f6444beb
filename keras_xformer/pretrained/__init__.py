"""Models from Hugging Face checkpoints, on our own blocks, without torch or transformers."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from keras_xformer._progress import shows_progress
from keras_xformer.pretrained.files import KEPT, importing, open_checkpoint

if TYPE_CHECKING:
    from keras_xformer import _AnyModel


def from_pretrained(name: str | os.PathLike[str], **arguments: Any) -> "_AnyModel":
    """The task that a checkpoint was trained for. An encoder with no head gives sentence vectors.

    To choose the task, call that class's `from_pretrained`. With `labels`, a `Classifier` or a
    `Tagger` gets a head for them, in which the labels that its old head knew keep their weights.
    Weights that are new or left out are named on standard error.

    Args:
        name: A folder, or a name on the Hugging Face Hub. Downloads are cached, and the cache
            serves when the Hub cannot be reached. A PEFT LoRA adapter is merged into the checkpoint
            that it names. The class of an encoder task also takes another of our models, or its
            `.keras` file, and starts from a copy of that one's encoder.
        **arguments: `revision`, a branch, tag or commit on the Hub; `base`, for an adapter whose
            checkpoint has moved; `num_layers`, to keep only the first blocks of each stack, which
            any of our models takes too; `transformers_head=True`, for a new head of the kind that
            transformers has; and the task's own arguments, such as `max_length` or `dtype`. These
            override the checkpoint's settings.

    Raises:
        ValueError: If the checkpoint has a family, a setting or a weight that we cannot use.
        OSError: If it cannot be found or downloaded.
    """
    model: _AnyModel = import_checkpoint(name, None, **arguments)
    return model


@shows_progress("Opening the checkpoint")
def import_checkpoint(
    name: Any, task: type | None, revision: str | None = None, base: Any = None, **arguments: Any
) -> Any:
    """`from_pretrained`, for this class of task or for the checkpoint's own."""
    arguments = {k: list(x) if isinstance(x, Iterator) else x for k, x in arguments.items()}
    if not isinstance(name, str | os.PathLike) or Path(name).suffix.lower() == ".keras":
        from keras_xformer.pretrained.encoders import on_copy_of

        return on_copy_of(name, task, arguments)
    # Before Keras loads, so that a wrong name fails at once.
    files = open_checkpoint(name, revision, base)
    from keras_xformer.pretrained.assembly import assemble

    with importing(files):
        return assemble(files, task, arguments)


@shows_progress("Saving")
def save_checkpoint(model: Any, folder: str | os.PathLike[str], like: Any = None) -> None:
    """`Task.save_pretrained`."""
    from keras_xformer.pretrained.saving import write_checkpoint

    if not model._is_pretrained:
        raise ValueError(
            "Only a model that began as a checkpoint has a family in transformers. Use `save` or "
            "`export`."
        )
    kept = open_checkpoint(like).kept_for_saving() if like else model.checkpoint_files
    if "config.json" not in kept:
        raise ValueError(
            "The model does not hold its checkpoint's config. Name that one in `like`."
        )
    write_checkpoint(model, Path(folder).expanduser(), {x: kept[x] for x in KEPT if x in kept})


@shows_progress("Saving")
def save_adapter(model: Any, folder: str | os.PathLike[str], base: Any = None) -> None:
    """`Task.save_adapter`."""
    from keras_xformer.pretrained.adapter_saving import write_adapter

    if not model._is_pretrained:
        raise ValueError(
            "An adapter goes on a checkpoint, but this model did not begin as one. Use `save`."
        )
    if not model.lora_rank:
        raise ValueError(
            "The model has no LoRA adapters. Call `enable_lora` before training it, or use "
            "`save_pretrained`."
        )
    write_adapter(model, Path(folder).expanduser(), base)

"""Opening the MODEL that a command is given."""

import os
from pathlib import Path
from typing import Any

import click

import keras_xformer as kx
from keras_xformer.cli.hardware import choose_backend
from keras_xformer.cli.tasks import TASKS
from keras_xformer.pretrained.files import may_be_checkpoint

model_argument = click.argument("model")


def as_checkpoint(name: str) -> dict[str, Any] | None:
    """The arguments of `from_pretrained`, if `name` is a checkpoint. NAME@REVISION is one."""
    if not Path(name).exists() and "@" in name:
        name, _, revision = name.partition("@")
        return {"name": name, "revision": revision} if may_be_checkpoint(name) else None
    return {"name": name} if may_be_checkpoint(name) else None


def load_model(name: str, threads: int | None = None) -> Any:
    """A `.keras` file, an export, a checkpoint's folder or a name on the Hub."""
    checkpoint = as_checkpoint(name)
    choose_backend()
    if checkpoint and threads is None:
        return kx.from_pretrained(**checkpoint)
    if checkpoint:
        raise ValueError("`threads` applies to ONNX files only.")
    return kx.load(name, threads=threads, compile=False)


def load_task(name: str, threads: int | None = None, prefix: str | None = None) -> Any:
    """The same, for a model that takes text."""
    model = load_model(name, threads)
    if getattr(model, "task", None) not in TASKS:
        raise ValueError(f"{name} is a model with no tokenizer, so it cannot take text.")
    set_prefix(model, prefix)
    return model


def set_prefix(model: Any, prefix: str | None) -> None:
    """Give a translator the prefix, if there is one."""
    if prefix is not None:
        if not hasattr(model, "prefix"):
            raise ValueError("`prefix` applies to translators only.")
        model.prefix = prefix


def check_not_exported(name: str, role: str = "MODEL") -> None:
    """Some commands need the Keras model."""
    if Path(name).suffix.lower() != ".keras" and os.path.lexists(name) and not as_checkpoint(name):
        raise ValueError(f"{role} must be a .keras file or a checkpoint, but is {name}.")

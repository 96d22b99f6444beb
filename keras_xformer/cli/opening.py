"""Opening the MODEL that a command is given."""

import os
from pathlib import Path
from typing import Any

import keras_xformer as kx
from keras_xformer._progress import shows_progress
from keras_xformer.cli.display import say
from keras_xformer.cli.flags import check_suited, taken, task_flags
from keras_xformer.cli.hardware import choose_backend
from keras_xformer.pretrained.files import may_be_checkpoint, open_checkpoint
from keras_xformer.runtime.manifest import CUDA_PROVIDER
from keras_xformer.tasks import TASKS


def as_checkpoint(name: str) -> dict[str, Any] | None:
    """The arguments of `from_pretrained`, if `name` is a checkpoint. NAME@REVISION is one."""
    if not Path(name).exists() and "@" in name:
        name, _, revision = name.partition("@")
        return {"name": name, "revision": revision} if may_be_checkpoint(name) else None
    return {"name": name} if may_be_checkpoint(name) else None


@shows_progress("Opening the model")
def load_model(
    name: str, threads: int | None = None, task: str | None = None, prefix: str | None = None
) -> Any:
    """A `.keras` file, an export, a checkpoint's folder or a name on the Hub.

    A checkpoint may have search settings for the `prefix` that the model is to be given.
    """
    checkpoint = as_checkpoint(name)
    choose_backend()
    if checkpoint and prefix:
        from keras_xformer.pretrained.search_settings import prefix_settings  # It imports Keras.

        config = open_checkpoint(**checkpoint).json("config.json")
        checkpoint |= {"prefix": prefix} if prefix_settings(config, prefix) else {}
    if task and not checkpoint:
        raise ValueError("`task` is for a checkpoint. Our own files know theirs.")
    if checkpoint and threads is None:
        return _trained_model(checkpoint, task)
    if checkpoint:
        raise ValueError("`threads` applies to ONNX and LiteRT files only.")
    if Path(name).suffix.lower() == ".onnx" and threads is None and _has_cuda_provider():
        try:
            return kx.load(name, providers=[CUDA_PROVIDER])
        except ValueError as error:
            say(f"{error} Trying the CPU.")
    return kx.load(name, threads=threads, compile=False)


def _trained_model(checkpoint: dict[str, Any], task: str | None) -> Any:
    from keras_xformer.models import model_class

    model = (model_class(TASKS[task]) if task else kx).from_pretrained(**checkpoint)
    if model.has_new_head:
        raise ValueError(
            f"{checkpoint['name']} has no trained head for '{model.task}', so its results would be "
            f"random. Train one with 'keras-xformer train {model.task} --from'."
        )
    return model


def _has_cuda_provider() -> bool:
    import onnxruntime

    return CUDA_PROVIDER in onnxruntime.get_available_providers()


def load_task(
    name: str, threads: int | None = None, task: str | None = None, **options: Any
) -> Any:
    """The same, for a model that takes text. It gets the settings among the command's options."""
    model = load_model(name, threads, task, options.get("prefix"))
    check_takes_text(model, name)
    apply_settings(model, options)
    return model


def check_takes_text(model: Any, name: str) -> None:
    """Only a task's model does."""
    if getattr(model, "task", None) not in TASKS:
        raise ValueError(f"{name} is a model with no tokenizer, so it cannot take text.")


def apply_settings(model: Any, options: dict[str, Any]) -> None:
    """Set the attributes that the `"model"` flags of its task give."""
    task, settings = getattr(model, "task", "no task"), taken(options, task_flags("model"))
    flags = task_flags("model", [TASKS[task]] if task in TASKS else [])
    check_suited(settings, [flag.name for flag in flags], task)
    for name, value in settings.items():
        setattr(model, name, value)


def check_not_exported(name: str, role: str = "MODEL") -> None:
    """Some commands need the Keras model."""
    if Path(name).suffix.lower() != ".keras" and os.path.lexists(name) and not as_checkpoint(name):
        raise ValueError(f"{role} must be a .keras file or a checkpoint, but is {name}.")

"""`keras-xformer train TASK`."""

import functools
import math
from pathlib import Path
from typing import Any

import click

import keras_xformer as kx
from keras_xformer.cli import flags
from keras_xformer.cli.display import say, say_truncated
from keras_xformer.cli.flags import read_data, taken, task_flags
from keras_xformer.cli.hardware import HARDWARE_OPTIONS, hardware
from keras_xformer.cli.opening import apply_settings, as_checkpoint, check_not_exported, load_task
from keras_xformer.cli.origin import Origin
from keras_xformer.cli.run_folder import (
    RUN_OPTIONS,
    copy_best,
    finish,
    has_finished,
    new_run,
    owning,
    run_folder,
)
from keras_xformer.cli.train_options import (
    BATCH_OPTIONS,
    FINE_TUNING_EPOCHS,
    HEAD_OPTION,
    RECIPE_OPTIONS,
    SHAPE_OPTIONS,
    TUNING_OPTIONS,
    train_options,
)
from keras_xformer.inputs.texts import truncating
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.pretrained.files import open_checkpoint
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.label_columns import places_by_name
from keras_xformer.tasks.specs.base import TaskSpec
from keras_xformer.tasks.specs.examples import Data

_PAPER_VOCABULARY_SIZE = 37000


def _command(task: TaskSpec) -> click.Command:
    callback, options = functools.partial(_train, task), train_options(task)
    name = task.command or task.name
    return click.Command(name, callback=callback, params=options, help=task.__doc__)


def _train(task: TaskSpec, output: Path, start: str | None, seed: int, **options: Any) -> None:
    def own(goes_to: str) -> dict[str, Any]:
        return taken(options, task_flags(goes_to, [task]))

    shape, style = taken(options, SHAPE_OPTIONS) | own("shape"), own("tokenizer")
    tuning, batching = taken(options, TUNING_OPTIONS), taken(options, BATCH_OPTIONS)
    machine, keeping = taken(options, HARDWARE_OPTIONS), taken(options, RUN_OPTIONS)
    checkpoint = as_checkpoint(start) if start else None
    head = taken(options, [HEAD_OPTION])
    _check_start(task, start, checkpoint, shape | style, tuning | head)
    if "patience" in keeping and not any(options[x] for x in options if x.startswith("validation")):
        raise ValueError("`patience` needs held-out data: give `validation`.")
    if output.suffix != ".keras":
        raise ValueError(f"--output must be a .keras file, but is {output}.")
    folder = run_folder(output, keeping.pop("run_folder", None))
    context = click.get_current_context()
    if not machine.get("process_id"):
        context.with_resource(owning(output, folder))
    origin = Origin(context.params, task.suffixes)

    # Files are read before Keras takes seconds to load, unless a saved model says how.
    if checkpoint or not start:
        data, held = _examples(task, options, task.examples.data_form(None) if checkpoint else {})
    with hardware(**machine) as chosen, truncating(options.get("truncate", False)) as truncation:
        import keras

        from keras_xformer.models import model_class
        from keras_xformer.pretrained.task_heads import task_head

        if "resume" in keeping and has_finished(folder, output, origin):
            say(f"The run has finished already, and its model is {output}.")
            return
        keras.utils.set_random_seed(seed)
        kind = model_class(task)
        if checkpoint:
            config = open_checkpoint(**checkpoint).json("config.json")
            if not task_head(task.name).is_kept_for(config, data):
                head |= task.training.head_arguments(data)
            model = kind.from_pretrained(**checkpoint, **head, **shape)
        elif start:
            model = _saved_model(task, start)
            is_same = model.task == task.name
            form = task.examples.data_form(model if is_same else None)
            data, held = _examples(task, options, form)
            if not is_same:
                head |= task.training.head_arguments(data)
                model = kind.from_pretrained(model, **head, **shape)
            elif head:
                raise ValueError(
                    f"`transformers_head` is for a new head, but {start} keeps its own."
                )
            elif changes := _new_labels(task, model, data) | shape:
                kept = {"lora_rank": model.lora_rank, "freeze_encoder": model.encoder_frozen}
                tuning = tuning or kept
                model = type(model).from_pretrained(model, **changes)
        else:
            model = _new_model(task, kind, data, style, **shape)
        apply_settings(model, options | task.training.trained_settings)
        for name, value in own("training").items():
            setattr(model, name, value)
        _tune(model, **tuning)

        epochs, epoch_length = _length(task, model, data, options["epochs"], own("dataset"))
        dataset = task.training.dataset(model, data, **batching, **epoch_length)
        validation = held and task.training.dataset(model, held, **batching)
        say_truncated(truncation.count)
        _announce(model, dataset, chosen.prepare(model, dataset))
        model.compile(jit_compile=chosen.jit_compile, **taken(options, RECIPE_OPTIONS))
        callbacks = [new_run(folder, output, **keeping, depends_on=origin.for_checkpoint())]
        if held and (scoring := task.training.validation_options(held)) is not None:
            callbacks.insert(0, kx.TaskScores(*held, **scoring))
        _fit(model, dataset, epochs, validation, callbacks)
        _save(model, callbacks[-1], output, origin, is_averaged="average" in keeping)


def _check_start(
    task: TaskSpec, start: str | None, checkpoint: Any, shape: Any, tuning: Any
) -> None:
    own = [flag.name for flag in task_flags("shape", [task])]
    suited = ("num_layers", "max_length", *own) if checkpoint else ("num_layers",)
    if start and (unsuited := [x for x in shape if x not in suited]):
        raise ValueError(f"`{unsuited[0]}` shapes a new model, and cannot go with --from.")
    if tuning and not start:
        raise ValueError(f"`{next(iter(tuning))}` is for fine-tuning, and needs --from.")
    if start and not checkpoint:
        check_not_exported(start, "--from")


def _examples(
    task: TaskSpec, options: dict[str, Any], form: dict[str, Any]
) -> tuple[Data, Data | None]:
    """Those to learn from, and any that are held out."""
    form = taken(options, task_flags("read", [task])) | form
    own_files, given = task_flags("files", [task]), taken(options, flags.DATA_OPTIONS)
    data = read_data(task, taken(options, own_files), form, **given)
    files = {x.name: path for x in own_files if (path := options[f"validation_{x.name}"])}
    held, sheet = options["validation"], options["validation_sheet"]
    if sheet and not (held or files):
        held = given.get("data")
    if not (files or held):
        return data, None
    given |= {"data": held, "sheet": sheet, "split": None}
    return data, read_data(task, files, form, use="validation", **given)


def _length(
    task: TaskSpec, model: Any, data: Data, epochs: int | None, given: dict[str, Any]
) -> tuple[int, dict[str, Any]]:
    """The number of epochs, and the arguments of `dataset` that decide how long each is."""
    if epochs or given:
        return epochs or 1, given
    if model._is_pretrained:
        return FINE_TUNING_EPOCHS, {}
    return task.training.usual_epochs(data), task.training.dataset_defaults


def _fit(model: Any, dataset: Any, epochs: int, validation: Any, callbacks: list[Any]) -> None:
    from keras_xformer.cli.fitting import fit

    try:
        fit(model, dataset, epochs, validation, callbacks)
    except KeyboardInterrupt:
        say("To go on, repeat the command with --resume.")
        raise


def _save(model: Any, run: Any, output: Path, origin: Origin, is_averaged: bool) -> None:
    """The mean that --average asks for, or else the best epoch, or else the last."""
    from keras_xformer.backend.devices import computing_in_float32, is_chief

    if not is_chief():
        return
    if run.best_epoch and not is_averaged:
        copy_best(run, output)
        held = f" Epoch {run.best_epoch} was the best."
    else:
        with computing_in_float32(model):
            model.save(output)
        first, last = run.final_epochs[0], run.final_epochs[-1]
        epochs = f"epoch {last}" if first == last else f"the mean of epochs {first} to {last}"
        held = f" It holds {epochs}." if is_averaged else ""
    finish(run, output, origin)
    say(f"Saved {output}, with logs in {run.folder}.{held}")


def _saved_model(task: TaskSpec, path: str) -> Any:
    model = load_task(path)
    if model.task != task.name and task.shape != "encoder":
        raise ValueError(f"{path} is a model for '{model.task}', not for '{task.name}'.")
    return model


def _new_labels(task: TaskSpec, model: Any, data: Data) -> dict[str, Any]:
    """If the model lacks some of the data's labels: those and its own, unless they share none."""
    arguments = task.training.head_arguments(data)
    found = arguments.get(needed := task.new_head_argument or "")
    if not isinstance(found, set) or found <= {*model._given_labels}:
        return {}
    names, labels = sorted(found), model._given_labels
    places = places_by_name(names, labels)
    if set(places) == {None}:
        return arguments
    for name, place in zip(names, places, strict=True):
        if place is None:
            labels.append(name)
        else:
            labels[place] = name  # In the data's letter case.
    return {needed: labels}


def _tune(model: Any, lora_rank: int | None = None, freeze_encoder: bool = False) -> None:
    if freeze_encoder:
        model.freeze_encoder()
    if lora_rank and lora_rank != model.lora_rank:
        model.enable_lora(lora_rank)


def _announce(model: Any, dataset: Any, description: str) -> None:
    if dataset.num_dropped:
        say(f"Examples left out for being blank on a side: {dataset.num_dropped:,}.")
    weights = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    vocabulary = f", with a vocabulary of {len(model.tokenizer):,}" if model.has_tokenizer else ""
    say(
        f"Training {weights:,} weights on {dataset.num_examples:,} examples{vocabulary}. "
        f"Using {description}."
    )


def _new_model(
    task: TaskSpec,
    kind: type,
    data: Data,
    style: dict[str, Any],
    preset: str = "tiny",
    vocabulary_size: int | None = None,
    **sizes: Any,
) -> Any:
    arguments = task.training.head_arguments(data) | task.training.new_model_arguments(data) | sizes
    if not task.methods.has_tokenizer:
        return kind(preset=preset, **arguments)
    usual = task.training.vocabulary_size if preset == "tiny" else _PAPER_VOCABULARY_SIZE
    texts = task.training.vocabulary_texts(data)
    style = task.training.tokenizer_defaults | style
    tokenizer = Tokenizer.train(texts, vocabulary_size or usual, **style)
    return kind(tokenizer, preset=preset, **arguments)


train = click.Group(
    "train",
    [_command(spec) for task in TASKS.values() for spec in task.for_training()],
    help="Train a model, and save it as a .keras file.",
)

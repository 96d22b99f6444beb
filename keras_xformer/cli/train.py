"""`keras-xformer train TASK`."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import keras_xformer as kx
from keras_xformer.cli.hardware import HARDWARE_OPTIONS, hardware
from keras_xformer.cli.models import as_checkpoint, check_not_exported, load_task, set_prefix
from keras_xformer.cli.options import PATH, POSITIVE, TRUNCATE_HELP, data_options, read_data
from keras_xformer.cli.runs import RUN_OPTIONS, finish, has_finished, new_run, run_folder
from keras_xformer.cli.tasks import TASKS, Data, TaskCommands

_PAPER_VOCABULARY_SIZE = 37000
_DEFAULT_LENGTH = {"steps": 2000}  # For a task that has no usual number of epochs.
_FINE_TUNING_EPOCHS = 3

_START_HELP = "Fine-tune a .keras file, a Hugging Face folder, or NAME[@REVISION] on the Hub."

_SHAPE_OPTIONS = [
    click.Option(["--preset"], type=click.Choice(["tiny", "base", "big"]), help="[default: tiny]"),
    click.Option(["--num-layers"], type=POSITIVE, help="Overrides the preset, like the next four."),
    click.Option(["--width"], type=POSITIVE),
    click.Option(["--num-heads"], type=POSITIVE),
    click.Option(["--intermediate-dim"], type=POSITIVE),
    click.Option(["--dropout"], type=click.FloatRange(0, 1, max_open=True)),
    click.Option(["--max-length"], type=POSITIVE, help="The most tokens that it reads at once."),
    click.Option(["--vocabulary-size"], type=POSITIVE, help="[default: suits task and preset]"),
]


def _command(task: TaskCommands) -> click.Command:
    rate = click.FloatRange(0, 1, min_open=True)
    epochs = f"[default: {task.epochs or 1}, or {_FINE_TUNING_EPOCHS} from a checkpoint]"
    options = [
        click.Option(["--output"], type=PATH, required=True, help="The .keras file to write."),
        *task.train_options,
        click.Option(["--validation"], type=PATH, help="Held-out data, scored after each epoch."),
        click.Option(["--from", "start"], metavar="MODEL", help=_START_HELP),
        click.Option(["--lora-rank"], type=POSITIVE, help="Train only LoRA adapters of this rank."),
        click.Option(["--freeze-encoder"], is_flag=True, help="Train only the head or decoder."),
        click.Option(["--epochs"], type=POSITIVE, help=epochs),
        click.Option(["--batch-size"], type=POSITIVE, help="[default: suits task and model]"),
        click.Option(["--batch-tokens"], type=POSITIVE, help="Size batches by tokens instead."),
        click.Option(["--gradient-accumulation-steps"], type=POSITIVE, help="Batches an update."),
        click.Option(["--learning-rate"], type=rate, help="The peak rate."),
        click.Option(["--truncate"], is_flag=True, help=TRUNCATE_HELP),
        click.Option(["--seed"], type=click.IntRange(0, 2**31 - 1), default=0),
        *_SHAPE_OPTIONS,
        *RUN_OPTIONS,
        *HARDWARE_OPTIONS,
    ]
    callback = functools.partial(_train, task)
    command = data_options(click.Command(task.name, callback=callback, help=task.__doc__))
    command.params.reverse()  # Decorators add theirs last first.
    command.params += options
    return command


def _train(task: TaskCommands, output: Path, start: str | None, seed: int, **options: Any) -> None:
    from keras_xformer.cli.display import say, say_truncated
    from keras_xformer.data.output import check_folder, check_output

    shape = _taken(options, *_names(_SHAPE_OPTIONS), "characters")
    tuning = _taken(options, "lora_rank", "freeze_encoder", "prefix")
    machine, keeping = (_taken(options, *_names(x)) for x in (HARDWARE_OPTIONS, RUN_OPTIONS))
    recipe = _taken(options, "learning_rate", "gradient_accumulation_steps")
    batching = _taken(options, "batch_size", "batch_tokens")
    length, truncate = _taken(options, "epochs", "steps"), options.pop("truncate")
    held_out = {name: options.pop(f"validation_{name}", None) for name in ("source", "target")}
    held_out["data"] = options.pop("validation")
    checkpoint = as_checkpoint(start) if start else None
    _check_start(start, checkpoint, shape, tuning)
    if "patience" in keeping and not any(held_out.values()):
        raise ValueError("`patience` needs held-out data: give `validation`.")
    if output.suffix != ".keras":
        raise ValueError(f"--output must be a .keras file, but is {output}.")
    folder = run_folder(output, keeping.pop("run_folder", None), start)
    if not machine.get("process_id"):
        check_output(output)
        check_folder(folder)

    # Files are read before Keras takes seconds to load, unless a saved model says how.
    form = {"chats": True} if checkpoint and task.name == "generate" else {}
    examples = None if start and not checkpoint else _examples(task, options | form, held_out)
    with hardware(**machine) as chosen, kx.truncating(truncate) as truncation:
        import keras

        if "resume" in keeping and has_finished(folder, output):
            say(f"The run has finished already, and its model is {output}.")
            return
        keras.utils.set_random_seed(seed)
        if examples is None:
            model = _saved_model(task, str(start))
            examples = _examples(task, options | task.data_form(model), held_out)
        elif checkpoint:
            kind = getattr(kx, task.model_class)
            model = kind.from_pretrained(**checkpoint, **task.head(examples[0]), **shape)
        else:
            model = _new_model(task, examples[0], **shape)
        _tune(model, **tuning)

        (data, held), epochs = examples, length.pop("epochs", 1 if length else None)
        epochs = epochs or (_FINE_TUNING_EPOCHS if model.fine_tuning_rate else task.epochs)
        dataset = task.dataset(model, data, **batching, **length if epochs else _DEFAULT_LENGTH)
        validation = held and task.dataset(model, held, **batching)
        say_truncated(truncation.count)
        _announce(model, dataset, chosen.description)
        if model.variable_dtype == "float32":
            model.set_precision(chosen.policy)
        model.compile(jit_compile=chosen.jit_compile, **recipe)
        callbacks = [*(task.scores(held) if held else ()), new_run(folder, **keeping)]
        _fit_and_save(model, output, dataset, epochs or 1, validation, callbacks)


def _check_start(start: str | None, checkpoint: Any, shape: Any, tuning: Any) -> None:
    if start and (unsuited := [x for x in shape if not (checkpoint and x == "max_length")]):
        raise ValueError(f"`{unsuited[0]}` shapes a new model, and cannot go with --from.")
    if not start and (unsuited := [x for x in tuning if x != "prefix"]):
        raise ValueError(f"`{unsuited[0]}` is for fine-tuning, and needs --from.")
    if start and not checkpoint:
        check_not_exported(start, "--from")


def _examples(
    task: TaskCommands, files: dict[str, Any], held_out: dict[str, Any]
) -> tuple[Data, Data | None]:
    data = read_data(task, **files)
    return data, read_data(task, **files | held_out) if any(held_out.values()) else None


def _fit_and_save(
    model: Any, output: Path, dataset: Any, epochs: int, validation: Any, callbacks: list[Any]
) -> None:
    from keras_xformer.backend.devices import is_chief
    from keras_xformer.cli.display import say
    from keras_xformer.cli.fitting import fit
    from keras_xformer.training.precision import computing_in_float32

    try:
        fit(model, dataset, epochs, validation, callbacks)
    except KeyboardInterrupt:
        say("To go on, repeat the command with --resume.")
        raise
    with computing_in_float32(model):
        model.save(output)
    if is_chief():
        finish(run := callbacks[-1])
        best = f" Epoch {run.best_epoch} was the best." if validation else ""
        say(f"Saved {output}, with logs in {run.folder}.{best}")


def _names(options: Sequence[click.Option]) -> list[str]:
    return [str(option.name) for option in options]


def _taken(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove these options, and return those of them that were given."""
    values = {name: options.pop(name, None) for name in names}
    return {k: x for k, x in values.items() if x is not None and (x is not False or k == "xla")}


def _saved_model(task: TaskCommands, path: str) -> Any:
    model = load_task(path)
    if model.task != task.name:
        raise ValueError(f"{path} is a model for '{model.task}', not for '{task.name}'.")
    return model


def _tune(
    model: Any,
    lora_rank: int | None = None,
    freeze_encoder: bool = False,
    prefix: str | None = None,
) -> None:
    set_prefix(model, prefix)
    if freeze_encoder:
        model.freeze_encoder()
    if lora_rank and lora_rank != model.lora_rank:
        model.enable_lora(lora_rank)


def _announce(model: Any, dataset: Any, description: str) -> None:
    from keras_xformer.cli.display import say

    if dataset.num_dropped:
        say(f"Examples left out for being blank on a side: {dataset.num_dropped:,}.")
    weights = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    say(
        f"Training {weights:,} weights on {dataset.num_examples:,} examples, with a vocabulary of "
        f"{len(model.tokenizer):,}. Using {description}."
    )


def _new_model(
    task: TaskCommands,
    data: Data,
    preset: str = "tiny",
    vocabulary_size: int | None = None,
    characters: bool = False,
    **sizes: Any,
) -> Any:
    from keras_xformer.cli.display import bar
    from keras_xformer.text.tokenizer import Tokenizer

    usual = task.vocabulary_size if preset == "tiny" else _PAPER_VOCABULARY_SIZE
    with bar("Learning a vocabulary"):
        tokenizer = Tokenizer.train(
            task.texts(data),
            vocabulary_size or usual,
            characters=characters,
            **task.tokenizer_style,
        )
    return task.create(tokenizer, data, preset=preset, **sizes)


train = click.Group(
    "train", [*map(_command, TASKS.values())], help="Train a model, and save it as a .keras file."
)

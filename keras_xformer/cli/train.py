"""`keras-xformer train TASK`."""

import functools
import math
from pathlib import Path
from typing import Any

import click

import keras_xformer as kx
from keras_xformer.cli.models import as_checkpoint, check_not_exported, load_task, set_prefix
from keras_xformer.cli.options import PATH, POSITIVE, data_options, read_data
from keras_xformer.cli.tasks import TASKS, Data, TaskCommands

_PAPER_VOCABULARY_SIZE = 37000
_DEFAULT_STEPS = 2000  # For a task that has no usual number of epochs.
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
        click.Option(["--validation"], type=PATH, help="Held-out data, for each epoch's report."),
        click.Option(["--from", "start"], metavar="MODEL", help=_START_HELP),
        click.Option(["--lora-rank"], type=POSITIVE, help="Train only LoRA adapters of this rank."),
        click.Option(["--freeze-encoder"], is_flag=True, help="Train only the head or decoder."),
        click.Option(["--epochs"], type=POSITIVE, help=epochs),
        click.Option(["--batch-size"], type=POSITIVE, help="[default: suits task and model]"),
        click.Option(["--learning-rate"], type=rate, help="The peak rate."),
        click.Option(["--seed"], type=click.IntRange(0, 2**31 - 1), default=0),
        *_SHAPE_OPTIONS,
    ]
    callback = functools.partial(_train, task)
    command = data_options(click.Command(task.name, callback=callback, help=task.__doc__))
    command.params.reverse()  # Decorators add theirs last first.
    command.params += options
    return command


def _train(
    task: TaskCommands,
    output: Path,
    start: str | None,
    epochs: int | None,
    batch_size: int | None,
    learning_rate: float | None,
    seed: int,
    steps: int | None = None,
    **options: Any,
) -> None:
    from keras_xformer.cli.display import say
    from keras_xformer.data.output import check_output

    shape = _taken(options, *(str(option.name) for option in _SHAPE_OPTIONS), "characters")
    tuning, prefix = _taken(options, "lora_rank", "freeze_encoder"), options.pop("prefix", None)
    checkpoint = as_checkpoint(start) if start else None
    if start and (unsuited := [x for x in shape if not (checkpoint and x == "max_length")]):
        raise ValueError(f"`{unsuited[0]}` shapes a new model, and cannot go with --from.")
    if tuning and not start:
        raise ValueError(f"`{next(iter(tuning))}` is for fine-tuning, and needs --from.")
    if output.suffix != ".keras":
        raise ValueError(f"--output must be a .keras file, but is {output}.")
    check_output(output)
    model = None
    if start and not checkpoint:
        check_not_exported(start, "--from")
        model = load_task(start)
        if model.task != task.name:
            raise ValueError(f"{start} is a model for '{model.task}', not for '{task.name}'.")
        options |= task.data_form(model)
    elif checkpoint and task.name == "generate":
        options["chats"] = True
    held_out = {name: options.pop(f"validation_{name}", None) for name in ("source", "target")}
    held_out["data"] = options.pop("validation")
    data = read_data(task, **options)
    validation = read_data(task, **options | held_out) if any(held_out.values()) else None

    import keras

    from keras_xformer.cli.fitting import fit

    keras.utils.set_random_seed(seed)
    if checkpoint:
        kind = getattr(kx, task.model_class)
        model = kind.from_pretrained(**checkpoint, **task.head(data), **shape)
    elif model is None:
        model = _new_model(task, data, **shape)
    set_prefix(model, prefix)
    if "freeze_encoder" in tuning:
        model.freeze_encoder()
    if "lora_rank" in tuning and tuning["lora_rank"] != model.lora_rank:
        model.enable_lora(tuning["lora_rank"])
    if not (epochs or steps):
        epochs = _FINE_TUNING_EPOCHS if model.fine_tuning_rate else task.epochs
    steps = steps or (None if epochs else _DEFAULT_STEPS)
    dataset = task.dataset(model, data, batch_size, **({"steps": steps} if steps else {}))
    validation = validation and task.dataset(model, validation, batch_size)
    if dataset.num_dropped:
        say(f"Examples left out for being blank on a side: {dataset.num_dropped:,}.")
    weights = sum(math.prod(weight.shape) for weight in model.trainable_weights)
    say(
        f"Training {weights:,} weights on {dataset.num_examples:,} examples, with a vocabulary of "
        f"{len(model.tokenizer):,}."
    )
    model.compile(learning_rate=learning_rate)
    fit(model, dataset, epochs or 1, validation)
    model.save(output)
    say(f"Saved {output}.")


def _taken(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove these options, and return those of them that were given."""
    values = {name: options.pop(name, None) for name in names}
    return {name: x for name, x in values.items() if x is not None and x is not False}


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

"""`keras-xformer train TASK`."""

import functools
from pathlib import Path
from typing import Any

import click

from keras_xformer.cli.options import PATH, POSITIVE, data_options, read_data
from keras_xformer.cli.tasks import TASKS, Data, TaskCommands

_PAPER_VOCABULARY_SIZE = 37000
_DEFAULT_STEPS = 2000  # For a task that has no usual number of epochs.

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
    options = [
        click.Option(["--output"], type=PATH, required=True, help="The .keras file to write."),
        *task.train_options,
        click.Option(["--validation"], type=PATH, help="Held-out data, for each epoch's report."),
        click.Option(["--from", "start"], type=PATH, help="A .keras file to train further."),
        click.Option(["--epochs"], type=POSITIVE, default=task.epochs),
        click.Option(["--batch-size"], type=POSITIVE, default=task.batch_size),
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
    start: Path | None,
    epochs: int | None,
    batch_size: int,
    learning_rate: float | None,
    seed: int,
    steps: int | None = None,
    **options: Any,
) -> None:
    from keras_xformer.cli.display import say
    from keras_xformer.cli.use import load_task
    from keras_xformer.data.output import check_output

    names = [*(str(option.name) for option in _SHAPE_OPTIONS), "characters"]
    shape = {
        name: x for name in names if (x := options.pop(name, None)) is not None and x is not False
    }
    if start and shape:
        raise ValueError(f"`{next(iter(shape))}` shapes a new model, and cannot go with --from.")
    for flag, path in (("--output", output), ("--from", start)):
        if path and path.suffix != ".keras":
            raise ValueError(f"{flag} must be a .keras file, but is {path}.")
    check_output(output)
    model = load_task(start) if start else None
    if model is not None and model.task != task.name:
        raise ValueError(f"{start} is a model for '{model.task}', not for '{task.name}'.")
    if getattr(model, "multi_label", False):
        options["multi_label"] = True
    held_out = {name: options.pop(f"validation_{name}", None) for name in ("source", "target")}
    held_out["data"] = options.pop("validation")
    data = read_data(task, **options)
    validation = read_data(task, **options | held_out) if any(held_out.values()) else None

    import keras

    from keras_xformer.cli.fitting import fit

    keras.utils.set_random_seed(seed)
    if model is None:
        model = _new_model(task, data, **shape)
    steps = steps or (None if epochs else _DEFAULT_STEPS)
    dataset = task.dataset(model, data, batch_size, **({"steps": steps} if steps else {}))
    validation = validation and task.dataset(model, validation, batch_size)
    if dataset.num_dropped:
        say(f"Examples left out for being blank on a side: {dataset.num_dropped:,}.")
    weights = sum(weight.numpy().size for weight in model.trainable_weights)
    say(
        f"Training {weights:,} weights on {dataset.num_examples:,} examples, with a vocabulary of "
        f"{len(model.tokenizer):,}."
    )
    model.compile(learning_rate=learning_rate)
    fit(model, dataset, epochs or 1, validation)
    model.save(output)
    say(f"Saved {output}.")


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

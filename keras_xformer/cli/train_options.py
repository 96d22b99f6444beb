"""The options of `keras-xformer train TASK`."""

import click

from keras_xformer.cli import flags
from keras_xformer.cli.flags import PATH, POSITIVE, as_options, task_flags
from keras_xformer.cli.hardware import HARDWARE_OPTIONS
from keras_xformer.cli.run_folder import RUN_OPTIONS
from keras_xformer.tasks.specs.base import TaskSpec

FINE_TUNING_EPOCHS = 3
_FOR_TOKENS = ("max_length", "vocabulary_size", "batch_tokens", "truncate")
_RATE = click.FloatRange(0, 1, min_open=True)
_START_HELP = (
    "Fine-tune a .keras file, a Hugging Face folder, or NAME[@REVISION] on the Hub. From another "
    "task's .keras file, take the encoder. Known labels keep their weights."
)
SHAPE_OPTIONS = [
    click.Option(["--preset"], type=click.Choice(["tiny", "base", "big"]), help="[default: tiny]"),
    click.Option(["--num-layers"], type=POSITIVE, help="With --from, keeps the first so many."),
    click.Option(["--width"], type=POSITIVE, help="Overrides the preset, like the other sizes."),
    click.Option(["--num-heads"], type=POSITIVE),
    click.Option(["--intermediate-dim"], type=POSITIVE),
    click.Option(["--dropout"], type=click.FloatRange(0, 1, max_open=True)),
    click.Option(["--max-length"], type=POSITIVE, help="The most tokens that it reads at once."),
    click.Option(["--vocabulary-size"], type=POSITIVE, help="[default: suits task and preset]"),
]
TUNING_OPTIONS = [
    click.Option(["--lora-rank"], type=POSITIVE, help="Train only LoRA adapters of this rank."),
    click.Option(["--freeze-encoder"], is_flag=True, help="Train only the head or decoder."),
]
HEAD_OPTION = click.Option(
    ["--transformers-head"], is_flag=True, help="A new head of the kind that transformers has."
)
BATCH_OPTIONS = [
    click.Option(["--batch-size"], type=POSITIVE, help="[default: suits task and model]"),
    click.Option(["--batch-tokens"], type=POSITIVE, help="Size batches by tokens instead."),
]
RECIPE_OPTIONS = [
    click.Option(["--gradient-accumulation-steps"], type=POSITIVE, help="Batches an update."),
    click.Option(["--learning-rate"], type=_RATE, help="The peak rate."),
]


def train_options(task: TaskSpec) -> list[click.Parameter]:
    """All of this task's, in the order of `--help`."""
    epochs = f"[default: {task.training.epochs}, or {FINE_TUNING_EPOCHS} from a checkpoint]"
    held_out_files = [
        flag._replace(name=f"validation_{flag.name}", help="Likewise for --validation.")
        for flag in task_flags("files", [task])
    ]
    options: list[click.Parameter] = [
        *flags.DATA_OPTIONS,
        click.Option(["--output"], type=PATH, required=True, help="The .keras file to write."),
        *as_options(flag for flag in task.flags if flag.goes_to != "predict"),
        click.Option(["--validation"], type=PATH, help="Held-out data, to pick the best epoch."),
        click.Option(["--validation-sheet"], help="Its sheet, if it is a workbook."),
        *as_options(held_out_files),
        click.Option(["--from", "start"], metavar="MODEL", help=_START_HELP),
        *TUNING_OPTIONS,
        *([HEAD_OPTION] if task.architecture else []),
        click.Option(["--epochs"], type=POSITIVE, help=epochs),
        *BATCH_OPTIONS,
        *RECIPE_OPTIONS,
        flags.TRUNCATE,
        click.Option(["--seed"], type=click.IntRange(0, 2**31 - 1), default=0),
        *SHAPE_OPTIONS,
        *RUN_OPTIONS,
        *HARDWARE_OPTIONS,
    ]
    return [x for x in options if task.methods.has_tokenizer or x.name not in _FOR_TOKENS]

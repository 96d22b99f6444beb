"""`keras-xformer train TASK`."""

from pathlib import Path
from typing import Any

import click

from keras_xformer.cli.options import PATH, POSITIVE, pair_options, read_given_pairs

_PAPER_BEAMS = 4
_VOCABULARY_SIZES = {"tiny": 5000, "base": 37000, "big": 37000}


@click.group()
def train() -> None:
    """Train a model for a task, and save it as a .keras file."""


@train.command()
@pair_options
@click.option("--output", type=PATH, required=True, help="The .keras file to write.")
@click.option("--from", "start", type=PATH, help="A .keras file to train further.")
@click.option("--preset", type=click.Choice([*_VOCABULARY_SIZES]), help="[default: tiny]")
@click.option("--epochs", type=POSITIVE, default=10)
@click.option("--batch-size", type=POSITIVE, default=64, help="Pairs in each step.")
@click.option("--learning-rate", type=click.FloatRange(0, 1, min_open=True), help="The peak rate.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1), default=0)
@click.option("--validation-source", type=PATH, help="Held-out sentences, for each epoch's report.")
@click.option("--validation-target", type=PATH, help="Their translations.")
@click.option("--vocabulary-size", type=POSITIVE, help="[default: 5000 for tiny, else 37000]")
@click.option("--num-layers", type=POSITIVE, help="Overrides the preset, like the next four.")
@click.option("--width", type=POSITIVE)
@click.option("--num-heads", type=POSITIVE)
@click.option("--intermediate-dim", type=POSITIVE)
@click.option("--dropout", type=click.FloatRange(0, 1, max_open=True))
@click.option("--max-length", type=POSITIVE, help="The most tokens in a sentence.  [default: 1024]")
def translate(
    source: Path | None,
    target: Path | None,
    data: Path | None,
    columns: str | None,
    encoding: str | None,
    output: Path,
    start: Path | None,
    epochs: int,
    batch_size: int,
    learning_rate: float | None,
    seed: int,
    validation_source: Path | None,
    validation_target: Path | None,
    **shape: Any,
) -> None:
    """Learn to translate, from sentence pairs."""
    from keras_xformer.cli.display import say
    from keras_xformer.data.output import check_output
    from keras_xformer.data.pairs import read_parallel

    shape = {name: value for name, value in shape.items() if value is not None}
    if start and shape:
        raise ValueError(f"`{next(iter(shape))}` shapes a new model, and cannot go with --from.")
    for flag, path in (("--output", output), ("--from", start)):
        if path and path.suffix != ".keras":
            raise ValueError(f"{flag} must be a .keras file, but is {path}.")
    if bool(validation_source) != bool(validation_target):
        raise ValueError("Give both --validation-source and --validation-target, or neither.")
    pairs = read_given_pairs(source, target, data, columns, encoding)
    held_out = None
    if validation_source and validation_target:
        held_out = read_parallel(validation_source, validation_target, encoding)
    check_output(output)

    import keras

    from keras_xformer.cli.fitting import fit
    from keras_xformer.cli.use import load_translator

    keras.utils.set_random_seed(seed)
    model = load_translator(start) if start else _new_model(pairs.sources + pairs.targets, **shape)
    dataset = model.dataset(*pairs, batch_size)
    validation = model.dataset(*held_out, batch_size) if held_out else None
    if dataset.num_dropped:
        say(f"Pairs left out for being blank on a side: {dataset.num_dropped:,}.")
    say(
        f"Training {model.network.count_params():,} weights on {dataset.num_pairs:,} pairs, with "
        f"a vocabulary of {len(model.tokenizer):,}."
    )
    model.compile(learning_rate=learning_rate)
    fit(model, dataset, epochs, validation)
    model.save(output)
    say(f"Saved {output}.")


def _new_model(
    texts: list[str], preset: str = "tiny", vocabulary_size: int | None = None, **sizes: Any
) -> Any:
    from keras_xformer.cli.display import bar
    from keras_xformer.models import Translator
    from keras_xformer.text.tokenizer import Tokenizer

    with bar("Learning a vocabulary"):
        tokenizer = Tokenizer.train(texts, vocabulary_size or _VOCABULARY_SIZES[preset])
    return Translator(tokenizer, preset, search_options={"num_beams": _PAPER_BEAMS}, **sizes)

"""`keras-xformer demo`, and its task: dates as people write them, and their ISO form."""

import datetime
import random
import shutil
import tempfile
from pathlib import Path

import click

import keras_xformer as kx
from keras_xformer._progress import showing
from keras_xformer.cli.display import emit, say
from keras_xformer.cli.flags import PATH
from keras_xformer.cli.hardware import choose_backend
from keras_xformer.data.output import check_output, staged

_TRAINING, _HELD_OUT, _SHOWN = 12_800, 500, 8


_MONTHS = (
    "January February March April May June July August September October November December"
).split()
_WEEKDAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday".split()
_ORDINALS = (
    "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth "
    "fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"
).split()
_ORDINALS += [f"twenty-{word}" for word in _ORDINALS[:9]] + ["thirtieth", "thirty-first"]

_STYLES = (
    "{weekday}, {month} {day}, {year}",
    "{day} {month} {year}",
    "{month:.3} {day}, {year}",
    "the {ordinal} of {month}, {year}",
    "{weekday:.3} {day} {month:.3} {year}",
    "{month} the {ordinal}, {year}",
)

_FIRST, _LAST = datetime.date(1900, 1, 1), datetime.date(2099, 12, 31)


def date_pairs(count: int, seed: int = 0) -> tuple[list[str], list[str]]:
    """`count` different dates: each written out in some style, and as YYYY-MM-DD."""
    generator = random.Random(seed)
    days = generator.sample(range(_FIRST.toordinal(), _LAST.toordinal() + 1), count)
    dates = [datetime.date.fromordinal(day) for day in days]
    written = [
        generator.choice(_STYLES).format(
            weekday=_WEEKDAYS[date.weekday()],
            month=_MONTHS[date.month - 1],
            day=date.day,
            ordinal=_ORDINALS[date.day - 1],
            year=date.year,
        )
        for date in dates
    ]
    return written, [date.isoformat() for date in dates]


@click.command()
@click.option("--output", type=PATH, help="Keep the ONNX file, under this name.")
def demo(output: Path | None) -> None:
    """Train a small translator of dates, export it, and try the ONNX file.

    It needs no data and no download.
    """
    if output:
        check_output(output)
    written, iso = date_pairs(_TRAINING + _HELD_OUT)
    sources, targets = written[:_TRAINING], iso[:_TRAINING]
    questions, expected = written[_TRAINING:], iso[_TRAINING:]
    say(f"Teaching a new transformer {_TRAINING:,} dates, such as {sources[0]} -> {targets[0]}.")

    choose_backend()
    with showing("Starting Keras"):
        import keras

        from keras_xformer.cli.fitting import fit

    keras.utils.set_random_seed(0)
    tokenizer = kx.Tokenizer.train(sources + targets, vocabulary_size=200)
    model = kx.Translator(tokenizer, num_layers=2, width=64, intermediate_dim=128, dropout=0.0)
    model.compile()
    fit(model, model.dataset(sources, targets), epochs=3)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "dates.onnx")
        model.export(path, format="onnx")
        size = path.stat().st_size
        answers = kx.load(path).translate(questions)
        if output:
            with staged(output) as temporary:
                shutil.copyfile(path, temporary)
    say(f"Exported one ONNX file of {size / 1e6:.1f} MB. Its answers, for dates it never saw:\n")

    right = [answer == truth for answer, truth in zip(answers, expected, strict=True)]
    emit(
        f"{questions[i]:>40}  ->  {answers[i]}" + ("" if right[i] else f"  (not {expected[i]})")
        for i in range(_SHOWN)
    )
    emit(["", f"Accuracy on {_HELD_OUT} held-out dates: {sum(right) / _HELD_OUT:.1%}"])
    if output:
        say(f"Try it: keras-xformer predict {output}")

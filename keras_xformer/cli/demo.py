"""`keras-xformer demo`."""

import tempfile
from pathlib import Path

import click

from keras_xformer.cli.hardware import choose_backend
from keras_xformer.cli.options import PATH

_TRAINING, _HELD_OUT, _SHOWN = 12_800, 500, 8


@click.command()
@click.option("--output", type=PATH, help="Keep the ONNX file, under this name.")
def demo(output: Path | None) -> None:
    """Train a small translator of dates, export it, and try the ONNX file.

    It needs no data and no download.
    """
    from keras_xformer.cli.dates import date_pairs
    from keras_xformer.cli.display import bar, emit, say
    from keras_xformer.data.output import check_output

    if output:
        check_output(output)
    written, iso = date_pairs(_TRAINING + _HELD_OUT)
    sources, targets = written[:_TRAINING], iso[:_TRAINING]
    questions, expected = written[_TRAINING:], iso[_TRAINING:]
    say(f"Teaching a new transformer {_TRAINING:,} dates, such as {sources[0]} -> {targets[0]}.")

    choose_backend()
    import keras

    import keras_xformer as kx
    from keras_xformer.cli.fitting import fit

    keras.utils.set_random_seed(0)
    tokenizer = kx.Tokenizer.train(sources + targets, vocabulary_size=200)
    model = kx.Translator(tokenizer, num_layers=2, width=64, intermediate_dim=128, dropout=0.0)
    model.compile()
    fit(model, model.dataset(sources, targets), epochs=3)

    with tempfile.TemporaryDirectory() as folder:
        path = output or Path(folder, "dates.onnx")
        with bar("Exporting"):
            model.export(path, format="onnx")
        size = path.stat().st_size
        answers = kx.load(path).translate(questions)
    say(f"Exported one ONNX file of {size / 1e6:.1f} MB. Its answers, for dates it never saw:\n")

    right = [answer == truth for answer, truth in zip(answers, expected, strict=True)]
    emit(
        f"{questions[i]:>40}  ->  {answers[i]}" + ("" if right[i] else f"  (not {expected[i]})")
        for i in range(_SHOWN)
    )
    emit(["", f"Accuracy on {_HELD_OUT} held-out dates: {sum(right) / _HELD_OUT:.1%}"])
    if output:
        say(f"Try it: keras-xformer predict {output}")

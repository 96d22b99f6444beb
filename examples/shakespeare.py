"""A language model of characters in the shape of nanoGPT's Shakespeare run. It is meant for a GPU.

python examples/shakespeare.py input.txt OUTPUT_FOLDER

The last tenth of the text is held out, and the settings were chosen on it. A run that was stopped
goes on.
"""

import argparse
from pathlib import Path

import keras

import keras_xformer as kx


def main(argv=None, callbacks=()):
    parser = argparse.ArgumentParser()
    parser.add_argument("text")
    parser.add_argument("output", type=Path)
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args(argv)
    layers, width, context, epochs, steps = (
        (1, 24, 16, 2, 3) if arguments.small else (6, 384, 256, 20, 250)
    )
    text = kx.read_text(arguments.text)
    train, validation = text[: len(text) * 9 // 10], text[len(text) * 9 // 10 :]

    keras.utils.set_random_seed(0)
    tokenizer = kx.Tokenizer.train([train], vocabulary_size=256, characters=True)
    start = keras.initializers.RandomNormal(stddev=0.02)
    embedding = keras.layers.ReversibleEmbedding(
        len(tokenizer), width, embeddings_initializer=start
    )
    options = {"dropout": 0.2, "attention_dropout": 0.2, "activation": "gelu", "use_bias": False}
    options |= {"normalize_first": True, "cross_attention": False}
    decoder = kx.Decoder([kx.DecoderBlock(6, 4 * width, **options) for _ in range(layers)])
    ids = keras.Input((None,), dtype="int32")
    x = kx.PositionalEncoding("learned", max_length=context)(embedding(ids))
    x = decoder(keras.layers.Dropout(0.2)(x))
    model = kx.LanguageModel(tokenizer, network=keras.Model(ids, embedding(x, reverse=True)))

    model.compile(learning_rate=0.002)
    run = kx.TrainingRun(arguments.output / "run", resume=True, patience=3, average=4)
    model.fit(
        [train],
        batch_size=64,
        steps_per_epoch=steps,
        validation_data=[validation],
        epochs=epochs,
        callbacks=[*callbacks, run],
        verbose=2,
    )
    model.save(arguments.output / "shakespeare.keras")

    # To check an export made elsewhere, compare `keras-xformer evaluate` on this file.
    (arguments.output / "validation.txt").write_text(validation, "utf-8")
    loss = float(model.score([validation])["loss"])
    print(f"Validation loss {loss:.4f}")
    return {"weights": model.network.count_params(), "validation_loss": loss}


if __name__ == "__main__":
    main()

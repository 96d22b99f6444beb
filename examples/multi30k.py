"""The small Multi30k translator of 2.6M weights. It is meant for a GPU.

python examples/multi30k.py MULTI30K_FOLDER OUTPUT_FOLDER

The folder holds {train,val,test_2016_flickr}.lc.norm.tok.{en,de}, from
https://github.com/multi30k/dataset. A run that was stopped goes on.
The settings were chosen by the BLEU of the validation set.
"""

import argparse
from pathlib import Path

import keras
import sacrebleu

import keras_xformer as kx


def main(argv=None, callbacks=()):
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--epochs", type=int, default=200)
    parser.add_argument("--num-layers", type=int, default=4)
    parser.add_argument("--small", action="store_true", help="only to see that it runs")
    arguments = parser.parse_args(argv)
    train, validation, test = (
        kx.read_parallel(*(arguments.data / f"{part}.lc.norm.tok.{side}" for side in ("en", "de")))
        for part in ("train", "val", "test_2016_flickr")
    )

    keras.utils.set_random_seed(0)
    tokenizer = kx.Tokenizer.train(train.sources + train.targets, vocabulary_size=10_000)
    sizes = {"width": 128, "num_heads": 4, "intermediate_dim": 256, "dropout": 0.35}
    sizes["num_layers"] = arguments.num_layers
    if arguments.small:
        sizes |= {"width": 16, "intermediate_dim": 16, "dropout": 0.0}
    search = {"num_beams": 5, "length_penalty": 1.4}
    model = kx.Translator(tokenizer, "base", **sizes, search_options=search, dtype="mixed_bfloat16")
    model.compile(learning_rate=0.005)
    model.fit(
        train.sources,
        train.targets,
        batch_size=512,
        validation_data=(validation.sources, validation.targets),
        epochs=arguments.epochs,
        callbacks=[*callbacks, kx.TrainingRun(arguments.output / "run", resume=True)],
        verbose=2,
    )
    model.set_precision("float32")
    model.save(arguments.output / "multi30k.keras")

    # To check an export made elsewhere, compare `keras-xformer predict` with this file.
    translations = model.translate(test.sources, batch_size=1024)
    (arguments.output / "test.de").write_text("".join(f"{x}\n" for x in translations), "utf-8")
    bleu = sacrebleu.corpus_bleu(translations, [test.targets], tokenize="none", force=True)
    print(f"{model.network.count_params():,} weights, BLEU {bleu.score:.2f}")
    return {"weights": model.network.count_params(), "bleu": bleu.score}


if __name__ == "__main__":
    main()

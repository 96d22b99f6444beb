"""Time the search of a network that has only `call`, in turns with a preset of the same sizes.

    python benchmarks/own_networks.py MULTI30K_FOLDER WORK_FOLDER [--tasks ...] [--forms ...]

Weights are random, and each result has a fixed length. The own network's tokens are compared with
those of the search that uses no cache.
"""

import argparse
import functools
import time
from pathlib import Path

import keras
import numpy as np
from keras import ops

import keras_xformer as kx
from keras_xformer.data.batching import PADDING, pad
from keras_xformer.decoding import searches
from keras_xformer.decoding.caching import Uncached
from keras_xformer.generation.options import USUAL_SPARE_TOKENS

LAYERS, WIDTH, HEADS, INNER, VOCABULARY, CONTEXT, BEAMS = 3, 256, 4, 1024, 8000, 256, 4
FORMS = {"onnx": ".onnx", "keras": None, "saved_model": ""}
LENGTHS, BATCHES = (24, 96), (1, 16)


class OwnTranslator(keras.Model):
    def __init__(self, size):
        super().__init__()
        self.embedding = keras.layers.Embedding(size, WIDTH, mask_zero=True)
        self.positions = kx.PositionalEncoding(input_scale=WIDTH**0.5)
        self.encoder = kx.Encoder([kx.EncoderBlock(HEADS, INNER) for _ in range(LAYERS)])
        self.decoder = kx.Decoder([kx.DecoderBlock(HEADS, INNER) for _ in range(LAYERS)])
        self.head = keras.layers.Dense(size)

    def call(self, inputs):
        source, target = (self.positions(self.embedding(ids)) for ids in inputs)
        return self.head(self.decoder(target, self.encoder(source)))


class OwnLanguageModel(keras.Model):
    def __init__(self, size):
        super().__init__()
        self.embedding = keras.layers.Embedding(size, WIDTH, mask_zero=True)
        self.positions = kx.PositionalEncoding(input_scale=WIDTH**0.5)
        blocks = [kx.DecoderBlock(HEADS, INNER, cross_attention=False) for _ in range(LAYERS)]
        self.decoder = kx.Decoder(blocks)
        self.head = keras.layers.Dense(size)

    def call(self, ids):
        return self.head(self.decoder(self.positions(self.embedding(ids))))


TASKS = {
    "translate": (
        kx.Translator,
        OwnTranslator,
        functools.partial(searches.translate, spare=USUAL_SPARE_TOKENS),
    ),
    "generate": (kx.LanguageModel, OwnLanguageModel, searches.generate),
}


def opened(model, suffix, path):
    if suffix is None:
        return model
    if not (path := path.with_suffix(suffix)).exists():
        model.export(path)
    return kx.load(path)


def search(model, rows, length):
    method = getattr(model, f"{model.task}_ids")
    return method(rows, num_beams=BEAMS, min_new_tokens=length, max_new_tokens=length)[0]


def without_cache(model, function, rows, length):
    options = model._options(
        {"num_beams": BEAMS, "min_new_tokens": length, "max_new_tokens": length}
    )
    ids, network = ops.convert_to_tensor(pad(rows, value=PADDING)), Uncached(model.network)
    found = function(network, model.tokenizer, model._rules(), ids, options, CONTEXT)
    return ops.convert_to_numpy(found.sequences)[:, :length]


def compare(preset, own, rows, batch, length, rounds):
    """The own network's tokens a second, and its speed as a share of the preset's in each round."""
    seconds = np.zeros((1 + rounds, 2))
    for turn, side in np.ndindex(seconds.shape):
        time.sleep(0.1)  # After a call, a runtime's threads spin, and would take the other's cores.
        began = time.perf_counter()
        search((preset, own)[side], rows[turn * batch :][:batch], length)
        seconds[turn, side] = time.perf_counter() - began
    return batch * length / np.median(seconds[1:, 1]), seconds[1:, 0] / seconds[1:, 1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path, help="keeps the exports for another run")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    arguments.work.mkdir(exist_ok=True)
    texts = kx.read_parallel(arguments.data / "train.en", arguments.data / "train.de")
    tokenizer = kx.Tokenizer.train(texts.sources + texts.targets, VOCABULARY)
    rows = tokenizer.encode_batch(list(kx.read_lines(arguments.data / "val.en")))
    sizes = {"num_layers": LAYERS, "width": WIDTH, "num_heads": HEADS, "intermediate_dim": INNER}

    print("| Task | Form | Tokens | Batch | Tokens a second | To the preset | Same tokens |")
    print("|---|---|---|---|---|---|---|")
    for task in arguments.tasks:
        kind, network, function = TASKS[task]
        keras.utils.set_random_seed(0)
        preset = kind(tokenizer, "base", **sizes, max_length=CONTEXT)
        own = kind(tokenizer, network=network(len(tokenizer)), max_length=CONTEXT)
        own.network.head.kernel.assign(4 * own.network.head.kernel)  # Or beams would often tie.
        expected = {n: without_cache(own, function, rows[:2], n) for n in LENGTHS}
        for form in arguments.forms:
            pair = [
                opened(model, FORMS[form], arguments.work / f"{name}_{task}")
                for name, model in (("preset", preset), ("own", own))
            ]
            for length in LENGTHS:
                is_same = np.array_equal(search(pair[1], rows[:2], length), expected[length])
                for batch in BATCHES:
                    speed, ratios = compare(*pair, rows, batch, length, arguments.rounds)
                    print(
                        f"| {task} | {form} | {length} | {batch} | {speed:,.0f} | "
                        f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f}) | "
                        f"{'yes' if is_same else 'NO'} |",
                        flush=True,
                    )


if __name__ == "__main__":
    main()

"""The base run of "Attention Is All You Need", on all of this machine's GPUs.

KERAS_BACKEND=jax python examples/wmt14.py WMT14_FOLDER OUTPUT_FOLDER

The folder holds {train,newstest2013,newstest2014}.{en,de}, which may each be gzipped under the same
name. The corpus is not held in memory. A run that was stopped goes on.
"""

import argparse
import itertools
import math
from pathlib import Path

import keras

import keras_xformer as kx

parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--small", action="store_true", help="only to see that it runs")
arguments = parser.parse_args()
sizes = {"num_layers": 1, "width": 16, "intermediate_dim": 16} if arguments.small else {}
steps, tokens = (2, 500) if arguments.small else (100_000, 25_000)
train, validation, test = (
    kx.stream_parallel(arguments.data / f"{part}.en", arguments.data / f"{part}.de")
    for part in ("train", "newstest2013", "newstest2014")
)


def usable(side):
    """Of the crawled pairs, a few are far longer than any sentence."""
    return (pair[side] for pair in zip(*train, strict=True) if len("".join(pair).encode()) < 1000)


with kx.distributed():
    keras.utils.set_random_seed(0)
    tokenizer = kx.Tokenizer.train(itertools.chain(*train), vocabulary_size=37_000)
    search = {"num_beams": 4, "length_penalty": 0.6, "length_penalty_offset": 5}
    model = kx.Translator(tokenizer, "base", **sizes, search_options=search, dtype="mixed_bfloat16")
    schedule = kx.TransformerSchedule(width=512, warmup_steps=4000)
    model.compile(keras.optimizers.Adam(schedule, beta_2=0.98, epsilon=1e-9))
    dataset = model.dataset(usable(0), usable(1), batch_tokens=tokens)
    callbacks = [
        kx.TaskScores(*validation, num_beams=1, batch_size=256),
        kx.TrainingRun(arguments.output / "run", resume=True, average=5),
    ]
    model.fit(dataset, epochs=math.ceil(steps / dataset.steps), callbacks=callbacks, verbose=2)
    scores = model.score(*test)
    model.set_precision("float32")
    model.save(arguments.output / "wmt14.keras")
print(f"newstest2014: sacreBLEU {scores['bleu']:.2f}")

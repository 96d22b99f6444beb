"""Classify a corpus of any size with Ray Data, on one machine or on a cluster.

    python examples/ray_scoring.py CLASSIFIER.onnx TEXTS OUTPUT_FOLDER

TEXTS is a file or a folder with a text on each line. The output is JSON Lines, in no fixed order.
Each machine needs `ray[data]` and the light install. RAY_ADDRESS names a running cluster, whose
machines must all reach TEXTS and OUTPUT_FOLDER.
"""

import argparse
from pathlib import Path

import ray

import keras_xformer as kx


class Scorer:
    """One for each core. It gets the model once, and then many batches."""

    def __init__(self, model):
        self.model = ray.get(model)

    def __call__(self, batch):
        with kx.truncating():  # One long line must not end the job.
            found = self.model.classify(batch["text"])
        return batch | {"label": [x.label for x in found], "score": [x.score for x in found]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name in ("model", "texts", "output"):
        parser.add_argument(name, type=lambda path: str(Path(path).absolute()))
    parser.add_argument("--workers", type=int, help="by default, as many as there are free cores")
    arguments = parser.parse_args()

    ray.init(include_dashboard=False)
    # A pickle of an export holds its file, so the workers need no copy of it on their disks.
    model = ray.put(kx.load(arguments.model, threads=1))
    scored = ray.data.read_text(arguments.texts).map_batches(
        Scorer,
        fn_constructor_args=[model],
        compute=ray.data.ActorPoolStrategy(max_size=arguments.workers),
        batch_size=1024,
    )
    scored.write_json(arguments.output)


if __name__ == "__main__":
    main()

"""What the rest of the package asks about image classification."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import Any

from keras_xformer.data.images import SUFFIXES, stream_images
from keras_xformer.inputs.images import ImageError, Size, shown
from keras_xformer.lazy_numpy import np
from keras_xformer.tasks.classes import as_written
from keras_xformer.tasks.classify_image import ImageClassificationMethods
from keras_xformer.tasks.image_processor import as_images, made_up_image
from keras_xformer.tasks.specs.base import Flag, Result, TaskSpec
from keras_xformer.tasks.specs.examples import Data, Examples, describe_classes
from keras_xformer.tasks.specs.training import Training, class_arguments
from keras_xformer.tasks.specs.trial import MAX_SAMPLES, Trial

_IMAGES_MEASURED, _LONGEST_SIDE = 16, 64
_IMAGES_TO_SEE, _MAX_EPOCHS = 60_000, 60  # A small set needs more epochs to make enough updates.
_MADE_UP_IMAGES = 8


class ImageExamples(Examples):
    reader = stream_images

    def data_form(self, model: ImageClassificationMethods | None) -> dict[str, Any]:
        return {"multi_label": True} if model is not None and model.multi_label else {}

    def describe(self, data: Data) -> str:
        return describe_classes("images", data)

    def count_blank(self, data: Data) -> int:
        return 0


class ImageTraining(Training):
    epochs = 10

    def head_arguments(self, data: Data) -> dict[str, Any]:
        return class_arguments(data[1])

    def new_model_arguments(self, data: Data) -> dict[str, Any]:
        return {"image_size": _usual_size(data[0])}

    def usual_epochs(self, data: Data) -> int:
        wanted = math.ceil(_IMAGES_TO_SEE / sum(1 for _ in data[1]))
        return min(max(self.epochs, wanted), _MAX_EPOCHS)


def _usual_size(paths: Any) -> Size:
    """That of most of the images, scaled down to what a small network can learn from."""
    step, sizes = max(sum(1 for _ in paths) // _IMAGES_MEASURED, 1), []
    for path in itertools.islice(paths, 0, None, step):
        try:
            sizes.append(shown(path).size)
        except ImageError as error:
            raise ValueError(f"The image {path} {error}") from None
    width, height = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
    scale = min(_LONGEST_SIDE / math.sqrt(height * width), 1)
    return max(round(height * scale), 1), max(round(width * scale), 1)


class ImageTrial(Trial):
    noun, built_in_kind = "images", "made-up"

    def built_in(self) -> list[Any]:
        random = np.random.default_rng(0)
        return [made_up_image(random, (256, 256, 3)) for _ in range(_MADE_UP_IMAGES)]

    def usable(self, samples: Sequence[Any]) -> list[Any]:
        """The sample is spread over a list or a folder, which is often sorted by class."""
        images = list(as_images(samples))
        if not images:
            raise ValueError("The `sample` holds no image.")
        chosen = np.random.default_rng(0).permutation(len(images))[:MAX_SAMPLES]
        return [images[index] for index in chosen]

    def sample_texts(self, model: Any, lines: list[str]) -> list[Any]:
        return [line for line in lines if line.strip()]

    def fingerprint(self, model: Any, texts: Sequence[Any]) -> Any:
        return model.predict(texts).ravel()


class Spec(TaskSpec):
    """Learn to label images, from a folder for each class or a table of paths and labels.

    From scratch, a set of under 6,000 images gets more epochs than the default, up to 60.
    """

    methods = ImageClassificationMethods
    model_class = "classify_image.ImageClassifier"
    reads, suffixes = "image", SUFFIXES
    architecture = "ForImageClassification"
    new_head_argument = "labels"
    examples = ImageExamples()
    training = ImageTraining()
    trial = ImageTrial()
    flags = (
        Flag("multi_label", bool, "read", "A cell lists labels, as in a,b or a|b."),
        Flag("image_size", int, "shape", "The side of the square that it reads."),
        Flag("augment", str, "training", "Any of shift,zoom,light,flip, or none. [default: shift]"),
    )
    predict_options = frozenset({"top_k"})
    serving_needs = ("PIL.Image",)

    def predict(self, model: Any, lines: list[Any], **options: Any) -> list[Result]:
        """A line is a path, or from the server a file's bytes."""
        return [*map(as_written, model.classify(lines, **options))]

    def count_results(self, model: Any, lines: list[Any], options: Any) -> int:
        return len(lines) * min(int(options.get("top_k", 1)), len(model.labels))

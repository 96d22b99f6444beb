"""Image classification: labels for an image."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

from keras_xformer._progress import shows_progress
from keras_xformer.data.images import stream_images
from keras_xformer.data.parts import Part, Use
from keras_xformer.inputs.images import ImageProcessing
from keras_xformer.inputs.texts import in_aligned_runs
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.classes import ClassMethods, predictions, probabilities_of
from keras_xformer.tasks.image_processor import ImageProcessor, as_images
from keras_xformer.tasks.methods import check_finite, check_top_k
from keras_xformer.tasks.processor import Progress


class ImageClassificationMethods(ClassMethods):
    """For an `ImageClassifier` and its exports."""

    task, main_method = "classify-image", "classify"
    has_tokenizer = False
    settings = ("labels", "multi_label", "image_processing")

    image_processing: Mapping[str, Any]  # The fields of an `ImageProcessing`.

    @property
    def processor(self) -> ImageProcessor:
        return ImageProcessor(ImageProcessing.checked(self.image_processing), self._threads)

    @shows_progress("Classifying")
    def classify(
        self,
        images: Any,
        *,
        top_k: int | None = None,
        batch_size: int = 32,
        progress: Progress = None,
    ) -> list[Any]:
        """The likeliest `Prediction` for each image.

        A multi-label model gives a list for each, of the labels with probability 0.5 or more.

        Args:
            images: Paths, the bytes of files, arrays or Pillow images, of any size. Or a folder,
                whose images are taken in the order of their paths.
            top_k: Give a list of so many predictions for each image, best first.
            batch_size: The most images run at once. It does not change the result.
            progress: Called with the number of images in each finished batch.

        Raises:
            InputError: If an image is damaged or too large. Its `index` says which.
        """
        check_top_k(top_k)
        return list(self._classified(images, top_k, batch_size, progress))

    @shows_progress("Classifying")
    def probabilities(
        self, images: Any, *, batch_size: int = 32, progress: Progress = None
    ) -> Floats:
        """`(images, labels)`, in the order of `labels`. A row adds up to 1, unless multi-label."""
        logits = self._predict_inputs(images, batch_size, progress)
        return probabilities_of(logits, self.multi_label)

    @shows_progress("Scoring")
    def score(
        self,
        images: Any,
        labels: Iterable[Any] | None = None,
        *,
        batch_size: int = 32,
        progress: Progress = None,
    ) -> dict[str, Any]:
        """Compare with the true labels, which a folder of classes or a table brings itself.

        Returns `accuracy` (the share of images with exactly the right labels), `f1` (the mean over
        the classes), and `classes`, which holds each one's precision, recall, F1 and support.
        """
        images, labels = self._labelled(images, labels, "test")
        reader = self._label_reader()
        true = list(in_aligned_runs(reader.names, labels=reader.rows_of(labels)))
        found = self._classified(one_for_each_label(images, true), None, batch_size, progress)
        return self._class_report(zip(true, found, strict=True))

    def _labelled(self, images: Any, labels: Any, use: Use) -> tuple[Iterable[Any], Any]:
        """The two columns of a caller's examples."""
        if labels is not None:
            return as_images(images), labels
        if not isinstance(images, str | os.PathLike):
            raise ValueError(
                "The images came alone. Give two columns, `(images, labels)`, or a folder that "
                "has a folder for each class."
            )
        return stream_images(Part(images, use=use), None, None, self.multi_label)

    def _classified(
        self, images: Any, top_k: int | None, batch_size: int, progress: Progress
    ) -> Iterator[Any]:
        for logits in self._logits(images, batch_size, progress):
            scores = probabilities_of(logits, self.multi_label)
            yield from predictions(self.labels, logits, scores, top_k, self.multi_label)

    def _logits(self, images: Any, batch_size: int, progress: Progress) -> Iterator[Floats]:
        """Those of each batch."""
        for batch in self.processor.stream(images, batch_size):
            yield check_finite(self._run(batch)["logits"])
            if progress:
                progress(len(batch))

    @shows_progress("Classifying")
    def _predict_inputs(self, inputs: Any, batch_size: int, progress: Progress = None) -> Floats:
        batches = self._logits(self.processor.columns(inputs).texts, batch_size, progress)
        return np.concatenate([np.zeros((0, len(self.labels)), np.float32), *batches])


def one_for_each_label(images: Iterable[Any], labels: Sized) -> Iterable[Any]:
    """The images, checked to be as many. Those that can be counted are counted at once."""

    def check(count: int, more: str = "") -> None:
        if count != len(labels):
            raise ValueError(
                f"There are {count:,} images{more} and {len(labels):,} labels, but there must be "
                "equally many."
            )

    def checked() -> Iterator[Any]:
        count, rest = 0, iter(images)
        for image in itertools.islice(rest, len(labels)):
            count += 1
            yield image
        check(count)
        for _ in rest:
            check(count + 1, " or more")

    if not isinstance(images, Sized):
        return checked()
    check(len(images))
    return images

"""The task of image classification."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Unpack

import keras
import numpy as np
from keras import ops

from keras_xformer._progress import shows_progress
from keras_xformer.backend import Tensor, register
from keras_xformer.inputs.images import ImageProcessing
from keras_xformer.inputs.texts import in_aligned_runs
from keras_xformer.layers.augmentation import augmented, checked_augmentations
from keras_xformer.layers.recording import Records
from keras_xformer.models.class_task import ClassTask, label_names
from keras_xformer.models.presets import TaskArguments
from keras_xformer.networks.image_encoder import ImageEncoder
from keras_xformer.tasks.classify_image import ImageClassificationMethods, one_for_each_label
from keras_xformer.training.datasets import Batches
from keras_xformer.training.image_batches import ImageBatches

_POOLINGS = ("mean", "first", "first_and_mean")
_USUAL_SIDE = 64
_DECODED_AT_ONCE = 64


@register
class ImageClassifier(ClassTask, ImageClassificationMethods):
    """Learns to label images. Called on uint8 pixels, it gives `(batch, labels)` logits.

    Args:
        labels: The names of the classes, or their number.
        preset: `"tiny"` (the default), `"base"` or `"big"`.
        image_size: What each image is stretched to: the side of a square, or a height and a width.
            By default 64, or what your `network` takes.
        channels: 3 for colour, which is the default, or 1 for grey.
        image_processing: In place of those two, a dictionary with `size`, or with `shortest_edge`
            and a central `crop`. It may also hold `resample` and `channels`.
        multi_label: Whether an image may have any number of labels, and not exactly one.
        augment: The random changes to each image in training: any of `"shift"`, `"zoom"`,
            `"light"` and `"flip"`. The last mirrors it, which does not suit digits or arrows.
        pooling: Of the network's vectors: their `"mean"`, the `"first"`, or `"first_and_mean"`,
            which joins the first and the mean of the others.
        repeats_labels: Whether `labels` may hold a name twice, as ImageNet's hold "crane".
        **arguments: See `TaskArguments`. A `network` maps float32 pixels of 0 to 255,
            `(batch, height, width, channels)`, to a vector for each patch or for each image.
    """

    _tiny: ClassVar[dict[str, Any]] = {
        "num_layers": 2,
        "width": 64,
        "num_heads": 2,
        "intermediate_dim": 128,
        "dropout": 0.0,
    }
    _model_settings = ("augment", "pooling", "repeats_labels")
    _input_settings = ("image_processing", "augment")
    _batch_sizes = (64, 16)

    def __init__(
        self,
        labels: Iterable[Any] | int,
        preset: str | None = None,
        *,
        image_size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        image_processing: Mapping[str, Any] | None = None,
        multi_label: bool = False,
        augment: Iterable[str] | None = ("shift",),
        pooling: str = "mean",
        repeats_labels: bool = False,
        **arguments: Unpack[TaskArguments],
    ) -> None:
        if arguments.get("max_length") is not None:
            raise ValueError("`max_length` is for text. The size of an image is `image_size`.")
        if pooling not in _POOLINGS:
            raise ValueError(f"`pooling` must be one of {', '.join(_POOLINGS)}, not {pooling!r}.")
        processing = _processing(image_processing, image_size, channels, arguments.get("network"))
        self.__dict__.update(image_processing=processing.settings(), pooling=pooling)
        super().__init__(None, preset, **arguments)
        is_listed = repeats_labels and isinstance(labels, list | tuple)
        self.labels = [*map(str, labels)] if is_listed else label_names(labels)  # type: ignore[arg-type]
        self.multi_label, self.repeats_labels = multi_label, repeats_labels
        self._check_labels()
        self.augment = augment
        self._seeds = keras.random.SeedGenerator()
        self.head = keras.layers.Dense(
            len(self.labels),
            kernel_initializer=_head_initializer(arguments.get("network")),
            dtype=self.dtype_policy,
            name="head",
        )
        self.head.build((None, self._vector_width * (2 if pooling == "first_and_mean" else 1)))
        self.build()

    @property
    def augment(self) -> list[str]:
        """The random changes to each image in training. It can be set between calls of `fit`."""
        return list(self._augment)

    @augment.setter
    def augment(self, names: Iterable[str] | None) -> None:
        self.__dict__.update(_augment=checked_augmentations(names), train_function=None)

    def _new_network(self, **settings: Any) -> keras.Model:
        settings.pop("normalize_first", None)
        return ImageEncoder.of_sizes(self.processor.processing.shape, **settings)

    def _first_inputs(self) -> Tensor:
        return ops.zeros((1, *self.processor.processing.shape), "float32")

    def _check_outputs(self, shape: tuple[int, ...]) -> None:
        if not (2 <= len(shape) <= 4 and shape[0] == 1):
            raise ValueError(
                "`network(pixels)` must return (batch, width), (batch, patches, width) or (batch, "
                f"rows, columns, width), but for one image gave {shape}."
            )
        if self.pooling != "mean" and not (len(shape) == 3 and shape[1] > 1):
            raise ValueError(f"The pooling {self.pooling!r} needs a network that gives tokens.")
        self._vector_width = shape[-1]

    def _most_positions(self, records: Records) -> None:
        return None

    def _encoder_parts(self) -> list[keras.Layer]:
        return [self.network]

    @property
    def _reads_first_token(self) -> bool:
        return bool(self.pooling == "first")

    def _compute(self, pixels: Tensor, training: bool | None) -> Tensor:
        self._check_pixels(pixels)
        x = ops.cast(pixels, "float32")
        if training and self._augment:
            x = augmented(x, self._augment, self._seeds)
        return self.head(self._pooled(ops.cast(self.network(x, training=training), "float32")))

    def _check_pixels(self, pixels: Tensor) -> None:
        """A tensor's values cannot be looked at, so floats could have either range."""
        shape, dtype = (
            self.processor.processing.shape,
            keras.backend.standardize_dtype(pixels.dtype),
        )
        sizes = zip(pixels.shape[1:], shape, strict=False)
        fits = len(pixels.shape) == 4 and all(x is None or x == size for x, size in sizes)
        if dtype != "uint8" or not fits:
            raise ValueError(
                f"A batch must be uint8 pixels of shape (batch, {', '.join(map(str, shape))}), "
                f"from 0 to 255, but is {dtype} of shape {tuple(pixels.shape)}. Make it so, or "
                "give `fit` or `classify` the images themselves."
            )

    def _pooled(self, x: Tensor) -> Tensor:
        if self.pooling == "first":
            return x[:, 0]
        if self.pooling == "first_and_mean":
            return ops.concatenate([x[:, 0], ops.mean(x[:, 1:], axis=1)], axis=1)
        return ops.mean(x, axis=tuple(range(1, len(x.shape) - 1))) if len(x.shape) > 2 else x

    def infer(self, pixels: Tensor, options: None = None) -> dict[str, Tensor]:
        return {"logits": ops.cast(self(pixels, training=False), "float32")}

    def _dataset_of(self, texts: Any, labels: Any, **options: Any) -> Batches:
        return self.dataset(texts, labels, **options)

    @shows_progress("Reading images")
    def dataset(
        self,
        images: Any,
        labels: Iterable[Any] | None = None,
        batch_size: int | None = None,
        *,
        seed: int | None = None,
    ) -> Batches:
        """Batches of `(pixels, class_indices)`, or of probabilities if soft or multi-label.

        Each image is decoded and resized once, into a temporary file.

        Args:
            images: What `classify` takes. Or, without `labels`, what `read_images` takes.
            labels: Each one's label, in any of the forms that `Classifier.dataset` takes.
            batch_size: Images in a batch: 64, or 16 from a checkpoint.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        size, reader = self._batch_size(batch_size, None), self._label_reader()
        images, labels = self._labelled(images, labels, "train")
        targets = np.array([*in_aligned_runs(reader.targets, labels=reader.rows_of(labels))])
        is_one_hot = reader.has_vectors and np.count_nonzero(targets) == len(targets)
        if is_one_hot and not self.multi_label:
            targets = targets.argmax(axis=1).astype(np.int32)
        batches = self.processor.stream(one_for_each_label(images, targets), _DECODED_AT_ONCE)
        return ImageBatches(batches, targets, size, seed)


def _head_initializer(network: Any) -> Any:
    """On a checkpoint's large vectors, the usual one would begin with confident mistakes."""
    is_trained = isinstance(network, ImageEncoder)
    return keras.initializers.RandomNormal(stddev=0.005) if is_trained else "glorot_uniform"


def _processing(
    given: Mapping[str, Any] | None, size: Any, channels: int | None, network: Any
) -> ImageProcessing:
    """From a constructor's arguments. It must give the shape that the network takes, if any."""
    taken = _shape_taken_by(network)
    if given is None:
        usual_size = taken[:2] if all(taken[:2]) else _USUAL_SIDE
        given = {
            "size": usual_size if size is None else size,
            "channels": (taken[2] or 3) if channels is None else channels,
        }
    elif size is not None or channels is not None:
        raise ValueError(
            "The model has its `image_processing` already, so `image_size` and `channels` cannot "
            "be set."
        )
    processing = ImageProcessing.checked(given)
    if any(x and x != own for x, own in zip(taken, processing.shape, strict=True)):
        raise ValueError(f"The network takes images of shape {taken}, not {processing.shape}.")
    return processing


def _shape_taken_by(network: Any) -> tuple[int | None, ...]:
    """The height, width and channels, each None unless it is fixed."""
    if isinstance(network, ImageEncoder):
        return tuple(network.embedding.image_shape)
    shape = getattr(network, "input_shape", None)  # That of a functional or sequential model.
    return shape[1:] if isinstance(shape, tuple) and len(shape) == 4 else (None, None, None)

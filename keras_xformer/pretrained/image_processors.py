"""A checkpoint's `preprocessor_config.json`: how its images are resized, cropped and normalised."""

import re
from typing import Any, NoReturn

from keras_xformer.inputs.images import RESAMPLINGS, ImageProcessing, checked_size
from keras_xformer.pretrained.files import PREPROCESSOR
from keras_xformer.pretrained.kinds import check_each, check_kind

_VIT: dict[str, Any] = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": 2,
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_CROPPING = _VIT | {"resample": 3, "do_center_crop": True, "crop_size": 224}
_BIT = _CROPPING | {
    "size": {"shortest_edge": 224},
    "default_to_square": False,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# By how the name of transformers' class begins: its values for settings that the file leaves out.
_DEFAULTS = {"ViT": _VIT, "DeiT": _CROPPING | {"size": 256}, "Bit": _BIT, "CLIP": _BIT}
_CLASS = re.compile(r"(\w+?)(ImageProcessor|FeatureExtractor)(Fast|Pil)?")


def read_image_processor(
    given: dict[str, Any], usual: str, channels: int
) -> tuple[ImageProcessing, list[float], list[float]]:
    """What is done on the host, and each channel's scale and offset, which the network applies.

    Args:
        given: What the file holds.
        usual: The class that transformers takes for the family, if the file names none.
        channels: The network's.
    """
    if not given:
        raise ValueError(
            f"It has no {PREPROCESSOR}, which says how its images are resized and normalised. Save "
            "its image processor into the folder."
        )
    settings = _defaults(given, usual) | {k: x for k, x in given.items() if x is not None}
    for key in filter(lambda key: key.startswith("do_"), _VIT):
        check_kind(PREPROCESSOR, key, settings[key], "flag")
    for key in ("size", "crop_size", "rescale_factor", "image_mean", "image_std"):
        check_each(PREPROCESSOR, key, settings[key], "count" if "size" in key else "number")
    for key in ("auto_map", "do_pad"):
        if settings.get(key):
            _refuse(settings, key)
    factor = settings["rescale_factor"] if settings["do_rescale"] else 1
    means, deviations = [0.0] * channels, [1.0] * channels
    if settings["do_normalize"]:
        means, deviations = (
            _by_channel(settings, x, channels) for x in ("image_mean", "image_std")
        )
    if not all(deviations):
        _refuse(settings, "image_std")
    offsets = [-mean / deviation for mean, deviation in zip(means, deviations, strict=True)]
    return _processing(settings, channels), [factor / x for x in deviations], offsets


def with_image_size(
    given: dict[str, Any], processing: ImageProcessing, image_size: Any
) -> dict[str, Any]:
    """The file's settings for pixels of another size. A crop keeps its share of the image."""
    height, width = checked_size(image_size)
    wanted = {"height": height, "width": width}
    if not processing.crop:
        return given | {"size": wanted}
    scale = max(height / processing.crop[0], width / processing.crop[1])
    sides = dict(zip(wanted, processing.size or (), strict=False))
    sides = sides or {"shortest_edge": processing.shortest_edge or 0}
    return given | {"size": {k: round(x * scale) for k, x in sides.items()}, "crop_size": wanted}


def _defaults(given: dict[str, Any], usual: str) -> dict[str, Any]:
    for key in ("image_processor_type", "feature_extractor_type"):
        if given.get(key):
            found = _CLASS.fullmatch(str(given[key]))
            return _DEFAULTS.get(found[1] if found else "") or _refuse(given, key)
    return _DEFAULTS[usual]


def _processing(settings: dict[str, Any], channels: int) -> ImageProcessing:
    if not settings["do_resize"]:
        _refuse(settings, "do_resize")
    if settings["resample"] not in range(len(RESAMPLINGS)):
        _refuse(settings, "resample")
    size, crop = settings["size"], None
    if isinstance(size, int) and not settings["default_to_square"]:
        size = {"shortest_edge": size}
    if settings["do_center_crop"]:
        crop = _sides(settings, "crop_size")
    if isinstance(size, dict) and [k for k, x in size.items() if x] == ["shortest_edge"]:
        if not crop:  # Each image would have a shape of its own.
            _refuse(settings, "do_center_crop")
        resizing = {"shortest_edge": size["shortest_edge"]}
    else:
        resizing = {"size": _sides(settings, "size")}
    rest = {"crop": crop, "resample": RESAMPLINGS[int(settings["resample"])], "channels": channels}
    return ImageProcessing.checked(resizing | rest)


def _sides(settings: dict[str, Any], key: str) -> Any:
    size = settings[key]
    if isinstance(size, dict) and {k for k, x in size.items() if x} == {"height", "width"}:
        return size["height"], size["width"]
    return size if isinstance(size, int | list) else _refuse(settings, key)


def _by_channel(settings: dict[str, Any], key: str, channels: int) -> list[float]:
    values = settings[key] if isinstance(settings[key], list) else [settings[key]] * channels
    return values if len(values) == channels else _refuse(settings, key)


def _refuse(settings: dict[str, Any], key: str) -> NoReturn:
    raise ValueError(
        f"Its {PREPROCESSOR} sets {key} to {settings[key]!r:.100}, which is not supported."
    )

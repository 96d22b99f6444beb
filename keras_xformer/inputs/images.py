"""From a caller's image to a network's pixels: what a viewer shows, resized and cropped."""

import contextlib
import io
import os
import re
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from keras_xformer._extras import import_extra
from keras_xformer.lazy_numpy import Array, np

MAX_PIXELS = 80_000_000
MAX_SIDE = 4096  # Of what a network reads.

# Pillow knows more, but some of those start another program, or decode while they are opened.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")
# In the order of Pillow's numbers for them, which checkpoints use.
RESAMPLINGS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")

_ORIENTATION = 0x0112  # EXIF's tag, and by its value what puts the image upright.
_UPRIGHT = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_TIFF_BITS, _TIFF_PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # Two tags, and a value of the second.
_HEIC = re.compile(rb"....ftyp(....)*?he[iv][cxms]", re.DOTALL)  # One of the brands that it lists.
_ROUNDING = 1e-3  # How far outside 0 to 1 a float may lie, as after a resize.
_MOST_CROPS = 32  # A longer strip is not resized whole, since that could fill the memory.

Size = tuple[int, int]  # A height and a width.


class ImageError(ValueError):
    """An image cannot be taken. The message is the end of a sentence about it."""


class ImageProcessing(NamedTuple):
    """How an image is brought to the size that a network reads.

    Attributes:
        size: What it is stretched to.
        shortest_edge: In place of `size`: its shorter side, with the proportions kept.
        crop: The middle part that is then kept. Where it reaches past the image, it is black.
        resample: One of `RESAMPLINGS`.
        channels: 3 for colour, or 1 for grey.
    """

    size: Size | None = None
    shortest_edge: int | None = None
    crop: Size | None = None
    resample: str = "bilinear"
    channels: int = 3

    @classmethod
    def checked(cls, settings: Mapping[str, Any]) -> Self:
        """From a caller's or a file's settings. A lone number stands for a square."""
        size, edge, crop, resample, channels = cls(**settings)
        if (size is None) == (edge is None) or (size is None and crop is None):
            raise ValueError("Images need either a `size`, or a `shortest_edge` and a `crop`.")
        if resample not in RESAMPLINGS:
            raise ValueError(f"`resample` must be one of {', '.join(RESAMPLINGS)}.")
        if channels not in (1, 3):
            raise ValueError(f"`channels` must be 1 or 3, but is {channels!r:.40}.")
        size, edges, crop = (None if x is None else checked_size(x) for x in (size, edge, crop))
        return cls(size, edges[0] if edges else None, crop, resample, int(channels))

    def settings(self) -> dict[str, Any]:
        """As JSON holds them."""
        return {k: list(x) if isinstance(x, tuple) else x for k, x in self._asdict().items()}

    @property
    def shape(self) -> tuple[int, int, int]:
        """That of the pixels."""
        size = self.crop or self.size
        assert size
        return *size, self.channels

    def pixels_of(self, source: Any) -> Array:
        """Bytes of that `shape`, from anything that `shown` takes."""
        image = shown(source)
        if self.channels == 1 and image.mode != "L":
            image = image.convert("L")
        pixels = np.asarray(self.fitted(image))
        return pixels if pixels.ndim == 3 else np.repeat(pixels[..., None], self.channels, axis=2)

    def fitted(self, image: Any) -> Any:
        """A Pillow image, resized and cropped with the same rounding as in transformers."""
        height, width = self.size or self._in_proportion(image.height, image.width)
        rows, columns, _ = self.shape
        top, left = (height - rows) // 2, (width - columns) // 2
        box, resample = (left, top, left + columns, top + rows), RESAMPLINGS.index(self.resample)
        if height * width <= _MOST_CROPS * rows * columns:
            return image.resize((width, height), resample).crop(box)
        scales = (image.width / width, image.height / height) * 2
        edges = zip(box, scales, image.size * 2, strict=True)
        part = [min(max(edge * scale, 0), most) for edge, scale, most in edges]
        return image.resize((columns, rows), resample, part)

    def _in_proportion(self, height: int, width: int) -> Size:
        assert self.shortest_edge
        long = int(self.shortest_edge * max(height, width) / min(height, width))
        return (long, self.shortest_edge) if width <= height else (self.shortest_edge, long)


def checked_size(size: Any) -> Size:
    """A height and a width, from those two or from the side of a square."""
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    are_whole = all(isinstance(x, int | np.integer) and not isinstance(x, bool) for x in sides)
    if not (len(sides) == 2 and are_whole and min(sides) > 0 and max(sides) <= MAX_SIDE):
        raise ValueError(
            f"An image's size must be a number from 1 to {MAX_SIDE:,}, or a height and a width, "
            f"but is {size!r:.40}."
        )
    return int(sides[0]), int(sides[1])


def pillow(module: str = "Image") -> Any:
    """One of its modules."""
    return import_extra(f"PIL.{module}", "Reading images")


def is_encoded(source: Any) -> bool:
    """Whether it is a file's path or its bytes."""
    return isinstance(source, str | os.PathLike | bytes | bytearray | memoryview)


def shown(source: Any) -> Any:
    """A Pillow image in RGB or grey: upright, on white where it is transparent, and in 8 bits.

    Args:
        source: A path, a file's bytes, an open file, a Pillow image or an array. Of an animation,
            the first frame is taken.

    Raises:
        ImageError: If it is none of these, is damaged, or has over `MAX_PIXELS`.
    """
    if isinstance(source, pillow().Image):
        if source.format == "EPS":
            raise ImageError("is PostScript, which only another program could draw.")
        if getattr(source, "tile", None) and source.fp is None:
            raise ImageError("was closed before Pillow had read it. Give its path.")
        with _decoding():
            return _opaque(_loaded(source))
    if not (is_encoded(source) or hasattr(source, "read")):
        return _opaque(_from_array(source))
    with _opened(source) as file, _decoding():
        return _opaque(_loaded(_identified(file)))


@contextlib.contextmanager
def _opened(source: Any) -> Iterator[Any]:
    if not isinstance(source, str | os.PathLike):
        yield io.BytesIO(source) if is_encoded(source) else source
        return
    try:
        if not stat.S_ISREG(Path(source).stat().st_mode):  # Opening a pipe could wait for ever.
            raise ImageError("is not a file.")
        file = Path(source).open("rb")  # noqa: SIM115
    except ImageError:
        raise
    except (OSError, ValueError) as error:
        if "://" in str(source):
            raise ImageError("is a URL, which is never fetched. Give its bytes.") from None
        raise ImageError(f"cannot be opened: {getattr(error, 'strerror', error)}.") from None
    with file:
        yield file


def _identified(file: Any) -> Any:
    """As a Pillow image that is not yet decoded."""
    try:
        return pillow().open(file, formats=FORMATS)
    except pillow().UnidentifiedImageError:
        with contextlib.suppress(AttributeError, OSError):  # A stream cannot go back.
            file.seek(0)
        if _HEIC.match(file.read(64)):
            raise ImageError("is HEIC, which cannot be read. Convert it to JPEG.") from None
        formats = ", ".join(FORMATS).replace("WEBP", "WebP")
        raise ImageError(f"is damaged, or in none of these formats: {formats}.") from None


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    images = pillow()
    try:
        yield
    except ImageError:
        raise
    except (images.DecompressionBombError, images.DecompressionBombWarning):
        raise ImageError(f"has more than the {MAX_PIXELS:,} pixels that are allowed.") from None
    except Exception as error:  # Each decoder has error types of its own.
        raise ImageError(f"is damaged: {str(error).rstrip('.')[:100]}.") from None


def _check_pixels(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise ImageError(
            f"has {width:,} by {height:,} pixels, but 1 to {MAX_PIXELS:,} pixels are allowed."
        )


def _loaded(image: Any) -> Any:
    """Decoded, in 8 bits, and upright. The caller's own image stays as it is."""
    _check_pixels(image.height, image.width)
    image.load()
    turn = None
    with contextlib.suppress(Exception):  # A viewer ignores damaged EXIF too.
        turn = _UPRIGHT.get(image.getexif().get(_ORIENTATION))
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    elif image.mode == "CMYK":
        image = _from_inks(image)
    return image.transpose(pillow().Transpose[turn]) if turn else image


def _in_eight_bits(image: Any) -> Any:
    """Pillow's own conversion would make all above 255 white."""
    values = np.asarray(image)
    if image.format == "PPM" and image.mode == "I":  # Its form for that format's 16 bits.
        values = values.astype(np.uint16)
    if "transparency" in image.info and values.dtype.kind == "u":
        values = np.where(values == image.info["transparency"], 2**16 - 1, values).astype(np.uint16)
    tags = getattr(image, "tag_v2", {})  # At these depths, Pillow applies neither of the two.
    if tags.get(_TIFF_BITS) == (12,):
        values = values / np.float32(2**12 - 1)
    grey = _from_array(values)
    is_inverted = tags.get(_TIFF_PHOTOMETRIC) == _WHITE_IS_ZERO
    return pillow("ImageOps").invert(grey) if is_inverted else grey


def _from_inks(image: Any) -> Any:
    """By the profile that says how they look, if the image has a usable one."""
    if profile := image.info.get("icc_profile"):
        colours = pillow("ImageCms")
        with contextlib.suppress(colours.PyCMSError):
            screen = colours.createProfile("sRGB")
            return colours.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB")
    return image.convert("RGB")


def _opaque(image: Any) -> Any:
    if image.has_transparency_data:
        layer, page = image.convert("RGBA"), pillow().new("RGB", image.size, "white")
        page.paste(layer, mask=layer)
        return page
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _from_array(source: Any) -> Any:
    try:
        array = np.asarray(source)
    except (ValueError, TypeError, RuntimeError):  # Ragged lists, or a tensor on a GPU.
        array = np.asarray(None)
    if array.dtype.kind not in "buif" or not array.ndim:
        raise ImageError(f"must be a path, bytes, an array or a Pillow image: {source!r:.60}.")
    if not (array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)):
        raise ImageError(
            f"has the shape {array.shape}. It must be (height, width), or (height, width, "
            "channels) with 1 to 4 channels."
        )
    _check_pixels(*array.shape[:2])
    return pillow().fromarray(_as_bytes(array[..., 0] if array.shape[2:] == (1,) else array))


def _as_bytes(array: Array) -> Array:
    """The type alone says what white is. A guess from the values would go wrong in the dark."""
    if array.dtype == np.uint8:
        return array
    if array.dtype.kind == "u" and array.dtype.itemsize == 2:
        return ((array.astype(np.uint32) + 128) // 257).astype(np.uint8)
    low, high = array.min(), array.max()
    if array.dtype.kind in "ui":
        if low < 0 or high > 255:
            raise ImageError(
                f"has integers from {low} to {high}. They must be from 0 to 255, or be uint16."
            )
        return array.astype(np.uint8)
    if not (low >= -_ROUNDING and high <= 1 + _ROUNDING):
        raise ImageError(
            f"has floats from {low:.4g} to {high:.4g}, but floats must be from 0 to 1. Give "
            "values of 0 to 255 as uint8, and leave any normalising to the model."
        )
    return np.asarray(np.rint(array.astype(np.float32).clip(0, 1) * 255), np.uint8)

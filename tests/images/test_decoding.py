"""Any image gives the pixels that a viewer shows, or a clear refusal."""

import io
import os
import struct
import subprocess
import sys
import zlib
from unittest import mock

import numpy as np
import pytest
from pictures import encoded, photo
from PIL import Image, ImageFile
from support import TESTS

import keras_xformer as kx
from keras_xformer.inputs.images import ImageError, ImageProcessing, shown

PIXELS = np.asarray(photo(10, 14))
GREY = PIXELS[..., 0]


@pytest.fixture(scope="module")
def model():
    return kx.load(TESTS / "golden/4/image_classifier.onnx")


def seen(source):
    return np.asarray(shown(source).convert("RGB")).astype(int)


def in_colour(grey):
    return np.stack([grey] * 3, axis=2)


# What a camera stores for each orientation, by the EXIF standard's table.
STORED = {
    1: PIXELS,
    2: PIXELS[:, ::-1],
    3: PIXELS[::-1, ::-1],
    4: PIXELS[::-1],
    5: PIXELS.swapaxes(0, 1),
    6: np.rot90(PIXELS),
    7: PIXELS[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(PIXELS, -1),
}


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_exif_orientation_is_applied_once(format):
    for orientation, stored in STORED.items():
        (exif := Image.Exif())[0x0112] = orientation
        options = {"exif": exif, "lossless": True}
        options |= {"quality": 100, "subsampling": 0} if format == "JPEG" else {}
        data = encoded(Image.fromarray(stored), format, **options)
        opened = Image.open(io.BytesIO(data))
        for source in (data, opened, opened):  # The caller's image is left as it was.
            assert np.abs(seen(source) - PIXELS).max() <= (5 if format == "JPEG" else 0)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_damaged_exif_is_ignored():
    assert (seen(encoded(photo(10, 14), exif=b"Exif\0\0not a directory")) == PIXELS).all()


def test_transparency_shows_white():
    alpha = GREY[::-1, :, None]
    for colours in (PIXELS, GREY[..., None]):
        layers = np.concatenate([colours, alpha], axis=2)
        expected = colours * (alpha / 255) + (255 - alpha)
        for source in (layers, layers / 255, encoded(Image.fromarray(layers))):
            assert np.abs(seen(source) - expected).max() <= 1
    keyed = encoded(Image.fromarray(PIXELS), transparency=tuple(PIXELS[0, 0].tolist()))
    assert seen(keyed)[0, 0].tolist() == [255] * 3
    assert (seen(keyed)[5] == PIXELS[5]).all()


@pytest.mark.parametrize("format", ["PNG", "GIF"])
def test_a_palette_gives_its_colours(format):
    colours, indices = np.array([[200, 0, 0], [0, 90, 0], [0, 0, 0]]), GREY % 3
    image = Image.fromarray(indices).convert("P")
    image.putpalette(colours.ravel().tolist())
    assert (seen(encoded(image, format)) == colours[indices]).all()
    colours[2] = 255
    assert (seen(encoded(image, format, transparency=2)) == colours[indices]).all()


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_inks_give_colours(format):
    inks = np.concatenate([255 - PIXELS, np.zeros((10, 14, 1), np.uint8)], axis=2)
    image = Image.frombytes("CMYK", (14, 10), inks.tobytes())
    options = {"quality": 100} if format == "JPEG" else {}
    for profile in (None, b"not a profile"):
        data = encoded(image, format, icc_profile=profile, **options)
        assert np.abs(seen(data) - PIXELS).max() <= 3


def grey_press():
    """An ICC profile in which black ink is black, and all else has a lightness of 50."""
    ramp, matrix = bytes(range(256)), struct.pack(">9i", *(np.eye(3, dtype=int).ravel() << 16))
    colours = bytes([128, 128, 128, 0, 128, 128] * 2**3)
    table = b"mft1\0\0\0\0\4\3\2\0" + matrix + ramp * 4 + colours + ramp * 3
    tags = struct.pack(">I4sII", 1, b"A2B0", 144, len(table))
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 2 << 24, b"prtrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + tags + table


def test_inks_follow_their_profile():
    data = encoded(Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "TIFF", icc_profile=grey_press())
    assert np.abs(seen(data) - 119).max() <= 2  # A lightness of 50 in sRGB.


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_and_not_clipped(format):
    for grey in (GREY, GREY // 255):  # However dark it is.
        wide = Image.fromarray(grey.astype(np.uint16) * 257)
        assert (seen(encoded(wide, format)) == in_colour(grey)).all()


def grey_tiff(data, bits, photometric):
    """One row, at depths that Pillow does not write."""
    tags = {256: len(data) * 8 // bits, 257: 1, 258: bits, 262: photometric, 273: 8, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    return b"II*\0" + struct.pack("<I", 8 + len(data)) + data + directory


def test_a_tiff_of_twelve_bits_and_one_in_which_zero_is_white():
    twelve = grey_tiff(bytes.fromhex("000 555 aaa fff".replace(" ", "")), 12, 1)
    inverted = grey_tiff(bytes.fromhex("ffff aaaa 5555 0000"), 16, 0)
    for data in (twelve, inverted, grey_tiff(bytes.fromhex("ff aa 55 00"), 8, 0)):
        assert seen(data)[0, :, 0].tolist() == [0, 85, 170, 255]


def test_a_transparent_value_of_sixteen_bits():
    image = Image.fromarray(np.array([[1000, 257 * 4]], np.uint16))
    assert seen(encoded(image, transparency=1000))[0, :, 0].tolist() == [255, 4]


def test_grey_and_one_bit():
    for source in (GREY, GREY[..., None], encoded(Image.fromarray(GREY))):
        assert (ImageProcessing((10, 14)).pixels_of(source) == in_colour(GREY)).all()
    for source in (GREY > 128, encoded(Image.fromarray(GREY > 128))):
        assert (seen(source) == in_colour((GREY > 128) * 255)).all()
    luma = ImageProcessing((10, 14), channels=1).pixels_of(PIXELS)
    assert np.abs(luma - PIXELS @ [[0.299], [0.587], [0.114]]).max() <= 0.51


def test_floats_and_bytes_are_never_confused():
    wide = PIXELS.astype(np.uint16) * 257
    for source in (
        PIXELS / 255,
        np.float32(PIXELS / 255),
        PIXELS.tolist(),
        wide.astype(">u2"),
        wide,
    ):
        assert (seen(source) == PIXELS).all()
    assert (seen(Image.fromarray(np.float32(GREY / 255))) == in_colour(GREY)).all()
    assert seen(np.ones((2, 2), np.uint8)).max() == 1
    assert seen(np.ones((2, 2))).min() == 255
    for wrong in (PIXELS * 1.0, PIXELS / 127.5 - 1, PIXELS * np.nan):
        with pytest.raises(ImageError, match="floats must be from 0 to 1"):
            shown(wrong)
    with pytest.raises(ImageError, match="from 0 to 255, or be uint16"):
        shown(PIXELS.astype(int) * 2)


def png_header(width, height):
    """It declares this size, and holds next to nothing."""

    def chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    sizes = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", sizes) + chunk(b"IDAT", zlib.compress(b"\0"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9_000, 10_000, 60_000])
def test_declared_pixels_are_checked_before_decoding(side):
    with mock.patch.object(ImageFile.ImageFile, "load") as load:
        with pytest.raises(ImageError, match="80,000,000 pixels"):
            shown(png_header(side, side))
        with pytest.raises(ImageError, match="80,000,000 pixels"):
            shown(np.broadcast_to(0.5, (side, side)))
    load.assert_not_called()


def test_a_long_strip_is_not_resized_whole():
    processing = ImageProcessing(shortest_edge=16, crop=(12, 12), resample="bicubic")
    strip = photo(4, 400)
    expected = np.asarray(strip.resize((1600, 16), Image.Resampling.BICUBIC))[2:14, 794:806]
    assert np.abs(processing.pixels_of(strip).astype(int) - expected).max() <= 1
    huge = ImageProcessing(shortest_edge=4096, crop=(8, 8))  # It would be 50 TB.
    assert huge.pixels_of(np.ones((1, 1_000_000))).min() == 255


def test_nothing_is_started_or_fetched(tmp_path):
    script = encoded(photo(4, 4), "EPS")
    playlist = b"#EXTM3U\nhttp://example.invalid/a.png\n"
    drawing = b'<svg xmlns="http://www.w3.org/2000/svg"><image href="a.png"/></svg>'
    with mock.patch.object(subprocess, "Popen") as start:
        for data in (script, playlist, drawing):
            (tmp_path / "a.png").write_bytes(data)
            with pytest.raises(ImageError, match="in none of these formats"):
                shown(tmp_path / "a.png")
        with pytest.raises(ImageError, match="PostScript"):
            shown(Image.open(io.BytesIO(script)))
    start.assert_not_called()
    with pytest.raises(ImageError, match="URL, which is never fetched"):
        shown("https://example.invalid/a.png")


def test_every_form_of_one_image_gives_one_result(model, tmp_path):
    data = encoded(photo(10, 14))
    (path := tmp_path / "no suffix").write_bytes(data)
    forms = [path, str(path), data, bytearray(data), io.BytesIO(data), photo(10, 14), PIXELS]
    found = model.probabilities(iter(forms), batch_size=3)
    assert found == pytest.approx(np.repeat(found[:1], len(forms), axis=0), abs=1e-6)
    assert model.classify([]) == []
    assert model.probabilities([]).shape == (0, 2)
    for alone in (*forms, GREY):
        with pytest.raises(TypeError, match="put it in a list"):
            model.classify(alone)


def test_a_faulty_image_is_named_by_its_place(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    whole = encoded(photo(200, 200), "JPEG")
    with Image.open(io.BytesIO(whole)) as closed:
        pass
    for wrong, message in [
        (closed, "was closed before Pillow had read it"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(99), "is HEIC.* Convert it to JPEG"),
        (whole[: len(whole) // 2], "is damaged: image file is truncated"),
        (b"", "in none of these formats"),
        (tmp_path / "lost.png", r"lost.png'\) cannot be opened: No such file"),
        ("a\0b", "cannot be opened"),
        (tmp_path / "pipe", "is not a file"),
        (None, "must be a path, bytes, an array or a Pillow image"),
        (PIXELS.transpose(2, 0, 1), r"has the shape \(3, 10, 14\)"),
        (PIXELS[:0], "has 14 by 0 pixels"),
    ]:
        with pytest.raises(kx.InputError, match=f"^Image 4 .*{message}") as caught:
            model.classify([PIXELS, PIXELS, PIXELS, wrong], batch_size=2)
        assert caught.value.index == 3


def test_threads_keep_the_order_and_name_the_first_fault():
    from keras_xformer.tasks.image_processor import ImageProcessor

    processor, images = (
        ImageProcessor(ImageProcessing((60, 60))),
        [photo(60, 60, i) for i in range(9)],
    )
    files = [*map(encoded, images)]
    np.testing.assert_array_equal(processor.encode(files), np.array(images))
    with pytest.raises(kx.InputError, match=r"^Image 3 "):
        processor.encode([*files[:2], b"a", *files, b"b"])


def test_only_one_batch_is_read_at_a_time(model):
    given, ahead = [], []

    def images():
        for _ in range(10):
            given.append(None)
            yield PIXELS

    model.classify(images(), batch_size=4, progress=lambda count: ahead.append((count, len(given))))
    assert ahead == [(4, 4), (4, 8), (2, 10)]


def test_without_pillow_the_error_names_the_extra(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(ImportError, match=r"keras-xformer\[images\].* pip install pillow"):
        model.classify([b"anything"])

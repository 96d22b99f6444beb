"""Pictures in the JavaScript package, against Pillow and against Python's `classify`."""

import base64
import json
import shutil
import struct

import numpy as np
import pytest
from clients.web_running import copy_package, loaded, opened, script, serving_page
from pictures import encoded, photo, stripes
from PIL import Image
from support import TESTS

from keras_xformer.inputs.images import MAX_PIXELS, RESAMPLINGS, ImageProcessing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("node"), reason="needs node on the PATH"),
]

MODEL = TESTS / "golden/4/image_classifier.onnx"
UNPACKING = """
    const bytesOf = (text) => Uint8Array.from(atob(text), (x) => x.charCodeAt(0));
    const pictureOf = ({ data, type, ...size }) => {
        return { ...size, data: new globalThis[type](bytesOf(data).buffer) };
    };
    const failure = (error) => `${error.name}: ${error.message}`;
"""


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    return copy_package(tmp_path_factory.mktemp("images") / "web")


def in_base64(data):
    return base64.b64encode(data).decode()


def packed(array):
    kind, (height, width) = f"{array.dtype.name.title()}Array", array.shape[:2]
    return {"data": in_base64(array.tobytes()), "type": kind, "width": width, "height": height}


def noise(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype=np.uint8)


def pixels_in_node(web, cases):
    code = """
        import { pixelsOf } from "./media/pictures.js";
        const results = [];
        for (const [picture, settings] of request) {
            results.push([...(await pixelsOf(pictureOf(picture), settings)).data]);
        }
        console.log(JSON.stringify(results));
    """
    found = script(web, UNPACKING + code, [(packed(x), how.settings()) for x, how in cases])
    return [np.reshape(values, how.shape) for values, (_, how) in zip(found, cases, strict=True)]


def test_resizing_gives_pillows_very_bytes(web):
    """Noise overshoots the range of a byte, and shows the order of the two passes."""
    shapes = [(61, 47, 3), (200, 31, 3), (9, 300, 3), (5, 4, 3), (13, 17, 3), (1, 1, 3), (52, 6)]
    cases = [
        (noise(*shape), ImageProcessing((13, 17), resample=name, channels=3 if shape[2:] else 1))
        for shape in shapes
        for name in RESAMPLINGS
    ]
    for (array, how), found in zip(cases, pixels_in_node(web, cases), strict=True):
        expected = Image.fromarray(array).resize((17, 13), Image.Resampling[how.resample.upper()])
        assert (found == np.atleast_3d(expected)).all(), (array.shape, how.resample)


def test_crops_channels_and_types_are_pythons(web):
    arrays = [noise(40, 67, channels) for channels in (1, 2, 3, 4)]
    arrays += [noise(91, 33, 3), noise(20, 30, 3) / 255, noise(20, 30) * np.uint16(201)]
    settings = [
        ImageProcessing(shortest_edge=16, crop=(13, 14), resample="bicubic"),
        ImageProcessing(shortest_edge=8, crop=(11, 11)),  # It reaches past the picture.
        ImageProcessing((9, 9), channels=1),
    ]
    cases = [(array, how) for array in arrays for how in settings]
    for (array, how), found in zip(cases, pixels_in_node(web, cases), strict=True):
        assert (found == how.pixels_of(array)).all(), (array.shape, how)


def test_a_files_declared_size_is_read_in_each_format(web):
    image, thumbnail = photo(301, 517), b"\xff\xc0\x00\x11\x08\x00\x09\x00\x09"
    files = [encoded(image, format) for format in ("PNG", "GIF", "BMP", "WEBP", "AVIF")]
    files += [encoded(image, "WEBP", lossless=True), encoded(image, "WEBP", xmp=b"x")]
    files += [encoded(image, "JPEG", comment=thumbnail, progressive=x) for x in (False, True)]
    code = """
        import { declaredSize } from "./media/declared-size.js";
        console.log(JSON.stringify(request.map((file) => declaredSize(bytesOf(file)))));
    """
    others = [b"", b"text", *(file[:9] for file in files)]
    found = script(web, UNPACKING + code, [*map(in_base64, files + others)])
    assert found == [[517, 301]] * len(files) + [None] * len(others)


def assert_predictions(found, expected, tolerance):
    assert [[x["label"] for x in own] for own in found] == [[x.label for x in y] for y in expected]
    scores = [[x["score"] for x in own] for own in found]
    np.testing.assert_allclose(scores, [[x.score for x in y] for y in expected], atol=tolerance)


def test_node_classifies_pixels_and_explains_all_else(web):
    arrays = [*stripes(2, 30)[0], noise(9, 20, 4), np.float32(noise(7, 7, 3) / 255)]
    code = """
        import { load } from "./index.js";
        const model = await load(request.model);
        const [pictures, results] = [request.pictures.map(pictureOf), []];
        for (const picture of pictures) results.push(await model.classify(picture, { top_k: 2 }));
        const mistakes = [
            new Blob(["x"]),
            "cat.jpg",
            { data: new Float32Array([0, 255]), width: 2, height: 1 },
            { data: new Uint8Array(5), width: 2, height: 1 },
            { data: new Uint8Array(3), width: 10_000, height: 10_000 },
        ];
        const errors = await Promise.all(mistakes.map((x) => model.classify(x).catch(failure)));
        console.log(JSON.stringify([results, await model.classify(pictures[0]), errors]));
    """
    request = {"model": MODEL, "pictures": [*map(packed, arrays)]}
    found, best, errors = script(web, UNPACKING + code, request)
    assert_predictions(found, loaded(MODEL).classify(arrays, top_k=2), 1e-5)
    assert best == found[0][:1] and found[0][0]["label"] != found[1][0]["label"]
    for error, words in zip(
        errors,
        [
            "TypeError: Only a browser can decode",
            "{ data, width, height }, but it is of type string",
            "InputError: The picture's floats must be from 0 to 1",
            "InputError: The picture's data has 5 values",
            f"10,000 by 10,000 pixels, but 1 to {MAX_PIXELS:,}",
        ],
        strict=True,
    ):
        assert words in error


@pytest.fixture(scope="module")
def page(web):
    shutil.copy(MODEL, web)
    with serving_page(web) as site, opened(site) as page:
        yield page


def with_exif_last(png):
    """After the pixels, where ImageMagick writes it."""
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4])
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


def files_of_every_kind():
    """By name: a file, and how far a browser's pixels may be from Pillow's."""
    image, files = photo(20, 28), {}
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        for format in ("JPEG", "PNG", "WEBP", "AVIF"):
            options = {"exif": exif, "lossless": True, "quality": 100}
            options["subsampling"] = "4:4:4"
            files[f"{format} {orientation}"] = encoded(image, format, **options), 3
    clear = image.copy()
    clear.putalpha(photo(20, 28, 1).convert("L"))
    wide = Image.fromarray(np.asarray(image)[..., 0] * np.uint16(257))
    return files | {
        "EXIF last": (with_exif_last(files["PNG 6"][0]), 0),
        "photo": (encoded(image, "JPEG"), 1),
        "alpha": (encoded(clear), 1),
        "grey with alpha": (encoded(clear.convert("LA")), 1),
        "palette": (
            encoded(image.convert("P"), "GIF", transparency=image.convert("P").getpixel((0, 0))),
            0,
        ),
        "inks": (encoded(image.convert("CMYK"), "JPEG", quality=100), 2),
        "sixteen bits": (encoded(wide), 0),
        "bitmap": (encoded(image, "BMP"), 0),
        "tiles across": (encoded(photo(9, 4500)), 0),
        "tiles down": (encoded(photo(2500, 9)), 0),
    }


def test_a_browser_shows_the_model_what_pillow_does(page):
    code = """
        const { pixelsOf } = await import("./media/pictures.js");
        const pixels = async (file) => [...(await pixelsOf(bytesOf(file), settings)).data];
        return JSON.stringify(await Promise.all(files.map(pixels)));
    """
    how, files = ImageProcessing((20, 28)), files_of_every_kind()
    request = [[in_base64(data) for data, _ in files.values()], how.settings()]
    found = page.evaluate(f"async ([files, settings]) => {{{UNPACKING}{code}}}", request)
    gaps = {
        name: np.abs(np.reshape(values, how.shape) - how.pixels_of(data)).max() - most
        for (name, (data, most)), values in zip(files.items(), json.loads(found), strict=True)
    }
    assert {name: gap for name, gap in gaps.items() if gap > 0} == {}


def test_a_browser_classifies_each_form_and_decodes_no_bomb(page):
    code = """
        const model = await (await import("./index.js")).load("image_classifier.onnx");
        const blob = new Blob([bytesOf(file)]);
        const image = Object.assign(new Image(), { src: `data:image/png;base64,${file}` });
        const bitmap = await createImageBitmap(blob);
        const context = new OffscreenCanvas(bitmap.width, bitmap.height).getContext("2d");
        context.drawImage(bitmap, 0, 0);
        const pixels = context.getImageData(0, 0, bitmap.width, bitmap.height);
        const [results, errors] = [[], []];
        const buffer = await blob.arrayBuffer();
        for (const form of [blob, buffer, image, bitmap, context.canvas, pixels]) {
            results.push(await model.classify(form, { top_k: 2 }));
        }
        for (const x of damaged) errors.push(await model.classify(bytesOf(x)).catch(failure));
        return [results, errors, bitmap.width];
    """
    file = encoded(Image.fromarray(stripes(1, 30)[0][0]))
    bomb = file[:16] + struct.pack(">II", 30_000, 30_000) + file[24:]
    halves = [x[: len(x) // 2] for x in (file, encoded(photo(200, 200), "JPEG"))]
    request = [in_base64(file), [*map(in_base64, [bomb, b"", b"text", *halves])]]
    function = f"async ([file, damaged]) => {{{UNPACKING}{code}}}"
    found, (refusal, *errors), width = page.evaluate(function, request)
    assert_predictions(found, loaded(MODEL).classify([file], top_k=2) * 6, 1e-5)
    assert width == 30  # The caller's bitmap is still open.
    assert refusal.startswith("InputError: The picture has 30,000 by 30,000 pixels")
    assert (
        errors
        == ["InputError: The picture is damaged, or in a format that this browser lacks."] * 4
    )

"""The attention maps, the picture, and the page in a real browser."""

import shutil

import numpy as np
import pytest
from matplotlib.image import imread
from networks import PlainDecoder, PlainEncoder
from playwright.sync_api import sync_playwright
from scipy import ndimage
from support import assert_close, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXT = "cat </script><script>window.broken=1</script> <b>dog</b> <!-- $x_$ & 猫 @DATA@"


def save_translator(folder, max_length=60):
    sizes = {"num_layers": 2, "width": 12, "num_heads": 3, "intermediate_dim": 8}
    model = kx.Translator(kx.Tokenizer.train([TEXT]), **sizes, max_length=max_length)
    randomize(model, 0.6).save(folder / "m.keras")
    return folder / "m.keras"


def test_maps_hold_the_layers_own_weights_for_any_network():
    network = PlainEncoder(len(tokenizer()))
    model = randomize(kx.Classifier(tokenizer(), ["a", "b"], network=network))
    ((kind, (queries, keys, layers)),) = kx.attention_maps(model, "red cat").items()
    assert (kind, queries, keys) == ("encoder", *[[" red", " cat", "</s>"]] * 2)
    x = network.positions(network.embedding(np.array([tokenizer().encode("red cat")])))
    assert_close(np.array(layers), network.block.attention_weights(x))

    model = kx.LanguageModel(tokenizer(), network=PlainDecoder(len(tokenizer())))
    assert_close(kx.attention_maps(model, "red cat")["decoder"].layers[0][:, 0], np.eye(2)[[0, 0]])
    for text in ("", "cat " * 9):
        with pytest.raises(ValueError, match="shown for 1 to 8"):
            kx.attention_maps(model, text)


def test_bytes_show_their_character():
    model = kx.SentenceEncoder(kx.Tokenizer.train(["cat"]), num_layers=1, width=8)
    assert kx.attention_maps(model, "cat猫")["encoder"].keys == [" cat", "猫", "猫", "猫", "</s>"]


def heat_maps(pixels):
    """The coloured rectangles in reading order, and the colours of the scale from 0 up to 1."""
    patches, _ = ndimage.label(pixels[..., 2] - pixels[..., 0] > 0.02)
    boxes = [box for box in ndimage.find_objects(patches) if min(patches[box].shape) > 10]
    scale = max(boxes, key=lambda box: box[1].start)
    boxes.remove(scale)
    row_height = len(pixels) / 3
    boxes.sort(key=lambda box: ((box[0].start + box[0].stop) / 2 // row_height, box[1].start))
    bar = pixels[scale]
    return [pixels[box] for box in boxes], bar[::-1, bar.shape[1] // 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "max_length"), [("cat $x_$ 猫", 10), (TEXT, 60)], ids=["short", "long"]
)
def test_the_picture(tmp_path, text, max_length):
    saved = save_translator(tmp_path, max_length)
    main(["attention", str(saved), text, "--output", str(tmp_path / "a.png")])
    pixels = imread(tmp_path / "a.png")
    assert pixels.shape[0] > pixels.shape[1] > 500  # Three kinds, by two layers.
    panels, scale = heat_maps(pixels)
    maps = kx.attention_maps(kx.load(saved), text)
    layers = [heads for found in maps.values() for heads in found.layers]
    assert len(layers) == 6
    for panel, heads in zip(panels, layers, strict=True):
        expected = heads.mean(axis=0)
        assert np.ptp(expected) > 0.1  # A blank panel cannot pass.
        middles = [
            ((np.arange(count) + 0.5) * size / count).astype(int)
            for count, size in zip(expected.shape, panel.shape[:2], strict=True)
        ]
        cells = panel[np.ix_(*middles)]
        shown = np.abs(cells[:, :, None] - scale).sum(axis=-1).argmin(axis=-1) / len(scale)
        np.testing.assert_allclose(shown, expected, atol=0.01)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_the_page(tmp_path):
    saved, path = save_translator(tmp_path), tmp_path / "a.html"
    main(["attention", str(saved), TEXT, "--output", str(path)])
    maps = kx.attention_maps(kx.load(saved), TEXT)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_context(offline=True).new_page()
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(path.as_uri())

        assert page.text_content("#text") == TEXT
        assert "".join(page.locator("#queries button").all_text_contents()) == (
            "".join(token.strip() or " " for token in maps["encoder"].queries)
        )
        assert page.evaluate("window.broken") is None
        assert page.locator("b").count() == 0
        for kind, layer, head, row in (
            ("encoder", 2, 3, 3),
            ("cross", 1, "mean", 0),
            ("decoder", 2, 1, 0),
        ):
            for name, value in (("kind", kind), ("layer", layer), ("head", head)):
                page.select_option(f"#{name}", value=str(value))
            page.locator("#queries button").nth(row).hover()
            shown = [int(text[:-1]) for text in page.locator("#keys small").all_text_contents()]
            heads = maps[kind].layers[layer - 1]
            expected = heads.mean(axis=0) if head == "mean" else heads[head - 1]
            np.testing.assert_allclose(shown, 100 * expected[row], atol=0.75, err_msg=kind)
        assert (requests, errors) == ([path.as_uri()], [])

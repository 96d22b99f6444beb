"""The attention page in a real browser, at the width of a desktop and of a phone."""

import io
import re
import shutil

import keras
import numpy as np
import pytest
from checkpoints import checkpoint
from matplotlib.image import imread
from pictures import photo
from playwright.sync_api import sync_playwright
from support import SMALL, TESTS, randomize, tokenizer

import keras_xformer as kx
from keras_xformer.attention.collecting import View
from keras_xformer.attention.packing import Plan
from keras_xformer.attention.page import page_html
from keras_xformer.cli import main

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
    pytest.mark.filterwarnings("error::UserWarning"),
]

TEXT = "cat </script><script>window.broken=1</script> <b>dog</b> <!-- $x_$ & 猫 @DATA@"
SOURCE = [" A", " cat", " ", "😀", "\u200d", " " + "x" * 90, "</s>"]
NAME = "<b>mine @DATA@"
OUTPUT = [" Eine", " Katze", "</s>"]
LONG = [f" w{i}" for i in range(300)]


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser.new_context(offline=True).new_page()


@pytest.fixture(params=[1200, 390])
def page(tab, request):
    """Whatever a test does, the page must not fail, fetch anything or scroll sideways."""
    requests, errors = [], []
    listeners = {
        "request": lambda x: requests.append(x.url),
        "pageerror": lambda x: errors.append(x),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": request.param, "height": 700})
    tab.emulate_media(color_scheme="light", forced_colors="none")
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (requests, errors) == ([tab.url], [])
    assert tab.evaluate("document.documentElement.scrollWidth") <= request.param


def weights(queries, keys):
    """Two heads whose weights are all small, if there are many keys."""
    scores = np.random.default_rng(0).lognormal(0, 0.2, (2, len(queries), len(keys)))
    return (scores / scores.sum(axis=-1, keepdims=True)).astype("float32")


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """The address of each page that is made from arrays."""
    folder = tmp_path_factory.mktemp("pages")

    def address(name, plan, **axes):
        views = {kind: View(*x, [plan.pack(weights(*x))] * 2) for kind, x in axes.items()}
        html = page_html("".join(axes["encoder"][0]), [views], plan.notes())
        (folder / f"{name}.html").write_text(html, encoding="utf-8")
        return (folder / f"{name}.html").as_uri()

    words = [
        " internationalisation",
        " telecommunications",
        " " + "x" * 60,
        " misunderstanding",
    ] * 2
    hebrew = [" שלום", " עולם", " New", " York", " 2", "0", " בארץ", " ישראל"]
    decoder, cross = (OUTPUT, ["<s>", *OUTPUT[:-1]]), (OUTPUT, SOURCE)
    return {
        "short": address("short", Plan(), encoder=(SOURCE, SOURCE), decoder=decoder, cross=cross),
        "long": address("long", Plan(None, 6), encoder=(LONG, LONG)),
        "words": address("words", Plan(), encoder=(words, words)),
        "hebrew": address("hebrew", Plan(), encoder=(hebrew, hebrew)),
    }


def token(page, index):
    return page.locator("#queries button").nth(index)


def chosen(page):
    """The token that the heading names last."""
    return page.locator("#chosen bdi").last.text_content()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.textContent")


def fractions(texts):
    """Of percentages. A blank gives NaN."""
    return np.array([float(text[:-1] or "nan") for text in texts]) / 100


def shown_weights(page):
    return fractions(page.locator("#keys small").all_text_contents())


def shades(page, selector):
    colours = page.eval_on_selector_all(selector, "all => all.map(x => x.style.backgroundColor)")
    return np.array([float([*re.findall(r"[\d.]+", colour), 1][3]) for colour in colours])


def is_on_screen(page, selector):
    """Whether the element is what shows at its own centre."""
    script = """x => {
        const box = x.getBoundingClientRect();
        return x.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
    }"""
    return page.eval_on_selector(selector, script)


@pytest.fixture(scope="module")
def translated(tmp_path_factory):
    """A translator's page, and its maps."""
    folder = tmp_path_factory.mktemp("translator")
    sizes = {"num_layers": 2, "width": 12, "num_heads": 3, "intermediate_dim": 8}
    model = randomize(kx.Translator(kx.Tokenizer.train([TEXT]), **sizes, max_length=60), 0.6)
    kx.save_attention(model, TEXT, folder / "a.html", name=NAME)
    return (folder / "a.html").as_uri(), kx.attention_maps(model, TEXT)


def test_the_page(page, translated):
    address, maps = translated
    page.goto(address)
    assert page.text_content("#text") == TEXT
    assert page.title() == f"Attention in {page.text_content('#model')}"
    assert page.text_content("#model") == f"{NAME} (Translator)"
    assert page.locator("#queries button").all_text_contents() == [
        name.strip() or "␣" for name in maps["encoder"].queries
    ]
    assert page.evaluate("window.broken") is None
    assert page.locator("b").count() == 0
    for kind, layer, head, row in (
        ("encoder", 2, 3, 3),
        ("cross", 1, "mean", 0),
        ("decoder", 2, 1, 0),
    ):
        for name, value in (("kind", kind), ("layer", layer), ("head", head)):
            page.select_option(f"#{name}", value=str(value))
        token(page, row).hover()
        heads = maps[kind].layers[layer - 1]
        expected = heads.mean(axis=0) if head == "mean" else heads[head - 1]
        np.testing.assert_allclose(shown_weights(page), expected[row], atol=0.0075, err_msg=kind)


def test_a_long_paragraph_is_shown_in_the_models_windows(page, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("keras_xformer.attention.saving.MAX_PAGE_TOKENS", 450)
    monkeypatch.setattr("keras_xformer.attention.saving.MAX_QUOTED_CHARACTERS", 1000)
    kx.Tagger(tokenizer(), ["x"], **SMALL, max_length=200).save(tmp_path / "m.keras")
    text = "red " * 100 + "cat " * 199 + "dog " * 100
    main(["attention", str(tmp_path / "m.keras"), text, "--output", str(tmp_path / "a.html")])
    page.goto((tmp_path / "a.html").as_uri())
    assert page.text_content("#model") == "m.keras (Tagger)"
    notes = page.locator("#notes li").all_text_contents()
    assert re.search("in 3 overlapping.*the first 2 are shown.*first 1,000 char", " ".join(notes))
    assert capsys.readouterr().err.splitlines()[-4:-1] == notes
    assert page.locator("#queries button").all_text_contents() == ["red"] * 100 + ["cat"] * 100
    page.get_by_label("Window").press("ArrowDown")
    assert page.locator("#queries button").all_text_contents() == ["cat"] * 199 + ["dog"]


def test_a_click_holds_a_token_and_the_heading_names_it(page, pages):
    page.goto(pages["long"])
    token(page, 2).hover()
    assert page.text_content("#chosen") == "“w2” (3 of 300) attends most to"
    token(page, 4).click()
    token(page, 1).hover()
    page.mouse.wheel(0, 90)
    page.wait_for_function("() => document.getElementById('queries').scrollTop > 0")
    page.hover("#head")
    page.select_option("#layer", "2")
    assert chosen(page) == page.text_content("[aria-pressed=true]") == "w4"
    press(page, "Escape")
    token(page, 3).hover()
    assert chosen(page) == "w3"


def test_the_tokens_are_one_tab_stop_and_arrow_keys_move_among_them(page, pages):
    page.goto(pages["long"])
    page.focus("#head")
    press(page, "Tab", "ArrowLeft", "ArrowRight", "ArrowRight", "ArrowRight", "ArrowLeft")
    assert focused(page) == chosen(page) == "w2"
    press(page, "Shift+Tab")
    assert focused(page) == "head"
    press(page, "ArrowDown", "Tab")
    assert (page.input_value("#head"), focused(page), chosen(page)) == ("1", "w2", "w2")

    above = page.locator(":focus").bounding_box()
    press(page, "ArrowDown")
    below = page.locator(":focus").bounding_box()
    assert 1 <= (below["y"] - above["y"]) / above["height"] < 2
    assert abs(below["x"] - above["x"]) < below["width"]
    for key, expected in (("Home", "w0"), ("ArrowUp", "w0"), ("PageDown", "w24"), ("End", "w299")):
        press(page, key)
        assert focused(page) == chosen(page) == expected
    press(page, "Tab")
    assert (focused(page), chosen(page)) == ("keys", "w299")


def test_a_long_texts_small_weights_are_on_screen_and_readable(page, pages):
    page.goto(pages["long"])
    heads = weights(LONG, LONG)
    assert heads.max() < 0.01
    token(page, 0).press("End")
    for selector in (":focus", "#chosen", "#strongest li:last-child"):
        assert is_on_screen(page, selector), selector
    expected = heads.mean(axis=0)[-1]
    np.testing.assert_allclose(shown_weights(page), expected, atol=0.00006)
    levels = np.sqrt(expected / expected.max())
    np.testing.assert_allclose(shades(page, "#keys > *"), levels, atol=0.01)

    page.select_option("#head", "2")
    best = np.argsort(-heads[1, -1])[:6]
    assert page.locator("#strongest bdi").all_text_contents() == [f"w{i}" for i in best[:5]]
    assert set(np.flatnonzero(np.isfinite(shown_weights(page)))) == set(best)
    assert "6 strongest weights in each head" in page.text_content("#notes")
    rest = 1 - heads[1, -1, best].sum()
    assert page.text_content("#rest") == f"The 294 tokens without a number share {rest:.0%}."


def test_the_matrix_has_labels_and_a_colour_key(page, pages):
    page.goto(pages["long"])
    mean = weights(LONG, LONG).mean(axis=0)

    def check_matrix():
        rows, columns = (
            [int(x[1:]) for x in page.locator(f"th[scope={scope}]").all_text_contents()]
            for scope in ("row", "col")
        )
        levels = np.sqrt(mean / mean.max(axis=1, keepdims=True))[np.ix_(rows, columns)]
        np.testing.assert_allclose(shades(page, "tbody td"), levels.ravel(), atol=0.01)
        assert page.text_content("tr.chosen th") == chosen(page)
        key = fractions(page.locator("#ticks span").all_text_contents())
        strongest = mean[int(chosen(page)[1:])].max()
        np.testing.assert_allclose(key, [0, strongest / 4, strongest], atol=0.00006)
        return rows, columns

    token(page, 0).press("End")
    assert check_matrix()[0][-1] == 299
    size = page.locator("#overview").bounding_box()["width"]
    page.click("#overview", position={"x": size * 0.8, "y": size * 0.3})
    rows, columns = check_matrix()
    assert 90 in rows
    assert 240 in columns
    assert page.is_visible("#ramp")


def test_the_views_and_blank_tokens_have_names_and_the_shift_is_explained(page, pages):
    page.goto(pages["short"])
    names = ["Encoder self-attention", "Decoder self-attention", "Cross-attention"]
    assert page.locator("#kind option").all_text_contents() == names
    assert "shifted" not in page.text_content("#about")
    assert page.get_by_role("button", name="space", exact=True).text_content() == "␣"
    assert [token(page, i).text_content() for i in (3, 4)] == ["😀", "U+200D"]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    token(page, 0).press("ArrowRight")

    page.press("#kind", "ArrowDown")
    assert page.text_content("#chosen").startswith("Reading “<s>” to write “Eine”")
    assert "shifted by one" in page.text_content("#about")
    token(page, 0).press("ArrowRight")
    page.press("#kind", "ArrowDown")
    assert page.text_content("#chosen").startswith("Reading “Eine” to write “Katze”")
    assert "shifted by one" in page.text_content("#about")
    page.press("#kind", "Home")
    assert chosen(page) == "cat"


def test_right_to_left_text_is_in_reading_order(page, pages):
    page.goto(pages["hebrew"])
    first, second, new, york = (token(page, i).bounding_box()["x"] for i in range(4))
    assert new < york < second < first
    token(page, 0).press("ArrowLeft")
    assert chosen(page) == "עולם"


def test_the_five_strongest_tokens_are_shown_whole(page, pages):
    page.goto(pages["words"])
    token(page, 0).press("End")
    script = """all => all.map(x => {
        const range = new Range();
        range.selectNodeContents(x);
        const [text, box] = [range.getBoundingClientRect(), x.getBoundingClientRect()];
        return text.right <= Math.min(box.right + 1, innerWidth) && text.bottom <= innerHeight;
    })"""
    assert page.eval_on_selector_all("#strongest bdi", script) == [True] * 5
    assert is_on_screen(page, ":focus")


def columns_on_show(page):
    return [int(x[1:]) for x in page.locator("th[scope=col]").all_text_contents()]


def test_a_rows_strongest_columns_are_in_the_matrix_and_the_keyboard_reaches_any(page, pages):
    page.goto(pages["long"])
    mean = weights(LONG, LONG).mean(axis=0)

    def check_cell(row, column):
        *said, share = re.split("[“”:]", page.text_content("#cell"))
        assert (said[1], said[3]) == (f"w{row}", f"w{column}")
        np.testing.assert_allclose(fractions([share[:-1]]), mean[row, column], atol=0.00006)
        assert page.text_content("th.current") == f"w{column}"
        assert {*np.argsort(-mean[row])[:5]} <= {*columns_on_show(page)}

    token(page, 0).focus()
    for row in (24, 48, 72):
        press(page, "PageDown")
        check_cell(row, mean[row].argmax())
    press(page, "3")
    check_cell(72, np.argsort(-mean[72])[2])
    press(page, "Tab", "End", "ArrowLeft")
    check_cell(72, 298)
    assert is_on_screen(page, "#keys .current")
    press(page, "Tab", "Home", "ArrowLeft", "ArrowRight", "PageDown", "ArrowUp")
    assert focused(page) == "matrix"
    check_cell(95, 1)
    assert is_on_screen(page, "tr.chosen .current")
    press(page, "1")
    check_cell(95, mean[95].argmax())
    column = columns_on_show(page)[2]
    page.click("tr[data-row='94'] td >> nth=2")
    check_cell(94, column)


@pytest.mark.parametrize(
    ("scheme", "forced"), [("dark", "none"), ("light", "active"), ("dark", "active")]
)
def test_the_weights_show_in_any_colours(page, pages, scheme, forced):
    page.goto(pages["short"])
    page.emulate_media(color_scheme=scheme, forced_colors=forced)
    mean = weights(SOURCE, SOURCE).mean(axis=0)
    levels = np.sqrt(mean / mean.max(axis=1, keepdims=True)).ravel()
    pixels = imread(io.BytesIO(page.screenshot(full_page=True)))[..., :3]
    script = """all => all.map(x => x.getBoundingClientRect())
        .map(x => [scrollY + x.y + x.height / 2, x.x + x.width / 2].map(Math.floor))"""
    rows, columns = np.transpose(page.eval_on_selector_all("tbody td", script))
    contrasts = np.abs(pixels[rows, columns] - pixels[0, 0]).sum(axis=1)
    assert (pixels[0, 0].mean() < 0.2) == (scheme == "dark")
    assert contrasts.max() > 1.5
    np.testing.assert_allclose(contrasts / contrasts.max(), levels, atol=0.02)


def meanings(page):
    names, texts = (page.locator(f"#meanings {x}").all_inner_texts() for x in ("dt", "dd"))
    return dict(zip(names, texts, strict=True))


def test_the_special_tokens_of_a_view_are_explained(page, translated):
    page.goto(translated[0])
    assert meanings(page)["</s>"].startswith("Marks the end")
    assert "<s>" not in meanings(page)
    page.select_option("#kind", "cross")  # Only its heading names the start token.
    assert meanings(page)["<s>"].startswith("The start token")


def test_an_own_model_has_a_view_for_each_size_and_its_windows(page, tmp_path):
    inputs = keras.Input((6, 8))
    frames = kx.EncoderBlock(2, 8)(keras.ops.reshape(inputs, (-1, 2, 8)))
    outputs = kx.EncoderBlock(2, 8)(keras.ops.reshape(frames, (-1, 6, 8)))
    model = randomize(keras.Model(inputs, outputs, name="film"), 0.6)
    example = np.random.default_rng(0).normal(size=(6, 8))
    kx.save_attention(model, example, tmp_path / "a.html")
    maps = kx.attention_maps(model, example)
    page.goto((tmp_path / "a.html").as_uri())
    assert page.text_content("#model") == "film (Functional)"
    page.select_option("#kind", label="Encoder self-attention, size 2")
    expected = maps["encoder_2"].layers[0].mean(axis=0)[0]
    np.testing.assert_allclose(shown_weights(page), expected, atol=0.0075)
    page.select_option("#window", "3")
    expected = maps["encoder"].layers[0][2].mean(axis=0)[0]
    np.testing.assert_allclose(shown_weights(page), expected, atol=0.0075)


def listed_patches(page):
    """The strongest tokens that the page for a picture lists, with their weights."""
    found = (x.split("%") for x in page.locator("#strongest li").all_text_contents())
    return {name: float(number) / 100 for number, name in found}


def test_a_picture_shows_each_layer_head_and_patch(page, tmp_path):
    model = kx.from_pretrained(checkpoint("vit", "ForImageClassification")[0])
    photo(30, 40).save(image := tmp_path / "<b>.png")
    kx.save_attention(model, image, tmp_path / "a.html")
    _, names, layers = kx.attention_maps(model, image)["encoder"]

    def check(weights):
        best = np.argsort(-weights)[:5]
        assert listed_patches(page) == pytest.approx({names[i]: weights[i] for i in best}, rel=0.06)
        script = "(x) => [...x.getContext('2d').getImageData(0, 0, 4, 4).data]"
        colours = np.reshape(page.locator("#heat canvas").evaluate(script), (16, 4))
        assert colours.sum(axis=1)[weights[1:].argmax()] == colours.sum(axis=1).max()
        assert colours.sum(axis=1)[weights[1:].argmin()] == colours.sum(axis=1).min()

    page.goto((tmp_path / "a.html").as_uri())
    assert (page.text_content("#text"), page.locator("#heads button").count()) == ("<b>.png", 4)
    assert page.locator("#picture").evaluate("(x) => x.naturalWidth") == 16
    check(layers[-1].mean(axis=0)[0])
    page.select_option("#layer", "1")
    page.click("#heads button:last-child")
    check(layers[0][2, 0])
    side = page.locator("#picture").bounding_box()["width"]
    page.click("#picture", position={"x": 0.9 * side, "y": 0.3 * side})
    page.select_option("#head", "1")
    check(layers[0][0, names.index("row 2, column 4")])
    for key in ("ArrowRight", "ArrowDown", "ArrowLeft"):
        page.press("#patches", key)
    assert page.text_content("#chosen") == "The patch in row 3, column 3 attends most to"
    check(layers[0][0, names.index("row 3, column 3")])
    page.keyboard.press("Escape")
    check(layers[0][0, 0])


def test_a_large_picture_keeps_every_head_of_its_overall_map(page, tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "fitting", lambda shapes: Plan(3, 0))
    model = kx.load(TESTS / "golden/4/image_classifier.keras")
    kx.save_attention(model, photo(30, 40), tmp_path / "a.html")
    page.goto((tmp_path / "a.html").as_uri())
    page.select_option("#head", "2")
    expected = kx.attention_maps(model, photo(30, 40))["encoder"].layers[-1][1].mean(axis=0)
    assert [*listed_patches(page).values()] == pytest.approx(np.sort(expected)[:-6:-1], rel=0.06)
    page.press("#patches", "ArrowDown")
    assert (page.input_value("#head"), len(listed_patches(page))) == ("mean", 3)
    assert page.locator("#heads button:visible").count() == 1

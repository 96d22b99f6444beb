"""The server's page, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import GOLDEN, serving

import keras_xformer as kx

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]

MARKUP = "<img src=x onerror=window.broken=1><b>"
PATHS = "3/llama 2/translator 1/tagger 1/classifier 1/sentence_encoder 1/language_model".split()


@pytest.fixture(scope="module")
def page():
    files = [GOLDEN / f"{path}.onnx" for path in PATHS]
    with (
        serving(*files, f"<b>named={files[1]}", "--api-key", "k") as server,
        sync_playwright() as playwright,
    ):
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, urls, errors = browser.new_page(viewport={"width": 390, "height": 700}), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_have_text("This server needs its API key.")
        page.get_by_label("API key").fill("k")
        page.keyboard.press("Enter")
        yield page
        assert errors == []
        assert all(url.startswith(server.url) for url in urls)


def run(page, model, text):
    if page.get_by_label("Model").input_value() != model or not page.locator("#text").is_visible():
        page.get_by_label("Model").select_option(model)
    page.locator("#text").fill(text)
    page.locator("#run").click()
    expect(page.locator("#run")).to_be_enabled()
    assert page.locator("main img, option b, .user *, mark *").count() == 0
    assert page.evaluate("[window.broken, document.documentElement.scrollWidth <= 390]") == [
        None,
        True,
    ]


def test_a_chat_keeps_its_turns(page):
    run(page, "llama", "red cat")
    expect(page.locator(".assistant")).to_have_text(["rot Katze"])
    run(page, "llama", "<b>")
    turns = zip(("user", "assistant", "user"), ("red cat", "rot Katze", "<b>"), strict=True)
    expected = kx.load(GOLDEN / "3/llama.onnx").chat([{"role": r, "content": c} for r, c in turns])
    assert page.locator(".user, .assistant").all_text_contents()[2:] == ["<b>", expected]
    run(page, "llama", "dog " * 200)
    expect(page.get_by_role("alert")).to_contain_text("reads at most 128")
    page.get_by_text("New chat").click()
    expect(page.locator(".user")).to_have_count(0)


def test_translations_and_a_continuation(page):
    page.get_by_label("Model").select_option("<b>named")
    page.get_by_label("Form").select_option(label="A sentence on each line")
    run(page, "<b>named", "red cat\n\nbig dog")
    expect(page.locator(".result")).to_have_text(["rot Katze", "groß Hund"])
    run(page, "<b>named", "cat " * 2000 + "\nbig dog")
    expect(page.locator(".result")).to_contain_text(["Line 1: The text has 2,001", "groß Hund"])
    run(page, "language_model", "<i>the cat")
    expect(page.locator(".result b")).to_have_text(["<i>the cat"])


def open_document(page, name, data):
    page.locator("#document").set_input_files({"name": name, "mimeType": "", "buffer": data})


def test_a_document_is_translated_shown_as_text_and_downloaded(page):
    model = kx.load(GOLDEN / "2/translator.onnx")
    run(page, "translator", text := "red cat. big dog.")
    assert page.get_by_label("Form").input_value() == "text"
    assert page.text_content(".result") == model.translate_document(text, format="text")

    text = f"<p>red cat</p>\r\n{MARKUP}big dog</b>\r\n"
    open_document(page, "Page.HTM", text.encode("utf-8-sig"))
    expect(page.get_by_label("Form")).to_have_value("html")
    page.locator("#run").click()
    with page.expect_download() as download:
        page.get_by_role("link").press("Enter")
    expected = model.translate_document(text, format="html")
    assert "rot Katze</p>\r\n<img" in expected
    assert page.text_content(".result") == expected
    assert (page.locator(".result *").count(), page.evaluate("window.broken")) == (0, None)
    assert download.value.suggested_filename == "translated-Page.HTM"
    assert download.value.path().read_bytes() == expected.encode("utf-8-sig")

    run(page, "translator", "red {name} cat")  # This model drops the placeholder's stand-in.
    expect(page.locator(".notice")).to_contain_text("in parts")


def test_a_document_that_cannot_be_read_is_refused(page):
    run(page, "translator", "red cat")
    for name, data, message in (
        ("a.srt", "grün".encode("cp1252"), "a.srt is not UTF-8"),
        ("b.po", "red".encode("utf-16-le"), "b.po is not UTF-8"),
        (
            "c.docx",
            b"red",
            "must end in one of: .txt, .text, .md, .markdown",
        ),
    ):
        open_document(page, name, data)
        expect(page.get_by_role("alert")).to_contain_text(message)
        expect(page.locator("#text")).to_have_value("red cat")
    page.get_by_label("Model").select_option("tagger")
    expect(page.locator("#document")).to_be_hidden()


def test_entities_are_marked_in_the_text(page):
    run(page, "tagger", text := f"🐈 red cat {MARKUP}")
    expect(page.locator(".result")).to_have_text([text])
    (entities,) = kx.load(GOLDEN / "1/tagger.onnx").tag([text])
    assert page.locator("mark").all_text_contents() == [x.text for x in entities]
    assert "cat" in page.locator("mark[data-label=ANIMAL]").all_text_contents()


def test_class_probabilities_and_a_vector(page):
    run(page, "classifier", "red cat")
    expect(page.locator(".class")).to_have_text(["cat94.5%", "other5.5%"])
    run(page, "sentence_encoder", "red cat")
    expect(page.locator(".result")).to_contain_text("numbers: -0.236 0.333")

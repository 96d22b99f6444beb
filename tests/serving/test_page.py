"""The server's page, in headless Chromium."""

import io
import itertools
import json
import re
import shutil

import page_checks
import pytest
from matplotlib.image import imread
from page_checks import CHECKS, MARKUP, WIDTHS
from playwright.sync_api import expect, sync_playwright
from servers import GOLDEN, serving

import keras_xformer as kx

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
]

KEY = "schlüssel€"
PATHS = [*"3/llama 2/translator 2/t5 1/tagger 1/classifier 1/language_model".split(), *CHECKS]

# Answers the page's chat requests with a stream that the test writes.
SCRIPTED_REPLIES = """() => {
    window.requests = [];
    const real = fetch;
    window.fetch = async (path, options) => {
        if (!path.includes("chat")) return real(path, options);
        requests.push(JSON.parse(options.body));
        const start = (controller) => (window.reply = controller);
        const body = new ReadableStream({ start }).pipeThrough(new TextEncoderStream());
        options.signal.onabort = () => reply.error(options.signal.reason);
        return new Response(body);
    };
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def server():
    files = [GOLDEN / f"{path}.onnx" for path in PATHS]
    with serving(*files, f"<b>named={files[1]}", f"other={files[0]}", "--api-key", KEY) as server:
        yield server


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture(params=WIDTHS)
def page(tab, server, request):
    """Freshly loaded. It must ask no other server for anything, and throw nothing."""
    tab.set_viewport_size({"width": request.param, "height": 700})
    urls, errors = [], []
    listeners = {"request": lambda x: urls.append(x.url), "pageerror": lambda x: errors.append(x)}
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(server.url)
    expect(tab.get_by_role("alert")).to_have_text("This server needs its API key.")
    give_key(tab, KEY)
    expect(tab.locator("#text")).to_be_visible()
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [x for x in urls if not x.removeprefix("blob:").startswith(server.url)] == errors == []


def give_key(page, key):
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.insert_text(key)
    page.keyboard.press("Enter")


def run(page, model, *texts):
    page.select_option("#model", model)
    return page_checks.run(page, *texts)


def turns(page):
    return page.locator(".user, .assistant").all_inner_texts()


def ask(page, text):
    """Send a message, whose reply `write` then gives."""
    page.fill("#text", text)
    page.press("#text", "Enter")


def write(page, finish_reason=None, **delta):
    """One chunk of a scripted reply. It returns once the page has shown it."""
    chunk = json.dumps({"choices": [{"delta": delta, "finish_reason": finish_reason}]})
    events = f"data: {chunk}\n\n" + ("data: [DONE]\n\n" if finish_reason else "")
    page.evaluate("(x) => (reply.enqueue(x), new Promise(requestAnimationFrame))", events)
    for text in delta.values():
        expect(page.locator(".reply").last).to_contain_text(text)
    if finish_reason:
        expect(page.locator("#run")).to_be_enabled()


def test_a_chat_outlasts_a_change_of_model_and_of_key(page):
    run(page, "llama", "red cat")
    assert run(page, "classifier", "red cat")
    expect(page.locator(".user")).to_be_hidden()
    page.select_option("#model", "other")
    page.route("**/completions", lambda route: route.fulfill(status=401), times=1)
    page.eval_on_selector(".user", "x => x.style.height = '2000px'")  # As long as a long chat.
    run(page, "other", "<b>")
    expect(page.get_by_label("API key")).to_be_in_viewport()
    give_key(page, "wrong")
    expect(page.get_by_role("alert")).to_have_text("That API key is wrong.")
    give_key(page, KEY)
    expect(page.get_by_label("API key")).to_be_hidden()
    assert (page.input_value("#model"), page.input_value("#text")) == ("other", "<b>")

    run(page, "other", "<b>")
    earlier = ["red cat", "rot Katze", "<b>"]
    roles = zip(("user", "assistant", "user"), earlier, strict=True)
    expected = kx.load(GOLDEN / "3/llama.onnx").chat([{"role": r, "content": c} for r, c in roles])
    assert turns(page) == [*earlier, expected]
    assert [x.get_attribute("data-model") for x in page.locator(".reply").all()] == [
        "llama",
        "other",
    ]
    run(page, "llama", "dog " * 200)
    expect(page.get_by_role("alert")).to_contain_text(re.compile("at most 128.*start a new chat"))
    page.get_by_role("button", name="New chat").click()
    assert turns(page) == []


def test_a_double_click_on_stop_only_stops(page):
    page.evaluate(SCRIPTED_REPLIES)
    ask(page, "one")
    place = page.locator("#stop").bounding_box()
    write(page, content="line\n" * 60)
    assert page.locator("#stop").bounding_box() == pytest.approx(place, abs=1)
    page.dblclick("#stop", delay=50)
    ask(page, "two")  # This one gets no word of a reply.
    page.dblclick("#stop", delay=50)
    expect(page.get_by_role("status")).to_have_text("Stopped.")
    assert (turns(page), page.input_value("#text")) == (["one", "line\n" * 60], "two")
    assert page.locator(".notice").all_inner_texts() == ["Stopped here."]


def test_a_reply_is_followed_until_the_reader_scrolls_up(page):
    page.evaluate(SCRIPTED_REPLIES)
    distance = "() => document.documentElement.scrollHeight - innerHeight - scrollY"
    ask(page, "one")
    write(page, content="line\n" * 60)
    assert page.evaluate(distance) < 2
    page.mouse.move(100, 100)
    page.mouse.wheel(0, -5000)
    page.wait_for_function("() => scrollY === 0")
    write(page, content="more\n" * 20)
    assert page.evaluate("scrollY") == 0
    expect(page.locator("#stop")).to_be_in_viewport(ratio=1)

    page.mouse.wheel(0, page.evaluate(distance) - 50)  # A live reply's end moves on meanwhile.
    page.wait_for_function(f"() => ({distance})() < 52")
    write(page, content="again\n" * 20)
    assert page.evaluate(distance) < 2
    page.evaluate("scrollTo(0, 100)")  # As a finger or the scroll bar does, with no wheel.
    write(page, "stop", content="last\n" * 20)
    assert page.evaluate("scrollY") == 100


def test_thinking_is_folded_and_replies_go_back_as_they_came(page):
    page.evaluate(SCRIPTED_REPLIES)
    ask(page, " one ")
    write(page, reasoning_content=f"Hm, {MARKUP}")
    write(page, reasoning_content=" so.\n", content="\n Yes")
    write(page, "stop", content=".\r\n ")
    assert page.locator(".reply").inner_text().split() == ["Thinking", "Yes."]
    page.get_by_text("Thinking").click()
    expect(page.get_by_text(f"Hm, {MARKUP} so.")).to_be_visible()

    ask(page, "two")
    write(page, "length", reasoning_content="Well")
    ask(page, "three")
    write(page, "stop")
    assert page.evaluate("requests.at(-1).messages") == [
        {"role": "user", "content": " one "},
        {
            "role": "assistant",
            "content": "\n Yes.\r\n ",
            "reasoning_content": f"Hm, {MARKUP} so.\n",
        },
        {"role": "user", "content": "two"},
        {"role": "assistant", "content": "", "reasoning_content": "Well"},
        {"role": "user", "content": "three"},
    ]
    notices = ["Cut off at the model's length limit.", "The model wrote no reply."]
    assert page.locator(".notice").all_inner_texts() == notices


def test_nothing_that_was_cut_is_called_done(page):
    def check():
        assert page.text_content("#progress").startswith("Cut off at the length limit")
        expect(page.locator(".notice:visible").last).to_contain_text("the model's length limit")

    def limit(route):
        body = route.request.post_data_json
        is_chat = "messages" in body or "prompt" in body
        extra = {"max_tokens": 1} if is_chat else {"options": {"max_new_tokens": 1}}
        route.continue_(post_data=body | extra)

    with page.route("**/v1/**", limit):
        for model in ("llama", "language_model", "translator"):
            run(page, model, "red cat")
            check()
        for form in ("lines", "whole"):
            page.select_option("#format", form)
            run(page, "translator", "red cat")
            check()


def test_a_lost_server_is_explained_and_loses_nothing(page, server):
    alert = page.get_by_role("alert")
    page.evaluate(SCRIPTED_REPLIES)
    ask(page, "one")
    write(page, content="Half")
    page.evaluate("reply.error(new TypeError('network error'))")
    expect(alert).to_contain_text("The connection to the server was lost")
    assert (turns(page), page.inner_text(".notice")) == (
        ["one", "Half"],
        "The reply broke off here.",
    )

    for fault, message in (
        (lambda x: x.abort("connectionrefused"), "The server does not answer"),
        (lambda x: x.fulfill(status=502, body="<h1>Bad Gateway</h1>"), "does not answer.*502"),
        (lambda x: x.fulfill(status=413, body="<h1>Large</h1>"), "too large"),
        (lambda x: x.fulfill(body='{"results": [{"la'), "connection to the server was lost"),
    ):
        page.route("**/predict", fault, times=1)
        run(page, "classifier", "red cat")
        expect(alert).to_contain_text(re.compile(message))

    page.route("**/v1/models", lambda route: route.abort(), times=1)
    page.goto(server.url)
    expect(alert).to_contain_text("The server does not answer")
    page.get_by_role("button", name="again").click()
    expect(alert).to_have_text("This server needs its API key.")


def test_errors_name_no_field_of_a_request(page):
    def error(model, *texts):
        run(page, model, *texts)
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        return page.text_content("#error")

    long = "cat " * 2000
    too_long = r"has [\d,]+ \w+, but the model takes at most [\d,]+ tokens[ a-z]*\. Shorten it\."
    for subject, model, *texts in (
        ("Line 1: The text", "classifier", long),
        ("The text", "language_model", long),
        ("The question", "question_answerer", long, "cat"),
        ("The query", "modernbert_reranker", long, "cat"),
        ("The document on line 1", "modernbert_reranker", "cat", long),
    ):
        assert re.fullmatch(f"{subject} {too_long}", error(model, *texts))
    page.eval_on_selector("#second", "x => x.value = 'a\\n'.repeat(2049)")  # Typing it is slow.
    assert error("modernbert_reranker", "cat").startswith("The list has 2,049 texts")
    assert error("classifier", " ") == "Write something in the box."
    page.select_option("#model", "translator")
    page.select_option("#format", "lines")
    page.fill("#beams", "17")
    assert error("translator", "cat") == "The number of beams may be at most 16 on a server."


def test_every_text_can_be_read_in_dark_and_forced_colours(page):
    run(page, "tagger", "red cat")
    for scheme, forced in itertools.product(("dark", "light"), ("active", "none")):
        page.emulate_media(color_scheme=scheme, forced_colors=forced)
        pixels = imread(io.BytesIO(page.screenshot()))[..., :3].mean(axis=2)
        for selector in ("#run", "#progress", "#hint", "mark >> nth=0"):
            x, y, width, height = map(int, page.locator(selector).bounding_box().values())
            inside = pixels[y + 5 : y + height - 5, x + 5 : x + width - 5]
            assert inside.max() - inside.min() > 0.45, (scheme, forced, selector)


def test_a_change_of_model_keeps_the_form_of_the_text(page):
    page.select_option("#model", "t5")
    assert page.input_value("#format") == "whole"  # It is no translator of sentences.
    text = "red cat.\nbig dog."
    assert run(page, "t5", text) == kx.load(GOLDEN / "2/t5.onnx").translate([text])

    page.select_option("#model", "translator")
    page.select_option("#format", label="Markdown")
    page.select_option("#model", "tagger")
    assert run(page, "<b>named", "red cat\n\n```\nbig dog\n```") == [
        "rot Katze\n\n```\nbig dog\n```"
    ]


@pytest.mark.parametrize("name", CHECKS)
def test_answers_rankings_and_similarities(page, name):
    page.select_option("#model", name.partition("/")[2])
    CHECKS[name](page, kx.load(GOLDEN / f"{name}.onnx"))


def test_each_text_of_a_pair_may_have_several_lines(page):
    """A reranker stands in for a classifier of pairs."""
    entry = {"id": "modernbert_reranker", "task": "classify", "pairs": True}
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [entry]}), times=1)
    page.dispatch_event("#key-form", "submit")
    expect(page.get_by_label("Second text")).to_be_visible()
    pair = "red\ncat", "big\n\ndog"
    ((found,),) = kx.load(GOLDEN / "3/modernbert_reranker.onnx").classify([pair], top_k=1)
    assert page_checks.run(page, *pair) == [f"{found.label}{found.score:.1%}"]


def test_translations_and_a_continuation(page):
    page.select_option("#model", "<b>named")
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
    page.select_option("#model", "tagger")
    expect(page.locator("#document")).to_be_hidden()


def test_entities_are_marked_in_the_text(page):
    run(page, "tagger", text := f"🐈 red cat {MARKUP}")
    expect(page.locator(".result")).to_have_text([text])
    (entities,) = kx.load(GOLDEN / "1/tagger.onnx").tag([text])
    assert page.locator("mark").all_text_contents() == [x.text for x in entities]
    assert "cat" in page.locator("mark[data-label=ANIMAL]").all_text_contents()


def test_class_probabilities(page):
    run(page, "classifier", "red cat")
    expect(page.locator(".class")).to_have_text(["cat94.5%", "other5.5%"])

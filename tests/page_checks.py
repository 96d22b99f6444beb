"""What the server's page and the browser's must both show. Each check gets the model in use."""

from pathlib import Path

import numpy as np
import tones
from pictures import encoded, stripes
from PIL import Image
from playwright.sync_api import expect
from sounds import encoded as encoded_sound

WIDTHS = [1100, 390]
MARKUP = "<img src=x onerror=window.broken=1><b>"


def run(page, text, second=None):
    """The results, which must be text and fit the page's width."""
    page.fill("#text", text)
    if second is not None:
        page.fill("#second", second)
    page.click("#run")
    script = """() => document.querySelector("#stop").hidden && [
        document.querySelectorAll("main img, option b, .user *, mark *").length,
        Boolean(window.broken), document.documentElement.scrollWidth > innerWidth]"""
    assert page.wait_for_function(script).json_value() == [0, False, False]
    return page.locator(".result").all_text_contents()


def check_answerer(page, model):
    question, context = "cat?", f"🐈🐈 {MARKUP} the dog is big .\n\nthe cat is red .\nthe end ."
    (found,) = model.answer([(question, context)])
    assert found.start > 2
    for given in ((question, context), (f"{question}\n{context}", "")):  # Also pasted as one.
        run(page, *given)
        assert page.text_content(".class") == f"{found.text}{found.score:.1%}"
        assert page.text_content(".excerpt mark") == found.text
        assert page.text_content(".excerpt") == page.input_value("#second") == context
    assert run(page, question, " ") == []
    expect(page.get_by_role("alert")).to_contain_text("Write a context too")


def check_ranking(page, model, query, documents):
    expected = model.rank(query, documents)
    rows = [x.split(" ", 1) for x in run(page, query, "\n\n".join(documents))[: len(documents)]]
    assert [text for _, text in rows] == [x.text for x in expected]
    scores = [float(score) for score, _ in rows]
    np.testing.assert_allclose(scores, [x.score for x in expected], atol=0.0006)


def check_reranker(page, model):
    check_ranking(page, model, "red cat", ["big dog", "red cat", MARKUP])
    assert run(page, "red cat", "") == []
    expect(page.get_by_role("alert")).to_contain_text("Write at least one document")
    assert run(page, "red cat", "dog\n\n" + "cat " * model.max_length) == []
    error = page.text_content("#error")
    assert "document on line 3 has" in error
    assert "`" not in error


def check_embedder(page, model):
    check_ranking(page, model, "red cat", ["big dog", "red cat", "small cat"])
    expect(page.locator("#results")).to_contain_text("Similarity")
    run(page, "red cat", "")
    expect(page.locator(".notice")).to_contain_text("To see similarities")
    page.click(".vector summary")
    shown = [float(x) for x in page.inner_text(".vector p").split(",")]
    np.testing.assert_allclose(shown, model.embed(["red cat"])[0], atol=0.0001)


def give_files(page, files, how="pick"):
    """By their names. It returns once the page has run them, and checks that the results fit."""
    if how in ("drop", "paste"):
        script = """([how, files]) => {
            const data = new DataTransfer();
            for (const [name, bytes] of files) {
                data.items.add(new File([new Uint8Array(bytes)], name));
            }
            const Kind = how === "drop" ? DragEvent : ClipboardEvent;
            document.dispatchEvent(new Kind(how, {dataTransfer: data, clipboardData: data}));
        }"""
        page.evaluate(script, [how, [(name, [*data]) for name, data in files.items()]])
    else:
        given = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
        page.set_input_files("#inputs", given)
    script = """() => document.querySelector("#stop").hidden && [
        Boolean(window.broken), document.documentElement.scrollWidth > innerWidth]"""
    assert page.wait_for_function(script).json_value() == [False, False]


def drop_folder(page):
    """A script cannot make what a browser gives for one."""
    browser = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(Path(__file__).parent)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        browser.send("Input.dispatchDragEvent", {"type": kind, "x": 5, "y": 5, "data": data})


def check_image_classifier(page, model):
    expect(page.locator("#text")).to_be_hidden()
    first, second = (encoded(Image.fromarray(x)) for x in stripes(2, 30)[0])
    give_files(page, {MARKUP: first, "notes.txt": b"red cat", "b.png": second}, "drop")
    expected = [x for row in model.classify([first, second], top_k=5) for x in row]
    assert page.locator(".class").all_text_contents() == [f"{x}{y:.1%}" for x, y in expected]
    assert page.locator(".source").all_text_contents() == [MARKUP, "b.png"]
    expect(page.locator(".picture img").last).to_have_js_property("naturalWidth", 30)
    expect(page.get_by_role("alert")).to_contain_text("notes.txt: The picture is damaged")
    give_files(page, {"b.png": second})
    assert (page.locator("#results img").count(), page.text_content("#error")) == (1, "")
    drop_folder(page)
    expect(page.get_by_role("alert")).to_contain_text("It may be a folder")
    give_files(page, {"image.png": first}, "paste")
    give_files(page, {}, "paste")  # As for a text, which leaves the result alone.
    assert page.locator(".source").all_text_contents() == ["image.png"]
    assert page.text_content(".class") == f"{expected[0].label}{expected[0].score:.1%}"


def check_transcriber(page, model):
    clips = (np.pad(tones.spoken(text), 9000) for text in ("low high", "middle"))
    file = encoded_sound(np.concatenate([*clips]), 8000)
    give_files(page, {"talk.wav": file, "quiet.wav": encoded_sound(np.zeros(8000), 8000)})
    (transcript,) = model.transcribe([file])
    assert page.locator(".segment span").all_text_contents() == [
        x.text for x in transcript.segments
    ]
    assert page.locator(".segment button").all_text_contents() == ["0:01–0:01", "0:03–0:03"]
    expect(page.locator(".transcript").last).to_have_text("No speech was found.")
    player = page.locator("audio").first
    player.evaluate("(x) => { x.play = async () => {}; }")  # So that its time stands still.
    page.get_by_label("Play from 0:03").click()
    assert abs(player.evaluate("(x) => x.currentTime") - transcript.segments[1].start) < 0.2
    expect(page.locator(".playing span")).to_have_text(transcript.segments[1].text)


CHECKS = {
    "3/question_answerer": check_answerer,
    "3/modernbert_reranker": check_reranker,
    "1/sentence_encoder": check_embedder,
    "4/image_classifier": check_image_classifier,
    "4/transcriber": check_transcriber,
}

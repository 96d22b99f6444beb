"""What the server's page and the browser's must both show. Each check gets the model in use."""

import numpy as np
from playwright.sync_api import expect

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


CHECKS = {
    "3/question_answerer": check_answerer,
    "3/modernbert_reranker": check_reranker,
    "1/sentence_encoder": check_embedder,
}

"""What holds of a loaded export for any text, any batch and any number of threads."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from marks import slow, slow_except
from support import TESTS, WORDS, run_code, word_pairs

import keras_xformer as kx

NAMES = ["translator", "tagger", "classifier", "language_model", "sentence_encoder"]
PARTS = st.sampled_from([*WORDS, "big house", "e\u0301", "İß", "\N{CAT}", "猫", "\t", "."])
TEXTS = st.lists(PARTS | st.text(max_size=3), max_size=8).map(" ".join)


@functools.cache
def golden(name, suffix="onnx"):
    return kx.load(TESTS / f"golden/1/{name}.{suffix}")


def answers(model, texts, **options):
    """Each text's result, as what must be the same and as numbers that must be close."""
    if model.task in ("translate", "generate"):
        options |= {"num_beams": 2, "max_new_tokens": 6, "return_scores": True}
    with kx.truncating(model.task == "generate"):  # Its context has 16 tokens.
        results = getattr(model, model.task)(texts, **options)
    if model.task == "embed":
        return [(None, row.tolist()) for row in results]
    rows = results if model.task == "tag" else [[x] for x in results]
    return [([x[:-1] for x in row], [x.score for x in row]) for row in rows]


@pytest.mark.parametrize("suffix", ["onnx", slow("keras")])
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=20)
@given(texts=st.lists(TEXTS, min_size=2, max_size=5))
def test_padding_and_the_batch_change_nothing(name, suffix, texts):
    model = golden(name, suffix)
    for alone, among in zip(
        answers(model, texts, batch_size=1), answers(model, texts), strict=True
    ):
        assert among == (alone[0], pytest.approx(alone[1], abs=1e-4))


@given(TEXTS, TEXTS)
def test_entities_slice_the_text_that_was_given(before, after):
    text = f"{before} cat {after}"
    (entities,) = golden("tagger").tag([text])
    assert all(x.text == text[x.start : x.end] == x.text.strip(" \t") != "" for x in entities)
    bounds = [bound for x in entities for bound in (x.start, x.end)]
    assert bounds == sorted(bounds)


@pytest.mark.parametrize("name", slow_except(["translator", "tagger"], NAMES))
def test_eight_threads_get_the_serial_results(name):
    jobs, model = [word_pairs(5, seed)[0] for seed in range(64)], golden(name)
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda texts: answers(model, texts), jobs))
    assert found == [answers(model, texts) for texts in jobs]


@pytest.mark.slow
def test_ten_thousand_calls_do_not_grow_memory():
    pytest.importorskip("resource")
    code = """
        import resource, sys, keras_xformer as kx

        model = kx.load(sys.argv[1], threads=1)
        for i in range(30_000):  # Fills the tokenizer's cache of words, which has a fixed size.
            model.tokenizer.encode(f"x{i}")
        for count in (1000, 10_000):
            for i in range(count):
                model.translate([f"red cat {i + count}"], max_new_tokens=2)
            print(int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize())
    """
    before, after = map(int, run_code(code, TESTS / "golden/1/translator.onnx").split())
    assert after - before < 2_000_000


def test_a_cut_text_is_read_as_its_beginning_and_counted():
    model = golden("sentence_encoder")
    words = ["red", "cat", "dog"] * 1000
    with kx.truncating() as truncation:
        found = model.embed([" ".join(words), "red cat", " ".join(words * 50)])
    assert truncation.count == 2
    expected = model.embed([" ".join(words[: model.max_length - 1]), "red cat"])
    np.testing.assert_allclose(found, expected[[0, 1, 0]], atol=1e-6)


def test_the_longer_text_of_a_pair_is_cut_first():
    model = golden("classifier")
    pairs = [("cat " * 2000, "dog"), ("cat " * 600, "dog " * 700), ("cat", "dog")]
    with kx.truncating() as truncation:
        rows = model._encode_texts(pairs)
    cat, dog = model.tokenizer.encode("cat dog")[:2]
    assert [(row.count(cat), row.count(dog)) for row in rows] == [(1021, 1), (511, 511), (1, 1)]
    assert truncation.count == 2


def test_a_tagger_and_a_dataset_cut_too(monkeypatch):
    monkeypatch.setattr("keras_xformer.tasks.tag.MAX_TEXT_LENGTH", 4)
    with kx.truncating() as truncation:
        (entities,) = golden("tagger").tag(["red cat and dog"])
        (source, _), labels = golden("translator", "keras").dataset(["cat " * 2000], ["Katze"])[0]
    assert [entity.text for entity in entities] == ["cat"]
    assert (source.shape, source[0, -1], labels.shape, truncation.count) == (
        (1, 1024),
        2,
        (1, 2),
        2,
    )

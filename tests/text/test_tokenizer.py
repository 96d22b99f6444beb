"""The tokenizer against sentencepiece, against its TensorFlow twin, and on round trips."""

import functools
import unicodedata

import pytest
import tensorflow as tf
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from support import word_pairs

import keras_xformer as kx
from keras_xformer.exporting.traced.graph_text import graph_tokenizer
from keras_xformer.inputs.subwords import word_spans
from keras_xformer.tasks.generate import GenerationMethods

SOURCES, TARGETS = word_pairs(300)
CORPUS = [*SOURCES, *TARGETS, "aaaa aaa abab 2024, </s> <0x41> 猫が好き"]

FRAGMENTS = [
    *"ab gru\u0308ü猫🐈\t\n\xa0\u2581\x00\u200d\ufeff<>/s2",
    "Katze",
    "ΟΔΟΣ İ",
    "</s>",
    "<0x41>",
    "<unk>",
]
TEXTS = st.lists(
    st.sampled_from(FRAGMENTS) | st.characters(codec="utf-8", max_codepoint=0x7FF)
).map("".join)


STYLES = {
    "plain": {},
    "lower": {"lowercase": True},
    "spaces": {"keep_spaces": True},
    "characters": {"characters": True},
}


@functools.cache
def trained(size, style="plain"):
    if style == "words":
        tokenizer = trained(size, "lower")[0].splitting_words().in_every_case()
    else:
        tokenizer = kx.Tokenizer.train(CORPUS, size, **STYLES[style])
    return tokenizer, graph_tokenizer(tokenizer, "translate")


@given(st.lists(st.text(st.characters(categories=["L", "N", "P", "So"]), min_size=1)))
def test_any_script_survives_a_round_trip(words):
    tokenizer, _ = trained(600)
    text = unicodedata.normalize("NFC", " ".join(words).replace("\u2581", "x"))
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("style", ["spaces", "characters"])
@given(text=TEXTS)
def test_kept_spaces_survive_a_round_trip(style, text):
    tokenizer, _ = trained(600, style)
    text = unicodedata.normalize("NFC", text.replace("\u2581", " "))
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_a_character_vocabulary():
    assert len(trained(600, "characters")[0].encode("big  cat\n")) == 9 + 1


def test_every_case_splits_alike():
    tokenizer, _ = trained(600, "words")
    rows = tokenizer.encode_batch(["katzen, haus", "Katzen, Haus", "KATZEN, HAUS"])
    assert len({*map(tuple, rows)}) == 3
    assert len({tuple(tokenizer.pieces[i].lower() for i in row) for row in rows}) == 1


@pytest.mark.parametrize(("size", "style"), [(80, "plain"), *((600, style) for style in STYLES)])
@given(texts=st.lists(TEXTS, min_size=1, max_size=3))
def test_tensorflow_gives_the_same_ids(size, style, texts):
    tokenizer, graph = trained(size, style)
    assert graph.encode(tf.constant(texts)).to_list() == tokenizer.encode_batch(texts)


@pytest.mark.slow
@given(st.lists(TEXTS, min_size=1, max_size=3))
def test_tensorflow_and_any_client_find_the_same_words(texts):
    tokenizer, graph = trained(600, "words")
    ids, firsts, spans = graph.encode_words(tf.constant(texts))
    assert ids.to_list() == tokenizer.encode_batch(texts)
    assert spans.numpy().tolist() == [[*span] for text in texts for span in word_spans(text)]
    client = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    for row, text in zip(firsts.to_list(), texts, strict=True):
        words = client.encode(text).word_ids[:-1]
        assert row == [words.index(word) for word in sorted(set(words))]


@pytest.mark.parametrize("style", ["plain", "spaces"])
@given(ids=st.lists(st.integers(0, 330), min_size=1))
def test_tensorflow_gives_the_same_text_for_any_ids(style, ids):
    tokenizer, graph = trained(600, style)
    rows = [ids, ids[::-1]]
    texts = [text.decode() for text in graph.decode(tf.constant(rows, "int64")).numpy()]
    assert texts == [tokenizer.decode(row) for row in rows]

    methods = GenerationMethods()
    methods.tokenizer = tokenizer
    rows = [[max(i, tokenizer.unknown_id) for i in row] + [tokenizer.end_id, 0] for row in rows]
    texts = [text.decode() for text in graph.decode(tf.constant(rows, "int64"), True).numpy()]
    assert texts == [tokenizer.continuation(methods._content(row)) for row in rows]


def test_typed_special_tokens_stay_text_in_other_clients_too(tmp_path):
    tokenizer, _ = trained(600)
    tokenizer.save(tmp_path / "tokenizer.json")
    text = "<pad> cat </s> <s> <0x41>"
    ids = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert ids == kx.Tokenizer.load(tmp_path / "tokenizer.json").encode(text)
    assert min(ids[:-1]) > tokenizer.unknown_id
    assert tokenizer.decode([tokenizer.start_id, *ids, 0, 0]) == text


def test_spaces_and_accents_are_normalised():
    tokenizer, _ = trained(600)
    assert tokenizer.encode("\ufeff gru\u0308n\t\xa0cat\n") == tokenizer.encode("grün cat")
    assert tokenizer.encode(" \n") == [tokenizer.end_id]


def test_sizes():
    assert len(trained(80)[0]) == 80
    assert trained(80)[0].decode(trained(80)[0].encode("cat 🐈")) == "cat \ufffd"
    with pytest.raises(ValueError, match=r"too small for the 3 characters .* Use 8 or more"):
        kx.Tokenizer.train(["abc"], 7)
    assert len(kx.Tokenizer.train(["abc"], 8)) == 8
    with pytest.raises(ValueError, match="no text"):
        kx.Tokenizer.train([" "])


def test_more_characters_than_entries_and_a_very_long_line():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 9000)))
    tokenizer = kx.Tokenizer.train([text], 600)
    assert len(tokenizer) == 600
    assert tokenizer.decode(tokenizer.encode(text)) == text

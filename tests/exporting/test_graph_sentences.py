"""What a SavedModel does around its search, against Python, with a stand-in for the search."""

import pytest
import tensorflow as tf
from stand_in_translators import PARAGRAPHS, Scripted

from keras_xformer.exporting.traced.signatures.sentences import by_sentence


def served(model, texts, write=lambda text: tf.strings.join(["[", text, "]"]), **options):
    def search(text, _):
        text = tf.strings.strip(text)
        scores = -tf.cast(tf.strings.length(write(text), "UTF8_CHAR"), "float32")
        is_blank = text == ""
        return {
            "text": tf.where(is_blank, "", write(text)),
            "scores": tf.where(is_blank, 0, scores),
        }

    outputs = by_sentence(model, search)(tf.constant(texts, "string"), options)
    return [x.decode() for x in outputs["text"].numpy()], outputs["scores"].numpy().tolist()


def test_it_gives_the_sentences_and_scores_that_python_does():
    model = Scripted("[{}]".format)
    found = model.translate(PARAGRAPHS, return_scores=True)
    assert served(model, PARAGRAPHS) == tuple(map(list, zip(*found, strict=True)))
    assert served(model, []) == ([], [])


def test_what_the_vocabulary_lacks_comes_through_between_parts():
    texts = ["The dose is ≤ 5 µg, not ≥ 5 µg.", "I love Łódź 👩\u200d👧. Yes", "😀"]
    assert served(Scripted(None), texts, lambda text: tf.strings.upper(text) + ".")[0] == [
        "THE DOSE IS ≤ 5 µg, NOT ≥ 5 µg.",
        "I LOVE Łódź 👩\u200d👧. YES",
        "😀",
    ]


def test_refusals():
    with pytest.raises(tf.errors.InvalidArgumentError, match="only one result"):
        served(Scripted(None), PARAGRAPHS[:1], num_return_sequences=2)
    with pytest.raises(tf.errors.InvalidArgumentError, match="by_sentence"):
        served(
            Scripted(None, by_sentence=None), PARAGRAPHS[:1], lambda x: tf.strings.substr(x, 0, 6)
        )

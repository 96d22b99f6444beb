"""Work that goes through in pieces gives what it gives whole, and JAX compiles few programs."""

import keras
import numpy as np
import pytest
from support import SMALL, assert_close, randomize, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.backend import pieces
from keras_xformer.data.batching import pad


@pytest.mark.every_backend
def test_a_taggers_windows(monkeypatch):
    monkeypatch.setattr(pieces, "TOKENS_AT_ONCE", 24)
    model = randomize(kx.Tagger(tokenizer(), ["A"], max_length=8, **SMALL))
    ids = pad(model.tokenizer.encode_batch([" ".join(word_pairs(n)[0]) for n in (12, 5)]))
    assert ids.shape[1] > 24
    real = ids > 0
    assert_close(
        model._run(ids)["logits"][:, : ids.shape[1]][real],
        model.predict(ids, verbose=0)[real],
        1e-4,
    )


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_best_of_many_labels_with_ties(multi_label, monkeypatch):
    model = kx.Classifier(tokenizer(), 300, multi_label=multi_label, **SMALL)
    logits = np.random.default_rng(0).integers(-40, 3, (4, 300)).astype("float32")
    monkeypatch.setattr(type(model), "_forward", lambda *_: logits)
    ranked = [sorted(range(300), key=lambda i, row=row: -row[i]) for row in logits]
    for count in (1, 17, 999):
        found = model.classify(["cat"] * 4, top_k=count)
        assert [[int(x.label) for x in row] for row in found] == [row[:count] for row in ranked]
    for found, order, row in zip(model.classify(["cat"] * 4), ranked, logits, strict=True):
        expected = [i for i in order if row[i] >= 0] if multi_label else order[:1]
        assert [int(x.label) for x in (found if multi_label else [found])] == expected


def test_a_search_that_is_too_large_is_refused():
    model = kx.LanguageModel(tokenizer(), **SMALL)
    with pytest.raises(ValueError, match="1,024 sequences of up to 1,000,002 tokens"):
        model.generate(["cat"], num_beams=1024, max_new_tokens=10**6)


@pytest.mark.every_backend
@pytest.mark.skipif(keras.config.backend() != "jax", reason="The others compile once, or never.")
def test_scoring_and_streaming_compile_a_few_programs(monkeypatch):
    import jax

    model, compiled = kx.LanguageModel(tokenizer(), max_length=200, **SMALL), []
    monkeypatch.setattr("keras_xformer.decoding.searches.uncached_step", None)

    def count(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    model.new_cache()
    jax.monitoring.register_event_duration_secs_listener(count)
    texts = [" ".join(word_pairs(size)[0]) for size in range(1, 80, 4)]
    for start, text in enumerate(texts, 1):  # As a conversation's reply, which begins anywhere.
        options = model.default_options()._replace(max_new_tokens=1, score_input=start)
        model._search(pad(model.tokenizer.encode_batch([text])), options)
    for_scoring = len(compiled)
    for start, text in enumerate(texts, 1):
        with kx.truncating():
            "".join(model.generate(text, stream=True, max_new_tokens=start, min_new_tokens=start))
    jax.monitoring.unregister_event_duration_listener(count)
    assert (for_scoring, len(compiled) - for_scoring) == (2, 2)  # For 128 tokens and for 200.

"""Ranking documents, its metrics, and learning from hard negatives."""

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.metrics import ndcg_score
from support import SMALL, assert_close, randomize, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.tasks.metrics import ranking_report

DOCUMENTS = ["red cat", "big dog and house", "green", "red cat"]
PROMPTS = {"query": "small ", "passage": "and "}


@pytest.fixture(scope="module")
def encoder():
    return randomize(kx.SentenceEncoder(tokenizer(), prompts=PROMPTS, dense=[(9,)], **SMALL))


def test_rank_is_by_the_cosine_after_each_sides_prompt(encoder):
    cosines = encoder.embed([f"and {x}" for x in DOCUMENTS]) @ encoder.embed(["small cat"])[0]
    ranked = encoder.rank("cat", DOCUMENTS)
    assert [x.score for x in ranked] == pytest.approx(sorted(cosines)[::-1], abs=1e-6)
    assert [(x.score, x.text) for x in ranked] == [
        (pytest.approx(cosines[x.index], abs=1e-6), DOCUMENTS[x.index]) for x in ranked
    ]
    assert (encoder.rank("cat", DOCUMENTS, top_k=2), encoder.rank("cat", [])) == (ranked[:2], [])
    assert_close(encoder.embed(["cat"], prompt="document"), encoder.embed(["and cat"]))
    whole, short = encoder.embed(["cat"]), encoder.embed(["cat"], dimensions=4)
    assert_close(short, whole[:, :4] / np.linalg.norm(whole[:, :4]))
    with pytest.raises(kx.InputError, match="Document 2 has"):
        encoder.rank("cat", ["red", "dog " * 2_000_000])

    best = next(x.index for x in ranked if x.text != "red cat")
    place = [x.index for x in ranked].index(best) + 1
    for documents in (DOCUMENTS, [DOCUMENTS]):
        assert encoder.score_ranking(["cat"], documents, [best])["mrr_at_10"] == 1 / place


def test_the_metrics():
    random = np.random.default_rng(0)
    scores, gains = random.random((20, 30)), random.integers(-3, 3, (20, 30)).clip(0)
    rows = [
        (x, {i: g for i, g in enumerate(own) if g}) for x, own in zip(scores, gains, strict=True)
    ]
    assert ranking_report(rows, 5)["ndcg_at_5"] == pytest.approx(ndcg_score(gains, scores, k=5))
    worked = [(np.array([0.1, 0.9, 0.5]), {0: 1, 2: 1}), (np.zeros(3), {0: 1}), (np.zeros(1), {})]
    assert ranking_report(worked, 2) == {
        "recall_at_1": 0,
        "recall_at_2": 0.25,
        "mrr_at_2": 0.25,  # The tie of the second query counts against it.
        "ndcg_at_2": pytest.approx(1 / (np.log2(3) + 1) / 2),
    }


def test_the_loss_counts_every_negative_of_the_batch_and_no_padding(encoder):
    queries, positives = ["cat", "dog", "red"], ["big cat", "house", "green"]
    negatives = [["red dog", "small house and big cat"], "and", []]
    a, b = encoder.embed(queries, prompt="query"), encoder.embed(positives, prompt="passage")
    others = encoder.embed([*negatives[0], "and"], prompt="passage")
    both_ways = logsumexp(20 * a @ np.vstack([b, others]).T, 1) + logsumexp(20 * b @ a.T, 1)
    expected = np.mean(both_ways / 2 - 20 * (a * b).sum(1))
    encoder.compile(run_eagerly=True)
    forms = [list(zip(queries, positives, negatives, strict=True)), (queries, positives, negatives)]
    for given in forms:
        assert encoder.evaluate(given, verbose=0) == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_an_encoder_learns_from_triplets():
    queries, positives = word_pairs(256)
    negatives = [[positives[i - 1], positives[i - 2]][: i % 3] for i in range(256)]
    model = kx.SentenceEncoder(tokenizer(), **SMALL)
    before = model.score(queries, positives, negatives=negatives)
    model.compile(learning_rate=0.01)
    model.fit((queries, positives, negatives), epochs=15, verbose=0)
    after = model.score(queries, positives, negatives=negatives)
    assert before["recall_at_10"] < 0.4 < 0.9 < after["recall_at_10"]


def test_a_reranker_takes_numbers_and_truths():
    model = kx.Classifier(tokenizer(), 1, **SMALL)
    labels = [0, 1, True, 0.25, "0", "relevant", [], [1]]
    dataset = model.dataset([("cat", "dog")] * len(labels), labels)
    assert sorted(dataset[0][1][:, 0]) == [0, 0, 0, 0.25, 1, 1, 1, 1]
    with pytest.raises(kx.InputError, match="Label 2 is 3"):
        model.dataset(["cat", "dog"], [1, 3])
    with pytest.raises(ValueError, match="labels=1"):
        kx.Classifier(tokenizer(), 2, **SMALL).rank("cat", DOCUMENTS)

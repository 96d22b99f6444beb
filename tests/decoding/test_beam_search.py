"""The search on a scripted network, against exhaustive search and a plain greedy loop."""

import itertools

import numpy as np
import pytest
from keras import ops
from support import array, normal

from keras_xformer.decoding.beam_search import Prompts, beam_search
from keras_xformer.decoding.candidates import best_tokens
from keras_xformer.decoding.rules import RowState, SearchRules
from keras_xformer.generation.options import SearchOptions

START, END, WORDS, SIZE, STATES = 1, 2, (3, 4, 5), 6, 101

# The logits for each sentence and each hash of a whole prefix. The hash lives in the cache, so a
# beam that is given another's cache goes wrong.
TABLE = 1.5 * normal(6, STATES, SIZE)


def search(limits, **options):
    options = SearchOptions(**options)

    def step(rows, hashes):
        hashes = ops.take(hashes, rows.origins, axis=0)
        hashes = (hashes * 7 + ops.take(rows.prefixes, rows.position, axis=1)) % STATES
        places = rows.owners * STATES + hashes
        return ops.take(TABLE.reshape(-1, SIZE), places, axis=0), hashes

    sentences = ops.arange(len(limits), dtype="int32")
    hashes = ops.zeros((len(limits) * options.num_beams,), "int32")
    tokens = ops.array([[START] + [-1] * max(1, *limits)] * len(limits), "int32")
    prompts = Prompts(tokens, ops.ones_like(sentences), ops.array(limits, "int32"))
    found = beam_search(step, hashes, prompts, options, SearchRules())
    sequences, scores = map(array, found[:2])
    return [tuple(np.trim_zeros(row, "b")) for row in sequences], scores


def log_probabilities(sentence, prefix):
    state = 0
    for token in (START, *prefix):
        state = (state * 7 + token) % STATES
    logits = TABLE[sentence, state].astype("float64")
    return logits - np.log(np.exp(logits).sum())


def total(sentence, tokens):
    return sum(log_probabilities(sentence, tokens[:i])[token] for i, token in enumerate(tokens))


@pytest.mark.parametrize(("exponent", "offset"), [(0.0, 0.0), (1.0, 0.0), (2.0, 0.0), (0.6, 5.0)])
def test_an_exhaustive_beam_finds_the_best(exponent, offset):
    limits = [4, 3, 4, 1, 2, 4]
    sequences, scores = search(
        limits,
        num_beams=128,
        num_return_sequences=3,
        length_penalty=exponent,
        length_penalty_offset=offset,
    )
    for sentence, limit in enumerate(limits):
        ended = [(*s, END) for n in range(limit) for s in itertools.product(WORDS, repeat=n)]
        scored = {
            s: total(sentence, s) / ((offset + len(s)) / (offset + 1)) ** exponent
            for s in [*ended, *itertools.product(WORDS, repeat=limit)]
        }
        best = sorted(scored, key=scored.get, reverse=True)[:3]
        assert sequences[3 * sentence :][:3] == best
        np.testing.assert_allclose(scores[3 * sentence :][:3], [scored[s] for s in best], atol=1e-5)


@pytest.mark.parametrize("least", [0, 4])
@pytest.mark.parametrize("exponent", [0.0, 1.0, 3.0])
def test_one_beam_is_greedy(least, exponent):
    sequences, _ = search([9] * 6, min_new_tokens=least, length_penalty=exponent)
    for sentence, found in enumerate(sequences):
        tokens = ()
        while len(tokens) < 9 and END not in tokens:
            allowed = WORDS if len(tokens) < least else (END, *WORDS)
            tokens += (max(allowed, key=log_probabilities(sentence, tokens).__getitem__),)
        assert found == tokens


def test_sentences_that_finish_early_leave_the_others_alone():
    limits = [1, 12, 0, 5, 12, 3]
    sequences, scores = search(limits, num_beams=3)
    assert (sequences[2], scores[2]) == ((), 0)
    for sentence in (0, 1, 3, 4, 5):
        alone, _ = search([0] * sentence + [limits[sentence]], num_beams=3)
        assert alone[-1] == sequences[sentence]
        expected = total(sentence, alone[-1]) / len(alone[-1])
        assert scores[sentence] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("size", [2048, 2111])
@pytest.mark.parametrize("count", [2, 40])
def test_ranking_by_blocks_finds_the_best_tokens(size, count):
    logits = normal(3, size)
    logits[0, -5:] += 9  # All of the best in one block, which may be the short last one.
    logits[1, :3] += 9  # The best are banned, or end too early.
    zeros = ops.zeros((3,), "int32")
    place = RowState(ops.full((3, 2), -1, "int32"), 0, zeros + 1, zeros + 9, zeros)
    *found, some = best_tokens(
        ops.array(logits), count, place, SearchOptions(min_new_tokens=1), SearchRules()
    )
    assert found[0].shape == found[1].shape == (3, some)
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    for scores, ids, row in zip(*map(array, found), expected, strict=True):
        best = np.argsort(-scores, kind="stable")[:count]
        assert ids[best].tolist() == (3 + np.argsort(-row[3:])[:count]).tolist()
        np.testing.assert_allclose(scores[best], row[ids[best]], atol=1e-5)

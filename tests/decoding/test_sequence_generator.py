"""The search for a network with no tokenizer, on ids and on arrays."""

import itertools

import keras
import numpy as np
import own_networks as own
import pytest
from marks import rehearsed_on_jax
from networks import OwnPositions, PlainNetwork, Speech, functional_network
from support import normal, randomize

import keras_xformer as kx
from keras_xformer.decoding.searches import has_cache

SOURCES = [[4, 5, 3, 5], [3], [5, 4]]


def best(network, source, start=1, end=2, words=(3, 4, 5), limit=3):
    """By trying every result."""
    targets = [*itertools.product(words, repeat=limit - 1)]
    scores = {}
    for target in targets:
        table = own.log_probabilities(network, source, [start, *target])
        for ids in [*((*target[:n], end) for n in range(limit)), *((*target, x) for x in words)]:
            scores[ids] = table[np.arange(len(ids)), ids].mean()
    ids = max(scores, key=scores.get)
    return [x for x in ids if x != end], pytest.approx(scores[ids], abs=1e-4)


def found(generator, sources):
    return generator.generate(sources, num_beams=40, return_scores=True)


def built(network, source=SOURCES[0]):
    network([np.asarray(source)[None], np.ones((1, 2), "int32")])
    return randomize(network, 0.5)


@pytest.mark.slow
def test_a_wide_search_finds_the_best_for_padded_and_for_ragged_ids(tmp_path):
    network = built(PlainNetwork(6))
    generator = kx.SequenceGenerator(network, start_id=1, end_id=2, max_length=3)
    expected = [best(network, x) for x in SOURCES]
    assert found(generator, SOURCES) == expected
    assert found(generator, keras.utils.pad_sequences(SOURCES, 30, padding="post")) == expected
    assert has_cache(generator._decoder()) and generator._known.traces_any_length
    assert generator.generate([]) == []
    assert found(generator, [[0, 0], [], SOURCES[0]]) == [([], 0), ([], 0), expected[0]]
    generator.save(tmp_path / "g.keras")
    loaded = kx.load(tmp_path / "g.keras", custom_objects={"PlainNetwork": PlainNetwork})
    assert found(loaded, SOURCES) == expected


@rehearsed_on_jax
def test_arrays_of_several_lengths():
    sources = [normal(7, 3), normal(4, 3), normal(7, 3, seed=1).astype("float64")]
    network = built(Speech(6), sources[0])
    generator = kx.SequenceGenerator(network, 1, 2, max_length=3)
    assert found(generator, sources) == [best(network, x.astype("float32")) for x in sources]
    assert has_cache(generator._decoder()) and generator._known.traces_any_length


@pytest.mark.parametrize(("lengths", "activation"), [((5, 4), None), ((None, None), "softmax")])
@rehearsed_on_jax
@pytest.mark.slow
def test_declared_lengths_and_a_softmax(lengths, activation):
    network = randomize(functional_network(6, *lengths, activation), 0.5)
    plain = randomize(functional_network(6), 0.5)
    generator = kx.SequenceGenerator(network, 1, 2, max_length=3)
    assert found(generator, SOURCES) == [best(plain, x) for x in SOURCES]
    if lengths[0]:
        with pytest.raises(kx.InputError, match="Source 2 has 6 ids, but the network takes 5"):
            generator.generate([[3], [3] * 6])


@pytest.mark.slow
@pytest.mark.parametrize(("start", "end", "words"), [(5, 5, (1, 2, 3, 4)), (0, 1, (2, 3, 4, 5))])
@rehearsed_on_jax
def test_a_start_that_is_also_the_end_or_the_padding(start, end, words):
    network = built(PlainNetwork(6))
    generator = kx.SequenceGenerator(network, start, end, max_length=2)
    assert found(generator, [[3, 4]]) == [best(network, [3, 4], start, end, words, 2)]
    assert generator._decoder().plan.keeps_masks == (start == 0)  # The embedding masks that start.


@pytest.mark.slow
@rehearsed_on_jax
def test_whole_numbers_that_are_measurements_are_not_ids():
    source, target = keras.Input((3,)), keras.Input((None,), dtype="int32")
    context = keras.layers.Reshape((1, 8))(keras.layers.Dense(8)(source))
    x = kx.DecoderBlock(2, 4)(keras.layers.Embedding(6, 8)(target), context)
    network = randomize(keras.Model([source, target], keras.layers.Dense(6)(x)), 0.5)
    sources = np.array([[2, 1, 3], [0, 0, 0], [-1, 2, 0]])
    expected = [best(network, x.astype("float32")) for x in sources]
    assert found(kx.SequenceGenerator(network, 1, 2, max_length=3), sources) == expected


@pytest.mark.slow
@rehearsed_on_jax
def test_the_network_sets_the_limit_and_the_caller_the_options():
    generator = kx.SequenceGenerator(PlainNetwork(6), 1, 2, search_options={"min_new_tokens": 50})
    assert [*map(len, generator.generate(SOURCES))] == [24] * 3
    several = generator.generate(SOURCES, temperature=2.0, seed=1, num_return_sequences=2)
    assert len({tuple(x) for results in several for x in results}) == 6


@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
@rehearsed_on_jax
@pytest.mark.slow
def test_a_faulty_network_is_refused_or_run_without_padding():
    leaking = kx.SequenceGenerator(own.drawn(6, ["unordered"], []), 1, 2)
    with pytest.raises(ValueError, match="depend on later target tokens"):
        leaking.generate(SOURCES)
    network = own.drawn(6, ["block"], ["product"])
    unmasked = kx.SequenceGenerator(network, 1, 2, max_length=3)
    assert unmasked.generate([[]]) == [[]]  # A blank first source must not blind the probe.
    assert found(unmasked, SOURCES[1:]) == [best(network, x) for x in SOURCES[1:]]
    with pytest.raises(ValueError, match="Padding changes"):
        unmasked.generate([[3, 0]])


@pytest.mark.parametrize("how", ["lookup", "slice", "whole"])
@rehearsed_on_jax
@pytest.mark.slow
def test_a_table_of_positions_sets_the_limit(how):
    network, plain = OwnPositions(6, how), built(OwnPositions(6))
    network([np.ones((1, 5), "int32")] * 2)
    generator = kx.SequenceGenerator(randomize(network, 0.5), 1, 2)
    (ids, score), _ = generator.generate(SOURCES[::2], min_new_tokens=9, return_scores=True)
    assert len(ids) == 5
    assert score == pytest.approx(own.score_of(plain, SOURCES[0], [1], ids), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed_float16", "mixed_bfloat16"])
@rehearsed_on_jax
def test_half_precision_hides_neither_own_positions_nor_large_ids(precision, policy):
    policy(precision)
    generator = kx.SequenceGenerator(OwnPositions(3000, activation="softmax"), 1, 2)
    assert generator.generate([[2501, 301], [0, 0]])[1] == []
    assert not has_cache(generator._decoder())


@rehearsed_on_jax
def test_bad_input_is_refused():
    generator = kx.SequenceGenerator(PlainNetwork(6), 1, 2)
    with pytest.raises(kx.InputError, match=r"Source 1 .* Turn a text into ids"):
        generator.generate(["red cat"])
    with pytest.raises(kx.InputError, match="Source 2 must be a list of ids"):
        generator.generate([[3, 4], [-1]])
    with pytest.raises(kx.InputError, match="Source 1 must be a list of ids"):
        generator.generate([3, 4])
    with pytest.raises(ValueError, match="logits for 6 ids, which do not reach 6"):
        kx.SequenceGenerator(PlainNetwork(6), 1, 6).generate(SOURCES)
    plain = functional_network(6)
    named = keras.Model({x.name: x for x in plain.input}, plain.output)
    with pytest.raises(ValueError, match="such as a dictionary, wrap it"):
        kx.SequenceGenerator(named, 1, 2).generate(SOURCES)
    with pytest.raises(ValueError, match="`end_id` must be an id"):
        kx.SequenceGenerator(PlainNetwork(6), 1, "[end]")

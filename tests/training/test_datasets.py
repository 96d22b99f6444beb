"""Shuffling, batches by tokens, shares for several devices, and corpora on disk."""

import gc
import gzip
import itertools
import tracemalloc

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMALL, small_translator, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.backend.devices import Spread
from keras_xformer.data.scratch import permuted


def epoch(dataset):
    return [keras.tree.flatten(dataset[i]) for i in range(len(dataset))]


@given(st.integers(1, 3000), st.integers(0, 2**31))
def test_an_order_holds_each_item_once(size, key):
    assert sorted(permuted(np.arange(size), size, [key])) == list(range(size))


def test_orders_are_even_and_neighbours_part():
    firsts = np.bincount([permuted(0, 10, [key])[0] for key in range(2000)])
    assert 150 < firsts.min() <= firsts.max() < 250
    order = permuted(np.arange(10_000), 10_000, [1])
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.04


def test_batches_by_tokens_fill_their_budget():
    texts = [" ".join(["cat"] * n) for n in np.random.default_rng(0).integers(1, 100, 1500)]
    model = small_translator()
    batches = epoch(model.dataset(texts, texts[::-1], batch_tokens=1000))
    sizes = sorted(max(x.size for x in batch) for batch in batches)
    assert 900 < sizes[1] <= sizes[-1] <= 1000
    assert sum(len(batch[0]) for batch in batches) == 1500
    with pytest.raises(ValueError, match="not both"):
        model.dataset(texts, texts, 8, batch_tokens=1000)


def test_an_epoch_can_be_entered_anywhere():
    dataset = small_translator().dataset(*word_pairs(60), 4, seed=1)
    dataset.seek(7)
    whole = epoch(dataset)
    dataset.seek(7, 5)
    np.testing.assert_equal(epoch(dataset), whole[5:])


def test_the_shares_of_two_processes_make_up_each_batch():
    dataset = small_translator().dataset(*word_pairs(23), 7)
    whole = epoch(dataset)
    dataset.spread = Spread(replicas=4, processes=2)
    shares = epoch(dataset)
    for batch, first, second in zip(whole, shares[::2], shares[1::2], strict=True):
        assert first[0].shape == second[0].shape
        assert len(first[0]) % 2 == 0
        *fields, weights = map(np.concatenate, zip(first, second, strict=True))
        np.testing.assert_equal([x[weights > 0] for x in fields], batch)


def test_gzipped_files_give_the_batches_of_lists(tmp_path):
    sources, targets = word_pairs(5000)
    for name, lines in (("a.gz", sources), ("b.gz", targets)):
        (tmp_path / name).write_bytes(gzip.compress("\r\n".join(lines).encode("utf-16")))
    (tmp_path / "ab.csv").write_text("\n".join(map(";".join, zip(sources, targets, strict=True))))
    model = small_translator()
    expected = epoch(model.dataset(sources, targets, 500, seed=1))
    files = kx.stream_parallel(tmp_path / "a.gz", tmp_path / "b.gz")
    for pairs in (files, kx.stream_pairs(tmp_path / "ab.csv")):
        np.testing.assert_equal(epoch(model.dataset(*pairs, 500, seed=1)), expected)


def test_a_fault_far_into_a_stream_gives_its_number():
    model, good = small_translator(max_length=8), ["cat"] * 5000
    with pytest.raises(ValueError, match="Target 5001 has 10 tokens"):
        model.dataset(iter([*good, "cat"]), iter([*good, "cat " * 9]))
    with pytest.raises(ValueError, match="5000 sources and 9000 targets"):
        model.dataset(iter(good), itertools.repeat("cat", 9000))


@pytest.mark.slow
def test_a_dataset_does_not_keep_its_examples():
    model = small_translator()
    tracemalloc.start()
    dataset = model.dataset(*(itertools.repeat("red cat", 20_000) for _ in range(2)))
    gc.collect()  # It also frees the 2,000 tuples that Python keeps for reuse.
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10 * dataset.num_examples  # As int32, one has 96 bytes.


def test_a_text_file_gives_the_windows_of_its_text(tmp_path):
    text = "\n".join(word_pairs(8000)[0])
    (tmp_path / "a.txt").write_text(text)
    model = kx.LanguageModel(kx.Tokenizer.train([text], 100, keep_spaces=True), **SMALL)
    documents = (["cat", text], ["cat", kx.TextFile(tmp_path / "a.txt")])
    np.testing.assert_equal(*(epoch(model.dataset(x, steps=3, seed=1)) for x in documents))


@pytest.mark.slow
def test_accumulated_batches_make_the_update_of_one():
    results = []
    x = np.random.default_rng(0).integers(4, len(tokenizer()), (8, 5))
    for rows, steps in ((4, None), (2, 2)):
        keras.utils.set_random_seed(0)
        model = small_translator()
        model.compile(gradient_accumulation_steps=steps)
        model.fit((x, x), x, batch_size=rows, shuffle=False, verbose=0)
        results.append(model.predict((x, x), verbose=0))
    np.testing.assert_allclose(*results, atol=1e-4)


def test_one_hot_labels_make_the_dataset_of_their_names():
    """A stopped run knows its data by the checksum."""
    model, texts = kx.Classifier(tokenizer(), ["a", "b"], **SMALL), word_pairs(9)[0]
    indices = np.arange(9) % 2
    named, one_hot = (model.dataset(texts, y, seed=0) for y in (indices, np.eye(2)[indices]))
    assert one_hot.checksum == named.checksum
    np.testing.assert_array_equal(one_hot[0][1], named[0][1])

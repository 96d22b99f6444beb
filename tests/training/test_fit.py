"""Batches, and what `fit` does with them."""

import keras
import numpy as np
import pytest
from marks import rehearsal
from support import array, small_translator, tokenizer, word_pairs

from keras_xformer import EncoderDecoder


def sentences(lengths):
    """Texts of so many tokens, the end token included."""
    return [" ".join(["cat"] * (length - 1)) for length in lengths]


def batches(dataset):
    return [dataset[i] for i in range(len(dataset))]


def test_an_epoch_holds_each_pair_once_and_counts_blank_ones():
    sources, targets = word_pairs(50)
    dataset = small_translator().dataset([*sources, " ", "cat"], [*targets, "Hund", ""], 8)
    assert (dataset.num_examples, dataset.num_dropped) == (50, 2)
    epochs = []
    for _ in range(2):
        seen = []
        for (source, target), labels in batches(dataset):
            assert (target[:, 0] == tokenizer().start_id).all()
            assert (target[:, 1:] == labels[:, :-1] * (labels[:, 1:] > 0)).all()
            seen += zip(*(map(tokenizer().decode, x) for x in (source, labels)), strict=True)
        assert sorted(seen) == sorted(zip(sources, targets, strict=True))
        epochs.append(seen)
        dataset.on_epoch_end()
    assert epochs[0] != epochs[1]


def test_lengths_1_to_200_give_few_shapes_and_the_same_in_each_epoch():
    lengths = np.random.default_rng(0).integers(2, 202, (2, 2000))
    dataset = small_translator().dataset(*map(sentences, lengths), 16)
    shapes = {(x.shape, y.shape) for (x, _), y in batches(dataset)}
    dataset.on_epoch_end()
    assert shapes == {(x.shape, y.shape) for (x, _), y in batches(dataset)}
    assert len(shapes) <= 13
    assert max(rows * length for (rows, length), _ in shapes) <= 16 * 64


@pytest.mark.every_backend
@pytest.mark.slow
@pytest.mark.parametrize("lengths", [[8, 8, 8, 8, 13, 13], rehearsal([3, 3, 8, 8, 8, 13, 30])])
def test_uneven_batches_fit_and_the_second_epoch_compiles_nothing(lengths, monkeypatch):
    model = small_translator()
    model.compile(jit_compile=keras.config.backend() != "torch")
    calls, per_epoch, call = [], [], EncoderDecoder.call

    def counted(self, inputs, training=None):
        calls.append(1)
        return call(self, inputs, training)

    monkeypatch.setattr(EncoderDecoder, "call", counted)
    count = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: per_epoch.append(len(calls)))
    dataset = model.dataset(sentences(lengths), sentences(lengths), 2)
    history = model.fit(dataset, epochs=2, callbacks=[count], verbose=0)
    assert np.isfinite(history.history["loss"]).all()
    assert int(array(model.optimizer.iterations)) == 2 * len(dataset)
    if keras.config.backend() != "torch":  # It runs eagerly.
        assert per_epoch[0] == per_epoch[1] > 0


@pytest.mark.slow
def test_each_fit_gets_a_whole_schedule():
    model = small_translator()
    model.compile(learning_rate=0.01)
    dataset = model.dataset(*word_pairs(10), 2)
    model.fit(dataset, epochs=2, verbose=0)
    assert float(array(model.optimizer.learning_rate)) == pytest.approx(0, abs=1e-9)
    before = model.get_weights()
    model.fit(dataset, epochs=4, initial_epoch=2, verbose=0)
    assert model.optimizer.schedule.get_config() == {"peak": 0.01, "start": 0, "steps": 20}
    assert np.abs(model.get_weights()[0] - before[0]).max() > 1e-3

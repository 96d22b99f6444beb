"""Losses, metrics and schedules against worked values."""

import math

import keras
import numpy as np
import pytest
import torch
from support import array, normal, small_translator, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.training.recipe import PlannedSchedule


def value(tensor):
    return float(array(tensor))


@pytest.mark.parametrize("pads", [0, 20])
def test_padding_is_ignored(pads):
    labels = np.array([[3, 1, 9, 3] + [0] * pads])
    logits = np.zeros((1, 4 + pads, 10), "float32")
    for smoothing in (0.0, 0.1):
        assert value(kx.TokenCrossentropy(smoothing)(labels, logits)) == pytest.approx(math.log(10))
    assert value(kx.Perplexity()(labels, logits)) == pytest.approx(10, rel=1e-5)
    logits[:, :4, 3] = 1
    assert value(kx.TokenAccuracy()(labels, logits)) == 0.5


def test_smoothing_equals_torch():
    labels, logits = np.array([[3, 1, 0], [6, 0, 0]]), normal(2, 3, 7)
    expected = torch.nn.functional.cross_entropy(
        torch.tensor(logits).transpose(1, 2),
        torch.tensor(labels),
        ignore_index=0,
        label_smoothing=0.2,
    )
    assert value(kx.TokenCrossentropy(0.2)(labels, logits)) == pytest.approx(expected.item())


def test_half_precision_does_not_round_labels(policy):
    policy("mixed_bfloat16")
    logits = np.zeros((1, 1, 5000), "float32")
    logits[..., 4097] = 30
    assert value(kx.TokenCrossentropy()(np.array([[4097]]), logits)) < 1e-6


def test_perplexity_is_weighted_by_tokens_at_any_batch_size():
    model = small_translator()
    model.compile()
    sources, targets = word_pairs(9)
    losses = []
    for source, target in zip(*map(tokenizer().encode_batch, (sources, targets)), strict=True):
        logits = array(model([np.array([source]), np.array([[1, *target[:-1]]])]))[0]
        losses += list(np.log(np.exp(logits).sum(-1)) - logits[range(len(target)), target])
    for batch_size in (1, 4):
        logs = model.evaluate(
            model.dataset(sources, targets, batch_size), return_dict=True, verbose=0
        )
        assert logs["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)


def test_keras_losses_and_metrics_skip_padding_too():
    model = small_translator()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    metric = keras.metrics.SparseTopKCategoricalAccuracy(k=len(tokenizer()) // 2, name="top")
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=["accuracy", metric])
    source, target, labels = np.array([[5, 2]]), np.array([[1, 6, 7]]), np.array([[6, 7, 2]])
    expected = model.test_on_batch((source, target), labels, return_dict=True)
    assert expected["top"] > 0
    target, labels = (np.pad(x, ((0, 0), (0, 20))) for x in (target, labels))
    for step in (model.test_on_batch, model.train_on_batch):
        model.reset_metrics()
        assert step((source, target), labels, return_dict=True) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="from_logits=True"):
        model.compile(loss=keras.losses.SparseCategoricalCrossentropy())


@pytest.mark.parametrize("step", [0, 99, 3999, 99_999])
def test_the_papers_schedule(step):
    expected = 512**-0.5 * min((step + 1) ** -0.5, (step + 1) * 4000**-1.5)
    assert value(kx.TransformerSchedule(512)(step)) == pytest.approx(expected, rel=1e-5)


def test_the_default_schedule():
    schedule = PlannedSchedule(2.0, start=50, steps=100)
    rates = [value(schedule(50 + step)) for step in (0, 9, 10, 55, 100, 500)]
    assert rates == pytest.approx([0.2, 2, 2, 1, 0, 0], abs=1e-6)
    assert value(PlannedSchedule(2.0)(0)) == pytest.approx(2 / 400)
    assert value(PlannedSchedule(2.0, steps=1)(0)) == 2


@pytest.mark.parametrize(
    "name",
    [
        "sparse_categorical_crossentropy",
        "SparseCategoricalCrossentropy",
        keras.losses.sparse_categorical_crossentropy,
    ],
)
def test_a_keras_crossentropy_by_name_reads_logits(name):
    model = small_translator()
    model.compile(loss=name, metrics=[name], run_eagerly=True)
    pair, labels = [np.array([[5, 2]]), np.array([[1, 6]])], np.array([[6, 2]])
    expected = value(kx.TokenCrossentropy()(labels, model(pair)))
    assert model.test_on_batch(pair, labels) == pytest.approx([expected] * 2, rel=1e-5)


def test_a_negative_label_can_stand_for_padding():
    loss = kx.TokenCrossentropy(pad_id=-100)(np.array([[3, -100]]), np.zeros((1, 2, 10), "float32"))
    assert float(array(loss)) == pytest.approx(np.log(10))

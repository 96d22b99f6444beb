"""Nothing that `validation_split` holds out is trained on, and a pipeline is read in each epoch."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import SMALL, tokenizer, word_pairs

import keras_xformer as kx

TEXTS = sorted(set(word_pairs(60)[0]))[:40]
LABELS = [index % 2 for index in range(40)]
slices = tf.data.Dataset.from_tensor_slices


@pytest.fixture
def sides(monkeypatch):
    """`fit`, which returns the inputs of the rows that it would train on, and of those held out."""

    def inputs(dataset):
        rows = (zip(*keras.tree.flatten(dataset[i][0]), strict=True) for i in range(len(dataset)))
        return [tuple(map(tokenizer().decode, row)) for batch in rows for row in batch]

    def fit(_, x, validation_data, **others):
        return inputs(x), inputs(validation_data)

    monkeypatch.setattr(keras.Model, "fit", fit)
    return lambda model, *data, **options: model.fit(*data, validation_split=0.25, **options)


@pytest.fixture(scope="module")
def classifier():
    return kx.Classifier(tokenizer(), 2, **SMALL)


def test_copies_stay_on_one_side(sides, classifier):
    texts, labels = TEXTS + TEXTS[::2] * 3, LABELS + LABELS[::2] * 3  # One class is oversampled.
    pipeline = slices((TEXTS, LABELS)).concatenate(slices((texts[40:], labels[40:])))
    for data in ((texts, labels), (iter(texts), iter(labels)), (pipeline,)):
        training, held_out = sides(classifier, *data)
        assert sorted(training + held_out) == sorted(zip(texts))
        assert not {*training} & {*held_out} and len(held_out) == 25
    training, held_out = sides(kx.Translator(tokenizer(), **SMALL), TEXTS * 2, sorted(TEXTS * 2))
    assert not {source for source, _ in training} & {source for source, _ in held_out}


def test_a_text_that_fills_the_data_stays_in_training(sides, classifier):
    training, held_out = sides(classifier, ["house"] * 30 + TEXTS[:2], [0] * 32)
    assert (training, sorted(held_out)) == ([("house",)] * 30, [*zip(TEXTS[:2])])
    with pytest.raises(ValueError, match="All 8 examples have the same text"):
        sides(classifier, ["house"] * 8, [0] * 8)


def test_related_pairs_stay_on_one_side():
    queries, documents = TEXTS[:8] * 5, TEXTS
    pairs = [*zip(queries, documents, strict=True)]
    mirrored = [*zip(TEXTS[:20], TEXTS[20:], strict=True)]
    mirrored += [pair[::-1] for pair in mirrored]
    encoder = kx.SentenceEncoder(tokenizer(), **SMALL)
    answerer = kx.QuestionAnswerer(tokenizer(), **SMALL)
    for dataset, copies in (
        (answerer.dataset(documents, queries, [None] * 40), 5),  # The queries are the contexts.
        (kx.Classifier(tokenizer(), 1, **SMALL).dataset(pairs, LABELS), 5),
        (encoder.dataset(queries, documents), 5),
        (encoder.dataset(*zip(*mirrored, strict=True), LABELS), 2),
        (kx.Regressor(tokenizer(), **SMALL).dataset(mirrored, LABELS), 2),
    ):
        is_held_out = dataset.split(0.25)[1].is_kept().reshape(copies, -1)
        assert (is_held_out == is_held_out[0]).all() and is_held_out.sum() == 10


def test_documents_stay_on_one_side(sides):
    writer = kx.LanguageModel(tokenizer(), max_length=4, **SMALL)
    documents = ["cat " * 29, "red " * 29, "big " * 29, "dog " * 29] * 3
    training, held_out = (
        {word for (row,) in side for word in row.split()}
        for side in sides(writer, documents, sample_weight=range(12))
    )
    assert (training, held_out) == ({"cat", "red", "big"}, {"dog"})

    filler = kx.MaskedLanguageModel(tokenizer(), max_length=8, **SMALL)
    dataset = filler.dataset([f"{text} {'and ' * 12}" for text in TEXTS[:8]])
    ends = np.cumsum(dataset._counts)[:-1]
    by_text = [{*pieces} for pieces in np.split(dataset.split(0.25)[1].is_kept(), ends)]
    assert (by_text.count({True}), by_text.count({False})) == (2, 6)


def test_a_shuffled_pipeline_always_holds_out_the_same(sides, classifier):
    pipeline = slices((TEXTS, LABELS)).shuffle(40).batch(8)
    (training, first), (_, second) = (sides(classifier, pipeline, epochs=2) for _ in range(2))
    assert sorted(first) == sorted(second) and sorted(training + first) == [*zip(TEXTS)]
    assert sum(LABELS[TEXTS.index(text)] for (text,) in first) == 5


def lengthened(text, label):
    more = tf.repeat("cat", tf.random.uniform((), 0, 9, "int32"))
    return tf.strings.reduce_join(tf.concat([[text], more], 0), separator=" "), label


@pytest.mark.parametrize(
    "stages, message",
    [
        (lambda x: x.repeat(3).shuffle(99), "has a `repeat`"),
        (lambda x: x.repeat().batch(4), "has a `repeat`"),
        (lambda x: x.repeat(2).map(lengthened).cache(), "has a `repeat`"),
        (lambda x: x.map(lengthened), "does not give the same examples"),
    ],
)
def test_a_pipeline_that_would_leak_is_refused(stages, message, sides, classifier):
    keras.utils.set_random_seed(0)
    with pytest.raises(ValueError, match=message):
        sides(classifier, stages(slices((TEXTS, LABELS))), steps_per_epoch=2)


class Embedded(keras.Model):
    def __init__(self):
        super().__init__()
        self.embedding = keras.layers.Embedding(len(tokenizer()), 2)

    def call(self, ids):
        return self.embedding(ids)


class Watched(kx.Classifier):
    def train_step(self, data):
        self.seen(data[0].numpy(), data[2].numpy())
        return super().train_step(data)


def epochs_of(pipeline, *callbacks):
    keras.utils.set_random_seed(0)  # Under which each new iterator would draw the same.
    model, epochs = Watched(tokenizer(), 2, network=Embedded()), []
    model.seen = lambda ids, weights: epochs.append(
        sorted(zip(map(tokenizer().decode, ids), weights.tolist(), strict=True))
    )
    model.compile(run_eagerly=True)
    try:
        model.fit(pipeline(), epochs=3, class_weight={1: 2}, callbacks=callbacks, verbose=0)
    except KeyboardInterrupt:
        return None
    return epochs


@pytest.mark.slow
def test_each_epoch_reads_the_pipeline_anew(tmp_path):
    def stop(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    def drawn():
        return slices((["red", "big"], [0, 1])).map(lengthened)

    epochs = epochs_of(drawn)
    assert len({*map(tuple, epochs)}) == 3
    assert all(
        [(x[:3], weight) for x, weight in rows] == [("big", 2), ("red", 1)] for rows in epochs
    )
    stopping = keras.callbacks.LambdaCallback(on_epoch_begin=stop)
    assert epochs_of(drawn, stopping, kx.TrainingRun(tmp_path)) is None
    assert epochs_of(drawn, kx.TrainingRun(tmp_path, resume=True)) == epochs[2:]


def test_later_readings_may_be_longer_or_absent():
    def pipeline(rows):
        specs = (tf.TensorSpec((), "string"), tf.TensorSpec((), "int32"))
        return lambda: tf.data.Dataset.from_generator(rows, output_signature=specs)

    texts = iter(["red", "red cat", "red cat and dog"])
    epochs = epochs_of(pipeline(lambda: [(next(texts), 0)]))
    assert epochs == [[("red", 1)], [("red cat", 1)], [("red cat and dog", 1)]]
    once = iter([("red", 0)])
    assert epochs_of(pipeline(lambda: once)) == [[("red", 1)]] * 3

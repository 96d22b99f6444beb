"""Keras's own callbacks, metrics and losses, under a task's default `compile`."""

import csv
import http.server
import json
import threading
import urllib.parse

import keras
import numpy as np
import pytest
from keras import callbacks, metrics
from sklearn import metrics as reference
from support import SMALL, array, entities, small_translator, tokenizer, topics, word_pairs

import keras_xformer as kx

TEXTS = word_pairs(24)[0]
LABELS = [int("cat" in text) for text in TEXTS]


def classifier(labels=2, multi_label=False, **options):
    keras.utils.set_random_seed(1)
    network = kx.EncoderOnly(len(tokenizer()), **SMALL)  # It drops no tokens.
    model = kx.Classifier(tokenizer(), labels, multi_label=multi_label, network=network)
    model.compile(**options)
    return model


def fit(model, *given, epochs=3, **options):
    options = {"validation_data": (TEXTS, LABELS), "callbacks": [*given], "verbose": 0} | options
    return model.fit(TEXTS, LABELS, batch_size=12, epochs=epochs, **options).history


def rate(model):
    return float(array(model.optimizer.learning_rate))


@pytest.fixture
def server():
    """Collects what is posted to it."""
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            posts.append(json.loads(urllib.parse.parse_qs(body)["data"][0]))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{listening.server_port}", posts
        listening.shutdown()


def test_every_stock_callback_is_tested_or_does_not_apply():
    elsewhere = {"LearningRateScheduler", "ReduceLROnPlateau", "BackupAndRestore", "SwapEMAWeights"}
    together = "CSVLogger EarlyStopping History LambdaCallback ModelCheckpoint ProgbarLogger"
    together += " RemoteMonitor TensorBoard TerminateOnNaN"
    bases, needs_orbax = {"Callback", "CallbackList"}, {"OrbaxCheckpoint"}
    names = {name for name in dir(callbacks) if name[0].isupper()}
    assert names == {*elsewhere, *together.split(), *bases, *needs_orbax}


@pytest.mark.slow
def test_the_callbacks_that_watch_and_save(tmp_path, server, capsys):
    model, weights = classifier(), []
    given = [
        callbacks.CSVLogger(tmp_path / "log.csv"),
        callbacks.EarlyStopping("val_accuracy", min_delta=2, patience=2, restore_best_weights=True),
        callbacks.History(),
        callbacks.LambdaCallback(on_epoch_end=lambda *_: weights.append(model.get_weights())),
        callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"),
        callbacks.ModelCheckpoint(tmp_path / "last.weights.h5", save_weights_only=True),
        callbacks.ProgbarLogger(),
        callbacks.RemoteMonitor(server[0]),
        callbacks.TerminateOnNaN(),
    ]
    if keras.config.backend() == "tensorflow":  # It writes through TensorFlow.
        given.append(callbacks.TensorBoard(tmp_path / "board", histogram_freq=1))
    history = fit(model, *given, epochs=9, verbose=2)

    assert len(history["loss"]) == len(weights) == 3
    with (tmp_path / "log.csv").open() as file:
        logged = [float(row["val_loss"]) for row in csv.DictReader(file)]
    assert logged == pytest.approx(history["val_loss"])
    assert [post["val_loss"] for post in server[1]] == pytest.approx(history["val_loss"])
    assert "val_accuracy" in capsys.readouterr().out
    assert bool([*tmp_path.glob("board/*/events*")]) == (keras.config.backend() == "tensorflow")
    np.testing.assert_equal(model.get_weights(), weights[0])
    np.testing.assert_equal(kx.load(tmp_path / "2.keras").get_weights(), weights[1])
    model.load_weights(tmp_path / "last.weights.h5")
    np.testing.assert_equal(model.get_weights(), weights[2])


@pytest.mark.slow
def test_learning_rate_scheduler_decides_the_rate(tmp_path):
    """It starts from the peak, and the compiled step follows each change."""
    model, weights = classifier(learning_rate=0.01), []
    scheduler = callbacks.LearningRateScheduler(lambda epoch, rate: [rate / 2, 0.0, 0.002][epoch])
    keep = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: weights.append(array(model.head.kernel))
    )
    assert fit(model, scheduler, keep)["learning_rate"] == pytest.approx([0.005, 0, 0.002])
    assert np.abs(np.diff(weights, axis=0)).max(axis=(1, 2)) == pytest.approx([0, 0.004], rel=0.2)

    model.save(tmp_path / "m.keras")
    loaded = kx.load(tmp_path / "m.keras")
    assert rate(loaded) == pytest.approx(0.002)
    np.testing.assert_equal(*([*map(array, x.optimizer.variables)] for x in (loaded, model)))


@pytest.mark.slow
def test_reduce_lr_on_plateau_lowers_the_peak():
    model, weights = classifier(learning_rate=0.01), []
    never_better = {"min_delta": 9, "patience": 1, "cooldown": 0}
    plateau = callbacks.ReduceLROnPlateau(factor=0.01, min_lr=1e-5, **never_better)
    keep = callbacks.LambdaCallback(
        on_epoch_end=lambda *_: weights.append(array(model.head.kernel))
    )
    history = fit(model, plateau, keep, epochs=4)
    assert history["learning_rate"] == pytest.approx([0.01, 0.01, 1e-4, 1e-5])
    moves = np.abs(np.diff(weights, axis=0)).max(axis=(1, 2))
    # An epoch has two steps. Adam moves by its rate in each, or by less where gradients disagree.
    steps = moves / history["learning_rate"][1:]
    assert ((steps > 1) & (steps < 2.4)).all(), steps


class Stop(callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise InterruptedError


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["BackupAndRestore", "with a scheduler", "TrainingRun"])
def test_a_run_on_text_goes_on_where_it_stopped(kind, tmp_path):
    def keeping():
        if kind == "BackupAndRestore":
            return [callbacks.BackupAndRestore(tmp_path / "run")]
        halving = callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        if kind == "with a scheduler":
            return [halving, callbacks.BackupAndRestore(tmp_path / "run")]
        return [halving, kx.TrainingRun(tmp_path / "run", resume=True)]

    straight = classifier(run_eagerly=True)
    fit(straight, *keeping()[:-1])
    with pytest.raises(InterruptedError):
        fit(classifier(run_eagerly=True), Stop(), *keeping())
    resumed = classifier(run_eagerly=True)
    assert len(fit(resumed, *keeping())["loss"]) == 1
    for found, expected in zip(resumed.get_weights(), straight.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_swap_ema_weights():
    """It needs an optimizer that keeps the average."""
    optimizer = keras.optimizers.SGD(0.5, use_ema=True, ema_momentum=0.5)
    model = classifier(optimizer=optimizer, run_eagerly=True)
    history = fit(model, callbacks.SwapEMAWeights(), epochs=1)
    assert history["val_loss"][0] == pytest.approx(model.evaluate(TEXTS, LABELS, verbose=0)[0])


def test_callbacks_know_which_way_our_metrics_improve():
    model = small_translator()
    model.compile(run_eagerly=True)
    model.evaluate(TEXTS[:2], TEXTS[:2], verbose=0)
    for name, values in (("val_accuracy", [0.1, 0.9, 0.5]), ("val_perplexity", [9, 1, 5])):
        stopping = callbacks.EarlyStopping(name, patience=9)
        stopping.set_model(model)
        for epoch, value in enumerate(values):
            stopping.on_epoch_end(epoch, {name: value})
        assert stopping.best_epoch == 1


def measured(model, y):
    return model.evaluate(TEXTS, y, batch_size=7, return_dict=True, verbose=0)


def centred(model):
    """So that each class is predicted for some texts. A median would put one on the threshold."""
    model.head.bias.assign(-np.mean(model.predict(TEXTS, verbose=0), axis=0))
    return model


def test_metrics_of_two_classes_are_scikit_learns(tmp_path):
    given = [
        metrics.F1Score("macro"),
        metrics.Precision(name="precision"),
        "recall",
        metrics.AUC(name="auc", num_thresholds=2000),
        metrics.AUC(name="of_logits", num_thresholds=2000, from_logits=True),
        metrics.Accuracy("plain"),
        metrics.BinaryAccuracy(),
        metrics.CategoricalAccuracy(),
        metrics.MeanIoU(2, name="iou"),
        "accuracy",
    ]
    model = centred(classifier(metrics=given, run_eagerly=True))
    chances = model.probabilities(TEXTS)
    answers = chances.argmax(axis=1)
    accuracy, auc = np.mean(answers == LABELS), reference.roc_auc_score(LABELS, chances[:, 1])
    expected = {
        "f1_score": reference.f1_score(LABELS, answers, average="macro"),
        "precision": reference.precision_score(LABELS, answers),
        "recall": reference.recall_score(LABELS, answers),
        "iou": reference.jaccard_score(LABELS, answers, average="macro"),
        **dict.fromkeys(["auc", "of_logits"], auc),
        **dict.fromkeys(["plain", "binary_accuracy", "categorical_accuracy", "accuracy"], accuracy),
    }
    found = measured(model, LABELS)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=5e-3)
    model.save(tmp_path / "m.keras")
    assert measured(kx.load(tmp_path / "m.keras"), LABELS) == pytest.approx(found, abs=1e-5)


def test_metrics_of_several_labels_are_scikit_learns():
    given = [
        metrics.F1Score("micro", threshold=0.5),
        metrics.Precision(name="precision"),
        metrics.Recall(thresholds=0, name="of_logits"),
        metrics.BinaryIoU([1], name="iou"),
        "accuracy",
    ]
    model = centred(classifier(["animal", "colour"], True, metrics=given, run_eagerly=True))
    true = np.array([[name in topics(text) for name in model.labels] for text in TEXTS])
    answers = model.probabilities(TEXTS) > 0.5
    found = measured(model, [*map(topics, TEXTS)])
    del found["loss"]
    assert found == pytest.approx(
        {
            "f1_score": reference.f1_score(true, answers, average="micro"),
            "precision": reference.precision_score(true, answers, average="micro"),
            "of_logits": reference.recall_score(true, answers, average="micro"),
            "iou": reference.jaccard_score(true, answers, average="micro"),
            "accuracy": np.mean(true == answers),
        },
        abs=1e-5,
    )


@pytest.mark.slow
def test_a_taggers_f1_score_counts_words_only_in_a_compiled_fit():
    model = kx.Tagger(tokenizer(), ["ANIMAL", "PLACE"], **SMALL)
    model.compile(metrics=[metrics.F1Score("weighted")])
    data = TEXTS, [*map(entities, TEXTS)]
    history = model.fit(*data, validation_data=data, verbose=0).history
    ids, tags, weights = model.dataset(*data)[0]
    answers = array(model(ids)).argmax(axis=2)
    expected = reference.f1_score(tags[weights > 0], answers[weights > 0], average="weighted")
    assert history["val_f1_score"] == [pytest.approx(expected, abs=1e-5)]


def test_a_sentence_encoders_metrics_are_of_the_cosines():
    model, scores = kx.SentenceEncoder(tokenizer(), **SMALL), np.linspace(0, 1, 24)
    model.compile(metrics=["mae"], run_eagerly=True)
    cosines = (model.embed(TEXTS) * model.embed(TEXTS[::-1])).sum(axis=1)
    _, error = model.evaluate((TEXTS, TEXTS[::-1]), scores, verbose=0)
    assert error == pytest.approx(np.abs(cosines - scores).mean(), abs=1e-5)


def test_a_loss_for_one_hot_labels():
    model = classifier(loss="categorical_crossentropy", run_eagerly=True)
    expected = reference.log_loss(LABELS, model.probabilities(TEXTS))
    assert measured(model, keras.utils.to_categorical(LABELS))["loss"] == pytest.approx(expected)


def test_other_losses_and_metrics_get_the_form_that_they_expect():
    model = classifier(run_eagerly=True)
    chances, logits = model.probabilities(TEXTS), model.predict(TEXTS, verbose=0)
    true = np.eye(2)[LABELS]
    right = (chances * true).sum(axis=1)
    expected = {
        "kl_divergence": -np.log(right).mean(),
        "categorical_focal_crossentropy": -(0.25 * (1 - right) ** 2 * np.log(right)).mean(),
        "mse": np.square(logits - true).mean(),
        "hinge": np.maximum(1 - logits * (2 * true - 1), 0).mean(),
    }
    for loss, value in expected.items():
        model.compile(loss=loss, metrics=["mae"], run_eagerly=True)
        found = model.evaluate(TEXTS, LABELS, verbose=0)
        assert found == pytest.approx([value, np.abs(chances - true).mean()], rel=1e-3), loss


def test_a_sentence_encoder_takes_a_loss_of_its_cosines_and_refuses_what_has_no_meaning():
    model, scores = kx.SentenceEncoder(tokenizer(), **SMALL), np.linspace(0, 1, 24)
    model.compile(loss="mae", run_eagerly=True)
    cosines = (model.embed(TEXTS) * model.embed(TEXTS[::-1])).sum(axis=1)
    loss = model.evaluate((TEXTS, TEXTS[::-1]), scores, verbose=0)
    assert loss == pytest.approx(np.abs(cosines - scores).mean(), abs=1e-5)
    with pytest.raises(ValueError, match="no classes"):
        model.compile(metrics=["accuracy"])
    for task in (model, kx.Regressor(tokenizer(), **SMALL)):
        with pytest.raises(ValueError, match="within each example"):
            task.compile(metrics=[metrics.PearsonCorrelation()])

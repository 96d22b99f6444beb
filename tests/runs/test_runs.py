"""A run's folder, stopping early, averaging, and going on from a saved model."""

import csv

import keras
import numpy as np
import pytest
from marks import rehearsal
from support import command, small_translator, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.cli import main
from keras_xformer.cli.fitting import _Report
from keras_xformer.tasks import TASKS
from keras_xformer.training.snapshots import Snapshot
from keras_xformer.training.validation import best_epoch

PAIRS = word_pairs(24)


def compiled(**options):
    keras.utils.set_random_seed(0)
    model = small_translator(dropout=0.2, **options)
    model.compile(learning_rate=0.01)
    return model


def fit(model, *callbacks, epochs=6, rows=8, **options):
    dataset = model.dataset(*PAIRS, rows, seed=1)
    model.fit(dataset, epochs=epochs, callbacks=callbacks, verbose=0, **options)
    return model


class Scripted(keras.callbacks.Callback):
    """Reports given scores, and keeps each epoch's weights."""

    def __init__(self, *scores):
        super().__init__()
        self.scores, self.weights = scores, {}

    def on_epoch_end(self, epoch, logs):
        logs["val_bleu"] = self.scores[epoch]
        self.weights[epoch + 1] = self.model.get_weights()


@pytest.mark.slow
def test_patience_stops_and_averages_the_epochs_up_to_the_best(tmp_path):
    scripted, run = Scripted(1, 2, 5, 4, 5, 9), kx.TrainingRun(tmp_path, patience=2, average=2)
    model = fit(compiled(), run, scripted)
    assert (run.best_epoch, max(scripted.weights)) == (3, 5)
    np.testing.assert_equal(kx.load(tmp_path / "best.keras").get_weights(), scripted.weights[3])
    again = fit(compiled(), kx.TrainingRun(tmp_path, resume=True, patience=2, average=2))
    for weight, a, b in zip(model.get_weights(), *map(scripted.weights.get, (2, 3)), strict=True):
        np.testing.assert_allclose(weight, (a + b) / 2, atol=1e-7)
    np.testing.assert_equal(again.get_weights(), model.get_weights())

    with pytest.raises(FileExistsError, match="holds a run"):
        fit(again, kx.TrainingRun(tmp_path))
    with pytest.raises(ValueError, match="another batch size"):
        fit(again, kx.TrainingRun(tmp_path, resume=True), rows=4)
    (tmp_path / "checkpoint.npz").write_bytes((tmp_path / "checkpoint.npz").read_bytes()[:999])
    with pytest.raises(ValueError, match=r"checkpoint\.npz is damaged"):
        fit(again, kx.TrainingRun(tmp_path, resume=True))


@pytest.mark.parametrize(
    ("name", "scores", "losses", "best"),
    [
        ("val_bleu", [0, 0, 0], [3, 1, 2], 2),
        ("val_bleu", [0, 0, 0], [], 3),
        ("val_f1", [0.5, 1, 1, 1], [0, 3, 2, 2], 3),
        ("val_f1", [0.5, 1, 1], [], 2),
        ("val_sparse_categorical_crossentropy", [2, 1, 3], [], 2),
    ],
)
def test_ties_and_costs(name, scores, losses, best):
    epochs = [{"epoch": number, name: x} for number, x in enumerate(scores, 1)]
    for logs, loss in zip(epochs, losses, strict=False):
        logs["val_loss"] = loss
    assert best_epoch(epochs, name) == best


class Normalised(keras.Model):
    """An encoder with weights that no gradient changes."""

    def __init__(self, **options):
        super().__init__(**options)
        self.embedding = keras.layers.Embedding(len(tokenizer()), 4, mask_zero=True)
        self.norm = keras.layers.BatchNormalization(momentum=0.5)

    def call(self, ids, training=None):
        return self.norm(self.embedding(ids), training=training)


@pytest.mark.slow
def test_batch_norms_statistics_are_restored_and_averaged(tmp_path):
    def trained(*callbacks):
        model = kx.Classifier(tokenizer(), ["cat", "dog"], network=Normalised())
        model.compile(learning_rate=0.1, run_eagerly=True)
        run = kx.TrainingRun(tmp_path, resume=True, patience=1, average=2)
        data = model.dataset(["red cat", "big dog"], ["cat", "dog"], seed=0)
        model.fit(data, epochs=4, callbacks=[*callbacks, run], verbose=0)
        return model

    model = trained(scripted := Scripted(1, 3, 2))
    means = [(a + b) / 2 for a, b in zip(scripted.weights[1], scripted.weights[2], strict=True)]
    assert any(not weight.trainable for weight in model.weights)
    for weight, mean, last in zip(model.weights, means, scripted.weights[3], strict=True):
        np.testing.assert_allclose(weight, mean, atol=1e-7)
        assert weight.trainable or not np.allclose(mean, last)

    for number in (1, 2):  # As format 3 wrote them.
        rows = zip(model.weights, scripted.weights[number], strict=True)
        arrays = [array for weight, array in rows if weight.trainable]
        Snapshot(arrays, {}).write(tmp_path / f"epoch-{number}.npz")
    for weight, mean, last in zip(trained().weights, means, scripted.weights[3], strict=True):
        np.testing.assert_allclose(weight, mean if weight.trainable else last, atol=1e-7)


@pytest.mark.slow
def test_the_command_saves_the_best_epoch_by_the_tasks_measure(tmp_path, monkeypatch):
    states = []

    def score(self, *data, **options):
        states.append([x.numpy() for x in (*self.weights, *self.optimizer.variables)])
        return {"f1": len(states), "accuracy": -len(states)}

    def train(*more):
        line = "train classify --data a.csv --validation a.csv --output m.keras --epochs 2"
        log = command(*line.split(), "--num-layers", 1, "--width", 8, *more, cwd=tmp_path).stderr
        model = kx.load(tmp_path / "m.keras")
        return log, [x.numpy() for x in (*model.weights, *model.optimizer.variables)]

    monkeypatch.setattr(kx.Classifier, "score", score)
    monkeypatch.setattr(type(TASKS["classify"].training), "deciding_measure", lambda *_: "accuracy")
    (tmp_path / "a.csv").write_text("red cat,cat\nbig dog,dog\nsmall cat,cat\nred dog,dog\n")
    log, saved = train()
    assert log.endswith("Epoch 1 was the best.\n")
    np.testing.assert_equal(saved, states[0])
    log, saved = train("--average", 1)
    assert log.endswith("It holds epoch 2.\n")
    np.testing.assert_equal(saved, states[3])


@pytest.mark.slow
def test_the_logs_hold_the_tasks_own_metric(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    scores = kx.TaskScores(*PAIRS, max_new_tokens=5)
    model = fit(compiled(), scores, kx.TrainingRun(tmp_path), epochs=3, rows=2)
    with (tmp_path / "history.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert float(rows[-1]["val_chrf"]) == model.score(*PAIRS, max_new_tokens=5)["chrf"] > 0
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [x.step for x in events.Scalars("epoch/val_bleu")] == [12, 24, 36]
    losses = [x.value for x in events.Scalars("epoch/loss")]
    assert losses == pytest.approx(model.history.history["loss"])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_saved_model_goes_on_as_if_it_had_not_stopped(tmp_path):
    def halfway(epoch, logs):
        if epoch == 1:
            whole.save(tmp_path / "half.keras")

    whole = compiled()
    fit(whole, keras.callbacks.LambdaCallback(on_epoch_end=halfway), epochs=4)
    resumed = fit(kx.load(tmp_path / "half.keras"), epochs=4, initial_epoch=2)
    np.testing.assert_equal(resumed.get_weights(), whole.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize("precision", [rehearsal("bfloat16"), "float16"])
def test_the_command_keeps_other_files_and_saves_float32(tmp_path, monkeypatch, capsys, precision):
    def train(more=""):
        line = "train translate --data a.tsv --validation a.tsv --output m.keras --epochs 2 "
        main((line + f"--num-layers 1 --width 8 --precision {precision} {more}").split())

    def refused(more, message):
        with pytest.raises(SystemExit):
            train(more)
        assert message in capsys.readouterr().err

    def interrupt(self, epoch, logs=None, begin=_Report.on_epoch_begin):
        begin(self, epoch)
        if epoch:
            raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.tsv").write_text("red cat\trot Katze\nbig dog\tdick Hund")
    mine = tmp_path / "m.run/tensorboard/events.out.tfevents.1"
    if precision == "bfloat16":
        mine.parent.mkdir(parents=True)
        mine.write_text("mine")
        refused("", "is not a run's")
        mine.rename("aside")
        mine.parent.rmdir()
        with monkeypatch.context() as patch:
            patch.setattr(_Report, "on_epoch_begin", interrupt)
            refused("", "--resume")
        (tmp_path / "aside").rename(mine)
        refused("--resume --dropout 0.3", "another dropout")
    train()
    assert f"{precision}, oneDNN" in capsys.readouterr().err
    for name in ("m.keras", "m.run/best.keras"):
        model = kx.load(name)
        assert model.network.embedding.compute_dtype == "float32"
        assert int(model.optimizer.iterations) > 0
    if precision == "bfloat16":
        assert mine.read_text() == "mine"
        assert (tmp_path / "m.run/stopped/checkpoint.npz").exists()
        refused("--resume --seed 1", "had other options")

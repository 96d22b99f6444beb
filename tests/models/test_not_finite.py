"""A weight or a result that is NaN is an error where it first appears."""

import keras
import numpy as np
import pytest
from marks import slow_except
from support import SMALL, TEXT_TASKS, tokenizer, word_pairs

import keras_xformer as kx
from keras_xformer.models import model_class
from keras_xformer.tasks import TASKS

TEXTS = word_pairs(6)[0]


def spoil(model):
    weight = model.network.trainable_weights[-1]
    weight.assign(np.full(weight.shape, np.nan, "float32"))


@pytest.mark.every_backend
@pytest.mark.parametrize("task", slow_except(["classify"], TEXT_TASKS))
def test_saving_exporting_and_text_methods(task, tmp_path):
    labels = {"labels": ["A", "B"]} if TASKS[task].new_head_argument else {}
    model = model_class(TASKS[task])(tokenizer(), **labels, **SMALL)
    answer, healthy = getattr(model, model.main_method), model.get_weights()
    inputs = TASKS[task].trial.inputs(TEXTS[:1])
    spoil(model)
    for call, given in (
        (answer, inputs),
        (model.save, tmp_path / "m.keras"),
        (model.save_weights, tmp_path / "m.weights.h5"),
        (model.export, tmp_path / "m.onnx"),
    ):
        with pytest.raises(ValueError, match=r"The weight \S+ is not finite"):
            call(given)
    assert not list(tmp_path.iterdir())
    model.set_weights(healthy)
    answer(inputs)
    spoil(model)
    with pytest.raises(ValueError, match=r"(outputs|scores) are not finite"):
        answer(inputs)


def test_fit_stops_before_a_callback_can_save(tmp_path):
    model, saved = kx.Regressor(tokenizer(), **SMALL), []
    model.compile(keras.optimizers.SGD(1e30), run_eagerly=True)
    saver = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: saved.append(epoch))
    with pytest.raises(ValueError, match="not finite"):
        model.fit(TEXTS, range(6), batch_size=2, epochs=3, callbacks=[saver], verbose=0)
    assert not saved
    stopping = keras.callbacks.TerminateOnNaN()  # It is the caller's choice to stop in silence.
    assert len(model.fit(TEXTS, range(6), epochs=3, callbacks=[stopping], verbose=0).epoch) == 1

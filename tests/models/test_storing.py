"""What a task's `.keras` file holds."""

import io
import zipfile

import h5py
import numpy as np
import pytest
from support import array

import keras_xformer as kx

TEXTS, LABELS = ["red cat", "big dog", "red dog", "big cat"], ["a", "b", "a", "b"]


def stored_groups(path):
    with h5py.File(io.BytesIO(zipfile.ZipFile(path).read("model.weights.h5"))) as file:
        return set(file)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_file_without_the_optimizer(tmp_path):
    tokenizer = kx.Tokenizer.train(TEXTS, 300)
    model = kx.Classifier(tokenizer, ["a", "b"], num_layers=1, width=8, num_heads=2)
    model.compile(run_eagerly=True)
    model.fit(TEXTS, LABELS, verbose=0)
    optimizer, state = model.optimizer, [array(x) for x in model.optimizer.variables]

    model.save(tmp_path / "light.keras", include_optimizer=False)
    with pytest.raises(ValueError, match="not supported"):
        model.save(tmp_path / "light.keras", include_optimizer=False, unknown=1)
    assert model.compiled and model.optimizer is optimizer
    np.testing.assert_equal([array(x) for x in optimizer.variables], state)
    model.save(tmp_path / "whole.keras")
    assert stored_groups(tmp_path / "whole.keras") - stored_groups(tmp_path / "light.keras") == {
        "optimizer"
    }

    light = kx.load(tmp_path / "light.keras")
    assert not light.compiled
    np.testing.assert_equal(light.get_weights(), model.get_weights())

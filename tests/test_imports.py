"""Import is light, yet Keras knows our classes whichever way they come in."""

import pytest
from support import run_code

import keras_xformer as kx


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "backend"),
    [
        ("import keras_xformer, keras", "tensorflow"),
        ("import keras_xformer, tensorflow, keras", "tensorflow"),
        ("import keras, keras_xformer", "jax"),
        ("from keras_xformer import EncoderBlock; import keras", "jax"),
        ("import keras_xformer.pretrained.families.t5, keras", "jax"),
        ("import keras_xformer.training.losses, keras", "jax"),
        ("import keras_xformer, importlib.util as u; u.find_spec('keras'); import keras", "jax"),
    ],
)
def test_keras_finds_our_classes(imports, backend):
    check = "print(keras.saving.get_registered_object('keras_xformer>Translator').__name__)"
    assert run_code(f"{imports}\n{check}", KERAS_BACKEND=backend) == "Translator\n"


def test_every_public_name_resolves():
    assert [name for name in kx.__all__ if not callable(getattr(kx, name))] == []

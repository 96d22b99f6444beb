"""Import is light, yet Keras knows our classes whichever way they come in."""

import re

import pytest
from support import ROOT, run_code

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
    """All of them: a new process opens a stored model without importing its checkpoint's family."""
    sources = "".join(path.read_text() for path in (ROOT / "keras_xformer").rglob("*.py"))
    found = re.findall(r'^@register(?:_as\("(\w+)"\))?\n\w+ (\w+)', sources, re.MULTILINE)
    expected = {f"keras_xformer>{stored or name}" for stored, name in found}
    check = "print(*keras.saving.get_custom_objects())"
    assert expected == set(run_code(f"{imports}\n{check}", KERAS_BACKEND=backend).split())


def test_every_public_name_resolves():
    assert [name for name in kx.__all__ if not callable(getattr(kx, name))] == []

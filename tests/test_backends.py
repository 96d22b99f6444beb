"""The tests of the pure Keras code, run again on the other two backends."""

import pytest
from support import ROOT, run

PORTABLE = ["tests/layers", "tests/decoding", "tests/training", "tests/models"]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_portable_code(backend):
    options = ["-q", "-x", "-p", "no:cacheprovider"]
    result = run("-m", "pytest", *options, *PORTABLE, cwd=ROOT, KERAS_BACKEND=backend)
    assert result.returncode == 0, result.stdout[-6000:]

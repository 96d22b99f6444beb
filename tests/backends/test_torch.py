"""A file for each backend, so that they can run side by side."""

import pytest
from support import run_portable_tests


@pytest.mark.slow
def test_portable_code():
    run_portable_tests("torch")

"""A file for each backend, so that they can run side by side."""

from support import run_portable_tests


def test_portable_code():
    run_portable_tests("jax")
